"""A warm start against a full retrain, on a log with times. docs/benchmarks.md has the method."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import recpod
from harness import AS_IN_PAPERS, print_table
from recpod.data.dataset import load_dataset
from recpod.evaluation.evaluate import sample
from recpod.evaluation.metrics.ranks import rank_differences, rank_metrics
from recpod.io.cells.times import isoformat
from recpod.io.settings import DataConfig
from recpod.tasks.next_item.evaluation.evaluator import Cases

CASES, METRIC = 10_000, "ndcg@10"


def train(data: str, out: Path, until: int, *flags: object) -> float:
    """The seconds of the whole command."""
    command = [sys.executable, "-m", "recpod", "train", data, "--out", out, "--split=last", *flags]
    command += ["--set=data.ties=shuffle", f"--set=data.until={isoformat(until)}"]
    command += [f"--set=data.{name}={value}" for name, value in AS_IN_PAPERS.items()]
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
    return time.perf_counter() - began


def measure(data: str, folder: Path, period: float) -> dict:
    log = load_dataset(data, DataConfig(ties="shuffle", **AS_IN_PAPERS), "events").content
    if log.times is None:
        sys.exit(f"{data} has no times.")
    first, second = np.quantile(log.times, [1 - 2 * period, 1 - period], method="lower")
    seconds = {"old": train(data, folder / "old", first)}
    seconds["full"] = train(data, folder / "full", second)
    seconds["warm"] = train(data, folder / "warm", second, "--warm-start", folder / "old")
    later, ranks, found = sample(np.flatnonzero(log.times >= second), CASES), {}, {}
    for name, own in seconds.items():
        model = recpod.load(folder / name)
        cases = Cases.of(log, later, model.catalogue)
        ranks[name] = cases.ranks(model.scorer)
        found[name] = {
            "seconds": own,
            METRIC: rank_metrics(ranks[name], cases.users)[METRIC].value,
            "gain": rank_differences(ranks[name], ranks["old"], cases.users)[METRIC],
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--period", type=float, default=0.05, help="its share of the events")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = measure(arguments.data, Path(folder), arguments.period)
    gain = "{:+.4f} [{:+.4f}, {:+.4f}]"
    rows = [
        [name, f"{own['seconds']:.0f}", f"{own[METRIC]:.4f}", gain.format(*own["gain"])]
        for name, own in found.items()
    ]
    print_table([["", "seconds", f"{METRIC} in the period after", "less the old model's"], *rows])
    print(json.dumps({"ratio": found["warm"]["seconds"] / found["full"]["seconds"], **found}))


if __name__ == "__main__":
    main()
