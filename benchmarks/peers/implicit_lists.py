"""implicit's ALS and BM25 on a log of `next_days.py`: the lists of the one that validates best."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender

sys.path.insert(0, str(Path(__file__).parents[1]))
from next_days_scoring import FOREVER, HORIZON_DAYS, CutOff, tuned_lists


def als(counts: scipy.sparse.csr_matrix, rows: np.ndarray, penalty: float) -> np.ndarray:
    model = AlternatingLeastSquares(64, penalty, alpha=10, iterations=10, random_state=0)
    model.fit(counts, show_progress=False)
    return model.user_factors[rows] @ model.item_factors.T


def bm25(counts: scipy.sparse.csr_matrix, rows: np.ndarray) -> np.ndarray:
    model = BM25Recommender(K=100)
    model.fit(counts.astype(np.float64), show_progress=False)
    return (counts[rows] @ model.similarity).toarray()


MODELS: list[Callable[..., np.ndarray]] = [partial(als, penalty=3), partial(als, penalty=30), bm25]


def scores(cut_off: CutOff, model: int, half_life: float) -> np.ndarray:
    return MODELS[model](cut_off.faded_counts(half_life).log1p(), cut_off.rows)


def main(job: dict) -> dict:
    log, started = pd.read_parquet(job["log"]), time.perf_counter()
    test, validation = CutOff(log, job["days_back"]), CutOff(log, job["days_back"] + HORIZON_DAYS)
    grid = [(model, days) for model in range(len(MODELS)) for days in (3, 14, 90, FOREVER)]
    Path(job["lists"]).write_text(json.dumps(tuned_lists(scores, grid, test, validation)))
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    threadpoolctl.threadpool_limits(1, "blas")  # as implicit advises
    print(json.dumps(main(json.loads(sys.argv[1]))))
