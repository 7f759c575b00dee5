"""Hit rate, recall, NDCG and reciprocal rank, from each target's rank among all items."""

import numpy as np

from recpod.evaluation.metrics.estimate import Estimate

MISS = 0
"""The rank of a target that cannot be recommended at all. Real ranks start at 1."""

CUTOFF = 10
_SET_CUTOFFS = (CUTOFF, 20)
SET_SIZE = "user_targets"
"""The column of a run's cases that shows them to be scored as each user's set."""


def rank_metrics(ranks: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    return {name: Estimate.of_mean(gains, users, top=1.0) for name, gains in _gains(ranks).items()}


def rank_differences(ranks: np.ndarray, base: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    """By how much each metric is higher than for `base`, another model's ranks of the targets."""
    gains, base_gains = _gains(ranks), _gains(base)
    return {
        name: Estimate.of_mean(gains[name] - base_gains[name], users, 1.0, -1.0) for name in gains
    }


def set_metrics(ranks: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    """Recall and NDCG of one list for each user against all of their targets, averaged over users.

    They are those of LightGCN (He et al. 2020) and of most splits that have no times.
    """
    gains = set_gains(ranks, users)
    return {name: Estimate.of_mean(values, top=1.0) for name, values in gains.items()}


def set_differences(ranks: np.ndarray, base: np.ndarray, users: np.ndarray) -> dict[str, Estimate]:
    gains, base_gains = set_gains(ranks, users), set_gains(base, users)
    return {
        name: Estimate.of_mean(gains[name] - base_gains[name], None, 1.0, -1.0) for name in gains
    }


def set_gains(ranks: np.ndarray, users: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric for each user. Targets that tie share a rank, and fill the places up to it."""
    order = np.lexsort((ranks, users))
    ranks, cases = ranks[order], np.arange(len(ranks))
    _, users, sizes = np.unique(users[order], return_inverse=True, return_counts=True)
    begins_tie = np.append(True, (np.diff(users) != 0) | (np.diff(ranks) != 0))
    tied_before = cases - np.maximum.accumulate(cases * begins_tie)
    places = np.where(ranks == MISS, np.inf, np.maximum(ranks - tied_before, 1))
    gains = {}
    for cutoff in _SET_CUTOFFS:
        hits = places <= cutoff
        best = np.cumsum(1 / np.log2(np.arange(cutoff) + 2))[np.minimum(sizes, cutoff) - 1]
        gains[f"recall@{cutoff}"] = np.bincount(users, hits) / sizes
        gains[f"ndcg@{cutoff}"] = np.bincount(users, hits / np.log2(places + 1)) / best
    return gains


def _gains(ranks: np.ndarray) -> dict[str, np.ndarray]:
    position = np.where(ranks == MISS, np.inf, ranks)
    hit = position <= CUTOFF
    return {
        f"hr@{CUTOFF}": hit.astype(np.float64),
        f"ndcg@{CUTOFF}": hit / np.log2(position + 1),
        "mrr": 1 / position,
    }
