"""Sharing out the memory cap, and refusing what cannot be done within it."""

import os
import re

from recpod.errors import RecpodError, quote
from recpod.messages import size_text

LEAST = 700_000_000
_LIBRARIES = 450_000_000
"""Python, Arrow, DuckDB and the compiler of the kernels, with the pieces that wait their turn."""
_WORKER = 120_000_000
"""A piece at its largest, which is as Python's objects from JSON."""
_MOST_WORKERS = 8
"""One thread reads the files and numbers the ids, and keeps no more of them busy."""
_SORTING, _PER_ID = 56, 40
"""Bytes for each event of a bucket, and for each id besides its text once all are numbered."""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class Budget:
    def __init__(self, memory: str | int, workers: int | None, shaping: bool) -> None:
        self.cap, self._copies = _bytes_of(memory), 3 if shaping else 1
        self.free = self.cap - _LIBRARIES
        if workers is not None and workers < 1:
            raise RecpodError(f"--workers must be 1 or more, not {workers}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        wanted = workers or min(cores or 1, _MOST_WORKERS)
        self.workers, self._ids = max(min(wanted, self.free // 2 // _WORKER), 1), 0

    def hold_ids(self, count: int, numbering: int, text: int) -> None:
        """For `count` ids: the bytes that numbering them takes, and those of their text."""
        self._ids = count * _PER_ID + text * self._copies
        needed = max(numbering + self.workers * _WORKER, self._ids + _WORKER)
        self._check(needed, f"The {count:,} users and items that were read so far need")
        if count >= 2**31 - 2**24:
            raise RecpodError("A log may have 2.1 billion users and items. Prepare a part of it.")

    def sorters(self, events: int) -> int:
        """How many buckets of up to so many events can be sorted at once."""
        self._check(self._ids + events * _SORTING, "Sorting the longest history needs")
        return min(self.workers, (self.free - self._ids) // (events * _SORTING))

    def _check(self, needed: int, what: str) -> None:
        if needed > self.free:
            raise RecpodError(
                f"{what} {size_text(needed + _LIBRARIES)}, and --memory is {size_text(self.cap)}. "
                "Repeat the command with more, and it goes on from here."
            )


def _bytes_of(memory: str | int) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", str(memory).strip().lower())
    if not found:
        raise RecpodError(f"--memory takes a size such as 2GB or 800MB, not {quote(memory)}.")
    unit = 1024 ** list(_UNITS).index(found[2]) if found[3] else _UNITS[found[2]]
    if (size := int(float(found[1]) * unit)) < LEAST:
        raise RecpodError(f"--memory must be {size_text(LEAST)} or more, not {size_text(size)}.")
    return size
