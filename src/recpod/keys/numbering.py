"""Numbering the ids of a long column in the order in which they first appear."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recpod.kernel_cache import frozen, kernel, uncounted
from recpod.keys.buckets import AHEAD, hashed
from recpod.keys.machine import address_of, load_int64, prefetch, scale
from recpod.keys.text import key_of_bytes

SLOT_BYTES = 16
_LOAD = 0.7


def bytes_and_bounds(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Cell `n` is `bytes[bounds[n] : bounds[n + 1]]`."""
    _, ends, data = (text := text.cast(pa.large_string())).buffers()
    bounds = np.frombuffer(ends, np.int64, len(text) + 1, 8 * text.offset)
    return frozen(np.frombuffer(data or b"", np.uint8)), frozen(bounds)


class Hashed(NamedTuple):
    """Each id's key, and 32 bits of another hash, by which two ids of one key are told apart."""

    keys: np.ndarray
    checks: np.ndarray

    @staticmethod
    def of(ids: pa.Array) -> "Hashed":
        """They may not be null."""
        found = Hashed(np.empty(len(ids), np.int64), np.empty(len(ids), np.uint32))
        _hash(*bytes_and_bounds(ids), *found)
        return found


class KeyClashError(Exception):
    """The id at this position has the key of another, which has this number."""


class Numbering:
    """It holds no text. A slot is a key, and then the check beside the number plus 1."""

    def __init__(self) -> None:
        self.count, self._slots = 0, np.zeros((1, 2), np.int64)

    def bytes_for(self, more: int) -> int:
        """The most that it takes while it numbers so many more ids."""
        size = self._size_for(more)
        return SLOT_BYTES * (size + len(self._slots) * (size > len(self._slots)))

    def number(self, ids: Hashed) -> tuple[np.ndarray, np.ndarray]:
        """Each one's number, and the positions of those that are new."""
        if (size := self._size_for(len(ids.keys))) > len(self._slots):
            old, self._slots = self._slots, np.zeros((size, 2), np.int64)  # NumPy's has huge pages
            _move(old, self._slots)
        numbers, new, clash = _number(self._slots, self.count, *ids)
        self.count += len(new)
        if clash >= 0:
            raise KeyClashError(clash, int(numbers[clash]))
        return numbers, new

    def _size_for(self, more: int) -> int:
        needed = int((self.count + more) / _LOAD) + 1
        return len(self._slots) if needed <= len(self._slots) else needed * 3 // 2


@uncounted
def _hash(text: np.ndarray, bounds: np.ndarray, keys: np.ndarray, checks: np.ndarray) -> None:
    address, odd = address_of(text), np.uint64(0xD6E8FEB86659FD93)
    for at in range(len(keys)):
        first, end = bounds[at], bounds[at + 1]
        keys[at], check = key_of_bytes(text, first, end), np.uint64(end - first)
        if end - first < 8:
            for place in range(first, end):
                check = check << np.uint64(8) | np.uint64(text[place])
        else:
            for place in range(first, end, 8):
                check = (check ^ np.uint64(load_int64(address + min(place, end - 8)))) * odd
                check ^= check >> np.uint64(32)
        checks[at] = check * odd >> np.uint64(32)


@kernel
def _number(
    slots: np.ndarray, count: int, keys: np.ndarray, checks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    numbers, new, found = np.empty(len(keys), np.int32), np.empty(len(keys), np.int64), 0
    address, size = address_of(slots), len(slots)
    for at, key in enumerate(keys):
        if at + AHEAD < len(keys):
            prefetch(address + SLOT_BYTES * scale(hashed(keys[at + AHEAD]), size))
        slot = scale(hashed(key), size)
        while slots[slot, 1] and slots[slot, 0] != key:
            slot = slot + 1 if slot + 1 < size else 0
        if not slots[slot, 1]:
            new[found] = at
            found += 1
            slots[slot, 0], slots[slot, 1] = key, np.int64(checks[at]) << 31 | count + found
        numbers[at] = (slots[slot, 1] & 0x7FFFFFFF) - 1
        if slots[slot, 1] >> 31 != checks[at]:
            return numbers, new[:found], at
    return numbers, new[:found], -1


@kernel
def _move(old: np.ndarray, slots: np.ndarray) -> None:
    size = len(slots)
    for at in range(len(old)):
        if old[at, 1]:
            slot = scale(hashed(old[at, 0]), size)
            while slots[slot, 1]:
                slot = slot + 1 if slot + 1 < size else 0
            slots[slot, 0], slots[slot, 1] = old[at, 0], old[at, 1]
