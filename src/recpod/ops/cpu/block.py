"""A whole HSTU block as two CPU kernels.

XLA makes some sixty passes over memory for a block and its gradients. Here each thread takes its
rows end to end, `LANES` events at a time, through every stage while they are in cache. A tile is
`[width, LANES]`, so a norm needs no sum across lanes and no width needs padding.
"""

import numpy as np

from recpod.ops.cpu import attention as attention_cpu
from recpod.ops.cpu.attention import D_KEYS, D_VALUES, KEYS, VALUES, AttentionBuffers, oldest_key
from recpod.ops.cpu.simd import (
    Array,
    add,
    add_product,
    clear,
    get,
    inlined,
    kernel,
    product,
    put,
    round_up,
    scratch,
    sigmoid,
    subroutine,
    thread_share,
    transpose,
)
from recpod.ops.cpu.vectors import LANES, Vector, load, spread, sqrt, where

_U, _V, _Q, _K, _MIXED = range(5)
"""What the forward pass saves of a tile: U, V, Q and K before SiLU, and the attention's result."""


def saved_shape(threads: int, rows: int, length: int, width: int) -> tuple[int, ...]:
    return threads, round_up(-(-rows // threads) * length) // LANES, 5, width, LANES


def _thread_events(x: Array, thread: int, threads: int) -> slice:
    """A thread takes whole rows. This is their events, among all of the batch's end to end."""
    rows, length = thread_share(len(x), thread, threads), x.shape[1]
    return slice(rows.start * length, rows.stop * length)


def _new_ring(x: Array) -> Array:
    """Room for the keys and values of as many tiles as a window can reach over."""
    _, length, width = x.shape
    return scratch(round_up(length) // LANES + 1, 4, width, LANES)


def forward(heads: int, rate: float, thread: int, threads: int, *arrays: Array) -> None:
    """With an empty `saved`, nothing is saved for the backward pass."""
    x, uvqk, out, out_bias, by_position, by_time, layout, streams, y, saved = arrays
    width = x.shape[-1]
    events = _thread_events(x, thread, threads)
    _forward(
        x.reshape(-1, width)[events],
        y.reshape(-1, width)[events],
        streams[events],
        uvqk.transpose(0, 2, 1).reshape(-1, width).copy(),
        out.T.copy(),
        out_bias,
        rate,
        len(by_position),
        saved[thread] if saved.size else scratch(1, 5, width, LANES),
        AttentionBuffers.allocate(heads, layout[:, events].copy(), by_position, by_time),
        _new_ring(x),
        scratch(4, width, LANES),
    )


def backward(heads: int, rate: float, thread: int, threads: int, *arrays: Array) -> None:
    """Each thread gives back its own sums of the weights' gradients."""
    x, uvqk, out, _, by_position, by_time, layout, streams, saved, d_y = arrays[:10]
    d_x, d_uvqk, d_out, d_bias, d_position, d_time = arrays[10:]
    width = x.shape[-1]
    events = _thread_events(x, thread, threads)
    buffers = AttentionBuffers.allocate(heads, layout[:, events].copy(), by_position, by_time)
    tiles, sums = scratch(11 * width, LANES), scratch(5 * width, round_up(width))
    _backward(
        x.reshape(-1, width)[events],
        d_y.reshape(-1, width)[events],
        d_x.reshape(-1, width)[events],
        streams[events],
        uvqk.transpose(1, 0, 2).reshape(width, -1).copy(),
        out,
        rate,
        len(by_position),
        saved[thread],
        buffers,
        _new_ring(x),
        tiles,
        scratch(LANES, round_up(width)),
        sums,
    )
    sums = sums[:, :width].reshape(5, width, width)
    d_uvqk[thread], d_out[thread] = sums[:4].transpose(0, 2, 1), sums[4]
    d_bias[thread] = tiles[10 * width :].sum(1)
    d_position[thread], d_time[thread] = buffers.bias_gradients(len(by_position))


@subroutine
def _load_tile(tile: Array, events: Array) -> None:
    if len(events) < LANES:
        clear(tile)
    transpose(tile, events)


@subroutine
def _norm(normed: Array, x: Array, scale: float) -> Vector:
    """Layer norm of `scale * x`. It returns the factor that it gave the centred `x`."""
    mean = squares = spread(0)
    for d in range(len(x)):
        mean += get(x, d)
    mean = mean / len(x)
    for d in range(len(x)):
        squares += (get(x, d) - mean) * (get(x, d) - mean)
    factor = scale / sqrt(squares * (scale * scale / len(x)) + 1e-6)
    for d in range(len(x)):
        put(normed, d, (get(x, d) - mean) * factor)
    return factor


@subroutine
def _norm_backward(gradient: Array, normed: Array, factor: Vector) -> None:
    """Turn the `gradient` of `_norm`'s result into that of its input, in place."""
    mean = along = spread(0)
    for d in range(len(normed)):
        mean += get(gradient, d)
        along += get(gradient, d) * get(normed, d)
    mean, along = mean / len(normed), along / len(normed)
    for d in range(len(normed)):
        put(gradient, d, (get(gradient, d) - mean - along * get(normed, d)) * factor)


@subroutine
def _silu(out: Array, x: Array) -> None:
    for d in range(len(x)):
        put(out, d, get(x, d) * sigmoid(get(x, d)))


@subroutine
def _silu_backward(d_x: Array, d_out: Array, x: Array) -> None:
    for d in range(len(x)):
        gate = sigmoid(get(x, d))
        put(d_x, d, get(d_out, d) * (gate + get(x, d) * gate * (1 - gate)))


@inlined
def _dropout(streams: Vector, column: int, rate: float) -> Vector:
    """What `Dropout` multiplies one column by, for the events whose `streams` these are."""
    bits = streams + column * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return where((bits ^ (bits >> 16)) >= np.int64(rate * 2**32), 1 / (1 - rate), 0)


@kernel
def _forward(
    x: Array,
    y: Array,
    streams: Array,
    uvqk: Array,
    out: Array,
    out_bias: Array,
    rate: float,
    divisor: int,
    saved: Array,
    buffers: AttentionBuffers,
    ring: Array,
    tiles: Array,
) -> None:
    width = x.shape[1]
    x_tile, normed, q, result = tiles[0], tiles[1], tiles[2], tiles[3]
    for first in range(0, len(x), LANES):
        tile, count = first // LANES, min(len(x) - first, LANES)
        saved_tile, slot = saved[tile % len(saved)], ring[tile % len(ring)]
        _load_tile(x_tile, x[first : first + count])
        _norm(normed, x_tile, 1.0)
        product(saved_tile[0], uvqk, normed)
        _silu(slot[KEYS], saved_tile[_K])
        _silu(slot[VALUES], saved_tile[_V])
        _silu(q, saved_tile[_Q])
        attention_cpu.forward(buffers, tile, q, ring, saved_tile[_MIXED])
        _norm(normed, saved_tile[_MIXED], 1 / divisor)
        stream = load(streams, first, count)
        for d in range(width):
            u = get(saved_tile[_U], d)
            put(normed, d, u * sigmoid(u) * get(normed, d) * _dropout(stream, d, rate))
            put(result, d, get(x_tile, d) + out_bias[d])
        add_product(result, out, normed)
        transpose(y[first : first + count], result[:, :count])


@kernel
def _backward(
    x: Array,
    d_y: Array,
    d_x: Array,
    streams: Array,
    uvqk: Array,
    out: Array,
    rate: float,
    divisor: int,
    saved: Array,
    buffers: AttentionBuffers,
    ring: Array,
    tiles: Array,
    transposed: Array,
    sums: Array,
) -> None:
    """Tiles go last to first, so that a key's gradient is whole once its own tile is done."""
    width = x.shape[1]
    ready = -(-len(x) // LANES)  # the oldest tile whose keys and values are in the ring
    d_uvqk, d_u, d_v = tiles[: 4 * width], tiles[:width], tiles[width : 2 * width]
    d_q, d_k = tiles[2 * width : 3 * width], tiles[3 * width : 4 * width]
    d_result, gradient = tiles[4 * width : 5 * width], tiles[5 * width : 6 * width]
    normed, gated = tiles[6 * width : 7 * width], tiles[7 * width : 8 * width]
    q, x_tile = tiles[8 * width : 9 * width], tiles[9 * width : 10 * width]
    d_bias = tiles[10 * width :]
    for tile in range(ready - 1, -1, -1):
        while ready > oldest_key(buffers.layout, tile) // LANES:
            ready -= 1
            slot = ring[ready % len(ring)]
            _silu(slot[KEYS], saved[ready, _K])
            _silu(slot[VALUES], saved[ready, _V])
            clear(slot[D_KEYS:])
        first = tile * LANES
        saved_tile, slot = saved[tile], ring[tile % len(ring)]
        count = min(len(x) - first, LANES)

        _load_tile(d_result, d_y[first : first + count])
        product(gradient, out, d_result)
        factor = _norm(normed, saved_tile[_MIXED], 1 / divisor)
        stream = load(streams, first, count)
        for d in range(width):
            raw_u, dropout = get(saved_tile[_U], d), _dropout(stream, d, rate)
            gate, d_gated = sigmoid(raw_u), get(gradient, d) * dropout
            u = raw_u * gate
            put(gated, d, u * get(normed, d) * dropout)
            put(d_u, d, d_gated * get(normed, d) * (gate + u * (1 - gate)))
            put(gradient, d, d_gated * u)
            add(d_bias, d, get(d_result, d))
        transpose(transposed, d_result)
        add_product(sums[4 * width :], gated, transposed)
        _norm_backward(gradient, normed, factor)

        _silu(q, saved_tile[_Q])
        attention_cpu.backward(buffers, tile, q, ring, gradient, d_q)
        _silu_backward(d_q, d_q, saved_tile[_Q])
        _silu_backward(d_k, slot[D_KEYS], saved_tile[_K])
        _silu_backward(d_v, slot[D_VALUES], saved_tile[_V])

        _load_tile(x_tile, x[first : first + count])
        factor = _norm(normed, x_tile, 1.0)
        transpose(transposed, normed)
        add_product(sums, d_uvqk, transposed)
        product(gradient, uvqk, d_uvqk)
        _norm_backward(gradient, normed, factor)
        for d in range(width):
            add(gradient, d, get(d_result, d))
        transpose(d_x[first : first + count], gradient[:, :count])
