"""Results as people read them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from recpod.messages import printable

_MOST_COLUMNS_ACROSS, _MOST_COLUMNS_DOWN, _WIDEST_CELL = 7, 60, 32


def show(result: Any, lines: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else printable("\n".join(lines(result))))


def inspection(report: dict[str, Any]) -> list[str]:
    from recpod.data.dataset import describe

    lines = [*describe(report), *_preview(report.get("preview", []))]
    for role in ("item", "user"):
        if file := report.get(f"{role}_file"):
            lines += [
                "",
                f"The {role} file has {file['rows']:,} {role}s. {file['matched']:,} of them are in "
                f"the data. The data's {role}s that it lacks: {file['lacking']:,}.",
            ]
            columns = {name: [file["columns"][name]] for name in ("id", "title")}
            for name, kind in file["attributes"].items():
                columns.setdefault(kind, []).append(name)
            columns["ignored"] = file["columns"]["ignored"]
            lines += [
                f"  {kind}: {', '.join(names)}" for kind, names in columns.items() if any(names)
            ]
            lines += _preview(file["preview"])
    return lines


def _preview(rows: list[dict[str, Any]]) -> list[str]:
    """A table of many columns is turned, so that each column is a line."""
    if not rows:
        return []
    table = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    if len(table[0]) > _MOST_COLUMNS_ACROSS:
        table = [list(column) for column in zip(*table, strict=True)][:_MOST_COLUMNS_DOWN]
    return ["", *aligned(table)]


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        value = f"[{', '.join(map(str, value))}]"
    text = " ".join(("(missing)" if value is None else str(value)).split())
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


def scores(metrics: dict[str, Any]) -> list[str]:
    """The test scores with their intervals, the baselines', and the protocol."""
    from recpod.evaluation.report import list_wording, wording  # `--help` must not wait for NumPy

    lines = [line for sentence in list_wording.headline(metrics) for line in (sentence, "")]
    for title, rows, note in list_wording.tables(metrics):
        lines += [f"{title}. {note}", *aligned(rows), ""]
    if title_of_rest := wording.single_scores_title(metrics):
        lines.append(f"{title_of_rest}.")
    lines += [
        *aligned(wording.score_rows(metrics)),
        "",
        *wording.protocol_lines(metrics["protocol"]),
    ]
    return [*lines, wording.REFITTED] if "refit" in metrics else lines


def given_lists(result: dict[str, Any]) -> list[str]:
    from recpod.evaluation.report import given_lists_wording

    title, rows, note = given_lists_wording.table(result)
    return [
        *given_lists_wording.verdict(result),
        *("", f"{title}. {note}", *aligned(rows), ""),
        *given_lists_wording.notes(result),
    ]


def comparison(result: dict[str, Any]) -> list[str]:
    from recpod.evaluation.report import wording

    first = result["runs"][0]
    table = [["test", *first["test"]]]
    for run in result["runs"]:
        table.append([run["run"], *(f"{value:.4f}" for value in run["test"].values())])
        if "difference" in run:
            cells = (_difference(run["difference"][m], *run["intervals"][m]) for m in run["test"])
            table.append([f"  less {first['run']}", *cells])
    note = "Differences are paired by case. A * marks a 95% interval without 0, for these seeds."
    lines = [*aligned(table), "", note, wording.protocol_lines(result["protocol"])[0]]
    if not all("horizon" in run for run in result["runs"]):
        return lines
    table = [["lists over the horizon", first["horizon"]["metric"]]]
    for run in result["runs"]:
        lead = run["horizon"]
        table.append([run["run"], f"{lead['score']:.4f}"])
        if run is not first:
            change = _difference(lead["difference"], *lead["interval"])
            table.append([f"  less {first['run']}", change])
    return [*aligned(table), "", *lines]


def _difference(value: float, low: float, high: float) -> str:
    mark = " *" if low * high > 0 else ""
    return f"{value:+.4f} [{low:+.4f}, {high:+.4f}]{mark}"


def recommendations(result: dict[str, Any], lead: str = "After") -> list[str]:
    history, lines = result["history"], []
    has_titles = "history_titles" in result
    if has_titles:
        pairs = zip(history, result["history_titles"], strict=True)
        history = [f"{title} ({id_})" if title else id_ for id_, title in pairs]
    if history:
        earlier = f"({len(history) - 5:,} earlier) " if len(history) > 5 else ""
        lines.append(f"{lead} {earlier}{', '.join(history[-5:])}")
    for name in ("allow", "block"):
        if unknown := result.get(f"unknown_{name}"):
            lines.append(f"The model does not know {unknown:,} of the ids to {name}.")
    lines += _unknown_context(result)
    if result["unknown"]:
        lines.append(
            f"{result['unknown']:,} of those items were not in training, and are left out."
        )
    if result["popular"]:
        lines.append(
            "No item of the history is known, so these are the most popular, with their counts."
        )
    items = [
        [str(rank), item["id"], f"{item['score']:.3f}", item.get("title") or ""]
        for rank, item in enumerate(result["items"], 1)
    ]
    return [*lines, *aligned([["rank", "item", "score", "title" if has_titles else ""], *items])]


def _unknown_context(result: dict[str, Any]) -> list[str]:
    count = result.get("unknown_context")
    return (
        [f"Training never met {count} of the context's values, which are left out."]
        if count
        else []
    )


def ranking(result: dict[str, Any]) -> list[str]:
    has_titles = any("title" in item for item in result["items"])
    rows = [
        [item["id"], *(f"{p:.4f}" for p in item["probabilities"]), item.get("title") or ""]
        for item in result["items"]
    ]
    lines = aligned([["item", *result["actions"], "title" if has_titles else ""], *rows])
    if result["unknown"]:
        lines.append(
            f"{result['unknown']:,} ids were rare or absent in training, and share a vector."
        )
    return lines + _unknown_context(result)


def verification(result: dict[str, Any]) -> list[str]:
    largest = result["largest_difference"]
    facts = [] if largest is None else [f"Scores differ by at most {largest:.3g}."]
    facts += [f"Recall is {result['recall']:.4f}."] if "recall" in result else []
    if left_out := result.get("live_cases_left_out"):
        facts.append(f"{left_out:,} replies that live events or items shaped were left out.")
    verdict = "agrees with" if result["passed"] else "DIFFERS from"
    head = f"Version {result['version']} of {result['model']} {verdict} the run"
    head += f" on {result['cases']:,} cases."
    return [" ".join([head, *facts]), *result["differences"]]


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def tuning(result: dict[str, Any]) -> list[str]:
    from recpod.workflows.tuning.report import summary

    return [*scores(result["metrics"]), "", *summary(result)]
