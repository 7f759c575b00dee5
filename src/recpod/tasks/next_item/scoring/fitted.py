"""Scoring the catalogue with a model that was fitted without gradients."""

from collections.abc import Sequence

import numpy as np

from recpod.data.events.histories import Histories
from recpod.errors import RecpodError
from recpod.inference.programs import check_finite
from recpod.models.base import FittedModel, History
from recpod.schema import Seen
from recpod.tasks.next_item.scoring.selection import ItemFilter, Top, best_of, target_ranks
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

    def top(
        self,
        histories: Histories,
        k: int,
        filters: Sequence[ItemFilter] | None = None,
        withdrawn: np.ndarray | None = None,
    ) -> Top:
        shape = len(histories), min(k, len(self._counts))
        items, best = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for row, (allowed, blocked) in enumerate(filters or [ItemFilter()] * len(histories)):
            scores = self._scores(histories, row).astype(np.float32)
            scores[blocked] = -np.inf
            if allowed is not None:
                is_allowed = np.zeros(len(scores), bool)
                is_allowed[allowed] = True
                scores[~is_allowed] = -np.inf
            items[row], best[row] = best_of(scores[None], shape[1], withdrawn)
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
        if not len(items):
            scores = self.model.score_empty()
            return self._checked(self._counts if scores is None else scores)
        seconds = request_time = None
        if self.model.reads_time and histories.has_times[row]:
            seconds = histories.times[events].copy()
        if self.model.reads_time and histories.has_request_time[row]:
            request_time = int(histories.request_times[row])
        # Copies, since a view's base would hold the user's later events.
        scores = self._checked(self.model.score(History(items.copy(), seconds, request_time)))
        if self.seen == "exclude":
            scores[items] = -np.inf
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
