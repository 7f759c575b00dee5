"""Exact AUC and log loss."""

import numpy as np

from recpod.evaluation.metrics.estimate import Estimate


def click_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, Estimate]:
    """`labels` must hold both 0 and 1."""
    losses, positives, negatives = _by_row(logits, labels)
    return _estimates(losses, positives, negatives, bottom=0.0)


def click_differences(
    logits: np.ndarray, base: np.ndarray, labels: np.ndarray
) -> dict[str, Estimate]:
    """By how much each metric is higher than for `base`, another model's logits for the rows."""
    losses, positives, negatives = map(np.subtract, _by_row(logits, labels), _by_row(base, labels))
    return _estimates(losses, positives, negatives, bottom=-np.inf)


def user_auc(logits: np.ndarray, labels: np.ndarray, users: np.ndarray) -> Estimate | None:
    """Each user's own AUC, weighted by their rows. None if no user has both labels."""
    _, owners = np.unique(users, return_inverse=True)
    _, levels = np.unique(logits, return_inverse=True)
    _, ties, sizes = np.unique(
        owners * len(logits) + levels, return_inverse=True, return_counts=True
    )
    rows, positives = np.bincount(owners), np.bincount(owners, labels)
    ranks = (sizes.cumsum() - (sizes - 1) / 2)[ties] - (rows.cumsum() - rows)[owners]
    wins = np.bincount(owners, ranks * labels) - positives * (positives + 1) / 2
    pairs = positives * (rows - positives)
    counted = owners[pairs[owners] > 0]
    return Estimate.of_mean(wins[counted] / pairs[counted], counted, 1.0) if len(counted) else None


def _by_row(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's loss, and for the rows of each label the share of the other's that score lower.

    A tie counts as half.
    """

    def share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        below, up_to = (np.searchsorted(others, scores, side) for side in ("left", "right"))
        return (below + up_to) / (2 * len(others))

    logits = logits.astype(np.float64)
    positives, negatives = logits[labels == 1], logits[labels == 0]
    losses = np.logaddexp(0, np.where(labels == 1, -logits, logits))
    return losses, share_below(positives, negatives), share_below(negatives, positives)


def _estimates(
    losses: np.ndarray, positives: np.ndarray, negatives: np.ndarray, bottom: float
) -> dict[str, Estimate]:
    """AUC's variance is that of DeLong et al. (1988)."""
    variance = sum(side.var() / max(len(side) - 1, 1) for side in (positives, negatives))
    return {
        "auc": Estimate.around(positives.mean(), variance, 1.0, bottom),
        "logloss": Estimate.of_mean(losses, bottom=bottom),
    }
