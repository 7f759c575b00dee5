"""Which of a retriever's candidates a user chooses: a softmax over a few features of each.

It is fitted on candidates for a period that neither stage has learned. No feature depends on the
other candidates, so an item has one score whichever rules chose its rivals.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from recpod.evaluation.metrics.ranks import CUTOFF

FEATURES = (
    *("score", "flattened score", "log score"),
    *("affinity", "affinity by length", "popularity", "had", "times had", "events since"),
)
_OF_THE_SCORE = 3
"""The first features are the retriever's score on three scales. None has a negative weight."""
FEWEST_LISTS = 30
_PENALTY = 2.0


class Choice(NamedTuple):
    unit: float
    """A usual size of the retriever's scores."""
    weights: np.ndarray
    """`[questions, features]`. Without signals there is one question."""

    def to_json(self) -> dict[str, Any]:
        return {"unit": self.unit, "features": FEATURES, "weights": self.weights.tolist()}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Choice":
        return Choice(stored["unit"], np.array(stored["weights"]))


class Examples(NamedTuple):
    """Over `[lists, candidates]`."""

    features: np.ndarray
    is_candidate: np.ndarray
    is_chosen: np.ndarray

    def take(self, lists: np.ndarray | slice) -> "Examples":
        return Examples(*(array[lists] for array in self))


def score_features(scores: np.ndarray, unit: float) -> list[np.ndarray]:
    """A logit counts as it is, and a count or a sum by its log."""
    return [scores, np.arcsinh(scores / unit), np.arcsinh(10 * scores / unit)]


def unfitted_weights(scores_are_logits: bool) -> np.ndarray:
    """They keep the retriever's order."""
    return np.eye(len(FEATURES))[0 if scores_are_logits else _OF_THE_SCORE - 1]


def fit_weights(examples: Examples, unfitted: np.ndarray) -> np.ndarray:
    """The other features count only if each half of the lists gains by what the other half fits."""
    examples = examples.take(np.flatnonzero(examples.is_chosen.any(1)))
    if len(examples.features) < FEWEST_LISTS:
        return unfitted
    halves = [examples.take(slice(first, None, 2)) for first in (0, 1)]
    gains = (
        _gain(tested, _fitted(fitting, len(FEATURES))) - _gain(tested, unfitted)
        for fitting, tested in (halves, halves[::-1])
    )
    if sum(gains) > 0:
        return _fitted(examples, len(FEATURES))
    weights = _fitted(examples, _OF_THE_SCORE)
    return weights if weights.any() else unfitted


def _fitted(examples: Examples, count: int) -> np.ndarray:
    """With only the first `count` features."""
    features = examples.features[..., :count].copy()
    present = examples.is_candidate[..., None]
    features -= (features * present).sum(1, keepdims=True) / present.sum(1, keepdims=True)
    spreads = features[examples.is_candidate].std(0, np.float64)
    scales = np.where(
        spreads > 1e-6 * abs(examples.features[..., :count]).max((0, 1)), spreads, np.inf
    )
    flat = (features / scales).astype(np.float32).reshape(-1, count)
    # A user who chose many items says more than one who chose one, but not as much more.
    labels = (examples.is_chosen / np.sqrt(examples.is_chosen.sum(1, keepdims=True))).astype("f4")
    offsets, totals = np.where(examples.is_candidate, 0, -1e9).astype("f4"), labels.sum(1)[:, None]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat @ weights.astype(np.float32)).reshape(labels.shape) + offsets
        logs = scipy.special.log_softmax(logits, 1)
        gradient = (np.exp(logs) * totals - labels).ravel() @ flat + _PENALTY * weights
        return _PENALTY * weights @ weights / 2 - (labels * logs).sum(dtype=np.float64), gradient

    bounds = [(0 if place < _OF_THE_SCORE else None, None) for place in range(count)]
    solution = scipy.optimize.minimize(
        loss, np.zeros(count), jac=True, bounds=bounds, options={"maxiter": 50, "ftol": 1e-6}
    )
    return np.pad(solution.x / scales, (0, len(FEATURES) - count))


def _gain(examples: Examples, weights: np.ndarray) -> float:
    """The sum of the lists' NDCG, were the chosen candidates all that their users chose."""
    scores = np.where(examples.is_candidate, examples.features @ weights, -np.inf)
    best = np.argsort(-scores, 1, kind="stable")[:, :CUTOFF]
    discounts = 1 / np.log2(np.arange(best.shape[1]) + 2)
    ideal = discounts.cumsum()[examples.is_chosen.sum(1).clip(max=len(discounts)) - 1]
    return float((np.take_along_axis(examples.is_chosen, best, 1) @ discounts / ideal).sum())
