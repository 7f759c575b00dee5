"""Ranking candidates over a cached history, against a whole pass for each."""

import argparse
import json
import tempfile
import time
from statistics import median

import numpy as np

import recpod
from harness import print_table
from recpod.hardware.allocator import keep_heap
from recpod.schema import RESERVED_ROWS
from recpod.tasks.actions.batches import ActionLog
from recpod.tasks.actions.scorer import ActionScorer, CandidateQuery

ITEMS, ROUNDS = 2000, 9


def trained(folder: str, events: int) -> ActionScorer:
    """The default model, briefly on made-up events, so that its scores differ."""
    random, count = np.random.default_rng(0), 100_000
    items = random.integers(0, ITEMS, count)
    log = {"user": np.arange(count) // 250, "item": items, "rating": (items + count) % 5 + 1}
    log["timestamp"] = 1_700_000_000 + random.integers(1, 1000, count).cumsum()
    options = {"actions": ["rating>=4", "rating=1"], "settings": {"model.max_length": events + 1}}
    recpod.train(log, folder, epochs=1, quiet=True, **options)
    return recpod.load(folder).scorer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--candidates", type=int, default=1000)
    events, count = vars(parser.parse_args()).values()
    keep_heap()
    with tempfile.TemporaryDirectory() as folder:
        scorer, random = trained(folder, events), np.random.default_rng(1)
        rows = RESERVED_ROWS + random.integers(0, ITEMS, events + count)
        actions = random.integers(0, 4, events + 1)
        seconds = 1_700_000_000 + random.integers(1, 1000, events + 1).cumsum()
        history = ActionLog(rows[:events], actions[:-1], seconds[:-1])
        request = CandidateQuery(history, True, seconds[-1], rows[events:])
        each = np.column_stack([np.tile(history.rows, (count, 1)), request.candidates])
        log = ActionLog(each.ravel(), np.tile(actions, count), np.tile(seconds, count))
        firsts = np.arange(count) * (events + 1)
        sides = {
            "a cached history": lambda: scorer.of_candidates(request),
            "a pass for each, in batches": lambda: scorer.of_events(
                log, firsts, firsts + events, True
            ),
        }
        cached, whole = (side() for side in sides.values())
        times = {name: [] for name in sides}
        for _ in range(ROUNDS):
            for name, side in sides.items():
                began = time.perf_counter()
                side()
                times[name].append(1000 * (time.perf_counter() - began))
    ours, theirs = map(median, times.values())
    print_table([["", "ms"], *([name, f"{median(own):.1f}"] for name, own in times.items())])
    difference = float(abs(cached - whole).max())
    print(f"Logits differ by at most {difference:.1g}, and span {np.ptp(whole):.2f}.")
    print(json.dumps({"ratio": theirs / ours, "largest_difference": difference}))


if __name__ == "__main__":
    main()
