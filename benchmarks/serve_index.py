"""The best 10 of a large catalogue, by the index and by exact search, one history at a time."""

import json
import sys
import time
from pathlib import Path
from statistics import median

from recpod.serving.runtime import process_setup

process_setup.tune_process()


def main() -> None:
    import numpy as np

    import recpod
    from recpod.bundle import heldout

    run, version = map(Path, sys.argv[1:])
    exact, indexed = recpod.load(run), recpod.load(version)
    facts, histories = indexed.bundle.manifest["index"], exact.histories_of(heldout.read(run))
    items = exact.scorer.model.encode_items(exact.scorer.vectors[:])
    vectors, biases = np.asarray(items.as_candidate), np.asarray(items.bias)

    def by_numpy(one: object, k: int) -> np.ndarray:
        """Without the seen rule, which only makes it faster."""
        scores = vectors @ exact.scorer.states(one)[0] + biases
        return np.argpartition(scores, -k)[-k:]

    sides = {"index": indexed.scorer.top, "exact": exact.scorer.top, "NumPy": by_numpy}
    seconds, shared = {name: [] for name in sides}, []
    for first in range(max(len(histories) - 200, 0), len(histories), 20):  # none chose the effort
        found = {name: [] for name in sides}
        for name, side in sides.items():
            for at in range(first, min(first + 20, len(histories))):
                began = time.perf_counter()
                found[name].append(side(histories[at : at + 1], 10)[0])
                seconds[name].append(time.perf_counter() - began)
        shared += [
            np.isin(*pair).mean() for pair in zip(found["exact"], found["index"], strict=True)
        ]
    times = {f"{name} ms": 1000 * median(own) for name, own in seconds.items()}
    ratio = min(times["exact ms"], times["NumPy ms"]) / times["index ms"]
    effort = {name: facts[name] for name in ("probes", "lists", "compared")}
    recalls = {"recall": float(np.mean(shared)), "recall at export": facts["recall"]}
    print(json.dumps({"items": len(biases), **effort, **recalls, **times, "ratio": ratio}))


if __name__ == "__main__":
    main()
