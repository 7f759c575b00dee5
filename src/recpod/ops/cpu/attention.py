"""HSTU's attention inside the CPU's block kernel, for one tile of `LANES` queries.

Every work array has its events along the lanes. The queries meet only the tiles of keys from their
oldest window's start on, one at a time and in cache. The backward pass computes the weights again.
"""

from typing import NamedTuple

import numpy as np

from recpod.ops.cpu.simd import (
    Array,
    add,
    add_product,
    at_least,
    clear,
    get,
    inlined,
    log,
    part,
    product,
    put,
    round_up,
    scratch,
    sigmoid,
    transpose,
)
from recpod.ops.cpu.vectors import (
    LANES,
    gather,
    lane_numbers,
    load,
    store,
    to_floats,
    truncated,
    where,
)
from recpod.schema import BUCKET_WIDTH, LAST_BUCKET, LOW_SECONDS, UNTIMED_BUCKET

POSITION, TIME, REQUEST, TIMED = 0, 1, 3, 5
"""The rows of the int32 `layout[:, event]`. A time takes two."""
_HIDDEN = -(2.0**100)  # the bias of a key that a query may not see


class Work(NamedTuple):
    heads: int
    layout: Array
    by_position: Array  # after `LANES` zeros
    by_time: Array
    pairs: Array  # [5, key, query]
    buckets: Array  # [key, query]
    d_position: Array
    d_time: Array  # with a column for each lane, so that no add waits for the one before it

    @staticmethod
    def of(heads: int, layout: Array, by_position: Array, by_time: Array) -> "Work":
        padded, d_position = scratch(2, round_up(len(by_position)) + 3 * LANES)
        padded[LANES : LANES + len(by_position)] = by_position
        pairs, buckets = scratch(5, LANES, LANES), scratch(LANES, LANES, dtype=np.int32)
        d_time = scratch(len(by_time), LANES)
        return Work(heads, layout, padded, by_time, pairs, buckets, d_position, d_time)

    def gradients(self, positions: int) -> tuple[Array, Array]:
        return self.d_position[LANES : LANES + positions], self.d_time.sum(1)


@inlined
def oldest_key(layout: Array, tile: int) -> int:
    oldest = tile * LANES
    for query in range(oldest, min(oldest + LANES, layout.shape[1])):
        oldest = min(oldest, query - layout[POSITION, query])
    return oldest


@part
def _find_bias(work: Work, tile: int, keys: int, skipped: int) -> None:
    """Of the queries of `tile` for the tile `keys`, but not for its first `skipped`."""
    layout, bias, first = work.layout, work.pairs[0], tile * LANES
    count = layout.shape[1] - first
    positions, timed = load(layout[POSITION], first, count), load(layout[TIMED], first, count)
    high, low = load(layout[REQUEST], first, count), load(layout[REQUEST + 1], first, count)
    for row in range(skipped, LANES):
        key = keys * LANES + row
        own = load(work.by_position, LANES + first - key, LANES)
        if len(work.by_time):
            real = min(key, layout.shape[1] - 1)
            apart = to_floats(high - layout[TIME, real]) * LOW_SECONDS
            apart += to_floats(low - layout[TIME + 1, real])
            level = truncated(log(at_least(at_least(apart, 0 - apart), 1)) / BUCKET_WIDTH)
            bucket = where(
                timed > 0, where(level < LAST_BUCKET, level, LAST_BUCKET), UNTIMED_BUCKET
            )
            put(work.buckets, row, bucket)
            own += gather(work.by_time, bucket)
        back = lane_numbers() + (first - key)
        put(bias, row, where((back >= 0) & (back <= positions), own, _HIDDEN))


@part
def forward(work: Work, tile: int, q: Array, ring: Array, out: Array) -> None:
    """`ring[t % len(ring)]` has the keys and the values of the tile `t`, each `[width, LANES]`."""
    oldest, size = oldest_key(work.layout, tile), len(q) // work.heads
    bias, scores = work.pairs[0], work.pairs[1]
    clear(out)
    for keys in range(oldest // LANES, tile + 1):
        skipped, own = max(oldest - keys * LANES, 0), ring[keys % len(ring)]
        _find_bias(work, tile, keys, skipped)
        for start in range(0, len(q), size):
            head = slice(start, start + size)
            product(scores[skipped:], own[0, head, skipped:].T, q[head])
            for row in range(skipped, LANES):
                x = get(scores, row) + get(bias, row)
                put(scores, row, where(get(bias, row) == _HIDDEN, 0, x * sigmoid(x)))
            add_product(out[head], own[1, head, skipped:], scores[skipped:])


@part
def backward(work: Work, tile: int, q: Array, ring: Array, d_out: Array, d_q: Array) -> None:
    """Each entry of `ring` also has the gradients of its two, which this adds to."""
    oldest, size, pairs = oldest_key(work.layout, tile), len(q) // work.heads, work.pairs
    bias, scores, d_scores, d_bias, turned = pairs[0], pairs[1], pairs[2], pairs[3], pairs[4]
    clear(d_q)
    for keys in range(oldest // LANES, tile + 1):
        skipped, own = max(oldest - keys * LANES, 0), ring[keys % len(ring)]
        _find_bias(work, tile, keys, skipped)
        clear(pairs[1:4] if skipped else pairs[3:4])
        for start in range(0, len(q), size):
            head = slice(start, start + size)
            product(scores[skipped:], own[0, head, skipped:].T, q[head])
            product(d_scores[skipped:], own[1, head, skipped:].T, d_out[head])
            for row in range(skipped, LANES):
                x = get(scores, row) + get(bias, row)
                gate = where(get(bias, row) == _HIDDEN, 0, sigmoid(x))
                gradient = get(d_scores, row) * (gate + x * gate * (1 - gate))
                put(scores, row, x * gate)
                put(d_scores, row, gradient)
                add(d_bias, row, gradient)
            add_product(d_q[head], own[0, head, skipped:], d_scores[skipped:])
            transpose(turned, d_scores)
            add_product(own[2, head], q[head], turned)
            transpose(turned, scores)
            add_product(own[3, head], d_out[head], turned)
        for row in range(skipped, LANES):
            at = LANES + (tile - keys) * LANES - row
            store(work.d_position, at, LANES, load(work.d_position, at, LANES) + get(d_bias, row))
            if len(work.d_time):
                for lane in range(LANES):
                    work.d_time[np.uint32(work.buckets[row, lane]), lane] += d_bias[row, lane]
