"""The results of `recpod store`, as people read them."""

from typing import Any

from recpod.cli.output import aligned

_PLACES = {
    "process": "in each process",
    "shared": "shared by the processes",
    "redis": "in Redis (about)",
    "device": "on each accelerator, under JAX",
    "disk": "on disk",
}


def tables(plan: dict[str, Any]) -> list[str]:
    if not plan["tables"]:
        return ["The store has no tables."]
    facts = [["table", "rows", "width", "dtype", "disk", "version"]]
    memory = [["table", "where", "part", "size"]]
    for table in plan["tables"]:
        version = "not imported" if table["version"] is None else str(table["version"])
        shape = f"{table['rows']:,}", str(table["width"]), table["dtype"], table["disk"]
        facts.append([table["name"], *shape, version])
        for place, parts in table["memory"].items():
            memory += [[table["name"], place, part, _size(size)] for part, size in parts.items()]
    totals = [f"{_size(size)} {_PLACES[place]}" for place, size in plan["total"].items()]
    lines = [*aligned(facts), "", *aligned(memory), "", f"In all: {'; '.join(totals)}."]
    lines.append("`work` is for one call, and each thread that looks up needs its own.")
    return lines + [f"{name} is whole." for name in plan.get("verified", [])]


def imported(info: dict[str, Any]) -> list[str]:
    shape = f"{info['rows']:,} rows of width {info['width']}, as {info['dtype']}"
    return [f"{info['name']} has {shape}, at version {info['version']}."]


def vectors(rows: list[dict[str, Any]]) -> list[str]:
    cells = []
    for row in rows:
        numbers = " ".join(f"{number:.7g}" for number in row["vector"])
        cells.append([row["key"], "found" if row["found"] else "absent", numbers])
    return aligned(cells)


def updated(result: dict[str, Any]) -> list[str]:
    lines = [f"{name} is at version {version}." for name, version in result["versions"].items()]
    if counts := result.get("kafka"):
        lines.append("Kafka: " + ", ".join(f"{n:,} {name}" for name, n in counts.items()) + ".")
    return lines or ["There was nothing to apply."]


def timing(result: dict[str, Any]) -> list[str]:
    tiers = result["counters"]["tiers"]
    rows = [["tier", *next(iter(tiers.values()))]]
    for name, counts in tiers.items():
        rows.append([name, *("-" if n is None else f"{n:,}" for n in counts.values())])
    return [
        f"{result['keys_per_second']:,.0f} keys a second.",
        f"A call takes {result['median_ms']:.3f} ms at the median and {result['p99_ms']:.3f} at "
        f"p99. The first took {result['first_ms']:.3f}.",
        *aligned(rows),
    ]


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
