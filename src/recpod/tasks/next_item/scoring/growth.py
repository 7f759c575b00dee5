"""What a scorer needs for the items and the visits that come after training."""

from typing import Any, NamedTuple

import numpy as np

from recpod.tasks.histories.predictor import ItemTable

_BLANK_BIAS = -20.0
_FEWEST_VISITS = 100


def blank_vector(width: int) -> np.ndarray:
    """For an item that the sequence model knows nothing of: no personal score, and ranked last."""
    return np.append(np.zeros(width - 1), _BLANK_BIAS).astype(np.float32)


class GrownTable:
    """The bundle's `size` vectors, and then the `added` ones. A slice is of the bundle's alone."""

    def __init__(self, trained: ItemTable, size: int, added: np.ndarray) -> None:
        self.trained, self._size, self.added = trained, size, added

    def __getitem__(self, positions: Any) -> np.ndarray:
        if isinstance(positions, slice):
            return self.trained[positions]
        is_added = positions >= self._size
        vectors = self.trained[np.where(is_added, 0, positions)]
        vectors[is_added] = self.added[positions[is_added] - self._size]
        return vectors


class Popularity(NamedTuple):
    """Counts in which each new visit takes the place of one of the old, so that their sum stays."""

    counts: np.ndarray
    total: float

    @staticmethod
    def of(counts: np.ndarray) -> "Popularity":
        return Popularity(counts, max(float(np.abs(counts).sum()), _FEWEST_VISITS))

    def with_more_items(self, count: int) -> "Popularity":
        lowest = self.counts.min(initial=0)
        return self._replace(counts=np.pad(self.counts, (0, count), constant_values=lowest))

    def after_visits(self, items: np.ndarray) -> "Popularity":
        weights = np.exp(-np.arange(len(items))[::-1] / self.total)
        fresh = np.bincount(items, weights, len(self.counts))
        return self._replace(counts=self.counts * np.exp(-len(items) / self.total) + fresh)
