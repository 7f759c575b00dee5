"""Scoring the catalogue with a model that was fitted without gradients."""

import copy
from collections.abc import Sequence

import numpy as np

from recpod.data.events.histories import Histories
from recpod.errors import RecpodError
from recpod.inference.programs import check_finite
from recpod.models.base import FittedModel, History
from recpod.models.counting.trending import Trending
from recpod.schema import Seen
from recpod.tasks.next_item.scoring.growth import Popularity
from recpod.tasks.next_item.scoring.selection import ItemFilter, Top, target_ranks
from recpod.tasks.next_item.signals.blend import Blend


class FittedScorer:
    """`SequenceScorer`'s calls, with the same rules for seen items and for an empty history."""

    index = None
    blend: Blend | None = None
    max_length = 1
    """Of the history that it is timed with. It reads all of a real one."""

    def __init__(self, name: str, model: FittedModel, counts: np.ndarray, seen: Seen) -> None:
        self.model, self.seen = model, seen
        self._name, self._counts = name, counts
        self._live: Popularity | None = None
        self.is_described = np.zeros(0, bool)
        """For each added item. Such a model reads no attributes."""

    @property
    def popularity(self) -> np.ndarray:
        """The scores after an empty history."""
        if self._live:
            return self._live.counts
        scores = self.model.score_empty()
        return self._checked(self._counts if scores is None else scores)

    def with_more_items(self, count: int) -> "FittedScorer":
        other = copy.copy(self)
        other._live = (self._live or Popularity.of(self.popularity)).with_more_items(count)
        other.is_described = np.pad(self.is_described, (0, count))
        return other

    def after_visits(self, items: np.ndarray) -> "FittedScorer":
        other = copy.copy(self)
        other._live = (self._live or Popularity.of(self.popularity)).after_visits(items)
        return other

    def prepare(self) -> None:
        """It keeps nothing that a first request would have to work out."""

    def top(self, histories: Histories, k: int, filters: Sequence[ItemFilter] | None = None) -> Top:
        shape = len(histories), min(k, len(self._counts) + len(self.is_described))
        items, best = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for row, item_filter in enumerate(filters or [ItemFilter()] * len(histories)):
            scores = self._scores(histories, row).astype(np.float32)
            items[row], best[row] = item_filter.top_of(scores, shape[1])
        return items, best

    def ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        distinct = np.flatnonzero(histories.differs_from_previous()).tolist()
        return target_ranks(histories, targets, (self._scores(histories, row) for row in distinct))

    def ranks_under(
        self, blends: Sequence[Blend | None], histories: Histories, targets: np.ndarray
    ) -> np.ndarray:
        assert list(blends) == [None], "only a sequence model is blended"
        return self.ranks(histories, targets)[None]

    def warm(self) -> None:
        self.top(Histories.of(np.zeros(1, np.int32), None, np.array([0]), np.array([1])), 1)

    def _scores(self, histories: Histories, row: int) -> np.ndarray:
        """A new array, with -inf for the items that are excluded as seen."""
        events = slice(histories.starts[row], histories.ends[row])
        items = histories.items[events]
        if not len(items) or isinstance(self.model, Trending):
            scores = self.popularity.copy()
        else:
            scores = self._personal_scores(histories, row)
        if self.seen == "exclude":
            scores[items] = -np.inf
        return scores

    def _personal_scores(self, histories: Histories, row: int) -> np.ndarray:
        """Any added items come last."""
        events = slice(histories.starts[row], histories.ends[row])
        items, seconds, request_time = histories.items[events], None, None
        if self.model.reads_time and histories.has_times[row]:
            seconds = histories.times[events].copy()
        if self.model.reads_time and histories.has_request_time[row]:
            request_time = int(histories.request_times[row])
        # Copies, since a view's base would hold the user's later events.
        scores = self._checked(self.model.score(History(items.copy(), seconds, request_time)))
        if added := len(self.is_described):
            return np.append(scores, np.full(added, scores.min() - 1))
        return scores

    def _checked(self, result: np.ndarray) -> np.ndarray:
        scores = np.array(result, float)
        if scores.shape != self._counts.shape:
            raise RecpodError(
                f"The `score` of {self._name} must return one number for each of the "
                f"{len(self._counts):,} items, not an array of the shape {list(scores.shape)}."
            )
        check_finite(abs(scores).max() <= np.finfo(np.float32).max)
        return scores
