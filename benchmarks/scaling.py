"""Several workers against one: rate, memory, bytes exchanged, and kills. See docs/benchmarks.md."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import dlrm
import hstu
from harness import HERE, KEEP_HEAP, print_table
from recpod.embedding.plan import TableLoad, make_plan
from recpod.io.synthetic import zipf
from scaling_kills import kills

PARTS = ("rates", "memory", "bytes", "kills")
CORES = sorted(os.sched_getaffinity(0))
EVENTS = "synthetic:events,users=6000,items=3400,length=160"


@contextlib.contextmanager
def workers(count: int, job: dict[str, Any], first_core: int = 0) -> Iterator[None]:
    """`recpod pod run --local`, with each worker on one core."""
    cores = ",".join(map(str, CORES[first_core : first_core + count]))
    command = ["taskset", "-c", cores, sys.executable, "-m", "recpod", "pod", "run"]
    command += [f"--local={count}", str(HERE / "scaling_worker.py"), json.dumps(job)]
    own = {"GLIBC_TUNABLES": KEEP_HEAP, "RECPOD_HOME": job["out"] + "home"}
    with subprocess.Popen(command, env=os.environ | own, stdout=sys.stderr) as launcher:
        try:
            yield
        except BaseException:
            launcher.terminate()
            raise
    if launcher.returncode:
        sys.exit("A worker failed.")


def results(count: int, job: dict[str, Any], part: str, folder: Path) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        with workers(count, job | {"part": part, "out": f"{out}/"}):
            pass
        return [json.loads(Path(out, str(rank)).read_text()) for rank in range(count)]


def rates(job: dict[str, Any], batch: str, rounds: int, folder: Path) -> dict[str, float]:
    """All sides stay loaded and take short turns, since the machine's speed drifts."""
    sides = {"one": (1, 1, 0), "other": (1, 1, 1), "two": (2, 2, 0), "fixed": (2, 1, 0)}
    pipes: dict[str, list[Any]] = {name: [] for name in sides}

    def turn(*names: str) -> list[float]:
        for asked, _ in (pair for name in names for pair in pipes[name]):
            print(file=asked, flush=True)
        return [min(float(replies.readline()) for _, replies in pipes[name]) for name in names]

    with contextlib.ExitStack() as held:
        for name, (count, times, core) in sides.items():
            out = f"{folder}/{job['model']}-{name}"
            for path in (f"{out}{rank}.{end}" for rank in range(count) for end in ("in", "out")):
                os.mkfifo(path)
            own = job | {"part": "rate", "out": out, batch: times * job[batch]}
            held.enter_context(workers(count, own, core))
            for rank in range(count):
                asked = held.enter_context(Path(f"{out}{rank}.in").open("w"))
                pipes[name].append((asked, held.enter_context(Path(f"{out}{rank}.out").open())))
            turn(name)
        found = []
        for _ in range(rounds):
            before, two, fixed, after = (turn(name)[0] for name in ("one", "two", "fixed", "other"))
            found.append([(before + after) / 2, two, fixed, 2 * min(turn("one", "other"))])
    ratios = (np.array(found)[:, 1:] / np.array(found)[:, :1]).T
    return {
        "one": median(each[0] for each in found),
        **dict(zip(("ratio", "fixed", "apart"), np.median(ratios, 1).tolist(), strict=True)),
        "quartiles": np.quantile(ratios[0], [0.25, 0.75]).round(2).tolist(),
    }


def all_rates(data: str, rounds: int, folder: Path) -> dict[str, Any]:
    targets = hstu.write_log(data, folder / "log.npz")
    events = {**hstu.SHAPE, **hstu.RECIPE, "log": f"{folder}/log.npz", "epochs": 100}
    events |= {
        "model": "hstu",
        "turn": 6,
        "batch_size": round(hstu.SHAPE["users"] * targets.mean()),
    }
    rows = dlrm.write_job(folder / "rows.npz", dlrm.TABLES, 1000) | {"model": "dlrm", "turn": 15}
    found = {
        "hstu": rates(events, "batch_size", rounds, folder),
        "dlrm": rates(rows, "batch", rounds, folder),
    }
    table = [["", "one worker, a second", "two", "quartiles", "at a fixed batch", "two jobs apart"]]
    for name, own in found.items():
        ratios = [f"{own[key]:.2f}" for key in ("ratio", "fixed", "apart")]
        table.append([name, f"{own['one']:,.0f}", ratios[0], own["quartiles"], *ratios[1:]])
    print_table(table)
    return found


