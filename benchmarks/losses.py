"""Every model's seeded losses and scores, to show that a refactoring changes none of them.

python benchmarks/losses.py before.json            # records them
python benchmarks/losses.py before.json --check    # after the change, on the same machine
"""

import argparse
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import recpod

SMALL = {"model.blocks": 1, "model.width": 16, "model.max_length": 16, "data.split": "last"}


def event_log() -> pa.Table:
    random = np.random.default_rng(0)
    users = np.repeat(np.arange(120), random.integers(5, 40, 120))
    items = (users + random.zipf(1.5, len(users))) % 300
    ratings = random.integers(1, 6, len(users))
    seconds = 1_700_000_000 + random.integers(0, 10**7, len(users))
    return pa.table({"user": users, "item": items, "rating": ratings, "timestamp": seconds})


def labelled_rows() -> pa.Table:
    random, count = np.random.default_rng(0), 3000
    price, shop = random.lognormal(size=count), random.integers(0, 12, count)
    tags = [f"t{first}|t{second}" for first, second in random.integers(0, 8, (count, 2))]
    clicked = (random.logistic(size=count) < shop % 2 - np.log(price)).astype(int)
    return pa.table({"price": price, "shop_id": shop, "tags": tags, "clicked": clicked})


def train_all(folder: Path) -> dict[str, dict]:
    rated, rows = event_log(), labelled_rows()
    events = rated.drop_columns("rating")
    items = pa.table({"item": np.arange(320), "genre": [f"g{n % 7}" for n in range(320)]})
    earlier = events.filter(events["timestamp"].to_numpy() < 1_708_000_000)
    runs = {
        name: (events, {"model": name, "settings": SMALL})
        for name in ("hstu", "sasrec", "bert4rec", "mamba4rec")
    }
    runs |= {
        "popularity": (events, {"model": "popularity", "split": "last"}),
        "hstu-rank": (rated, {"actions": ["rating>=4", "rating=1"], "settings": SMALL}),
        "dlrm": (rows, {"model": "dlrm"}),
        "dcnv2": (rows, {"model": "dcnv2"}),
        "items": (earlier, {"items": items, "seen": "exclude", "refit": True, "settings": SMALL}),
        "warm items": (events, {"items": items, "warm_start": folder / "items"}),
        "warm dlrm": (pa.concat_tables([rows, rows]), {"warm_start": folder / "dlrm"}),
    }
    results = {}
    for name, (data, arguments) in runs.items():
        metrics = recpod.train(data, folder / name, epochs=2, quiet=True, **arguments)
        scores = {part: metrics[part] for part in ("validation", "test", "baselines", "protocol")}
        results[name] = scores | learned(folder / name)
    return results


def learned(run: Path) -> dict:
    """The losses in a run's last checkpoint, and a checksum of its exported weights."""
    files = [run / "bundle/dense.safetensors", *sorted(run.glob("bundle/tables/*/*"))]
    checksum = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    checkpoints = sorted(run.glob("checkpoints/*/checkpoint.json"))
    losses = json.loads(checkpoints[-1].read_text())["record"]["losses"] if checkpoints else []
    return {"losses": [total / steps for _, total, steps in losses], "weights": checksum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = train_all(Path(folder))
    if not arguments.check:
        arguments.file.write_text(json.dumps(results, indent=1))
        return
    recorded = json.loads(arguments.file.read_text())
    changed = [
        f"{name}: {part} was {value}, and is {results[name][part]}"
        for name, parts in recorded.items()
        for part, value in parts.items()
        if results[name][part] != value
    ]
    print("\n".join(changed) or f"All {len(recorded)} runs are the same, bit for bit.")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
