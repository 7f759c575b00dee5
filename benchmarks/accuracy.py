"""The defaults beside counting baselines, and RecTools' SASRec: in the same time, or converged.

docs/benchmarks.md has the method.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from curves import plot
from harness import AS_IN_PAPERS, find_data, print_table, run_side, train_command
from recpod.data.dataset import load_dataset
from recpod.data.split import split_events
from recpod.evaluation.evaluate import sample
from recpod.io.settings import DataConfig

LOGS = {
    "ml-1m": ("ml-1m.txt*", ["last"], {}),
    "beauty": ("beauty.txt*", ["last"], {}),
    "ml-latest-small": ("ratings.csv", ["last", "time"], {}),
    "movietweetings": ("ratings.dat*", ["last", "time"], {}),
    "online-retail": ("online_retail.csv*", ["last", "time"], {"ties": "shuffle"}),
}
PEER = {"users": 32, "learning_rate": 3e-3}
TRAINING_PART_ONLY = "--set=train.signals=false", "--set=train.refit=false"
"""The peer is shown no other events."""


def peer_job(data: Path, settings: dict, seen: str, file: Path) -> dict:
    config = DataConfig(**settings)
    log = load_dataset(data, config, "events").content
    split = split_events(log, config)
    parts = {"train": split.train, "validation": sample(split.validation, 6040), "test": split.test}
    np.savez(file, item=log.items, starts=log.starts, **parts)
    # It pays for padding, so its window is as short as holds nine histories in ten.
    length = int(np.clip(np.quantile(np.diff(log.starts), 0.9), 10, 200))
    loss = "softmax" if len(log.item_ids) < 5000 else "sampled_softmax"  # whichever is faster
    return {**PEER, "loss": loss, "log": str(file), "length": length, "seen": seen, "test": True}


def compare(data: Path, settings: dict, peer_python: str, converge: bool) -> dict:
    settings = AS_IN_PAPERS | settings
    with tempfile.TemporaryDirectory() as folder:
        flags = (f"--set=data.{name}={value}" for name, value in settings.items())
        ours = train_command(data, *flags, *TRAINING_PART_ONLY)
        job = peer_job(data, settings, ours["protocol"]["seen"], Path(folder, "log.npz"))
        job |= {"seconds": None if converge else ours["wall"]}
        theirs = run_side(peer_python, "peers/rectools_sasrec.py", job)
    scores = {"recpod": ours["test"], **ours["baselines"], "rectools": theirs}
    return {
        "seconds": ours["wall"],
        "rectools_epochs": theirs["epochs"],
        "ndcg@10": {name: own["ndcg@10"] for name, own in scores.items()},
        "interval": ours["intervals"]["test"]["ndcg@10"],
        "curves": {"recpod, defaults": ours["curve"], "RecTools' SASRec": theirs["curve"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds the logs")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plot", type=Path, help="an SVG file, for the curves of the first log")
    mode.add_argument("--converge", action="store_true", help="let RecTools go on while it gains")
    parser.add_argument("--splits", nargs="+", choices=["last", "time"], default=["last", "time"])
    arguments, results = parser.parse_args(), {}
    for name in arguments.logs:
        pattern, splits, settings = LOGS[name]
        for split in filter(arguments.splits.__contains__, splits):
            data, own = find_data(arguments.data, pattern), settings | {"split": split}
            results[f"{name}, {split}"] = compare(
                data, own, arguments.peer_python, arguments.converge
            )
    names = ["recpod", "rectools", "markov", "popularity", "most_frequent"]
    rows = [["test NDCG@10", "seconds", *names]]
    for case, own in results.items():
        scores = (f"{own['ndcg@10'][n]:.4f}" if n in own["ndcg@10"] else "" for n in names)
        rows.append([case, f"{own['seconds']:.0f}", *scores])
    print_table(rows)
    if arguments.plot:
        arguments.plot.write_text(plot(next(iter(results.values()))["curves"]))
    ratio = min(own["ndcg@10"]["recpod"] / own["ndcg@10"]["rectools"] for own in results.values())
    print(json.dumps({"ratio": ratio, "logs": results}))


if __name__ == "__main__":
    main()
