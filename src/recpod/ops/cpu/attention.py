"""HSTU's attention inside the CPU's block kernel, for one tile of `LANES` queries.

Every work array has its events along the lanes. The queries meet only the tiles of keys from their
oldest window's start on, one at a time and in cache. The backward pass computes the weights again.
"""

from typing import NamedTuple, Self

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
    product,
    put,
    round_up,
    scratch,
    sigmoid,
    subroutine,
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
KEYS, VALUES, D_KEYS, D_VALUES = range(4)
"""What a slot of the ring holds for one tile of events."""
_HIDDEN = -(2.0**100)  # the bias of a key that a query may not see


class AttentionBuffers(NamedTuple):
    """What one thread's attention reads, works in, and adds the biases' gradients to."""

    heads: int
    layout: Array
    by_position: Array  # after `LANES` zeros
    by_time: Array
    pairs: Array  # [5, key, query]
    buckets: Array  # [key, query]
    d_position: Array
    d_time: Array  # with a column for each lane, so that no add waits for the one before it

    @classmethod
    def allocate(cls, heads: int, layout: Array, by_position: Array, by_time: Array) -> Self:
        padded, d_position = scratch(2, round_up(len(by_position)) + 3 * LANES)
        padded[LANES : LANES + len(by_position)] = by_position
        pairs, buckets = scratch(5, LANES, LANES), scratch(LANES, LANES, dtype=np.int32)
        d_time = scratch(len(by_time), LANES)
        return cls(heads, layout, padded, by_time, pairs, buckets, d_position, d_time)

    def bias_gradients(self, positions: int) -> tuple[Array, Array]:
        return self.d_position[LANES : LANES + positions], self.d_time.sum(1)


@inlined
def oldest_key(layout: Array, tile: int) -> int:
    oldest = tile * LANES
    for query in range(oldest, min(oldest + LANES, layout.shape[1])):
        oldest = min(oldest, query - layout[POSITION, query])
    return oldest


@subroutine
def _fill_bias(buffers: AttentionBuffers, tile: int, key_tile: int, skipped: int) -> None:
    """Put in `pairs[0]` the bias of `tile`'s queries for the keys of `key_tile` from `skipped`."""
    layout, bias = buffers.layout, buffers.pairs[0]
    first = tile * LANES
    count = layout.shape[1] - first
    positions, timed = load(layout[POSITION], first, count), load(layout[TIMED], first, count)
    high, low = load(layout[REQUEST], first, count), load(layout[REQUEST + 1], first, count)
    for row in range(skipped, LANES if len(buffers.by_time) else 0):
        event = min(key_tile * LANES + row, layout.shape[1] - 1)
        apart = to_floats(high - layout[TIME, event]) * LOW_SECONDS
        apart += to_floats(low - layout[TIME + 1, event])
        level = truncated(log(at_least(at_least(apart, 0 - apart), 1)) / BUCKET_WIDTH)
        bucket = where(timed > 0, where(level < LAST_BUCKET, level, LAST_BUCKET), UNTIMED_BUCKET)
        put(buffers.buckets, row, bucket)
    for row in range(skipped, LANES):
        key = key_tile * LANES + row
        key_bias = load(buffers.by_position, LANES + first - key, LANES)
        if len(buffers.by_time):
            key_bias += gather(buffers.by_time, buffers.buckets[row])
        back = lane_numbers() + (first - key)
        put(bias, row, where((back >= 0) & (back <= positions), key_bias, _HIDDEN))


@subroutine
def forward(buffers: AttentionBuffers, tile: int, q: Array, ring: Array, out: Array) -> None:
    """`ring[t % len(ring)]` has the keys and the values of the tile `t`, each `[width, LANES]`."""
    oldest = oldest_key(buffers.layout, tile)
    head_width = len(q) // buffers.heads
    bias, scores = buffers.pairs[0], buffers.pairs[1]
    clear(out)
    for key_tile in range(oldest // LANES, tile + 1):
        skipped = max(oldest - key_tile * LANES, 0)
        slot = ring[key_tile % len(ring)]
        _fill_bias(buffers, tile, key_tile, skipped)
        for start in range(0, len(q), head_width):
            head = slice(start, start + head_width)
            product(scores[skipped:], slot[KEYS, head, skipped:].T, q[head])
            for row in range(skipped, LANES):
                x = get(scores, row) + get(bias, row)
                put(scores, row, where(get(bias, row) == _HIDDEN, 0, x * sigmoid(x)))
            add_product(out[head], slot[VALUES, head, skipped:], scores[skipped:])


@subroutine
def backward(
    buffers: AttentionBuffers, tile: int, q: Array, ring: Array, d_out: Array, d_q: Array
) -> None:
    """Each slot of `ring` also has the gradients of its keys and values, which this adds to."""
    oldest = oldest_key(buffers.layout, tile)
    head_width = len(q) // buffers.heads
    pairs, d_position = buffers.pairs, buffers.d_position
    bias, scores, d_scores, d_bias, transposed = pairs[0], pairs[1], pairs[2], pairs[3], pairs[4]
    clear(d_q)
    for key_tile in range(oldest // LANES, tile + 1):
        skipped = max(oldest - key_tile * LANES, 0)
        slot = ring[key_tile % len(ring)]
        _fill_bias(buffers, tile, key_tile, skipped)
        clear(pairs[1:4] if skipped else pairs[3:4])
        for start in range(0, len(q), head_width):
            head = slice(start, start + head_width)
            product(scores[skipped:], slot[KEYS, head, skipped:].T, q[head])
            product(d_scores[skipped:], slot[VALUES, head, skipped:].T, d_out[head])
            for row in range(skipped, LANES):
                x = get(scores, row) + get(bias, row)
                gate = where(get(bias, row) == _HIDDEN, 0, sigmoid(x))
                gradient = get(d_scores, row) * (gate + x * gate * (1 - gate))
                put(scores, row, x * gate)
                put(d_scores, row, gradient)
                add(d_bias, row, gradient)
            add_product(d_q[head], slot[KEYS, head, skipped:], d_scores[skipped:])
            transpose(transposed, d_scores)
            add_product(slot[D_KEYS, head], q[head], transposed)
            transpose(transposed, scores)
            add_product(slot[D_VALUES, head], d_out[head], transposed)
        for row in range(skipped, LANES):
            offset = LANES + (tile - key_tile) * LANES - row
            store(d_position, offset, LANES, load(d_position, offset, LANES) + get(d_bias, row))
            if len(buffers.d_time):
                for lane in range(LANES):
                    buffers.d_time[np.uint32(buffers.buckets[row, lane]), lane] += d_bias[row, lane]
