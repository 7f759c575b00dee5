"""Ranking the catalogue where no device holds all of the items' vectors."""

from typing import Any

import numpy as np

from recpod.data.events.histories import Histories
from recpod.errors import TrainingDivergedError
from recpod.evaluation.metrics.ranks import MISS
from recpod.inference.programs import Program
from recpod.models.base import SequenceModel
from recpod.schema import RESERVED_ROWS, Seen
from recpod.tasks.next_item.recommender import ITEMS
from recpod.tasks.next_item.scoring.scorer import SequenceScorer, score_items
from recpod.training.step import Trained

_CASES, _ITEMS = 256, 4096
"""A block of scores."""
_CASES_A_HOST = 1024


class _Fetched:
    """The vectors of some items, by catalogue position. Padding gets any of them."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.items, self.vectors = np.zeros(1, np.int64), vectors

    def __getitem__(self, at: Any) -> np.ndarray:
        if isinstance(at, slice):
            return self.vectors[at]
        return self.vectors[self.items.searchsorted(at).clip(max=len(self.items) - 1)]


class ShardedScorer:
    """`SequenceScorer.ranks`. Each host encodes a share of the histories, and then counts, for all
    of them, the items of its own part of the catalogue that score as high as the target."""

    def __init__(self, trained: Trained, counts: np.ndarray, seen: Seen) -> None:
        self._trained, self._counts, self.seen = trained, counts.astype(np.float32), seen
        self._fetched = _Fetched(self._read(np.zeros(1, np.int64)))
        self._scorer = SequenceScorer(trained.model, self._fetched, counts, seen)
        self._program = Program(_score_block, trained.model, seen)
        self._size = max(min(_ITEMS, len(counts)), _CASES)

    def ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        size = _CASES_A_HOST * self._trained.devices.hosts.count
        parts = (slice(first, first + size) for first in range(0, len(targets), size))
        return np.concatenate([self._ranks(histories[part], targets[part]) for part in parts])

    def _ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        devices, items = self._trained.devices, len(self._counts)
        states, own = devices.share_out(
            len(targets), lambda at: self._encode(histories[at], targets[at].clip(0))
        )
        above, each = np.zeros(len(targets), np.int64), -(-items // devices.hosts.count)
        first, stop = each * devices.hosts.rank, min(each * (devices.hosts.rank + 1), items)
        for start in range(first, first + each, self._size):
            block = np.arange(start, start + self._size).clip(max=items - 1)
            vectors, real = self._read(block), max(stop - start, 0)
            for at in range(0, len(targets) if real else 0, _CASES):
                part = slice(at, at + _CASES)
                scores = self._scores(histories[part], states[part], block, vectors)[:, :real]
                others = block[:real] != targets[part, None]
                above[part] += ((scores >= own[part, None]) & others).sum(1)
        reachable = (targets >= 0) & (own > -np.inf)
        return np.where(reachable, 1 + devices.gather(above).sum(0), MISS)

    def _encode(self, histories: Histories, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states, and the targets' scores. Those come from a block like any other, so that an
        item with the same vector ties with the target exactly."""
        firsts = np.maximum(histories.starts, histories.ends - self._scorer.max_length)
        events = [histories.items[a:b] for a, b in zip(firsts, histories.ends, strict=True)]
        fetched = self._fetched
        fetched.items = np.unique(np.concatenate([targets, *events]))
        fetched.vectors = self._read(fetched.items)
        states, own = self._scorer.states(histories), np.empty(len(targets), np.float32)
        for at in range(0, len(targets), _CASES):
            part = slice(at, at + _CASES)
            block = np.sort(np.resize(targets[part], self._size))
            scores = self._scores(histories[part], states[part], block, fetched[block])
            own[part] = scores[np.arange(len(scores)), block.searchsorted(targets[part])]
        return states, own

    def _scores(self, histories: Histories, states: Any, items: Any, vectors: Any) -> np.ndarray:
        at = np.arange(_CASES).clip(max=len(histories) - 1)
        repeats, empty = (
            self._scorer.repeats(histories[at], items[None]),
            histories[at].lengths == 0,
        )
        scores, finite = self._program(states[at], vectors, repeats, self._counts[items], empty)
        if not finite:
            raise TrainingDivergedError("The model gave a score that is not finite.")
        return np.asarray(scores)[: len(histories)]

    def _read(self, items: np.ndarray) -> np.ndarray:
        return self._trained.read({ITEMS: items + RESERVED_ROWS})[ITEMS]


def _score_block(model: SequenceModel, seen: Seen, states: Any, vectors: Any, *rest: Any) -> Any:
    return score_items(model, seen, states, model.encode_items(vectors), *rest)
