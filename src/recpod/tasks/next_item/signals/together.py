"""What goes together: each item's nearest neighbours, and EASE among the most common items."""

from typing import NamedTuple

import numpy as np

from recpod.models.base import Interactions
from recpod.models.counting.ease import EASE, EASEConfig
from recpod.models.counting.fading import who_had_what
from recpod.models.counting.itemknn import nearest_neighbours
from recpod.tasks.next_item.batches import TrainingEvents

_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS, _NEIGHBOURS_IN_ALL = 20, 150, 4_000_000
_EASE = EASEConfig(penalty=500, max_items=2500)
_MOST_EVENTS_OF_A_USER = 2000
"""The cost grows with the square of this."""
_PAIRS_A_MOMENT, _MOST_MOMENTS_ALIKE = 70_000_000, 4


def moments_alike(events: TrainingEvents) -> int:
    """How many moments of a replay share one `Together`.

    Where histories are long, it is costly to count, and a few more days change it little.
    """
    pairs = (np.diff(events.starts).clip(max=_MOST_EVENTS_OF_A_USER) ** 2).sum()
    return int(np.clip(pairs // _PAIRS_A_MOMENT, 1, _MOST_MOMENTS_ALIKE))


class Together(NamedTuple):
    bounds: np.ndarray
    """Item `i` has the `neighbours` and `cosines` from `bounds[i]` to `bounds[i + 1]`."""
    neighbours: np.ndarray
    cosines: np.ndarray
    common: np.ndarray
    """The items that EASE models."""
    places: np.ndarray
    """Each item's place among those, or -1."""
    effects: np.ndarray
    """What having each of those (the row) adds to the score of each other (the column)."""

    def with_more_items(self, count: int) -> "Together":
        places = np.pad(self.places, (0, count), constant_values=-1)
        return self._replace(bounds=np.pad(self.bounds, (0, count), "edge"), places=places)

    @staticmethod
    def of(events: TrainingEvents, size: int) -> "Together":
        users = np.repeat(np.arange(len(events.starts) - 1), np.diff(events.starts))
        is_kept = events.starts[users + 1] - np.arange(len(users)) <= _MOST_EVENTS_OF_A_USER
        kept = np.flatnonzero(is_kept if events.is_target is None else is_kept & events.is_target)
        counts = np.bincount(events.items[kept], minlength=size)
        # Only the items that occur take room. The first always does, so that there is one.
        present = np.union1d(np.flatnonzero(counts), 0).astype(np.int32)
        items = present.searchsorted(events.items[kept]).astype(np.int32)
        had = Interactions(items, None, kept.searchsorted(events.starts), counts[present].clip(1))
        each = np.clip(_NEIGHBOURS_IN_ALL // len(present), _FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS)
        nearest = nearest_neighbours(who_had_what(had), int(each))
        ease = EASE.fit(_EASE, had)
        common, places = present[ease["kept"]], np.full(size, -1, np.int32)
        places[common] = np.arange(len(common))
        bounds = nearest.indptr[present.searchsorted(np.arange(size + 1))].astype(np.int64)
        effects = np.ascontiguousarray(ease["effects"])
        return Together(bounds, present[nearest.indices], nearest.data, common, places, effects)
