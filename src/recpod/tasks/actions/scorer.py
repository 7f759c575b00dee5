"""The logits of a user's actions on an item: for the events of a log, and for candidates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from recpod.data.events.packing import Packing, make_layout
from recpod.inference.programs import Program, blocks, check_finite
from recpod.models.sequence.hstu_rank import HSTURank, Tokens
from recpod.schema import PADDING
from recpod.tasks.actions.batches import ActionLog

_BLOCK_EVENTS = 6400
_CANDIDATES = (16, 128, 1024)
"""The sizes of a micro-batch."""


class CandidateQuery(NamedTuple):
    """`history.seconds` mean nothing unless `has_times`."""

    history: ActionLog
    has_times: bool
    request_time: int | None
    candidates: np.ndarray  # table rows


class ActionScorer:
    """An item is scored after the `model.max_length - 1` events before it.

    `lookup` gives the float32 vectors of table rows, in an array of any shape.
    """

    def __init__(self, model: HSTURank, lookup: Callable[[np.ndarray], np.ndarray]) -> None:
        self.model, self._lookup = model, lookup
        self._whole = Program(HSTURank.__call__, model)
        self._remember = Program(HSTURank.remember, model)
        self._rank = Program(HSTURank.rank, model)

    def of_events(
        self, log: ActionLog, firsts: np.ndarray, events: np.ndarray, has_times: bool
    ) -> np.ndarray:
        """`[events, actions]`. Each takes a pass over its window. `firsts` start the histories."""
        length = self.model.max_length
        lengths = np.minimum(events - firsts + 1, length)
        packing = Packing.plan(events - lengths + 1, lengths, length)
        logits = np.empty((len(events), self.model.actions), "f4")
        size = _BLOCK_EVENTS // length + 1
        for row in range(0, len(packing), size):
            slots, owners, positions = packing.fill(np.arange(row, row + size))
            tokens = self._tokens(log, slots, firsts[owners], positions, has_times)
            last = (owners >= 0) & (slots == events[owners])
            logits[owners[last]] = np.asarray(self._whole(tokens))[last]
        return _checked(logits)

    def of_candidates(self, request: CandidateQuery) -> np.ndarray:
        """`[candidates, actions]`, equal to `of_events`' of each. The history takes one pass."""
        history, has_times, request_time, candidates = request
        end, slots = len(history.rows), np.arange(self.model.max_length)[None]
        length = min(end, self.model.max_length - 1)
        padded = ActionLog(*(np.append(own, 0) for own in history))  # so that padding has an event
        events = np.where(slots < length, end - length + slots, -1)
        positions = np.where(slots < length, slots, 0).astype(np.int32)
        tokens = self._tokens(padded, events, 0, positions, has_times)
        memory, one = self._remember(tokens), np.ones((1, 1), np.int32)
        earlier, signs = padded.before(end * one, one == (end > 0), self.model.actions)
        now, timed = np.full((1, 1), request_time or 0), has_times and request_time is not None
        shared = self._lookup(earlier), signs, make_layout(length * one, now, now, one == timed)
        logits = np.empty((len(candidates), self.model.actions), np.float32)
        for part, size in blocks(len(candidates), _CANDIDATES, slack=256):
            own = Tokens(self._lookup(np.resize(candidates[part], (1, size))), *shared)
            found = np.asarray(self._rank(memory, tokens.layout.times, own))
            logits[part] = found[0, : part.stop - part.start]
        return _checked(logits)

    def warm(self) -> CandidateQuery:
        """Compile every shape that `of_candidates` can need, and return a small request."""
        for size in reversed(_CANDIDATES):
            request = CandidateQuery(
                ActionLog(*np.zeros((3, 0), int)), False, None, np.full(size, PADDING)
            )
            self.of_candidates(request)
        return request

    def _tokens(
        self,
        log: ActionLog,
        events: np.ndarray,
        firsts: Any,
        positions: np.ndarray,
        has_times: bool,
    ) -> Tokens:
        earlier, signs = log.before(events, events > firsts, self.model.actions)
        items, earlier = self._lookup(np.stack([log.rows[events], earlier]))
        seconds, timed = log.seconds[events], np.full(events.shape, has_times)
        return Tokens(items, earlier, signs, make_layout(positions, seconds, seconds, timed))


def _checked(logits: np.ndarray) -> np.ndarray:
    check_finite(np.isfinite(logits).all())
    return logits
