"""Scoring the catalogue after a history: all of it, or a shortlist."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recpod.data.events.histories import Histories
from recpod.data.events.packing import Packing, make_layout
from recpod.data.events.repeats import candidate_repeats
from recpod.evaluation.metrics.ranks import MISS
from recpod.inference.programs import Program, blocks, check_finite, sizes_up_to
from recpod.models.base import ItemVectors, SequenceModel
from recpod.schema import Layout, Repeats, Seen
from recpod.tasks.next_item.scoring.search import ItemIndex
from recpod.tasks.next_item.scoring.selection import NO_ITEMS, ItemFilter, best_of

_BLOCK_EVENTS = 6400
_BLOCK_SCORES = 1 << 20
_HISTORIES_AT_ONCE = 1 << 14
_PIECE, _PIECES = 256, sizes_up_to(64)
"""A shortlist is scored in pieces of this many items, in blocks of so many pieces."""

Top = tuple[np.ndarray, np.ndarray]


class SequenceScorer:
    """A model, the vectors of its catalogue, and the rule for items already seen.

    A history's last `model.max_length` events go through the model. The seen rule and the repeat
    term look at all of it. An empty history gets the items' training counts as its scores.
    `vectors` gives float32 rows when indexed. With an `index`, `top` scores only what that finds.
    """

    def __init__(
        self,
        model: SequenceModel,
        vectors: Any,
        counts: np.ndarray,
        seen: Seen,
        index: ItemIndex | None = None,
    ) -> None:
        self.model = jax.device_put(model)
        self.vectors, self.seen, self.index = vectors, seen, index
        self.max_length, self._counts = model.max_length, counts.astype(np.float32)
        self._encode = Program(_encode, self.model)
        self._score_all = Program(score_items, self.model, seen, form=len(counts))
        self._score_some = Program(_score_some, self.model, seen)
        self._row_sizes = sizes_up_to(min(max(_BLOCK_EVENTS // model.max_length, 2), 256))
        self._score_sizes = sizes_up_to(min(max(_BLOCK_SCORES // len(counts), 4), 256))
        self._width = jax.eval_shape(model.encode_items, vectors[:1]).as_candidate.shape[-1]

    def top(
        self,
        histories: Histories,
        k: int,
        choices: Sequence[ItemFilter] | None = None,
        withdrawn: np.ndarray | None = None,
    ) -> Top:
        """The best items and their scores, `[histories, min(k, items)]`, the more popular first
        on a tie. Where too few items are eligible, the rest are -1 with a score of -inf.

        `choices` has one for each history, and `withdrawn` is a mask over the catalogue.
        """
        k, choices = min(k, len(self._counts)), choices or [ItemFilter()] * len(histories)
        items, best = (np.empty((len(histories), k), kind) for kind in (np.int32, np.float32))
        listed = np.array([bool(self.index) or each.allowed is not None for each in choices], bool)
        for first, some, states in self._parts(histories):
            for find, wanted in ((self._top_of_all, False), (self._top_of_lists, True)):
                if len(at := np.flatnonzero(listed[first : first + len(some)] == wanted)):
                    own = [choices[first + each] for each in at.tolist()]
                    found = find(some[at], states[at], k, own, withdrawn)
                    items[first + at], best[first + at] = found
        return items, best

    def ranks(self, histories: Histories, targets: np.ndarray) -> np.ndarray:
        """Each target's rank from 1, below all it ties with. `MISS` if it is -1 or excluded."""
        ranks = np.empty(len(histories), np.int64)
        for first, some, states in self._parts(histories):
            for part, scores in self._scores(some, states):
                rows = slice(first + part.start, first + part.stop)
                own = scores[np.arange(len(scores)), targets[rows]]
                reachable = (targets[rows] >= 0) & (own > -np.inf)
                ranks[rows] = np.where(reachable, (scores >= own[:, None]).sum(1), MISS)
        return ranks

    def states(self, histories: Histories) -> np.ndarray:
        """The state after each history's last event."""
        firsts, lengths = self.windows(histories)
        packing = Packing.plan(firsts, lengths, self.max_length)
        states = np.zeros((len(histories), self._width), np.float32)
        for rows, size in blocks(len(packing), self._row_sizes):
            events, owners, positions = packing.fill(np.arange(rows.start, rows.start + size))
            last = (owners >= 0) & (positions == lengths[owners] - 1)
            inputs = self.events(histories, events, owners, positions, last)
            states[owners[last]] = np.asarray(self._encode(*inputs))[last]
        return states

    def windows(self, histories: Histories) -> tuple[np.ndarray, np.ndarray]:
        """The first event that the model reads of each history, and how many slots it takes."""
        mask = self.model.fills_in & (histories.lengths > 0)
        lengths = np.minimum(histories.lengths, self.max_length - mask)
        return histories.ends - lengths, lengths + mask

    def events(
        self,
        histories: Histories,
        events: np.ndarray,
        owners: np.ndarray,
        positions: np.ndarray,
        last: np.ndarray,
    ) -> tuple[np.ndarray, Layout]:
        """What the model reads of rows of events, as `Packing.fill` gives them."""
        mask = last & self.model.fills_in
        events = events - mask
        following = histories.times[np.minimum(events + 1, len(histories.times) - 1)]
        vectors = self.vectors[histories.items[events]]
        vectors[mask] = 0
        return vectors, make_layout(
            positions,
            histories.times[events],
            np.where(last, histories.request_times[owners], following),
            np.where(last, histories.has_request_time[owners], histories.has_times[owners]),
        )

    def repeats(self, histories: Histories, candidates: np.ndarray) -> Repeats:
        """`[histories, n]`. `candidates` are sorted, with a row for each history or one for all."""
        own = histories.starts, histories.ends, histories.request_times, histories.has_request_time
        axis = 0 if len(candidates) == 1 else 1
        queries: Any = (np.expand_dims(array, axis) for array in own)
        rest = candidates, self.model.reads_recency, histories.long
        codes = candidate_repeats(histories.items, histories.times, *queries, *rest)  # type: ignore[call-arg]
        return Repeats(*(None if each is None else each.squeeze(axis) for each in codes))

    def warm(self) -> None:
        """Compile every shape that `top` can need."""

        def alike(count: int, length: int) -> Histories:
            bounds = np.arange(count + 1) * length
            return Histories.of(np.zeros(count * length, np.int32), None, bounds[:-1], bounds[1:])

        for size in self._row_sizes:
            self.states(alike(size, self.max_length))
        for size in (1,) if self.index else self._score_sizes:
            self.top(alike(size, 1), 1)
        for size in _PIECES:
            self.top(alike(size, 1), 1, [ItemFilter(np.zeros(1, np.int32))] * size)

    @functools.cached_property
    def _catalogue(self) -> tuple[ItemVectors, jax.Array, np.ndarray]:
        """A copy for this process, which a model with an index never makes to serve."""
        items = Program(_encode_catalogue, self.model, form=len(self._counts))(self.vectors[:])
        return items, jax.device_put(self._counts), np.arange(len(self._counts), dtype=np.int32)

    def _parts(self, histories: Histories) -> Iterator[tuple[int, Histories, np.ndarray]]:
        for first in range(0, len(histories), _HISTORIES_AT_ONCE):
            some = histories[first : first + _HISTORIES_AT_ONCE]
            yield first, some, self.states(some)

    def _scores(self, histories: Histories, states: np.ndarray) -> Iterator[tuple[slice, Any]]:
        items, counts, everything = self._catalogue
        for part, size in blocks(len(histories), self._score_sizes):
            chosen = _padded(part, size)
            block = histories[chosen]
            repeats, empty = self.repeats(block, everything[None]), block.lengths == 0
            yield (
                part,
                _checked(part, *self._score_all(states[chosen], items, repeats, counts, empty)),
            )

    def _top_of_all(
        self,
        histories: Histories,
        states: np.ndarray,
        k: int,
        choices: list[ItemFilter],
        barred: Any,
    ) -> Top:
        found = []
        for part, scores in self._scores(histories, states):
            if any(len(choice.blocked) for choice in choices[part]):
                scores = scores.copy()
                for row, choice in zip(scores, choices[part], strict=True):
                    row[choice.blocked] = -np.inf
            found.append(best_of(scores, k, barred))
        items, best = zip(*found, strict=True)
        return np.concatenate(items), np.concatenate(best)

    def _top_of_lists(
        self,
        histories: Histories,
        states: np.ndarray,
        k: int,
        choices: list[ItemFilter],
        barred: Any,
    ) -> Top:
        histories = histories.indexed()  # each piece of a list asks about the whole history
        lists = [
            self._shortlist(histories.items[start:end], state, k, choice, barred)
            for start, end, state, choice in zip(
                histories.starts, histories.ends, states, choices, strict=True
            )
        ]
        pieces = np.array([-(-len(each) // _PIECE) for each in lists])
        padded = [
            each[_padded(slice(0, len(each)), count * _PIECE)]
            for each, count in zip(lists, pieces, strict=True)
        ]
        candidates = np.concatenate(padded).astype(np.int32).reshape(-1, _PIECE)
        owners, scores = np.repeat(np.arange(len(lists)), pieces), np.empty(candidates.shape, "f4")
        for part, size in blocks(len(owners), _PIECES):
            chosen = _padded(part, size)
            block, own = histories[owners[chosen]], candidates[chosen]
            inputs = states[owners[chosen]], self.vectors[own], self.repeats(block, own)
            scores[part] = _checked(
                part, *self._score_some(*inputs, self._counts[own], block.lengths == 0)
            )
        items, best = np.full((len(lists), k), -1), np.full((len(lists), k), -np.inf, np.float32)
        for at, (own, end) in enumerate(zip(lists, pieces.cumsum(), strict=True)):
            if len(own):
                row = scores[end - pieces[at] : end].reshape(1, -1)[:, : len(own)]
                (columns,), (best[at],) = best_of(row, k, None)
                items[at] = np.where(columns < 0, -1, own[columns])
        return items, best

    def _shortlist(
        self, had: np.ndarray, state: np.ndarray, k: int, choice: ItemFilter, barred: Any
    ) -> np.ndarray:
        """Sorted. The index knows nothing of repeats, so the history's own items join it."""

        excluded, again = (had, NO_ITEMS) if self.seen == "exclude" else (NO_ITEMS, had)
        unwanted = np.sort(np.concatenate([choice.blocked, excluded, [len(self._counts)]]))

        def eligible(items: np.ndarray) -> np.ndarray:
            free = unwanted[unwanted.searchsorted(items)] != items
            return free if barred is None else free & ~barred[items]

        if choice.allowed is not None:
            return choice.allowed[eligible(choice.allowed)]
        assert self.index
        found = self.index.find(state if len(had) else None, k, eligible)
        return np.union1d(found, again[eligible(again)])


def _padded(part: slice, size: int) -> np.ndarray:
    """The part's positions, and then its last again."""
    return np.minimum(np.arange(part.start, part.start + size), part.stop - 1)


def _checked(part: slice, scores: jax.Array, finite: jax.Array) -> np.ndarray:
    check_finite(np.asarray(finite))
    return np.asarray(scores)[: part.stop - part.start]


def _encode_catalogue(model: SequenceModel, vectors: jax.Array) -> ItemVectors:
    return model.encode_items(vectors)._replace(as_event=None)


def _encode(model: SequenceModel, vectors: jax.Array, layout: Layout) -> jax.Array:
    return model.encode(model.encode_items(vectors), layout)


def score_items(
    model: SequenceModel,
    seen: Seen,
    states: jax.Array,
    candidates: ItemVectors,
    repeats: Repeats,
    counts: jax.Array,
    empty: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The scores, with -inf for an item that is not eligible; and whether all were finite."""
    scores = jnp.where(empty[..., None], counts, model.score(states, candidates, repeats))
    eligible = jnp.where(repeats.had > 0, -jnp.inf, scores) if seen == "exclude" else scores
    return eligible, jnp.isfinite(scores).all()


def _score_some(
    model: SequenceModel, seen: Seen, states: jax.Array, vectors: jax.Array, *rest: Any
) -> tuple[jax.Array, jax.Array]:
    """Each state against candidates of its own."""
    states, repeats, counts, empty = jax.tree.map(lambda x: x[:, None], (states, *rest))
    items = model.encode_items(vectors)
    scores, finite = score_items(model, seen, states, items, repeats, counts, empty)
    return scores[:, 0], finite
