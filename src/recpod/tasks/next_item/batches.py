"""Training batches for sequence models. Each is a function of the data, the seed and the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Catalogue, Histories
from recpod.data.events.log import EventLog
from recpod.data.events.packing import make_layout
from recpod.data.events.repeats import LONG, LongHistories, candidate_repeats, event_repeats
from recpod.data.events.windows import StepRandom, Windows
from recpod.io.spool import Scratch, Spool, parts, slices, spooled, where, zeros
from recpod.kernel_cache import frozen
from recpod.keys.mapped import fetch_ahead, is_mapped
from recpod.models.base import Interactions
from recpod.schema import RESERVED_ROWS, SECOND, AnyArray, Layout, Repeats
from recpod.tasks.histories.sides import SideInputs
from recpod.tasks.next_item.slots import Places, find_places, read_slots


class TrainingEvents(NamedTuple):
    """Only events of the catalogue's items, and only users who have one."""

    items: np.ndarray  # catalogue positions
    seconds: np.ndarray | None
    starts: np.ndarray
    new_lengths: np.ndarray | None  # how many of each user's events no earlier run has learned
    is_target: np.ndarray | None = None

    @staticmethod
    def of(
        log: EventLog, events: np.ndarray, new_events: np.ndarray | None, catalogue: Catalogue
    ) -> "TrainingEvents":
        """`events` rise, and so do the `new_events` among them."""
        positions = catalogue.index.find(log.item_keys)
        items, seconds = Spool(log.scratch, np.int32), Spool(log.scratch, np.int64)
        is_target = Spool(log.scratch, bool)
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
            if log.is_target is not None:
                is_target.append(log.is_target[known])
        for part in () if new_events is None else parts(new_events):
            count_known(part, new_lengths)
        all_seconds, all_flags = seconds.finish(), is_target.finish()
        return TrainingEvents(
            items.finish(),
            None if log.times is None else all_seconds,
            np.append(0, lengths[lengths > 0].cumsum()),
            None if new_events is None else new_lengths[lengths > 0],
            None if log.is_target is None else all_flags,
        )

    def targets(self, scratch: Scratch) -> "TrainingEvents":
        """Without the returns and dislikes, and without the users who have nothing else."""
        if self.is_target is None:
            return self
        kept = where(scratch, len(self.items), self.is_target.__getitem__)

        def taken(column: np.ndarray) -> np.ndarray:
            return spooled(scratch, column.dtype, (column[part] for part in parts(kept)))

        seconds = None if self.seconds is None else taken(self.seconds)
        starts = np.unique(kept.searchsorted(self.starts))
        return TrainingEvents(taken(self.items), seconds, starts, None)

    def before(self, second: int) -> "TrainingEvents":
        assert self.seconds is not None
        kept = np.flatnonzero(self.seconds < second)
        is_target = None if self.is_target is None else self.is_target[kept]
        starts = np.unique(kept.searchsorted(self.starts))
        return TrainingEvents(self.items[kept], self.seconds[kept], starts, None, is_target)

    def no_later_than(self, second: int, scratch: Scratch) -> "TrainingEvents":
        """With any later events moved to that time."""
        assert self.seconds is not None
        if all(part.max() <= second for part in parts(self.seconds)):
            return self
        clipped = (part.clip(max=second) for part in parts(self.seconds))
        return self._replace(seconds=spooled(scratch, np.int64, clipped))

    def latest_histories(self, most: int) -> Histories:
        """The whole histories of the users who were active last."""
        assert self.seconds is not None
        users = np.sort(np.argsort(self.seconds[self.starts[1:] - 1], kind="stable")[-most:])
        return Histories.of(self.items, self.seconds, self.starts[users], self.starts[users + 1])

    def interactions(self, counts: np.ndarray) -> Interactions:
        seconds = None if self.seconds is None else frozen(self.seconds)
        return Interactions(frozen(self.items), seconds, frozen(self.starts), frozen(counts))

    def has_next_item(self) -> bool:
        """Whether any target follows another event."""
        if self.is_target is None:
            return len(self.items) > len(self.starts) - 1
        targets = sum(map(np.count_nonzero, parts(self.is_target)))
        return bool(targets > np.count_nonzero(self.is_target[self.starts[:-1]]))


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
    sides: SideInputs | None


@dataclass(frozen=True)
class Sampling:
    """A row's negatives, drawn by popularity. With none, every item is a candidate."""

    negatives: int = 0
    from_row: int = 0
    """How many of them come from the row's own events. Where people repeat themselves, those
    few items hold most of the probability, and a draw from the catalogue would seldom meet them."""


