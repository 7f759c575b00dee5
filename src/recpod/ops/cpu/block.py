"""A whole HSTU block as two CPU kernels.

XLA makes some sixty passes over memory for a block and its gradients. Here each thread takes its
rows end to end, `LANES` events at a time, through every stage while they are in cache. A tile is
`[width, LANES]`, so a norm needs no sum across lanes and no width needs padding.
"""

import numpy as np

from recpod.ops.cpu import attention as attention_cpu
from recpod.ops.cpu.attention import Work, oldest_key
from recpod.ops.cpu.simd import (
    Array,
    add,
    add_product,
    clear,
    get,
    inlined,
    kernel,
    part,
    product,
    put,
    round_up,
    scratch,
    sigmoid,
    transpose,
)
from recpod.ops.cpu.vectors import LANES, Vector, load, spread, sqrt, where

_U, _V, _Q, _K, _MIXED = range(5)
"""What the forward pass saves of a tile: the four before their activation, and the attention's."""


def saved_shape(shares: int, rows: int, length: int, width: int) -> tuple[int, ...]:
    return shares, round_up(-(-rows // shares) * length) // LANES, 5, width, LANES


def _share(
    share: int, shares: int, heads: int, x: Array, *rest: Array
) -> tuple[slice, Array, Work]:
    """A thread's events, its ring of keys and values, and its attention."""
    (rows, length, width), (by_position, by_time, layout) = x.shape, rest
    own = slice(share * rows // shares * length, (share + 1) * rows // shares * length)
    ring = scratch(round_up(length) // LANES + 1, 4, width, LANES)
    return own, ring, Work.of(heads, layout[:, own].copy(), by_position, by_time)


def forward(heads: int, rate: float, share: int, shares: int, *arrays: Array) -> None:
    """An empty `saved` saves nothing."""
    x, uvqk, out, out_bias, *biases, layout, streams, y, saved = arrays
    own, ring, work = _share(share, shares, heads, x, *biases, layout)
    width = x.shape[-1]
    kept = saved[share] if saved.size else scratch(1, 5, width, LANES)
    weights = uvqk.transpose(0, 2, 1).reshape(-1, width).copy(), out.T.copy(), out_bias
    events = x.reshape(-1, width)[own], y.reshape(-1, width)[own], streams[own]
    _forward(*events, *weights, rate, len(biases[0]), kept, work, ring, scratch(4, width, LANES))


def backward(heads: int, rate: float, share: int, shares: int, *arrays: Array) -> None:
    """The weights' gradients come back by thread."""
    x, uvqk, out, _, *biases, layout, streams, saved, d_y = arrays[:10]
    d_x, d_uvqk, d_out, d_bias, d_position, d_time = arrays[10:]
    own, ring, work = _share(share, shares, heads, x, *biases, layout)
    width = x.shape[-1]
    events = (array.reshape(-1, width)[own] for array in (x, d_y, d_x))
    weights = uvqk.transpose(1, 0, 2).reshape(width, -1).copy(), out
    sums = scratch(5 * width, round_up(width))
    tiles, lying = scratch(11 * width, LANES), scratch(LANES, round_up(width))
    given = streams[own], *weights, rate, len(biases[0]), saved[share], work, ring
    _backward(*events, *given, tiles, lying, sums)
    sums = sums[:, :width].reshape(5, width, width)
    d_uvqk[share], d_out[share] = sums[:4].transpose(0, 2, 1), sums[4]
    d_bias[share] = tiles[10 * width :].sum(1)
    d_position[share], d_time[share] = work.gradients(len(biases[0]))


@part
def _stand(tile: Array, events: Array) -> None:
    if len(events) < LANES:
        clear(tile)
    transpose(tile, events)


@part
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


@part
def _norm_backward(gradient: Array, normed: Array, factor: Vector) -> None:
    """In place."""
    mean = along = spread(0)
    for d in range(len(normed)):
        mean += get(gradient, d)
        along += get(gradient, d) * get(normed, d)
    mean, along = mean / len(normed), along / len(normed)
    for d in range(len(normed)):
        put(gradient, d, (get(gradient, d) - mean - along * get(normed, d)) * factor)


@part
def _silu(out: Array, x: Array) -> None:
    for d in range(len(x)):
        put(out, d, get(x, d) * sigmoid(get(x, d)))


@part
def _silu_backward(d_x: Array, d_out: Array, x: Array) -> None:
    for d in range(len(x)):
        gate = sigmoid(get(x, d))
        put(d_x, d, get(d_out, d) * (gate + get(x, d) * gate * (1 - gate)))


@inlined
def _dropout(streams: Vector, column: int, rate: float) -> Vector:
    """The factors of `noise.Dropout`."""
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
    work: Work,
    ring: Array,
    tiles: Array,
) -> None:
    width, given, normed, q, result = x.shape[1], tiles[0], tiles[1], tiles[2], tiles[3]
    for first in range(0, len(x), LANES):
        tile, count = first // LANES, min(len(x) - first, LANES)
        own, slot = saved[tile % len(saved)], ring[tile % len(ring)]
        _stand(given, x[first : first + count])
        _norm(normed, given, 1.0)
        product(own[0], uvqk, normed)
        _silu(slot[0], own[_K])
        _silu(slot[1], own[_V])
        _silu(q, own[_Q])
        attention_cpu.forward(work, tile, q, ring, own[_MIXED])
        _norm(normed, own[_MIXED], 1 / divisor)
        stream = load(streams, first, count)
        for d in range(width):
            u = get(own[_U], d)
            put(normed, d, u * sigmoid(u) * get(normed, d) * _dropout(stream, d, rate))
            put(result, d, get(given, d) + out_bias[d])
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
    work: Work,
    ring: Array,
    tiles: Array,
    lying: Array,
    sums: Array,
) -> None:
    """Tiles go last to first, so that a key's gradient is whole once its own tile is done."""
    width, ready = x.shape[1], -(-len(x) // LANES)
    d_uvqk, d_u, d_v = tiles[: 4 * width], tiles[:width], tiles[width : 2 * width]
    d_q, d_k = tiles[2 * width : 3 * width], tiles[3 * width : 4 * width]
    d_result, gradient = tiles[4 * width : 5 * width], tiles[5 * width : 6 * width]
    normed, gated = tiles[6 * width : 7 * width], tiles[7 * width : 8 * width]
    q, given, d_bias = (
        tiles[8 * width : 9 * width],
        tiles[9 * width : 10 * width],
        tiles[10 * width :],
    )
    for tile in range(ready - 1, -1, -1):
        while ready > oldest_key(work.layout, tile) // LANES:
            ready -= 1
            slot = ring[ready % len(ring)]
            _silu(slot[0], saved[ready, _K])
            _silu(slot[1], saved[ready, _V])
            clear(slot[2:])
        first, own, slot = tile * LANES, saved[tile], ring[tile % len(ring)]
        count = min(len(x) - first, LANES)

        _stand(d_result, d_y[first : first + count])
        product(gradient, out, d_result)
        factor, stream = _norm(normed, own[_MIXED], 1 / divisor), load(streams, first, count)
        for d in range(width):
            before, kept = get(own[_U], d), _dropout(stream, d, rate)
            gate, d_gated = sigmoid(before), get(gradient, d) * kept
            u = before * gate
            put(gated, d, u * get(normed, d) * kept)
            put(d_u, d, d_gated * get(normed, d) * (gate + u * (1 - gate)))
            put(gradient, d, d_gated * u)
            add(d_bias, d, get(d_result, d))
        transpose(lying, d_result)
        add_product(sums[4 * width :], gated, lying)
        _norm_backward(gradient, normed, factor)

        _silu(q, own[_Q])
        attention_cpu.backward(work, tile, q, ring, gradient, d_q)
        _silu_backward(d_q, d_q, own[_Q])
        _silu_backward(d_k, slot[2], own[_K])
        _silu_backward(d_v, slot[3], own[_V])

        _stand(given, x[first : first + count])
        factor = _norm(normed, given, 1.0)
        transpose(lying, normed)
        add_product(sums, d_uvqk, lying)
        product(gradient, uvqk, d_uvqk)
        _norm_backward(gradient, normed, factor)
        for d in range(width):
            add(gradient, d, get(d_result, d))
        transpose(d_x[first : first + count], gradient[:, :count])
