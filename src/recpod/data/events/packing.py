"""Packing windows of events end to end into rows of one length."""

from dataclasses import dataclass

import numpy as np

from recpod.kernel_cache import kernel
from recpod.schema import LOW_SECONDS, Layout


@dataclass(frozen=True)
class Packing:
    """Row `r` holds the windows `order[bounds[r] : bounds[r + 1]]`."""

    firsts: np.ndarray  # each window's first event
    lengths: np.ndarray
    length: int
    order: np.ndarray
    bounds: np.ndarray

    @staticmethod
    def plan(firsts: np.ndarray, lengths: np.ndarray, length: int) -> "Packing":
        """Fill each row with the longest window that still fits. Empty windows get no place."""
        order, bounds = _plan(lengths, np.argsort(lengths, kind="stable"), length)
        return Packing(firsts, lengths, length, order, bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def fill(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`[rows, length]` each: the event, its window and its position in that window.

        Padding has event and window -1. So has all of a row past the last.
        """
        return _fill(self.firsts, self.lengths, self.length, self.order, self.bounds, rows)


def cut_windows(
    starts: np.ndarray, lengths: np.ndarray, length: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """First events and lengths of windows that cover each span once, in a random order.

    A span that fits stays whole. A longer one is cut every `length` from a random offset.
    """
    lead = np.where(lengths > length, random.integers(0, length, len(lengths)), 0)
    counts = -(-(lengths + lead) // length)
    span = np.repeat(np.arange(len(lengths)), counts)
    place_in_span = np.arange(len(span)) - np.repeat(np.cumsum(counts) - counts, counts)
    begin = place_in_span * length - lead[span]
    first, end = np.maximum(begin, 0), np.minimum(begin + length, lengths[span])
    shuffled = random.permutation(len(span))
    return (starts[span] + first)[shuffled], (end - first)[shuffled]


def shorten(
    firsts: np.ndarray, lengths: np.ndarray, length: int, alpha: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Stochastic length (Zhai et al. 2024), under which attention costs about `length ** alpha`.

    A window of `n` events stays whole with the chance `length ** alpha / n ** 2`. Otherwise a
    random stretch of `length ** (alpha / 2)` events is left of it.
    """
    whole = random.random(len(lengths)) * lengths.astype(float) ** 2 < length**alpha
    new_lengths = np.where(whole, lengths, np.minimum(lengths, int(length ** (alpha / 2))))
    return firsts + random.integers(0, lengths - new_lengths + 1), new_lengths


def make_layout(
    positions: np.ndarray, times: np.ndarray, request_times: np.ndarray, timed: np.ndarray
) -> Layout:
    return Layout(positions, _high_and_low(times), _high_and_low(request_times), timed)


def _high_and_low(seconds: np.ndarray) -> np.ndarray:
    return _halves(seconds.astype(np.int64, copy=False).ravel()).reshape(*seconds.shape, 2)


@kernel
def _halves(seconds: np.ndarray) -> np.ndarray:
    halves = np.empty((len(seconds), 2), np.int32)
    for index, second in enumerate(seconds):
        halves[index, 0], halves[index, 1] = second // LOW_SECONDS, second % LOW_SECONDS
    return halves


@kernel
def _plan(lengths: np.ndarray, by_length: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    left = np.zeros(length + 1, np.int64)
    for size in lengths:
        left[size] += 1
    ends = np.cumsum(left)
    order = np.empty(len(lengths) - left[0], np.int64)
    bounds = np.zeros(len(order) + 1, np.int64)
    placed = rows = 0
    while placed < len(order):
        room = size = length
        while size > 0:
            if left[size] == 0:
                size -= 1
                continue
            order[placed] = by_length[ends[size] - left[size]]
            left[size] -= 1
            placed += 1
            room -= size
            size = min(size, room)
        rows += 1
        bounds[rows] = placed
    return order, bounds[: rows + 1]


@kernel
def _fill(
    firsts: np.ndarray,
    lengths: np.ndarray,
    length: int,
    order: np.ndarray,
    bounds: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    shape = (len(rows), length)
    events, windows = np.full(shape, -1), np.full(shape, -1)
    positions = np.zeros(shape, np.int32)
    for index, row in enumerate(rows):
        if row + 1 < len(bounds):
            column = 0
            for window in order[bounds[row] : bounds[row + 1]]:
                for position in range(lengths[window]):
                    events[index, column] = firsts[window] + position
                    windows[index, column] = window
                    positions[index, column] = position
                    column += 1
    return events, windows, positions
