"""CPU time and peak memory of whole commands, at one size and at ten times that size.

With PYTHONPATH set to another checkout's `src`, it measures that code.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from harness import print_table

ROWS, ITEMS, OTHER_USERS = 1000, 2000, 200
SMALL = "--epochs 1 --set model.max_length=32 --set model.blocks=1"
"""A small sequence model, so that its arithmetic does not hide the rest."""


class Case(NamedTuple):
    size: int
    write: Callable[[Path, int], None]
    commands: dict[str, str]
    """By name. They run in this order, in the folder that `write` filled."""


def write_log(folder: Path, events: int, users: int = 1, items: int = ITEMS) -> None:
    """So many events of `users`, among 20 each of others. `earlier.csv` is its first half."""
    random = np.random.default_rng(0)
    user = np.append(np.arange(events) % users, users + np.arange(OTHER_USERS).repeat(20))
    columns = {
        "user": 1000 + random.permutation(user),  # a busy user 0 would be taken for a placeholder
        "item": (items * random.random(len(user)) ** 3).astype(int),
        "time": 1_700_000_000 + 60 * np.arange(len(user)),
        "rating": random.integers(1, 6, len(user)),
    }
    pyarrow.csv.write_csv(log := pa.table(columns), folder / "data.csv")
    pyarrow.csv.write_csv(log.slice(0, len(log) // 2), folder / "earlier.csv")


def write_rows(folder: Path, count: int, cells: Callable[[np.ndarray], object]) -> None:
    """`count` columns, whose `cells` are made from numbers. The first three give the label."""
    numbers = np.random.default_rng(0).normal(size=(count, ROWS)).round(3)
    columns = {f"x{at}": cells(column) for at, column in enumerate(numbers)}
    labels = (numbers[:3].sum(0) > 0).astype(int)
    pyarrow.csv.write_csv(pa.table({"label": labels, **columns}), folder / "data.csv")


def categories(numbers: np.ndarray) -> list[str]:
    return [f"v{int(3 * number)}" for number in numbers]


def bags(numbers: np.ndarray, length: int) -> list[str]:
    return ["|".join(f"v{int(99 * number) + at}" for at in range(length)) for number in numbers]


def write_attributes(folder: Path, count: int) -> None:
    write_log(folder, 20_000, users=1000)
    numbers = np.random.default_rng(0).normal(size=(count, ITEMS)).round(3)
    columns = {f"x{at}": categories(own) if at % 2 else own for at, own in enumerate(numbers)}
    pyarrow.csv.write_csv(pa.table({"item": np.arange(ITEMS), **columns}), folder / "items.csv")


TRAIN = {"train": "train data.csv --epochs 1 --out run"}
BY_TIME = {
    "popularity": "train data.csv --split time --model popularity --out counted",
    "hstu": f"train data.csv --split time {SMALL} --out run",
}
WIDE = TRAIN | {
    "predict": "predict run data.csv --out predicted.csv",
    "warm start": "train data.csv --epochs 1 --warm-start run --out warm",
    "prepare": "prepare data.csv --out prepared",
}
CASES = {
    "history": Case(
        30_000,
        write_log,
        BY_TIME
        | {
            "evaluate": "evaluate run data.csv",
            "recommend": "recommend run --all --out lists.csv",
            "split last": f"train earlier.csv --split last {SMALL} --out earlier",
            "warm start": "train data.csv --split time --epochs 1 --warm-start earlier --out warm",
            "hstu-rank": f"train data.csv --split time --action rating>=4 {SMALL} --out ranked",
            "prepare": "prepare data.csv --out prepared",
        },
    ),
    "many-users": Case(30_000, lambda folder, size: write_log(folder, size, size // 100), BY_TIME),
    "numeric": Case(150, lambda folder, size: write_rows(folder, size, np.asarray), WIDE),
    "categorical": Case(150, lambda folder, size: write_rows(folder, size, categories), TRAIN),
    "most-columns": Case(999, lambda folder, size: write_rows(folder, size, np.asarray), TRAIN),
    "bag-columns": Case(
        50, lambda folder, size: write_rows(folder, size, lambda x: bags(x, 3)), TRAIN
    ),
    "bag-length": Case(
        100, lambda folder, size: write_rows(folder, 3, lambda x: bags(x, size)), TRAIN
    ),
    "attributes": Case(
        150, write_attributes, {"train": f"train data.csv --items items.csv {SMALL} --out run"}
    ),
}


def measure(command: str, folder: Path, most_bytes: float, most_seconds: float) -> str:
    """A table's cell. The command is killed once it passes either limit."""
    with (folder / "log").open("w+") as log:
        words = [sys.executable, "-m", "recpod", *command.split()]
        process, over = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log), ""
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
            if int(fields[21]) * os.sysconf("SC_PAGE_SIZE") > most_bytes:
                over = f"over {most_bytes / 1e9:g} GB"
            if (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") > most_seconds:
                over = f"over {most_seconds:g} s"
            if over:
                os.kill(process.pid, 9)
            time.sleep(0.05)
        process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
        if process.returncode and not over:
            log.seek(0)
            print(log.read()[-1000:], file=sys.stderr)
            return f"exit {process.returncode}"
    return over or f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--only", action="append", help="a command's name; repeatable")
    parser.add_argument("--gb", type=float, default=6, help="the cap on a command's memory")
    parser.add_argument("--seconds", type=float, default=300, help="the cap on its CPU time")
    given = parser.parse_args()
    table = [["case", "size", "command", "at that size", "at ten times that"]]
    for name in given.cases:
        size, write, commands = CASES[name]
        rows = {c: [name, size, c] for c in commands if not given.only or c in given.only}
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), size * scale)
                for command, row in rows.items():
                    row.append(
                        measure(commands[command], Path(folder), given.gb * 1e9, given.seconds)
                    )
                    print(*row, sep="  ", file=sys.stderr, flush=True)
        table += rows.values()
    print_table(table)
    if any(str(cell).startswith("exit") for row in table for cell in row):
        sys.exit("A command failed.")


if __name__ == "__main__":
    main()
