"""Matrix factorization for implicit feedback (Hu, Koren and Volinsky 2008).

Each least-squares problem is solved by conjugate gradients (Takács, Pilászy and Tikk 2011). Only
the items' vectors are kept: a user's vector is solved for from the history in each request.
"""

from dataclasses import dataclass

import numpy as np

from recpod.config import bounded
from recpod.kernel_cache import cached_njit, frozen
from recpod.models.base import Grid, History, Interactions, Weights
from recpod.models.counting.fading import (
    FadingConfig,
    FadingModel,
    row_lists,
    trend_weights,
    who_had_what,
)

_PENALTIES = Grid([0.1, 1.0, 8.0, 30.0, 100.0, 300.0], first=3)
_STEPS_IN_A_PASS = 3
_TOLERANCE = 1e-8
"""Of the squared residual, as a share of the first one."""
_vectorized = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@dataclass(frozen=True)
class ALSConfig(FadingConfig):
    penalty: float | None = bounded(None, above=0)
    """The L2 penalty. Default: tuned, from 0.1 to 300."""
    confidence: float = bounded(10.0, 1)
    """The weight in the loss of an item that the user had. Every other item has the weight 1."""
    width: int = bounded(32, 1)
    """The number of factors."""
    passes: int = bounded(8, 1)
    """The number of alternating passes over users and items."""


class ALS(FadingModel):
    config: ALSConfig

    @classmethod
    def fit(cls, config: ALSConfig, events: Interactions) -> Weights:
        had, random = who_had_what(events), np.random.default_rng(0)
        users = np.zeros((had.shape[0], config.width), np.float32)
        items = 0.1 * random.standard_normal((had.shape[1], config.width), np.float32)
        sides = (users, items, row_lists(had)), (items, users, row_lists(had.T))
        for _ in range(config.passes):
            for solved, fixed, lists in sides:
                gram = _penalized_gram(fixed, config)
                _improve(solved, frozen(fixed), frozen(gram), *lists, float(config.confidence))
        return {"vectors": items, "gram": _penalized_gram(items, config)} | trend_weights(events)

    @classmethod
    def grids(cls, config: ALSConfig, events: Interactions) -> dict[str, Grid]:
        return super().grids(config, events) | {"penalty": _PENALTIES}

    def score(self, history: History) -> np.ndarray:
        items, weights = self.history_weights(history)
        vectors, gram = frozen(self.weights["vectors"]), frozen(self.weights["gram"])
        user, confidence = np.zeros(len(gram), np.float32), float(self.config.confidence)
        _solve(user, vectors, gram, items.astype(np.int32), weights, confidence, 2 * len(user))
        return _multiply(vectors, user) + self.weights["tie_breaks"]


def _penalized_gram(vectors: np.ndarray, config: ALSConfig) -> np.ndarray:
    penalty = config.penalty or _PENALTIES.values[_PENALTIES.first]
    return _gram(vectors) + np.float32(penalty) * np.eye(config.width, dtype=np.float32)


@_vectorized
def _improve(
    solved: np.ndarray,
    fixed: np.ndarray,
    gram: np.ndarray,
    bounds: np.ndarray,
    partners: np.ndarray,
    confidence: float,
) -> None:
    ones = np.ones(len(fixed), np.float32)
    for row in range(len(solved)):
        had = partners[bounds[row] : bounds[row + 1]]
        _solve(solved[row], fixed, gram, had, ones, confidence, np.int64(_STEPS_IN_A_PASS))


@_vectorized
def _solve(
    vector: np.ndarray,
    fixed: np.ndarray,
    gram: np.ndarray,
    had: np.ndarray,
    weights: np.ndarray,
    confidence: float,
    steps: int,
) -> None:
    """Moves `vector` towards the x of (gram + (c - 1) Σ w y yᵀ) x = c Σ w y, for y in `had`."""
    residual, direction = np.zeros_like(vector), np.zeros_like(vector)
    _add(residual, -1.0, _multiply(gram, vector))
    for index, partner in enumerate(had):
        error = confidence - (confidence - 1) * _dot(fixed[partner], vector)
        _add(residual, weights[index] * error, fixed[partner])
    size = first_size = previous_size = _dot(residual, residual)
    for _ in range(steps):
        if size <= _TOLERANCE * first_size + 1e-20:
            break
        for axis in range(len(vector)):
            direction[axis] = residual[axis] + size / previous_size * direction[axis]
        change = _multiply(gram, direction)
        for index, partner in enumerate(had):
            overlap = (confidence - 1) * _dot(fixed[partner], direction)
            _add(change, weights[index] * overlap, fixed[partner])
        length = np.float64(size) / _dot(direction, change)
        _add(vector, length, direction)
        _add(residual, -length, change)
        previous_size, size = size, _dot(residual, residual)


# These are too small for BLAS, whose threads would cost more than they save.


@_vectorized
def _gram(vectors: np.ndarray) -> np.ndarray:
    gram = np.zeros((vectors.shape[1], vectors.shape[1]), np.float32)
    for row in range(len(vectors)):
        for axis in range(len(gram)):
            _add(gram[axis], np.float64(vectors[row, axis]), vectors[row])
    return gram


@_vectorized
def _multiply(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    product = np.empty(len(matrix), np.float32)
    for row in range(len(matrix)):
        product[row] = _dot(matrix[row], vector)
    return product


@_vectorized
def _dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for axis in range(len(left)):
        total += left[axis] * right[axis]
    return total


@_vectorized
def _add(total: np.ndarray, factor: float, vector: np.ndarray) -> None:
    for axis in range(len(total)):
        total[axis] += np.float32(factor) * vector[axis]
