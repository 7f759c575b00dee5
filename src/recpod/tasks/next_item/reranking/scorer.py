"""Retrieving candidates, and then scoring each by its chance of being chosen and of meeting goals.

score = the choice's logit + log(sum of weight * P(goal) / P(target))
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import scipy

from recpod.data.events.histories import Histories
from recpod.evaluation.metrics.ranks import MISS
from recpod.inference.programs import Program, blocks, check_finite, sizes_up_to
from recpod.io.spool import slices
from recpod.models.base import FittedModel, SequenceModel
from recpod.models.reranker import AFFINITY, FIRST_GOAL, IS_TARGET, Reranker
from recpod.schema import LOG_STEPS, Seen
from recpod.tasks.histories.sides import Sides
from recpod.tasks.next_item.reranking.choice import Choice, score_features
from recpod.tasks.next_item.scoring.fitted import FittedScorer
from recpod.tasks.next_item.scoring.scorer import SequenceScorer
from recpod.tasks.next_item.scoring.selection import ItemFilter, Top, best_of
from recpod.tasks.next_item.signals.blend import Blend

ROW_SIZES = sizes_up_to(16)
_CANDIDATES_AT_ONCE = 1 << 18
_LOG_OF_NOTHING = -100.0
"""The score of a weighted sum of 0. Negative sums lie below it."""


class SecondStage:
    """`lookup` gives the vectors of distinct keys. If hosts share them, all must call together."""

    def __init__(
        self,
        model: Reranker,
        lookup: Callable[[np.ndarray], np.ndarray],
        sides: Sides | None,
        candidates: int,
    ) -> None:
        self.model, self.sides, self.candidates = model, sides, candidates
        self._lookup, self._program = lookup, Program(_logits, model)

    def logits(self, histories: Histories, items: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """`[histories, n, outputs]`. `keys` has those of the catalogue that `items` point into."""
        (count, listed), width = items.shape, self.candidates
        places = histories.ends[:, None] - 1 - np.arange(self.model.max_length)
        is_present = places >= histories.starts[:, None]
        events = np.zeros(places.shape, items.dtype)
        events[is_present] = histories.items[places[is_present]]
        pieces = -(-listed // width)
        padded = items[:, np.minimum(np.arange(pieces * width), listed - 1)]
        distinct, rows = np.unique(np.hstack([events, padded]), return_inverse=True)
        vectors, rows = self._lookup(keys[distinct]), rows.reshape(count, -1)
        events, padded = rows[:, : events.shape[1]], rows[:, events.shape[1] :].reshape(-1, width)
        sides = self.sides.vectors(histories.side_keys, count) if self.sides else None
        logits = np.empty((*padded.shape, self.model.outputs), np.float32)
        for block, size in blocks(len(padded), ROW_SIZES):
            lists = np.minimum(np.arange(block.start, block.start + size), block.stop - 1)
            owners = lists // pieces
            history = vectors[events[owners]], is_present[owners]
            side = None if sides is None else sides[owners]
            result = self._program(*history, vectors[padded[lists]], side)
            logits[block] = np.asarray(result)[: block.stop - block.start]
        check_finite(np.isfinite(logits).all())
        return logits.reshape(count, -1, self.model.outputs)[:, :listed]


def _logits(
    model: Reranker,
    history: jax.Array,
    is_present: jax.Array,
    candidates: jax.Array,
    sides: jax.Array | None,
) -> jax.Array:
    return model(history, is_present, candidates, sides)


class Candidates(NamedTuple):
    """Over `[histories, n]`, in the order of the catalogue. Padding comes first, as item 0."""

    items: np.ndarray
    is_candidate: np.ndarray
    scores: np.ndarray
    """The retriever's."""
    logits: np.ndarray


