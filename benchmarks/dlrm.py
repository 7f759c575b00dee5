"""DLRM's training rate against TorchRec's. docs/benchmarks.md has the method."""

import argparse
import json
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from harness import print_table, run_side
from recpod.io.synthetic import zipf

# The distinct values of each categorical column in the Criteo Kaggle log.
TABLES = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
TABLES += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
NUMBERS = 13
SHAPE = {"width": 16, "bottom": [512, 256, 64], "top": [512, 256], "batch": 2048}
RECIPE = {"learning_rate": 0.01, "table_learning_rate": 0.02, "warmup": 20, "steps": 200}


def write_job(path: Path, tables: list[int], batches: int = 220) -> dict:
    """Enough rows that no batch comes twice."""
    random, count = np.random.default_rng(0), SHAPE["batch"] * batches
    ids = np.stack([zipf(random, count, size).astype(np.int32) for size in tables], 1)
    dense = random.standard_normal((count, NUMBERS), np.float32)
    labels = (random.logistic(size=count) < dense[:, 0] - 1).astype(np.float32)
    np.savez(path, ids=ids, dense=dense, labels=labels)
    return {**SHAPE, **RECIPE, "rows": str(path), "tables": tables}


def flops_per_row() -> int:
    """The matrix products that a step needs, forward and backward."""
    width, pairs = SHAPE["width"], len(TABLES) * (len(TABLES) + 1) // 2
    layers = [
        *pairwise([NUMBERS, *SHAPE["bottom"], width]),
        *pairwise([width + pairs, *SHAPE["top"], 1]),
    ]
    return 6 * (sum(a * b for a, b in layers) + pairs * width)


def compare(peer_python: str, count: int, steps: int) -> dict:
    """Prints the table of `count` rounds, and returns the figures."""
    with tempfile.TemporaryDirectory() as folder:

        def job(name: str, tables: list[int]) -> dict:
            written = write_job(Path(folder, name), tables, RECIPE["warmup"] + steps)
            return written | {"steps": steps}

        full = job("full.npz", TABLES)
        tenth = job("tenth.npz", [max(rows // 10, 1) for rows in TABLES])
        sides = {
            "recpod": (sys.executable, "recpod_dlrm.py", full),
            "peer": (peer_python, "peers/torchrec_dlrm.py", full),
            "recpod_small": (sys.executable, "recpod_dlrm.py", tenth),
        }
        # The sides take turns, so that a slow spell of the machine falls on all of them.
        rounds = [{name: run_side(*side) for name, side in sides.items()} for _ in range(count)]

    peak = max(each["recpod"]["peak_flops"] for each in rounds)
    rates = {name: median(each[name]["rate"] for each in rounds) for name in sides}
    memory = {name: max(each[name]["peak_bytes"] for each in rounds) for name in sides}
    rows = [["", "table rows", "threads", "rows/s", "ms a step", "share of peak", "peak memory"]]
    for name, rate in rates.items():
        side, size = rounds[0][name], f"{sum(sides[name][2]['tables']) / 1e6:.1f}M"
        figures = [
            f"{rate:,.0f}",
            f"{1000 * SHAPE['batch'] / rate:.1f}",
            f"{rate * flops_per_row() / peak:.0%}",
        ]
        rows.append(
            [side["version"], size, side["threads"], *figures, f"{memory[name] / 1e9:.2f} GB"]
        )
    print_table(rows)
    table_bytes = rounds[0]["recpod"]["table_bytes"]
    print(
        f"Medians of {count} rounds; matrix products peak at {peak / 1e9:.0f} GFLOP/s; "
        f"the full tables and their optimizer state are {table_bytes / 1e9:.2f} GB."
    )
    return {
        "ratio": rates["recpod"] / rates["peer"],
        "ratio_by_round": [each["recpod"]["rate"] / each["peer"]["rate"] for each in rounds],
        "slowdown_with_ten_times_the_rows": rates["recpod_small"] / rates["recpod"] - 1,
        "peak_bytes": memory["recpod"],
        "table_bytes": table_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(json.dumps(compare(arguments.peer_python, arguments.rounds, RECIPE["steps"])))


if __name__ == "__main__":
    main()
