"""Lookups in one call: find each key, then fetch its row, decode it and perhaps pool it.

Finding all keys first measured faster than finding each beside the fetching of another. Both
kernels start with two indexes, each with its rows: the newer one wins, unless it has no buckets.
If the older one has no buckets, the keys are already row numbers, and negative where absent.
"""

import numpy as np

from recpod.kernel_cache import inlined, kernel
from recpod.keys.buckets import ABSENT, LINE, find
from recpod.keys.machine import address_of, load_float32, load_int64, prefetch
from recpod.store.kernels.lanes import (
    FLOAT32,
    ROWS_AHEAD,
    add_float32,
    decode,
    set_float32,
    sum_rows,
)

COMBINERS = ("sum", "mean", "sqrtn")
_SUM, _MEAN, _SQRTN = range(3)


@kernel
def _locate(
    index: np.ndarray,
    rows: np.ndarray,
    newer_index: np.ndarray,
    newer_rows: np.ndarray,
    default: np.ndarray,
    keys: np.ndarray,
    hits: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Each key's row or the default, as an address; and how many got the default."""
    row_numbers = find(index, keys) if len(index) else keys.copy()
    addresses = np.empty(len(keys) + ROWS_AHEAD, np.int64)
    size = rows.shape[1]
    start, fallback = address_of(rows), address_of(default)
    for position in range(len(keys)):
        exists = np.uint64(row_numbers[position]) < np.uint64(len(rows))
        addresses[position] = start + row_numbers[position] * size if exists else fallback
    if len(newer_index):
        row_numbers, start = find(newer_index, keys), address_of(newer_rows)
        for position in range(len(keys)):
            row = row_numbers[position]
            if row != ABSENT:
                addresses[position] = start + row * size if row >= 0 else fallback
    addresses[len(keys) :] = fallback
    absent = 0
    for position in range(len(keys)):
        absent += addresses[position] == fallback
    for position in range(len(hits)):
        hits[position] = addresses[position] != fallback
    for position in range(min(ROWS_AHEAD, len(keys))):
        _prefetch_row(addresses[position], size)
    return addresses, absent


@inlined
def _prefetch_row(row: int, size: int) -> None:
    line, end = row & -LINE, row + min(size, 16 * LINE)
    while line < end:
        prefetch(line)
        line += LINE


@kernel
def gather(
    index: np.ndarray,
    rows: np.ndarray,
    newer_index: np.ndarray,
    newer_rows: np.ndarray,
    kind: int,
    default: np.ndarray,
    keys: np.ndarray,
    out: np.ndarray,
    hits: np.ndarray,
) -> int:
    """Fill `out`, and `hits` unless it is empty. Returns how many keys got the default."""
    addresses, absent = _locate(index, rows, newer_index, newer_rows, default, keys, hits)
    width, size = len(default), rows.shape[1]
    target, fallback = address_of(out), address_of(default)
    for position in range(len(keys)):
        _prefetch_row(addresses[position + ROWS_AHEAD], size)
        row = addresses[position]
        decode(target + 4 * width * position, row, FLOAT32 if row == fallback else kind, width)
    return absent


@kernel
def pool(
    index: np.ndarray,
    rows: np.ndarray,
    newer_index: np.ndarray,
    newer_rows: np.ndarray,
    kind: int,
    default: np.ndarray,
    keys: np.ndarray,
    out: np.ndarray,
    hits: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    combiner: int,
    max_norm: float,
) -> int:
    """Like `gather`, but `out` has a row for each bag. Empty `weights` are all 1."""
    addresses, absent = _locate(index, rows, newer_index, newer_rows, default, keys, hits)
    width = len(default)
    scratch = np.ones(1 + width, np.float32)  # a weight of 1, and then room for a decoded row
    first_weight, step = (address_of(weights), 4) if len(weights) else (address_of(scratch), 0)
    for bag in range(len(out)):
        target = address_of(out) + 4 * width * bag
        count = offsets[bag + 1] - offsets[bag]
        bag_rows = address_of(addresses) + 8 * offsets[bag]
        factors = first_weight + step * offsets[bag]
        if kind == FLOAT32 and max_norm == np.inf:
            sum_rows(target, bag_rows, count, factors, step, width)
        else:
            out[bag] = 0
            decoded = address_of(scratch) + 4
            for member in range(count):
                _prefetch_row(load_int64(bag_rows + 8 * (member + ROWS_AHEAD)), rows.shape[1])
                row = load_int64(bag_rows + 8 * member)
                decode(decoded, row, FLOAT32 if row == address_of(default) else kind, width)
                weight = load_float32(factors + step * member) * _shrinkage(
                    decoded, width, max_norm
                )
                add_float32(target, decoded, weight, width)
        if combiner != _SUM:
            divisor = _divisor(factors, step, count, combiner)
            set_float32(target, target, np.float32(1 / divisor if divisor else 0), width)
    return absent


@inlined
def _divisor(weights: int, step: int, count: int, combiner: int) -> float:
    total = 0.0 if step else float(count)
    for member in range(count if step else 0):
        weight = np.float64(load_float32(weights + step * member))
        total += weight * weight if combiner == _SQRTN else weight
    return np.sqrt(total) if combiner == _SQRTN else total


@inlined
def _shrinkage(row: int, width: int, max_norm: float) -> np.float32:
    squares = 0.0
    for column in range(width if max_norm < np.inf else 0):
        squares += np.float64(load_float32(row + 4 * column)) ** 2
    return np.float32(max_norm / np.sqrt(squares) if squares > max_norm**2 else 1)
