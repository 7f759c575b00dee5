"""Hit rate, NDCG and reciprocal rank, from each target's rank among all items."""

import numpy as np

from recpod.evaluation.metrics.estimate import Estimate

MISS = 0
"""The rank of a target that cannot be recommended at all. Real ranks start at 1."""

CUTOFF = 10


def rank_metrics(ranks: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    return {name: Estimate.of_mean(gains, users, top=1.0) for name, gains in _gains(ranks).items()}


def rank_differences(ranks: np.ndarray, base: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    """By how much each metric is higher than for `base`, another model's ranks of the targets."""
    gains, base_gains = _gains(ranks), _gains(base)
    return {
        name: Estimate.of_mean(gains[name] - base_gains[name], users, 1.0, -1.0) for name in gains
    }


def _gains(ranks: np.ndarray) -> dict[str, np.ndarray]:
    position = np.where(ranks == MISS, np.inf, ranks)
    hit = position <= CUTOFF
    return {
        f"hr@{CUTOFF}": hit.astype(np.float64),
        f"ndcg@{CUTOFF}": hit / np.log2(position + 1),
        "mrr": 1 / position,
    }
