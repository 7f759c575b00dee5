"""A linear model from items to items, in closed form (Steck 2019, arXiv:1905.03375)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from threadpoolctl import ThreadpoolController

from recpod.config import bounded
from recpod.errors import RecpodError
from recpod.kernel_cache import frozen, kernel
from recpod.models.base import Grid, History, Interactions, Weights
from recpod.models.counting.fading import (
    FadingConfig,
    FadingModel,
    row_lists,
    trend_weights,
    who_had_what,
)

_PENALTIES = Grid([8.0, 30.0, 125.0, 500.0, 2000.0, 8000.0, 32000.0], first=3)
_TILE = 64
_thread_pools = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class EASEConfig(FadingConfig):
    penalty: float | None = bounded(None, above=0)
    """The L2 penalty. Default: tuned, from 8 to 32,000."""
    max_items: int = bounded(4000, 1)
    """The model covers only this many of the most frequent items. Its memory grows with the square
    of this number."""


class EASE(FadingModel):
    @classmethod
    def fit(cls, config: EASEConfig, events: Interactions) -> Weights:
        gram, weights = _count_pairs(config, events)
        return weights | {"effects": _solve_in_place(gram, config)}

    @classmethod
    def grids(cls, config: EASEConfig, events: Interactions) -> dict[str, Grid]:
        return super().grids(config, events) | {"penalty": _PENALTIES}

    @classmethod
    def fitter(cls, config: EASEConfig, events: Interactions) -> Callable[[EASEConfig], Weights]:
        gram, weights = _count_pairs(config, events)
        return lambda candidate: weights | {"effects": _solve_in_place(gram.copy(), candidate)}

    def score(self, history: History) -> np.ndarray:
        items, weights = self.history_weights(history)
        effects, rows = frozen(self.weights["effects"]), self.weights["rows"][items]
        scores = self.weights["tie_breaks"].copy()
        scores[self.weights["kept"]] += _sum_rows(effects, rows[rows >= 0], weights[rows >= 0])
        return scores


def _count_pairs(
    config: EASEConfig, events: Interactions
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The lower triangle of the kept items' Gram matrix, and the weights that need no solving."""
    kept = np.argsort(-events.counts, kind="stable")[: config.max_items]
    rows = np.full(len(events.counts), -1)
    rows[kept] = np.arange(len(kept))
    had = who_had_what(events)[:, kept].sorted_indices()
    gram = np.zeros((len(kept), len(kept)), np.float32)
    _fill_gram(gram, *row_lists(had.T), *row_lists(had))
    return gram, {"kept": kept, "rows": rows} | trend_weights(events)


def _solve_in_place(gram: np.ndarray, config: EASEConfig) -> np.ndarray:
    """What having each item (the row) adds to the score of each other item (the column)."""
    penalty = config.penalty or _PENALTIES.values[_PENALTIES.first]
    np.fill_diagonal(gram, gram.diagonal() + np.float32(penalty))
    lapack = scipy.linalg.lapack  # it loads the BLAS that is limited below
    # On a busy machine, BLAS threads spin while they wait for each other and take far longer.
    with _thread_pools().limit(limits=1, user_api="blas"):
        # The transpose is in Fortran's order, so LAPACK makes no copy.
        factor, failure = lapack.spotrf(gram.T, clean=False, overwrite_a=True)
        if failure:
            raise RecpodError(f"model.penalty={penalty:g} is too small for this data. Raise it.")
        effects = lapack.spotri(factor, overwrite_c=True)[0].T
    _mirror_lower_triangle(effects)
    effects /= -effects.diagonal()
    np.fill_diagonal(effects, 0)
    return effects


@kernel
def _fill_gram(
    gram: np.ndarray,
    item_bounds: np.ndarray,
    users: np.ndarray,
    user_bounds: np.ndarray,
    items: np.ndarray,
) -> None:
    for item in range(len(gram)):
        for user in users[item_bounds[item] : item_bounds[item + 1]]:
            for other in items[user_bounds[user] : user_bounds[user + 1]]:
                if other > item:
                    break
                gram[item, other] += np.float32(1)


@kernel
def _mirror_lower_triangle(matrix: np.ndarray) -> None:
    for first in range(0, len(matrix), _TILE):
        for row in range(first, len(matrix)):
            for column in range(first, min(first + _TILE, row)):
                matrix[column, row] = matrix[row, column]


@kernel
def _sum_rows(matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = np.zeros(matrix.shape[1], np.float32)
    for index in range(len(rows)):
        row, weight = matrix[rows[index]], weights[index]
        for column in range(len(total)):
            total[column] += weight * row[column]
    return total
