"""What the tasks that predict a yes or a no share: checks, metrics and baselines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import scipy

from recpod.errors import RecpodError
from recpod.evaluation.comparison import AUC, SINGLE_CASES, Comparison
from recpod.evaluation.evaluate import Scores
from recpod.evaluation.metrics.clicks import click_differences, click_metrics

LOGISTIC_ROWS = 500_000
"""The logistic regression is fitted on at most so many rows: the latest, or a sample of events."""
_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def check_both_labels(
    positives: int, count: int, column: str, rows: str, flag: str = "--label-col"
) -> None:
    if positives in (0, count):
        state = f"is {positives // count} in all {count:,} of" if count else "has none of"
        raise RecpodError(
            f"The label {column!r} {state} {rows}, and needs both values there. Check {flag}, "
            "give more rows, or shuffle a file that is sorted by label."
        )


def label_metrics(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """Of `[cases, labels]` arrays: `auc` for the first label, `auc_2` for the second, and so on."""
    return {
        metric + suffix_of(label): estimate
        for label in range(labels.shape[1])
        for metric, estimate in click_metrics(logits[:, label], labels[:, label]).items()
    }


def reply_metrics(served: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`label_metrics` of served probabilities, or nothing if a label has only one value here."""
    if (labels.min(0) == labels.max(0)).any():
        return {}
    logits = scipy.special.logit(served.astype(np.float64).clip(1e-12, 1 - 1e-12))
    return {name: estimate.value for name, estimate in label_metrics(logits, labels).items()}


def label_lead(
    scores: np.ndarray, rivals: Mapping[str, np.ndarray], labels: np.ndarray
) -> dict[str, Any]:
    """By how much the AUC for one label exceeds that of the best of the rivals' scores."""
    aucs = {name: click_metrics(rival, labels)[AUC].value for name, rival in rivals.items()}
    best, positives = max(aucs, key=aucs.__getitem__), int(np.count_nonzero(labels))
    difference = click_differences(scores, rivals[best], labels)[AUC]
    return {
        "rival": best,
        "metric": AUC,
        "score": aucs[best] + difference.value,
        "rival_score": aucs[best],
        "difference": difference.value,
        "interval": [difference.low, difference.high],
        "users": min(positives, len(labels) - positives),
    }


def compare_probabilities(
    served: np.ndarray, rival: np.ndarray, labels: np.ndarray
) -> dict[str, Comparison]:
    """Nothing if the label has only one value here."""
    if labels.min() == labels.max():
        return {}
    return {SINGLE_CASES: Comparison.of_lead(label_lead(served, {"": rival}, labels))}


def label_cases(positions: np.ndarray, logits: np.ndarray, labels: np.ndarray) -> pa.Table:
    columns = {"position": positions}
    for label in range(labels.shape[1]):
        columns["label" + suffix_of(label)] = labels[:, label]
        columns["logit" + suffix_of(label)] = logits[:, label]
    return pa.table(columns)


def suffix_of(label: int) -> str:
    return f"_{label + 1}" if label else ""


def logistic_regression(
    train: scipy.sparse.csr_array,
    labels: np.ndarray,
    validation: scipy.sparse.csr_array,
    validation_labels: np.ndarray,
) -> Callable[[scipy.sparse.csr_array], np.ndarray]:
    """What gives rows their logits, with the L2 penalty of the lowest validation log loss."""
    used = np.unique(train.indices)  # any other column would keep a weight of 0
    train, validation = train[:, used], validation[:, used]
    # Scaling by the diagonal of the Hessian lets L-BFGS treat rare and common ids alike.
    curvature = 0.2 * np.append((train * train).sum(0), len(labels))

    def objective(
        scaled: np.ndarray, scale: np.ndarray, penalty: float
    ) -> tuple[float, np.ndarray]:
        weights = scaled * scale
        logits = train @ weights[:-1] + weights[-1]
        errors = scipy.special.expit(logits) - labels
        gradient = np.append(train.T @ errors + penalty * weights[:-1], errors.sum())
        return _loss(logits, labels) + penalty / 2 * (weights[:-1] ** 2).sum(), gradient * scale

    best, lowest = np.zeros(train.shape[1] + 1), np.inf
    for penalty in _PENALTIES:
        scale = (curvature + penalty) ** -0.5
        options = {"maxiter": 100, "ftol": 1e-6}
        solution = scipy.optimize.minimize(
            objective, best / scale, (scale, penalty), "L-BFGS-B", jac=True, options=options
        )
        weights = solution.x * scale
        loss = _loss(validation @ weights[:-1] + weights[-1], validation_labels)
        if loss >= lowest:
            break
        best, lowest = weights, loss
    return lambda rows: rows[:, used] @ best[:-1] + best[-1]


def _loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((np.logaddexp(0, logits) - labels * logits).sum())
