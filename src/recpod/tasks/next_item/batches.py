"""Training batches for sequence models. Each is a function of the data, the seed and the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.data.events.packing import make_layout
from recpod.data.events.repeats import LONG, LongHistories, candidate_repeats, event_repeats
from recpod.data.events.windows import Windows
from recpod.io.spool import Scratch, Spool, parts, zeros
from recpod.keys.mapped import fetch_ahead
from recpod.schema import PADDING, RESERVED_ROWS, SECOND, AnyArray, Layout, Repeats

_RECENT_EVENTS = 50


class TrainingEvents(NamedTuple):
    """Only events of the catalogue's items, and only users who have one."""

    items: np.ndarray  # catalogue positions
    seconds: np.ndarray | None
    starts: np.ndarray
    new_lengths: np.ndarray | None  # how many of each user's events no earlier run has learned

    @staticmethod
    def of(
        log: EventLog, events: np.ndarray, new_events: np.ndarray | None, catalogue: Catalogue
    ) -> "TrainingEvents":
        """`events` rise, and so do the `new_events` among them."""
        positions = catalogue.index.find(log.item_keys)
        items, seconds = Spool(log.scratch, np.int32), Spool(log.scratch, np.int64)
        lengths, new_lengths = np.zeros((2, len(log.user_ids)), np.int64)

        def count_known(part: np.ndarray, by_user: np.ndarray) -> np.ndarray:
            first, last = log.users_at(part[[0, -1]])
            known = part[positions[log.items[part]] >= 0]
            by_user[first : last + 1] += np.diff(known.searchsorted(log.starts[first : last + 2]))
            return known

        for part in parts(events):
            known = count_known(part, lengths)
            items.append(positions[log.items[known]])
            if log.times is not None:
                seconds.append(log.times[known] // SECOND)
        for part in () if new_events is None else parts(new_events):
            count_known(part, new_lengths)
        all_seconds = seconds.finish()
        return TrainingEvents(
            items.finish(),
            None if log.times is None else all_seconds,
            np.append(0, lengths[lengths > 0].cumsum()),
            None if new_events is None else new_lengths[lengths > 0],
        )


class SequenceInputs(NamedTuple):
    """Over `[rows, length]` targets and each row's `n` candidates."""

    weights: AnyArray
    emphasis: AnyArray  # of each target in the loss
    seeds: AnyArray  # [rows], for dropout
    layout: Layout
    targets: AnyArray  # catalogue positions, like the next
    candidates: AnyArray  # [rows, n]
    log_expected: AnyArray  # [rows, n]
    repeats: Repeats  # [rows, length, n]
    target_repeats: Repeats  # [rows, length, 1]


@dataclass(frozen=True)
class Sampling:
    """A row's negatives, drawn by popularity. With none, every item is a candidate."""

    negatives: int = 0
    from_row: int = 0
    """How many of them come from the row's own events. Where people repeat themselves, those
    few items hold most of the probability, and a draw from the catalogue would seldom meet them."""


class SequenceBatches:
    """Every training event but a user's first is a target once an epoch. See `Batches`."""

    def __init__(
        self,
        items: np.ndarray,
        times: np.ndarray | None,
        starts: np.ndarray,
        counts: np.ndarray,
        *,
        length: int,
        batch_size: int,
        sampling: Sampling,
        recency: bool,
        seed: int,
        spans: np.ndarray | None = None,
        scratch: Scratch = None,
        masked: float = 0.0,
        fading: float = 0.0,
        alpha: float | None = None,
    ) -> None:
        """`spans` says how many of each user's latest events train. By default, all.

        With `masked`, a slot's target is its own event, and only that share of the slots and each
        window's last have weight. The higher `fading`, the less a user's older events count.
        `alpha` is for `shorten`.
        """
        self._masked, self._fading = masked, fading
        self._ahead = 0 if masked else 1  # from a slot's event to its target
        self._items, self._starts = items, starts
        self._has_times = times is not None
        self._times = zeros(scratch, np.int64, len(items)) if times is None else times
        self.length, self.sampling, self._recency = length, sampling, recency
        self._event_repeats = event_repeats(items, self._times, starts, len(counts), scratch)
        self._long = LongHistories.of(items, starts[:-1], starts[1:], scratch)
        self._chances = counts / counts.sum()
        self._cumulative = np.cumsum(self._chances)
        spans = np.diff(starts) if spans is None else spans
        inputs = np.where(spans > 1, spans - self._ahead, 0)
        self._windows = Windows(starts[1:] - spans, inputs, length, batch_size, seed, alpha)
        self.rows, self.steps_per_epoch = self._windows.rows, self._windows.steps_per_epoch

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], SequenceInputs]:
        """Table rows by feature, and the rest of what the loss needs, for a share of its rows."""
        events, positions, random = self._windows.take(step, share)
        draw = random.uniform
        real = events >= 0
        events = np.where(real, events, 0)
        following = np.where(real, events + self._ahead, 0)
        users = np.searchsorted(self._starts, events, "right") - 1
        starts = self._starts[users]
        later = self._starts[users + 1] - following - 1
        last = np.append(positions.ravel()[1:], 0).reshape(positions.shape) == 0
        self._fetch_ahead(starts, following, last)
        inputs, targets = self._items[events], self._items[following]

        timed = self._has_times & random.shown_times(positions)
        request_times = self._times[following]
        candidates, log_expected = self._candidates(targets, real, draw)
        repeats = candidate_repeats(
            self._items,
            self._times,
            starts,
            following,
            request_times,
            timed,
            candidates,
            self._recency,
            self._long,
        )
        asked = real & (last | (draw(self.length) < self._masked)) if self._masked else real
        emphasis = (1 + later / _RECENT_EVENTS) ** -self._fading
        had, age, gap = self._event_repeats[:, following, None]
        rows = {
            "events": np.where(real, inputs + RESERVED_ROWS, PADDING),
            "targets": np.where(real, targets + RESERVED_ROWS, PADDING),
            "candidates": candidates + RESERVED_ROWS,
        }
        each_row = (len(events), candidates.shape[1])
        return rows, SequenceInputs(
            asked.astype(np.float32),
            emphasis.astype(np.float32),
            random.seeds(),
            make_layout(positions, self._times[events], request_times, timed),
            targets,
            np.broadcast_to(candidates, each_row),
            np.broadcast_to(log_expected, each_row),
            repeats,
            Repeats(had, age, gap * timed[..., None]),
        )

    def _fetch_ahead(self, starts: np.ndarray, targets: np.ndarray, last: np.ndarray) -> None:
        """Each window's history, up to its `last` target. Of a long one, only the end is read."""
        last = last & (targets > 0)
        ends = targets[last] + 1
        firsts = np.maximum(starts[last], ends - LONG - self.length)
        for array in (self._items, self._times, self._event_repeats.T):
            fetch_ahead(array, firsts, ends - firsts)

    def _candidates(
        self, targets: np.ndarray, real: np.ndarray, draw: Callable[[int], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sorted candidates, and the log of how often each is expected among them."""
        size, from_row = len(self._chances), self.sampling.from_row
        if not self.sampling.negatives:
            return np.arange(size, dtype=np.int32)[None], np.zeros((1, size), np.float32)
        drawn = self.sampling.negatives - from_row
        # One draw from each of `drawn` equal slices of the distribution: less noise, same mean.
        points = (np.arange(drawn) + draw(drawn)) / drawn
        candidates = np.searchsorted(self._cumulative, points).clip(max=size - 1).astype(np.int32)
        if not from_row:
            return candidates, np.log(drawn * self._chances[candidates]).astype(np.float32)
        filled = real.sum(1, keepdims=True)
        picks = ((np.arange(from_row) + draw(from_row)) / from_row * filled).astype(np.int64)
        candidates = np.sort(np.hstack([candidates, np.take_along_axis(targets, picks, 1)]))
        in_row = (candidates[:, :, None] == np.where(real, targets, -1)[:, None]).sum(-1)
        expected = drawn * self._chances[candidates] + from_row * in_row / filled
        return candidates, np.log(expected).astype(np.float32)
