"""What each slot of a batch's rows reads from the log, in two passes that hold no Python lock."""

from typing import NamedTuple

import numpy as np

from recpod.kernel_cache import kernel
from recpod.schema import PADDING, RESERVED_ROWS

_RECENT_EVENTS = 50


class Places(NamedTuple):
    """Positions in the log, `[rows, length]`. Padding has those of the log's first event."""

    events: np.ndarray
    targets: np.ndarray
    starts: np.ndarray  # of the user's history
    later: np.ndarray  # how many of the user's events follow the target
    is_real: np.ndarray


class Slots(NamedTuple):
    """Over `[rows, length]`."""

    event_rows: np.ndarray  # of the item table, like the next
    target_rows: np.ndarray
    targets: np.ndarray  # catalogue positions
    has_target: np.ndarray
    times: np.ndarray
    request_times: np.ndarray
    emphasis: np.ndarray
    target_repeats: np.ndarray  # [3, rows, length, 1]


def find_places(events: np.ndarray, starts: np.ndarray, ahead: int) -> Places:
    """A slot's target is `ahead` of its event, which is -1 for padding."""
    return Places(*_find(events, starts, ahead))


def read_slots(
    places: Places,
    items: np.ndarray,
    times: np.ndarray,
    repeats: np.ndarray,
    is_target: np.ndarray | None,
    timed: np.ndarray,
    fading: float,
) -> Slots:
    """The arrays from `items` to `is_target` are the log's. `timed` is over the slots."""
    read = places.events, places.targets, places.later, places.is_real
    return Slots(*_read(*read, items, times, repeats, is_target, timed, float(fading)))


@kernel
def _find(slots: np.ndarray, user_starts: np.ndarray, ahead: int) -> tuple[np.ndarray, ...]:
    events, is_real = np.maximum(slots, 0), slots >= 0
    targets, starts, later = np.empty_like(events), np.empty_like(events), np.empty_like(events)
    start = stop = 0
    for row, column in np.ndindex(slots.shape):
        slot, event = (row, column), events[row, column]
        if not start <= event < stop:
            user = np.searchsorted(user_starts, event, "right") - 1
            start, stop = user_starts[user], user_starts[user + 1]
        targets[slot] = event + ahead * is_real[slot]
        starts[slot], later[slot] = start, stop - targets[slot] - 1
    return events, targets, starts, later, is_real


@kernel
def _read(
    events: np.ndarray,
    target_events: np.ndarray,
    later: np.ndarray,
    is_real: np.ndarray,
    items: np.ndarray,
    times: np.ndarray,
    repeats: np.ndarray,
    is_target: np.ndarray | None,
    timed: np.ndarray,
    fading: float,
) -> tuple[np.ndarray, ...]:
    shape = events.shape
    event_rows, target_rows = np.empty(shape, np.int32), np.empty(shape, np.int32)
    targets, has_target = np.empty(shape, np.int32), is_real.copy()
    event_times, request_times = np.empty(shape, np.int64), np.empty(shape, np.int64)
    emphasis, codes = np.ones(shape, np.float32), np.empty((3, shape[0], shape[1], 1), np.uint8)
    for row, column in np.ndindex(shape):
        slot = row, column
        event, target = events[slot], target_events[slot]
        targets[slot] = items[target]
        event_rows[slot] = items[event] + RESERVED_ROWS if is_real[slot] else PADDING
        target_rows[slot] = items[target] + RESERVED_ROWS if is_real[slot] else PADDING
        if is_target is not None:
            has_target[slot] &= is_target[target]
        event_times[slot], request_times[slot] = times[event], times[target]
        if fading:
            emphasis[slot] = (1 + later[slot] / _RECENT_EVENTS) ** -fading
        codes[0, row, column, 0], codes[1, row, column, 0] = repeats[0, target], repeats[1, target]
        codes[2, row, column, 0] = repeats[2, target] * timed[slot]
    return event_rows, target_rows, targets, has_target, event_times, request_times, emphasis, codes
