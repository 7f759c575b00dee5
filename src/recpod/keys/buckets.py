"""The key index: a hash table in which nearly every lookup reads one cache line.

It is an `int64[buckets, 8]` array, all zero when empty, that can be a memory-mapped file. A bucket
holds five keys, then the low 32 bits of their five values, then 32 bits: how many keys it holds in
the lowest three, and five more bits of each value. A value is a row plus one, or 0 for a deleted
key. A key whose bucket is full goes to the next. This layout and `hashed` are stored formats.
"""

import numpy as np

from recpod.kernel_cache import inlined, kernel
from recpod.keys.machine import address_of, first_equal, load_uint32, prefetch, scale

ABSENT, DELETED = -2, -1
LINE = 64
"""Bytes of a cache line, and so of a bucket."""
SLOTS = 5
KEYS_PER_BUCKET = 2.8
AHEAD, _FAR = 16, 64
"""How many keys ahead a loop prefetches a cache line."""


def buckets_for(keys: int) -> int:
    return int(keys / KEYS_PER_BUCKET) + 1


@inlined
def hashed(key: int) -> np.uint64:
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)


@inlined
def _probe(line: int, key: int) -> tuple[int, int]:
    """`key`'s row in the bucket at this address, or `ABSENT`; and how many keys that holds."""
    slot, last = first_equal(line, key), np.int64(load_uint32(line + 60))
    low = np.int64(load_uint32(line + 40 + 4 * min(slot, SLOTS)))
    row = (((last >> (3 + 5 * slot)) & 31) << 32 | low) - 1
    return int(row if slot < (last & 7) else ABSENT), int(last & 7)


@inlined
def find_one(start: int, buckets: int, key: int) -> int:
    """A key's row, or `ABSENT` or `DELETED`, in the index at the address `start`."""
    bucket, row = scale(hashed(key), buckets), ABSENT
    for _ in range(buckets):
        row, filled = _probe(start + LINE * bucket, key)
        if row != ABSENT or filled < SLOTS:
            break
        bucket = bucket + 1 if bucket + 1 < buckets else 0
    return row


@kernel
def find(index: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's row, or `ABSENT` or `DELETED`.

    The few keys that are not in their own bucket are put off, so the main loop never waits or
    branches on what it reads.
    """
    start, count = address_of(index), len(keys)
    deferred_count = np.uint64(0)
    rows, deferred = np.empty(count + _FAR, np.int64), np.empty(count, np.uint64)
    for position in range(count):
        rows[position] = start + LINE * scale(hashed(keys[position]), len(index))
    rows[count:] = start
    for position in range(min(_FAR, count)):
        prefetch(rows[position])
    for position in range(count):
        prefetch(rows[position + _FAR])
        line = rows[position]
        rows[position] = _probe(line, keys[position])[0]
        deferred[deferred_count] = position
        prefetch(line + LINE * (rows[position] == ABSENT))
        deferred_count += np.uint64(rows[position] == ABSENT)
    for position in deferred[:deferred_count]:
        rows[position] = find_one(start, len(index), keys[position])
    return rows[:count]


@kernel
def assign(index: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> int:
    """Point each key at its row, or at `DELETED`. The index must have room.

    Returns the position of the first key that was there already, or -1.
    """
    start, halves = address_of(index), index.view(np.uint32)
    repeated = -1
    for position in range(len(keys)):
        if position + AHEAD < len(keys):
            prefetch(start + LINE * scale(hashed(keys[position + AHEAD]), len(index)))
        bucket = scale(hashed(keys[position]), len(index))
        while True:
            last = np.int64(halves[bucket, 15])
            slot = min(first_equal(start + LINE * bucket, keys[position]), last & 7)
            if slot < SLOTS:
                break
            bucket = bucket + 1 if bucket + 1 < len(index) else 0
        if slot == (last & 7):
            last += 1
        elif repeated < 0:
            repeated = position
        value, shift = rows[position] + 1, 3 + 5 * slot
        index[bucket, slot] = keys[position]
        halves[bucket, 10 + slot] = value & 0xFFFFFFFF
        halves[bucket, 15] = (last & ~(31 << shift)) | (value >> 32) << shift
    return repeated


def entries(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys in these buckets, and each one's row or `DELETED`."""
    halves, slots = index.view(np.uint32), np.arange(SLOTS)
    last = halves[:, 15:].astype(np.int64)
    values = halves[:, 10:15] | (last >> (3 + 5 * slots) & 31) << 32
    is_filled = slots < (last & 7)
    return index[:, :SLOTS][is_filled], values[is_filled] - 1
