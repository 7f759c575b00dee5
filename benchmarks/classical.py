"""`itemknn`, `ease` and `als` on LightGCN's split of Gowalla, beside published scores and implicit.

It fails if a model's Recall@20 is more than 0.003 from its reference.
"""

import argparse
import json
import lzma
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from harness import find_data, run_side
from recpod.data.events.histories import Histories
from recpod.models.base import Interactions
from recpod.models.counting.fading import who_had_what
from recpod.models.registry import MODELS
from recpod.tasks.next_item.scoring.fitted import FittedScorer

K = 20
RECALL = f"recall@{K}"
TOLERANCE = 0.003
PUBLISHED = {"itemknn": 0.1570, "ease": 0.1765}
"""Recall@20 on the leaderboard of BARS (Zhu et al. 2022, arXiv:2205.09626)."""
SETTINGS: dict[str, dict[str, Any]] = {
    "itemknn": {"neighbours": 100, "centered": True},
    "als": {"width": 64, "passes": 15, "penalty": 30.0, "confidence": 10.0},
    "ease": {"penalty": 80.0, "max_items": sys.maxsize},
}


def read_lists(file: Path) -> list[np.ndarray]:
    """Each line has a user's number and then their items."""
    text = lzma.decompress(file.read_bytes()) if file.suffix == ".xz" else file.read_bytes()
    return [np.array(line.split()[1:], np.int32) for line in text.decode().splitlines()]


def interactions_of(lists: list[np.ndarray]) -> Interactions:
    items = np.concatenate(lists)
    return Interactions(items, None, np.cumsum([0, *map(len, lists)]), np.bincount(items))


def run_recpod(name: str, events: Interactions) -> tuple[np.ndarray, float]:
    """Each user's best items by the scorer that serves the model, and the fit's CPU seconds."""
    spec = MODELS[name]
    assert spec.fit
    config = spec.config(half_life_days=0, half_life_events=0, **SETTINGS[name])
    spec.fit(config, interactions_of([np.arange(3, dtype=np.int32)]))  # compiles the kernels
    started = time.process_time()
    weights = spec.fit(config, events)
    seconds = time.process_time() - started
    scorer = FittedScorer(name, spec.model(config, weights), events.counts, "exclude")
    histories = Histories.of(events.items, None, events.starts[:-1], events.starts[1:])
    return scorer.top(histories, K)[0], seconds


def run_implicit(python: str, events: Interactions) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as folder:
        job = {"matrix": f"{folder}/had.npz", "lists": f"{folder}/lists.npy", "k": K}
        scipy.sparse.save_npz(job["matrix"], who_had_what(events))
        result = run_side(python, "peers/implicit_als.py", job | SETTINGS["als"])
        return np.load(job["lists"]), result["seconds"]


def measure(
    name: str, lists: np.ndarray, seconds: float, wanted: list[np.ndarray]
) -> dict[str, float]:
    gains, recalls, ndcgs = 1 / np.log2(np.arange(K) + 2), [], []
    for listed, targets in zip(lists, wanted, strict=True):
        hits = np.isin(listed, targets)
        recalls.append(hits.sum() / len(targets))
        ndcgs.append(gains[hits].sum() / gains[: len(targets)].sum())
    recall, ndcg = float(np.mean(recalls)), float(np.mean(ndcgs))
    scores = f"Recall@{K} {recall:.4f}, NDCG@{K} {ndcg:.4f}"
    print(f"{name}: {scores}, fitted in {seconds:.1f} CPU seconds", flush=True)
    return {RECALL: recall, f"ndcg@{K}": ndcg, "cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds gowalla/train.txt and gowalla/test.txt")
    parser.add_argument("--peer-python", required=True, help="a Python that has implicit")
    parser.add_argument("--models", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    given = parser.parse_args()
    events = interactions_of(read_lists(find_data(given.data, "gowalla/train.txt*")))
    wanted = read_lists(find_data(given.data, "gowalla/test.txt*"))
    results, references = {}, dict(PUBLISHED)
    if "als" in given.models:
        results["implicit"] = measure("implicit", *run_implicit(given.peer_python, events), wanted)
        references["als"] = results["implicit"][RECALL]
    for name in given.models:
        results[name] = measure(name, *run_recpod(name, events), wanted)
        results[name]["difference"] = results[name][RECALL] - references[name]
    print(json.dumps(results))
    if missed := [name for name in given.models if abs(results[name]["difference"]) > TOLERANCE]:
        sys.exit(f"More than {TOLERANCE} from the reference: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
