"""Item-based nearest neighbours by cosine (Sarwar et al. 2001; Deshpande and Karypis 2004)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from recpod.config import bounded
from recpod.kernel_cache import frozen, kernel
from recpod.models.base import Grid, History, Interactions, Weights
from recpod.models.counting.fading import (
    FadingConfig,
    FadingModel,
    row_lists,
    trend_weights,
    who_had_what,
)


@dataclass(frozen=True)
class ItemKNNConfig(FadingConfig):
    neighbours: int = bounded(100, 1)
    """The number of neighbours that each item keeps."""
    centered: bool | None = None
    """If false, each item of the history adds its cosines to its neighbours' scores. If true, an
    item's score starts from the share of users who had it. The score then adds how far the history
    exceeds that share for each neighbour, averaged with the cosines as weights. Default: tuned."""


class ItemKNN(FadingModel):
    @classmethod
    def fit(cls, config: ItemKNNConfig, events: Interactions) -> Weights:
        return cls.fitter(config, events)(config)

    @classmethod
    def grids(cls, config: ItemKNNConfig, events: Interactions) -> dict[str, Grid]:
        # Last, since a centered model gains nothing by fading, however much a plain one would.
        return super().grids(config, events) | {"centered": Grid([False, True])}

    @classmethod
    def fitter(
        cls, config: ItemKNNConfig, events: Interactions
    ) -> Callable[[ItemKNNConfig], Weights]:
        had = who_had_what(events)
        nearest, trend = nearest_neighbours(had, config.neighbours), trend_weights(events)
        shares = had.sum(0).astype(np.float64) / had.shape[0]
        return lambda candidate: trend | _linear_form(nearest, shares, bool(candidate.centered))

    def score(self, history: History) -> np.ndarray:
        lists = (frozen(self.weights[name]) for name in ("bounds", "lifted", "effects"))
        scores = self.weights["offsets"] + self.weights["tie_breaks"]
        _add_effects(scores, *self.history_weights(history), *lists)
        return scores


def nearest_neighbours(matrix: scipy.sparse.csr_array, count: int) -> scipy.sparse.csr_array:
    """Items by items, from users by items with positive weights and no duplicate entries.

    An item's row holds the `count` other items whose columns have the highest cosine with its
    own, the earlier on a tie. The time grows with the sum of the squared lengths of users' rows.
    """
    items = matrix.shape[1]
    norms = np.sqrt(np.bincount(matrix.indices, np.square(matrix.data, dtype=float), items))
    unit = (matrix.data / np.maximum(norms, 1e-30)[matrix.indices]).astype(np.float32)
    by_user = scipy.sparse.csr_array((unit, matrix.indices, matrix.indptr), matrix.shape)
    by_item = by_user.T.tocsr()
    shape = items, min(count, items)
    neighbours, cosines = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    _find_nearest(*row_lists(by_item), by_item.data, *row_lists(by_user), unit, neighbours, cosines)
    is_filled = cosines > 0
    bounds = np.append(0, is_filled.sum(1).cumsum())
    entries = cosines[is_filled], neighbours[is_filled], bounds
    return scipy.sparse.csr_array(entries, (items, items)).sorted_indices()


def _linear_form(
    nearest: scipy.sparse.csr_array, shares: np.ndarray, is_centered: bool
) -> dict[str, np.ndarray]:
    """The scores that a history starts from, and what each of its items adds to which others."""
    effects, offsets = nearest, np.zeros(len(shares))
    if is_centered:
        means = nearest.copy()
        means.data /= np.repeat(means.sum(1), np.diff(means.indptr))
        effects, offsets = means.T.tocsr(), shares - means @ shares
    bounds, lifted = row_lists(effects)
    return {"offsets": offsets, "bounds": bounds, "lifted": lifted, "effects": effects.data}


@kernel
def _find_nearest(
    item_bounds: np.ndarray,
    users: np.ndarray,
    user_weights: np.ndarray,
    user_bounds: np.ndarray,
    items: np.ndarray,
    item_weights: np.ndarray,
    neighbours: np.ndarray,
    cosines: np.ndarray,
) -> None:
    """Fills each row of `neighbours` and `cosines`, best first."""
    sums = np.zeros(len(cosines), np.float32)
    reached = np.zeros(len(cosines) + 1, np.int32)
    for item in range(len(cosines)):
        total = 0
        for entry in range(item_bounds[item], item_bounds[item + 1]):
            weight, user = user_weights[entry], users[entry]
            had = slice(user_bounds[user], user_bounds[user + 1])
            others, other_weights = items[had], item_weights[had]
            for index in range(len(others)):
                other = np.uint32(others[index])  # Numba checks no unsigned index for its sign
                reached[np.uint32(total)], before = other, sums[other]
                sums[other] = after = before + weight * other_weights[index]
                total += (before == 0) & (after > 0)
        sums[item] = 0
        best, best_cosines = neighbours[item], cosines[item]
        left_out = total - len(best)
        least = np.partition(sums[reached[:total]], left_out)[left_out] if left_out > 0 else 0
        for other in reached[:total]:
            cosine, sums[other] = sums[other], 0
            if cosine < least:
                continue
            place = len(best)
            while place and (cosine, best[place - 1]) > (best_cosines[place - 1], other):
                place -= 1
                if place + 1 < len(best):
                    best[place + 1], best_cosines[place + 1] = best[place], best_cosines[place]
            if place < len(best):
                best[place], best_cosines[place] = other, cosine


@kernel
def _add_effects(
    scores: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    lifted: np.ndarray,
    effects: np.ndarray,
) -> None:
    for index, item in enumerate(items):
        for entry in range(bounds[item], bounds[item + 1]):
            scores[lifted[entry]] += weights[index] * effects[entry]