class SequenceBatches:
    """Every target but a user's first event is predicted once an epoch. See `Batches`."""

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
        is_target: np.ndarray | None = None,
        sides: Callable[[np.ndarray, StepRandom], SideInputs] | None = None,
    ) -> None:
        """`spans` says how many of each user's latest events train. By default, all.

        With `masked`, a slot's target is its own event, and only that share of the slots and each
        window's last have weight. The higher `fading`, the less a user's older events count.
        `alpha` is for `shorten`. An event that `is_target` does not mark is only an input.
        """
        self._masked, self._fading, self._sides = masked, fading, sides
        self._ahead = 0 if masked else 1  # from a slot's event to its target
        self._items, self._starts, self._is_target = items, starts, is_target
        self._has_times = times is not None
        self._times = zeros(scratch, np.int64, len(items)) if times is None else times
        self.length, self.sampling, self._recency = length, sampling, recency
        self._event_repeats = event_repeats(items, self._times, starts, len(counts), scratch)
        self._long = LongHistories.of(items, starts[:-1], starts[1:], scratch)
        self._chances = _chances_as_negative(items, counts, is_target)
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
        places = find_places(events, self._starts, self._ahead)
        self._fetch_ahead(places, positions)
        timed = self._has_times & random.shown_times(positions)
        log = self._items, self._times, self._event_repeats, self._is_target
        slots = read_slots(places, *log, timed, self._fading)
        candidates, log_expected = self._candidates(slots.targets, slots.has_target, random.uniform)
        repeats = candidate_repeats(
            self._items,
            self._times,
            places.starts,
            places.targets,
            slots.request_times,
            timed,
            candidates,
            self._recency,
            self._long,
        )
        asked = slots.has_target
        if self._masked:
            asked = asked & (_ends_window(positions) | (random.uniform(self.length) < self._masked))
        rows = {
            "events": slots.event_rows,
            "targets": slots.target_rows,
            "candidates": candidates + RESERVED_ROWS,
        }
        each_row = (len(events), candidates.shape[1])
        return rows, SequenceInputs(
            asked.astype(np.float32),
            slots.emphasis,
            random.seeds(),
            make_layout(positions, slots.times, slots.request_times, timed),
            slots.targets,
            np.broadcast_to(candidates, each_row),
            np.broadcast_to(log_expected, each_row),
            repeats,
            Repeats(*slots.target_repeats),
            self._sides(places.targets, random) if self._sides else None,
        )

    def _fetch_ahead(self, places: Places, positions: np.ndarray) -> None:
        """Each window's history, up to its last target. Of a long one, only the end is read."""
        arrays = self._items, self._times, self._event_repeats.T
        if not any(map(is_mapped, arrays)):
            return
        last = _ends_window(positions) & (places.targets > 0)
        ends = places.targets[last] + 1
        firsts = np.maximum(places.starts[last], ends - LONG - self.length)
        for array in arrays:
            fetch_ahead(array, firsts, ends - firsts)

    def _candidates(
        self, targets: np.ndarray, has_target: np.ndarray, draw: Callable[[int], np.ndarray]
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
        filled = has_target.sum(1, keepdims=True).clip(min=1)
        slots = np.argsort(~has_target, 1, kind="stable")  # those with a target come first
        picks = ((np.arange(from_row) + draw(from_row)) / from_row * filled).astype(np.int64)
        picked = np.take_along_axis(targets, np.take_along_axis(slots, picks, 1), 1)
        candidates = np.sort(np.hstack([candidates, picked]))
        in_row = (candidates[:, :, None] == np.where(has_target, targets, -1)[:, None]).sum(-1)
        expected = drawn * self._chances[candidates] + from_row * in_row / filled
        return candidates, np.log(expected).astype(np.float32)


def _ends_window(positions: np.ndarray) -> np.ndarray:
    return np.append(positions.ravel()[1:], 0).reshape(positions.shape) == 0


def _chances_as_negative(
    items: np.ndarray, counts: np.ndarray, is_target: np.ndarray | None
) -> np.ndarray:
    """Dislikes count here: an item that is never drawn would never have its score pushed down."""
    if is_target is not None:
        counts = counts.copy()
        for span in slices(len(items)):
            np.add.at(counts, items[span][~is_target[span]], 1)
    counts = np.maximum(counts, 1)
    return counts / counts.sum()
