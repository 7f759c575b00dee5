"""LightGBM's LambdaRank over simple signals, with no deep model and no tuning.

It learns from the three horizons before a cut-off, and writes each user's list as JSON.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
from next_days_scoring import FOREVER, HORIZON_DAYS, CutOff, to_unit_peak

CANDIDATES_A_SOURCE, TRAINING_HORIZONS, TREES = 50, 3, 200
SETTINGS = {
    "objective": "lambdarank",
    "learning_rate": 0.03,
    "num_leaves": 15,
    "min_data_in_leaf": 100,
    "verbosity": -1,
}


class Candidates(NamedTuple):
    """An entry for each pair of a user and an item that is worth ranking, in the users' order."""

    rows: np.ndarray
    columns: np.ndarray
    signals: np.ndarray
    is_chosen: np.ndarray
    seconds: float
    """What it took to make them."""


def make_candidates(log: pd.DataFrame, days_back: int) -> Candidates:
    started, cut_off = time.perf_counter(), CutOff(log, days_back)
    trends = {days: to_unit_peak(cut_off.trend(days)) for days in (1, 3, 7, 30, FOREVER)}
    counts = {days: cut_off.user_counts(days) for days in (7, 30, 90, FOREVER)}
    eases = [cut_off.ease(500, FOREVER), cut_off.ease(500, 30)]

    is_candidate = np.zeros((len(cut_off.users), len(cut_off.items)), bool)
    every_row = np.arange(len(cut_off.users))[:, None]
    for source in (trends[3], trends[30], counts[30], counts[FOREVER], *eases):
        scores = cut_off.eligible(source + 1e-6 * trends[7])  # ties go to the week's trend
        best = np.argpartition(-scores, CANDIDATES_A_SOURCE, axis=1)[:, :CANDIDATES_A_SOURCE]
        is_candidate[every_row, best] = True
    rows, columns = is_candidate.nonzero()

    growths = [recent / (older + 1e-4) for recent, older in itertools.pairwise(trends.values())]
    of_pairs = [*counts.values(), *eases]
    signals = [signal[0, columns] for signal in (*trends.values(), *growths)]
    signals += [count.sum(axis=1)[rows] for count in counts.values()]
    signals += [signal[rows, columns] for signal in of_pairs]
    signals += [to_unit_peak(signal)[rows, columns] for signal in of_pairs]

    is_chosen = np.zeros_like(is_candidate)
    for row, user in enumerate(cut_off.users):
        known = cut_off.items.get_indexer(list(cut_off.chosen[user]))
        is_chosen[row, known[known >= 0]] = True
    seconds = time.perf_counter() - started
    return Candidates(rows, columns, np.column_stack(signals), is_chosen[rows, columns], seconds)


def cached_candidates(log: pd.DataFrame, days_back: int, cache: Path) -> Candidates:
    """Neighbouring cut-offs learn from the same horizons."""
    file = cache / f"candidates-{days_back}.npz"
    if not file.exists():
        np.savez(file, **make_candidates(log, days_back)._asdict())
    with np.load(file) as arrays:
        return Candidates(**arrays)


def main() -> None:
    job = json.loads(sys.argv[1])
    log, days_back = pd.read_parquet(job["log"]), job["days_back"]
    asked, *earlier = (
        cached_candidates(log, days_back + step * HORIZON_DAYS, Path(job["cache"]))
        for step in range(TRAINING_HORIZONS + 1)
    )
    started = time.perf_counter()
    examples = lightgbm.Dataset(
        np.concatenate([part.signals for part in earlier]),
        label=np.concatenate([part.is_chosen for part in earlier]),
        group=np.concatenate([np.bincount(part.rows) for part in earlier]),
    )
    ranker = lightgbm.train(SETTINGS, examples, num_boost_round=TREES)
    cut_off = CutOff(log, days_back)
    scores = np.full((len(cut_off.users), len(cut_off.items)), -np.inf, np.float32)
    scores[asked.rows, asked.columns] = ranker.predict(asked.signals)
    Path(job["lists"]).write_text(json.dumps(cut_off.best_lists(scores)))
    seconds = time.perf_counter() - started + sum(float(part.seconds) for part in (asked, *earlier))
    print(json.dumps({"seconds": seconds, "version": f"lightgbm {lightgbm.__version__}"}))


if __name__ == "__main__":
    main()
