"""Ranking the catalogue where no device holds all of the items' vectors."""

import jax
import numpy as np

from recpod.data.events.histories import Histories
from recpod.evaluation.metrics.ranks import MISS
from recpod.inference.programs import Program, check_finite
from recpod.models.base import SequenceModel
from recpod.schema import RESERVED_ROWS, Repeats, Seen
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.next_item.scoring.scorer import SequenceScorer, score_items
from recpod.training.step import TrainedModel

_CASES, _ITEMS = 256, 4096
"""A block of scores."""
_CASES_PER_HOST = 1024


class _FetchedItems:
    """The vectors of some items, by catalogue position. Padding gets any of them."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.items, self.vectors = np.zeros(1, np.int64), vectors

    def __getitem__(self, positions: slice | np.ndarray) -> np.ndarray:
        if isinstance(positions, slice):
            return self.vectors[positions]
        return self.vectors[self.items.searchsorted(positions).clip(max=len(self.items) - 1)]


class ShardedScorer:
    """`SequenceScorer.ranks`. Each host encodes a share of the histories, and then counts, for all
    of them, the items of its own part of the catalogue that score as high as the target."""

    def __init__(self, trained: TrainedModel, counts: np.ndarray, seen: Seen) -> None:
        self._trained, self.seen = trained, seen
        self._fetched = _FetchedItems(self._read(np.zeros(1, np.int64)))
        self._scorer = SequenceScorer(trained.model, self._fetched, counts, seen)
        self.model, self._counts = self._scorer.model, self._scorer.counts
        self._program = Program(_score_block, trained.model, seen)
        self._size = max(min(_ITEMS, len(counts)), _CASES)

    def ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        size = _CASES_PER_HOST * self._trained.devices.hosts.count
        parts = (slice(first, first + size) for first in range(0, len(targets), size))
        return np.concatenate([self._ranks(histories[part], targets[part]) for part in parts])

    def _ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        devices, items = self._trained.devices, len(self._counts)
        states, target_scores = devices.share_out(
            len(targets), lambda share: self._encode(histories[share], targets[share].clip(0))
        )
        items_per_host = -(-items // devices.hosts.count)
        first = items_per_host * devices.hosts.rank
        stop = min(first + items_per_host, items)
        above = np.zeros(len(targets), np.int64)
        for start in range(first, first + items_per_host, self._size):
            block = np.arange(start, start + self._size).clip(max=items - 1)
            vectors = self._read(block)  # even past the end, since every host must read together
            real = max(stop - start, 0)
            for first_case in range(0, len(targets) if real else 0, _CASES):
                cases = slice(first_case, first_case + _CASES)
                scores = self._scores(histories[cases], states[cases], block, vectors)[:, :real]
                is_rival = block[:real] != targets[cases, None]
                above[cases] += ((scores >= target_scores[cases, None]) & is_rival).sum(1)
        reachable = (targets >= 0) & (target_scores > -np.inf)
        return np.where(reachable, 1 + devices.gather(above).sum(0), MISS)

    def _encode(self, histories: Histories, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states, and the targets' scores. Those come from a block like any other, so that an
        item with the same vector ties with the target exactly."""
        firsts = np.maximum(histories.starts, histories.ends - self._scorer.max_length)
        events = [histories.items[a:b] for a, b in zip(firsts, histories.ends, strict=True)]
        fetched = self._fetched
        fetched.items = np.unique(np.concatenate([targets, *events]))
        fetched.vectors = self._read(fetched.items)
        states = self._scorer.states(histories)
        target_scores = np.empty(len(targets), np.float32)
        for first in range(0, len(targets), _CASES):
            cases = slice(first, first + _CASES)
            block = np.sort(np.resize(targets[cases], self._size))
            scores = self._scores(histories[cases], states[cases], block, fetched[block])
            columns = block.searchsorted(targets[cases])
            target_scores[cases] = scores[np.arange(len(scores)), columns]
        return states, target_scores

    def _scores(
        self, histories: Histories, states: np.ndarray, items: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        rows = np.arange(_CASES).clip(max=len(histories) - 1)
        padded = histories[rows]
        repeats = self._scorer.repeats(padded, items[None])
        scores, all_finite = self._program(
            states[rows], vectors, repeats, self._counts[items], padded.lengths == 0
        )
        check_finite(all_finite)
        return np.asarray(scores)[: len(histories)]

    def _read(self, items: np.ndarray) -> np.ndarray:
        return self._trained.read({ITEMS: items + RESERVED_ROWS})[ITEMS]


def _score_block(
    model: SequenceModel,
    seen: Seen,
    states: jax.Array,
    vectors: jax.Array,
    repeats: Repeats,
    counts: jax.Array,
    is_empty: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    return score_items(model, seen, states, model.encode_items(vectors), repeats, counts, is_empty)
