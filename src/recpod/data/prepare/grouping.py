"""Spilled events, by user and then by time.

Users are numbered and counted, so each one's final place is known. Events are dealt to buckets of
whole users at those places, and each bucket is sorted in memory. That is two passes at any size.
"""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from recpod.data.events.sorting import in_order, tie_order
from recpod.data.prepare.budget import Budget
from recpod.io import spool
from recpod.io.settings import DataConfig
from recpod.kernel_cache import kernel
from recpod.keys.buckets import AHEAD
from recpod.keys.ids import keys_of
from recpod.keys.machine import address_of, prefetch

_USERS_A_GUESS = 256
"""A table with the bucket of only every so many users stays in the processor's cache."""


def group(
    spilled: list[np.ndarray], ids: list[pa.Array], folder: Path, config: DataConfig, budget: Budget
) -> None:
    """`spilled` has users, items and perhaps times. It writes `starts`, `events` and `times`."""
    starts = np.zeros(len(ids[0]) + 1, np.int64)
    for part in spool.parts(spilled[0]):
        _count(part, starts[1:])
    workers = budget.sorters(int(starts.max()) + spool.PART)
    np.cumsum(starts, out=starts).tofile(folder / "starts")
    firsts = np.unique(starts.searchsorted(np.arange(0, starts[-1], spool.PART), "right") - 1)
    bounds = np.append(firsts, len(starts) - 1)
    keys = list(map(keys_of, ids)) if config.ties == "shuffle" and len(spilled) > 2 else []
    paths = [folder / name for name in ("dealt", "events", "times")][: len(spilled)]

    def sort(first: int, stop: int) -> None:
        begin, end = starts[[first, stop]].tolist()
        pairs = zip(files, spilled, strict=True)
        users, items, *timed = (_read(file, like.dtype, begin, end) for file, like in pairs)
        ties = tie_order(keys[0][users], keys[1][items], timed[0], config.seed) if keys else None
        users -= first
        own = starts[first : stop + 1] - begin
        ordered = in_order(own, users, items, timed[0] if timed else None, ties)
        for file, array in zip(files[1:], ordered, strict=False):
            _write(file, array, begin)

    with ExitStack() as held:
        files = [held.enter_context(path.open("w+b", buffering=0)) for path in paths]
        pool = held.enter_context(ThreadPoolExecutor(workers))
        _deal(spilled, files, bounds, starts[firsts], pool)
        list(pool.map(sort, bounds[:-1].tolist(), bounds[1:].tolist()))
    paths[0].unlink()


def _deal(
    spilled: list[np.ndarray],
    files: list[Any],
    bounds: np.ndarray,
    ends: np.ndarray,
    pool: ThreadPoolExecutor,
) -> None:
    """Bucket `b` has the users from `bounds[b]`, and is filled from `ends[b]`."""
    guesses = bounds.searchsorted(np.arange(0, bounds[-1], _USERS_A_GUESS), "right") - 1

    def put(file: Any, part: np.ndarray) -> None:
        for own, end in zip(np.split(_placed(part, places), sizes.cumsum()), ends.tolist()):  # noqa: B905
            _write(file, own, end)

    for parts in zip(*map(spool.parts, spilled), strict=True):
        places, sizes = _places(parts[0], bounds, guesses)
        list(pool.map(put, files[::-1], parts[::-1]))  # the widest first
        ends += sizes


def _read(file: IO[bytes], kind: np.dtype, first: int, stop: int) -> np.ndarray:
    array = np.empty(stop - first, kind)
    left, at = array.view(np.uint8).data, first * kind.itemsize
    while left:
        count = os.preadv(file.fileno(), [left], at)
        if not count:
            raise OSError(errno.EIO, "a working file is cut short")
        left, at = left[count:], at + count
    return array


def _write(file: IO[bytes], array: Any, first: int) -> None:
    left, at = memoryview(array.view(np.uint8)), first * array.itemsize
    while left:
        count = os.pwrite(file.fileno(), left, at)
        left, at = left[count:], at + count


@kernel
def _count(numbers: np.ndarray, counts: np.ndarray) -> None:
    address = address_of(counts)
    for at, number in enumerate(numbers):
        prefetch(address + 8 * numbers[min(at + AHEAD, len(numbers) - 1)])
        counts[number] += 1


@kernel
def _places(
    users: np.ndarray, bounds: np.ndarray, guesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each event's place when they are put by bucket, and each bucket's size."""
    places, sizes = np.empty(len(users), np.int32), np.zeros(len(bounds) - 1, np.int64)
    for at, user in enumerate(users):
        bucket = guesses[user // _USERS_A_GUESS]
        while user >= bounds[bucket + 1]:
            bucket += 1
        places[at] = bucket
        sizes[bucket] += 1
    ends = np.cumsum(sizes) - sizes
    for at, bucket in enumerate(places):
        places[at] = ends[bucket]
        ends[bucket] += 1
    return places, sizes


@kernel
def _placed(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    placed = np.empty_like(values)
    for at, place in enumerate(places):
        placed[place] = values[at]
    return placed
