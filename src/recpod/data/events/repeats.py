"""What a user already had of each candidate, over their whole history and not just a window."""

from typing import NamedTuple

import numba
import numpy as np

from recpod.io.spool import Scratch, spooled, zeros
from recpod.kernel_cache import kernel
from recpod.schema import Repeats

LONG = 2048
"""A history of more events is indexed, or each of its windows would read all that came before."""
_OFFSET_BITS = 32


class LongHistories(NamedTuple):
    """An index of the history that begins at `starts[h]` lies from `bounds[h]` to `bounds[h + 1]`.

    It is sorted, and has an entry for each event: its item, and in the low bits its offset.
    """

    starts: np.ndarray
    bounds: np.ndarray
    entries: np.ndarray

    @staticmethod
    def of(
        items: np.ndarray, starts: np.ndarray, ends: np.ndarray, scratch: Scratch = None
    ) -> "LongHistories":
        """Histories with one start share the index of the longest."""
        long = ends - starts > LONG
        if not long.any():
            return NO_LONG_HISTORIES
        firsts, groups = np.unique(starts[long], return_inverse=True)
        lengths = np.zeros(len(firsts), np.int64)
        np.maximum.at(lengths, groups, ends[long] - starts[long])
        entries = (
            np.sort(items[first : first + n].astype(np.int64) << _OFFSET_BITS | np.arange(n))
            for first, n in zip(firsts, lengths, strict=True)
        )
        bounds = np.append(0, lengths.cumsum())
        return LongHistories(firsts.astype(np.int64), bounds, spooled(scratch, np.int64, entries))


NO_LONG_HISTORIES = LongHistories(
    np.zeros(0, np.int64), np.zeros(1, np.int64), np.zeros(0, np.int64)
)


def candidate_repeats(
    items: np.ndarray,
    times: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    request_times: np.ndarray,
    timed: np.ndarray,
    candidates: np.ndarray,
    recency: bool,
    long: LongHistories = NO_LONG_HISTORIES,
) -> Repeats:
    """Codes `[rows, queries, n]` for the histories from `starts` to `ends`, `[rows, queries]`.

    `candidates` are sorted within a row, and `[1, n]` if all rows share them. Consecutive queries
    that extend one history cost only their new events. A history that `long` indexes costs a
    search for each candidate, whatever its length.
    """
    codes = np.zeros((3 if recency else 1, *starts.shape, candidates.shape[1]), np.uint8)
    _count(
        items,
        times,
        starts,
        ends,
        request_times,
        timed,
        candidates,
        long.starts,
        long.bounds,
        long.entries,
        codes,
    )
    return Repeats(*codes) if recency else Repeats(codes[0], None, None)


@kernel
def count_repeats(items: np.ndarray, starts: np.ndarray, size: int) -> int:
    """The events whose user has had their item before."""
    last = np.full(size, -1)
    count = 0
    for user in range(len(starts) - 1):
        for item in items[starts[user] : starts[user + 1]]:
            count += last[item] == user
            last[item] = user
    return count


def event_repeats(
    items: np.ndarray, times: np.ndarray, starts: np.ndarray, size: int, scratch: Scratch = None
) -> np.ndarray:
    """`[3, events]`: the codes of each event's own item, asked for at that event's time."""
    codes = zeros(scratch, np.uint8, 3 * len(items)).reshape(-1, 3).T
    return _fill_event_codes(items, times, starts, size, codes)


@kernel
def _fill_event_codes(
    items: np.ndarray, times: np.ndarray, starts: np.ndarray, size: int, codes: np.ndarray
) -> np.ndarray:
    counts, last = np.zeros(size, np.int64), np.full(size, -1)
    for user in range(len(starts) - 1):
        for event in range(starts[user], starts[user + 1]):
            item = items[event]
            if last[item] < starts[user]:
                counts[item] = 0
            else:
                codes[0, event] = _code(counts[item])
                codes[1, event] = _code(event - 1 - last[item])
                codes[2, event] = _code(1 + abs(times[event] - times[last[item]]))
            counts[item] += 1
            last[item] = event
    return codes


@numba.njit(inline="always")
def _code(x: int) -> int:
    """`8 * log2(1 + x)`, linear between powers of two: the top bits of its float32."""
    return min((np.float32(1 + x).view(np.int32) >> 20) - (127 << 3), 255)  # type: ignore[return-value]


@kernel
def _count(
    items: np.ndarray,
    times: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    request_times: np.ndarray,
    timed: np.ndarray,
    candidates: np.ndarray,
    long_starts: np.ndarray,
    long_bounds: np.ndarray,
    entries: np.ndarray,
    codes: np.ndarray,
) -> None:
    size = candidates.shape[1]
    counts, last, had = np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size, np.int64)
    listed = 0  # the first so many of `had` are the slots of candidates that the user had
    for row in range(len(starts)):
        row_candidates = candidates[row % len(candidates)]
        start = read_to = -1
        for query in range(starts.shape[1]):
            end = ends[row, query]
            if starts[row, query] != start or end < read_to:
                for slot in had[:listed]:
                    counts[slot] = 0
                start = read_to = starts[row, query]
                listed = 0
            if end - read_to > max(LONG, 2 * size):
                long = _first_at_least(long_starts, start)
                if long < len(long_starts) and long_starts[long] == start:
                    index = entries[long_bounds[long] : long_bounds[long + 1]]
                    read_to = min(end, start + len(index))
                    listed = _search(index, row_candidates, start, read_to, counts, last, had)
            for event in range(read_to, end):
                slot = _first_at_least(row_candidates, items[event])
                while slot < size and row_candidates[slot] == items[event]:
                    if counts[slot] == 0:
                        had[listed] = slot
                        listed += 1
                    counts[slot] += 1
                    last[slot] = event
                    slot += 1
            read_to = end
            for slot in had[:listed]:
                codes[0, row, query, slot] = _code(counts[slot])
                if len(codes) > 1:
                    codes[1, row, query, slot] = _code(end - 1 - last[slot])
                    if timed[row, query]:
                        gap = abs(request_times[row, query] - times[last[slot]])
                        codes[2, row, query, slot] = _code(1 + gap)


@numba.njit(inline="always")
def _search(
    index: np.ndarray,
    candidates: np.ndarray,
    start: int,
    end: int,
    counts: np.ndarray,
    last: np.ndarray,
    had: np.ndarray,
) -> int:
    """Fill `counts`, `last` and `had` as reading the events from `start` to `end` would.

    It returns how many candidates are among those events.
    """
    listed = 0
    for slot, item in enumerate(candidates):
        lowest = np.int64(item) << _OFFSET_BITS
        first, stop = _first_at_least(index, lowest), _first_at_least(index, lowest + end - start)
        counts[slot] = stop - first
        if stop > first:
            last[slot] = start + index[stop - 1] - lowest
            had[listed] = slot
            listed += 1
    return listed


@numba.njit(inline="always")
def _first_at_least(ordered: np.ndarray, value: int) -> int:
    """A binary search without a branch to mispredict."""
    low, left = 0, len(ordered)
    while left > 1:
        low += left // 2 * (ordered[low + left // 2 - 1] < value)
        left -= left // 2
    return low + (left == 1 and ordered[low] < value)