@dataclass(frozen=True)
class TwoStageScorer:
    """A `RankScorer`, with a scorer's `top`. Without `weights`, only the first goal counts."""

    first: SequenceScorer | FittedScorer
    keys: np.ndarray
    """Of the retriever's catalogue."""
    second: SecondStage
    choice: Choice
    weights: Sequence[float] | None = None
    blend: Blend | None = None

    @property
    def seen(self) -> Seen:
        return self.first.seen

    @property
    def model(self) -> SequenceModel | FittedModel:
        return self.first.model

    def top(self, histories: Histories, k: int, filters: Sequence[ItemFilter] | None = None) -> Top:
        """The rules choose the candidates, of which there are at least `k`."""
        k, count = min(k, len(self.keys)), max(k, self.second.candidates)
        items, best = np.empty((len(histories), k), np.int32), np.empty((len(histories), k), "f4")
        for part in slices(len(histories), _CANDIDATES_AT_ONCE // count + 1):
            asking = histories[part]
            candidates = self.candidates(asking, count, filters and filters[part])
            columns, best[part] = best_of(self.scores(asking, candidates), k, None)
            items[part] = np.where(
                columns < 0, -1, np.take_along_axis(candidates.items, columns, 1)
            )
        return items, best

    def ranks_under(
        self, blends: Sequence[Blend | None], histories: Histories, targets: np.ndarray
    ) -> np.ndarray:
        """A target that is no candidate is a miss."""
        differs = histories.differs_from_previous()
        top = self.top(histories[differs], self.second.candidates)
        items, scores = (array[differs.cumsum() - 1] for array in top)
        is_target = (items == targets[:, None]) & (items >= 0)
        target_scores = scores.max(1, initial=-np.inf, where=is_target, keepdims=True)
        return np.where(is_target.any(1), (scores >= target_scores).sum(1), MISS)[None]

    def candidates(
        self, histories: Histories, count: int, filters: Sequence[ItemFilter] | None = None
    ) -> Candidates:
        items, scores = self.first.top(histories, count, filters)
        order = np.argsort(items, 1)
        items, scores = (np.take_along_axis(array, order, 1) for array in (items, scores))
        is_candidate, items = items >= 0, items.clip(min=0)
        logits = self.second.logits(histories, items, self.keys)
        return Candidates(items, is_candidate, np.where(is_candidate, scores, 0), logits)

    def questions(self, histories: Histories) -> np.ndarray:
        """Each history's row of the choice's weights."""
        if self.first.blend is None:
            return np.zeros(len(histories), np.int64)
        return self.first.blend.signals.questions(histories).clip(max=len(self.choice.weights) - 1)

    def features(self, histories: Histories, candidates: Candidates) -> np.ndarray:
        """`[histories, n, features]`, in the order of `FEATURES`."""
        affinity, lengths = candidates.logits[..., AFFINITY], histories.lengths[:, None]
        had = since = np.zeros(affinity.shape)
        if self.seen == "allow":
            had, since, _ = histories.indexed().repeats(candidates.items, with_recency=True)
        columns = [
            *score_features(candidates.scores.astype(np.float64), self.choice.unit),
            *(affinity, affinity * np.log1p(lengths.clip(max=1000))),
            np.log1p(self.first.popularity[candidates.items].clip(min=0)),
            *(had > 0, had / LOG_STEPS, since / LOG_STEPS),
        ]
        return np.stack(columns, -1)

    def scores(self, histories: Histories, candidates: Candidates) -> np.ndarray:
        weights = self.choice.weights[self.questions(histories)]
        scores = (self.features(histories, candidates) @ weights[..., None])[..., 0]
        if (is_empty := histories.lengths == 0).any():  # the retriever's scores are then counts
            scores[is_empty] = np.arcsinh(candidates.scores[is_empty])
        if candidates.logits.shape[-1] > FIRST_GOAL:
            scores = self._with_goals(scores, candidates.logits)
        return np.where(candidates.is_candidate, scores, -np.inf).astype(np.float32)

    def _with_goals(self, scores: np.ndarray, logits: np.ndarray) -> np.ndarray:
        chances = scipy.special.expit(logits.astype(np.float64).clip(-30, 30))
        goals = chances[..., FIRST_GOAL:]
        sums = goals[..., 0] if self.weights is None else goals @ np.array(self.weights)
        logs = scores + np.log(abs(sums / chances[..., IS_TARGET]).clip(min=1e-300))
        return _LOG_OF_NOTHING + np.sign(sums) * np.logaddexp(0, logs - _LOG_OF_NOTHING)
