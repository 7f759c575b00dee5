"""HSTU's training rate against RecTools'. docs/benchmarks.md has the method."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import harmonic_mean

import numpy as np

from harness import fastest, find_data, print_table, run_side
from recpod.data.dataset import load_dataset
from recpod.io import synthetic
from recpod.io.settings import DataConfig

SHAPE = {"blocks": 2, "heads": 1, "width": 50, "length": 200, "users": 128, "negatives": 128}
RECIPE = {"dropout": 0.2, "temperature": 0.05, "learning_rate": 3e-3, "warmup": 3}
LOSSES = [{"loss": "softmax"}, {"loss": "sampled_softmax"}]
TRIAL_STEPS = 13


def write_log(data: str, path: Path) -> np.ndarray:
    """Save the log for both sides, and return each user's number of training targets."""
    log = load_dataset(find_data(data, "ml-1m.txt*"), DataConfig(), "events").content
    lengths = np.diff(log.starts)
    times = log.seconds_at(slice(None))
    if times is None:
        times = synthetic.timestamps(np.random.default_rng(0), lengths)
    # RecTools trains on each user's latest window only, so both sides get just that.
    kept = np.minimum(lengths, SHAPE["length"] + 3) * (lengths >= 4)
    keep = log.starts[1:][log.users] - np.arange(len(log.items)) <= kept[log.users]
    np.savez(path, user=log.users[keep], item=log.items[keep], time=times[keep])
    return kept[kept > 0] - 3


def write_job(data: str, path: Path) -> dict:
    targets = write_log(data, path)
    return {
        **SHAPE,
        **RECIPE,
        "log": str(path),
        "targets": int(targets.sum()),
        "batch_size": round(SHAPE["users"] * targets.mean()),
        "flops_per_target": flops_per_target(targets),
    }


def flops_per_target(targets: np.ndarray) -> float:
    """The matrix products that a sampled-softmax step needs, forward and backward."""
    keys = (targets * (targets + 1) / 2).sum() / targets.sum()
    block = 5 * SHAPE["width"] + 2 * keys
    return 6 * SHAPE["width"] * (SHAPE["blocks"] * block + SHAPE["negatives"] + 1)


def compare(data: str, peer_python: str, epochs: int) -> dict:
    """Prints the table, and returns the figures."""
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(data, Path(folder, "log.npz")) | {"epochs": epochs}
        peer = peer_python, "peers/rectools_hstu.py"
        best = fastest(*peer, job | {"steps": TRIAL_STEPS}, LOSSES)
        before = run_side(sys.executable, "recpod_hstu.py", job)
        theirs = run_side(*peer, job | best)
        after = run_side(sys.executable, "recpod_hstu.py", job)

    ours = after | {"rate": harmonic_mean([before["rate"], after["rate"]])}
    peak, flops = max(before["peak_flops"], after["peak_flops"]), job["flops_per_target"]
    rows = [["", "threads", "targets/s", "ms a step", "share of peak", "validation NDCG@10"]]
    their_name = ", ".join([theirs["version"], *best.values()])
    for name, side in ((ours["version"], ours), (their_name, theirs)):
        rate, milliseconds = side["rate"], 1000 * job["batch_size"] / side["rate"]
        step = f"{milliseconds:.0f}"
        figures = [f"{rate:,.0f}", step, f"{rate * flops / peak:.1%}", f"{side['ndcg@10']:.4f}"]
        rows.append([name, side["threads"], *figures])
    print_table(rows)
    print(
        f"{job['batch_size']:,} targets a step; NDCG after {epochs} epochs; "
        f"matrix products peak at {peak / 1e9:.0f} GFLOP/s."
    )
    return {"ratio": ours["rate"] / theirs["rate"], "recpod": ours, "peer": theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds ml-1m.txt, or any event log")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    print(json.dumps(compare(arguments.data, arguments.peer_python, arguments.epochs)))


if __name__ == "__main__":
    main()
