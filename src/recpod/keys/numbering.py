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
    text = text.cast(pa.large_string())
    _, ends, data = text.buffers()
    bounds = np.frombuffer(ends, np.int64, len(text) + 1, 8 * text.offset)
    return frozen(np.frombuffer(data or b"", np.uint8)), frozen(bounds)


class Hashed(NamedTuple):
    """Each id's key, and 32 bits of another hash, by which two ids of one key are told apart."""

    keys: np.ndarray
    checks: np.ndarray

    @staticmethod
    def of(ids: pa.Array) -> "Hashed":
        """No id may be null."""
        hashes = Hashed(np.empty(len(ids), np.int64), np.empty(len(ids), np.uint32))
        text, bounds = bytes_and_bounds(ids)
        _hash(text, bounds, hashes.keys, hashes.checks)
        return hashes


class KeyClashError(Exception):
    """Two ids share a key. Its arguments are the later one's position and the other's number."""


class Numbering:
    """A hash table from ids to numbers, which holds no text.

    A slot is two int64s: the key, and then the check in the bits above 31 with the number plus one
    below them.
    """

    def __init__(self) -> None:
        self.count = 0
        self._slots = np.zeros((1, 2), np.int64)

    def bytes_for(self, more: int) -> int:
        """Its peak memory while it numbers `more` further ids. Growing briefly needs two tables."""
        size = self._size_for(more)
        old_size = len(self._slots) if size > len(self._slots) else 0
        return SLOT_BYTES * (size + old_size)

    def number(self, ids: Hashed) -> tuple[np.ndarray, np.ndarray]:
        """Each one's number, and the positions of those that are new."""
        size = self._size_for(len(ids.keys))
        if size > len(self._slots):
            old = self._slots
            self._slots = np.zeros((size, 2), np.int64)  # NumPy asks for huge pages, unlike Numba
            _move(old, self._slots)
        numbers, new, clash = _number(self._slots, self.count, ids.keys, ids.checks)
        self.count += len(new)
        if clash >= 0:
            raise KeyClashError(clash, int(numbers[clash]))
        return numbers, new

    def _size_for(self, more: int) -> int:
        needed = int((self.count + more) / _LOAD) + 1
        return len(self._slots) if needed <= len(self._slots) else needed * 3 // 2


@uncounted
def _hash(text: np.ndarray, bounds: np.ndarray, keys: np.ndarray, checks: np.ndarray) -> None:
    address, multiplier = address_of(text), np.uint64(0xD6E8FEB86659FD93)
    for cell in range(len(keys)):
        first, end = bounds[cell], bounds[cell + 1]
        keys[cell] = key_of_bytes(text, first, end)
        check = np.uint64(end - first)
        if end - first < 8:
            for offset in range(first, end):
                check = check << np.uint64(8) | np.uint64(text[offset])
        else:
            for offset in range(first, end, 8):
                check = (check ^ np.uint64(load_int64(address + min(offset, end - 8)))) * multiplier
                check ^= check >> np.uint64(32)
        checks[cell] = check * multiplier >> np.uint64(32)


@kernel
def _number(
    slots: np.ndarray, count: int, keys: np.ndarray, checks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    numbers, new = np.empty(len(keys), np.int32), np.empty(len(keys), np.int64)
    new_count = 0
    address, size = address_of(slots), len(slots)
    for position, key in enumerate(keys):
        if position + AHEAD < len(keys):
            prefetch(address + SLOT_BYTES * scale(hashed(keys[position + AHEAD]), size))
        slot = scale(hashed(key), size)
        while slots[slot, 1] and slots[slot, 0] != key:
            slot = slot + 1 if slot + 1 < size else 0
        if not slots[slot, 1]:
            new[new_count] = position
            new_count += 1
            slots[slot, 0] = key
            slots[slot, 1] = np.int64(checks[position]) << 31 | count + new_count
        numbers[position] = (slots[slot, 1] & 0x7FFFFFFF) - 1
        if slots[slot, 1] >> 31 != checks[position]:
            return numbers, new[:new_count], position
    return numbers, new[:new_count], -1


@kernel
def _move(old: np.ndarray, slots: np.ndarray) -> None:
    size = len(slots)
    for old_slot in range(len(old)):
        if old[old_slot, 1]:
            slot = scale(hashed(old[old_slot, 0]), size)
            while slots[slot, 1]:
                slot = slot + 1 if slot + 1 < size else 0
            slots[slot, 0], slots[slot, 1] = old[old_slot, 0], old[old_slot, 1]