def memory(folder: Path) -> dict[str, Any]:
    def measured(count: int, tables: list[int]) -> dict[str, int]:
        job = dlrm.write_job(folder / "memory.npz", tables, 12) | {"model": "dlrm"}
        found = results(count, job, "memory", folder)
        return {key: max(each[key] for each in found) for key in found[0]}

    table, found = [["processes", "tables, GB", "peak, GB", "peak above tiny tables, GB"]], {}
    for count in (1, 4):
        found[count] = own = measured(count, dlrm.TABLES)
        tiny = measured(count, [min(rows, 20_000) for rows in dlrm.TABLES])
        own["peak_above_tiny"] = own["peak_bytes"] - tiny["peak_bytes"] + tiny["table_bytes"]
        table.append([count, *(f"{each / 1e9:.2f}" for each in own.values())])
    shares = {key: found[4][key] / found[1][key] for key in found[1]}
    print_table([*table, ["share", *(f"{each:.1%}" for each in shares.values())]])
    return {"processes": found, "shares": shares}


def traffic(folder: Path) -> dict[str, Any]:
    table = [["4 workers", "distinct rows", "counted, kB", "planned for tables", "for dense"]]
    found = {}
    for name, scale, batch in [("", 1, 2048), ("a tenth of the rows", 10, 2048), ("", 1, 8192)]:
        tables = [max(rows // scale, 1) if rows > 10**6 else rows for rows in dlrm.TABLES]
        job = dlrm.write_job(folder / "bytes.npz", tables, 96) | {"model": "dlrm", "batch": batch}
        found[f"batch {batch} {name}".strip()] = results(4, job, "traffic", folder)[0]
    for name, own in found.items():
        sizes = (f"{own[key] / 1000:,.0f}" for key in ("counted", "tables", "dense"))
        table.append([name, f"{own['distinct']:,.0f}", *sizes])
    print_table(table)
    found["256 chips"] = paper = on_paper(256, 2048)
    print(f"On paper, each of 256 chips with 2,048 rows of a batch sends: {paper}")
    return found


def on_paper(devices: int, batch: int) -> dict[str, int]:
    """The planner's own arithmetic, for the tables above. No such job runs."""
    from recpod.embedding.banks.bank import Bank
    from recpod.embedding.banks.stack import Stack
    from recpod.embedding.optimizers import ROW_OPTIMIZERS
    from recpod.embedding.sharded import bytes_per_step, capacity_for
    from recpod.schema import TableShape

    random, width = np.random.default_rng(0), dlrm.SHAPE["width"]
    tables = [TableShape(str(at), rows, width) for at, rows in enumerate(dlrm.TABLES)]
    stack = Stack(0, width, 0.02, ROW_OPTIMIZERS["rowwise_adagrad"], 0)
    samples = [{t: np.unique(zipf(random, batch, t.rows)) for t in tables} for _ in range(8)]
    loads = {t.name: TableLoad(t.rows, stack.row_bytes, len(samples[0][t])) for t in tables}
    bank, routes = Bank(tables, stack, plan := make_plan(loads, devices)), []
    for sample in samples:
        rows = np.concatenate([ids + bank.first_row[t.name] for t, ids in sample.items()])
        homes, places = bank.locate(rows)
        routes.append(bank.route(homes[homes >= 0], places[homes >= 0], len(rows))[0])
    return {
        "distinct rows": round(sum(load.rows_per_step for load in loads.values())),
        "bytes for tables": bytes_per_step(bank, capacity_for(routes)),
        "table bytes on a chip": plan.device_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=EVENTS, help="a folder that holds ml-1m.txt")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    if len(CORES) < 2:
        sys.exit("This needs two cores.")
    with tempfile.TemporaryDirectory() as temporary:
        parts = {"memory": memory, "bytes": traffic, "kills": kills}
        parts["rates"] = lambda folder: all_rates(arguments.data, arguments.rounds, folder)
        found = {part: parts[part](Path(temporary)) for part in arguments.parts}
    print(json.dumps({"ratio": found.get("rates", {}).get("hstu", {}).get("ratio"), **found}))


if __name__ == "__main__":
    main()
