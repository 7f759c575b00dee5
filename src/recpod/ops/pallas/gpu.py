"""HSTU's attention as Pallas kernels for Triton and NVIDIA GPUs: one forward, three backward.

A program takes one block of one head, and loops over just the blocks that it meets. The biases'
gradients have a kernel of their own, which walks down a diagonal of tiles. So nothing is added
atomically, and a run repeats to the bit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from recpod.ops.pallas import tiles
from recpod.ops.pallas.tiles import BUCKET_SLOTS, Tile, Tiling, pad, product
from recpod.schema import UNTIMED_BUCKET, Layout

_LEAST = 16
"""Triton multiplies no matrix with a shorter side, and its sides are powers of two."""
_TILE_BYTES = 1 << 14
"""The most that a block of one head may take, so that a program fits in shared memory."""


class _Form(NamedTuple):
    block: int
    timed: bool
    interpret: bool


class _Facts(NamedTuple):
    """Whole arrays, as a kernel has them."""

    tiling: Tiling
    by_position: Any
    by_time: Any


@functools.partial(jax.jit, static_argnames=("interpret", "block"))  # traced once for all blocks
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    position_bias: jax.Array,
    time_bias: jax.Array | None,
    layout: Layout,
    *,
    interpret: bool = False,
    block: int | None = None,
) -> jax.Array:
    """See `plain_attention`."""
    _, length, _, width = q.shape
    padded = max(pl.next_power_of_2(width), _LEAST)
    block = block or max(min(64, _TILE_BYTES // (padded * q.dtype.itemsize)), _LEAST)
    qkv = [pad(pad(part, 1, block), 3, padded) for part in (q, k, v)]
    by_time = pad(jnp.zeros(1) if time_bias is None else time_bias, 0, BUCKET_SLOTS)
    floats = (*qkv, pad(position_bias[:length], 0, block), by_time)
    out = _fused(
        _Form(block, time_bias is not None, interpret), floats, tiles.tiling(layout, block)
    )
    return out[:, :length, :, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(form: _Form, floats: tuple[jax.Array, ...], tiling: Tiling) -> jax.Array:
    return _call(_forward, form, floats[:3], _Facts(tiling, *floats[3:]), floats[:1], 2)[0]


def _fused_backward(form: _Form, inputs: Any, d_out: jax.Array) -> Any:
    (q, k, v, *biases), tiling = inputs
    given, block = (form, (q, k, v, d_out), _Facts(tiling, *biases)), form.block
    (d_q,) = _call(_backward_to_queries, *given, [q], 3)
    d_k, d_v = _call(_backward_to_keys, *given, [k, v], 4)
    shapes = [(*tiling.first.shape, *sides) for sides in ((block, block), (BUCKET_SLOTS,))]
    sums = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    d_tiles, d_time = _call(_backward_to_biases, *given, sums, 2, by_heads=False)
    return (d_q, d_k, d_v, _by_distance(d_tiles.sum(0)), d_time.sum((0, 1))), None


_fused.defvjp(lambda form, *inputs: (_fused(form, *inputs), inputs), _fused_backward)


def _by_distance(diagonals: jax.Array) -> jax.Array:
    """From `[diagonal, row, column]`, the sums at each `diagonal * block + row - column` from 0."""
    count, block, _ = diagonals.shape
    # Read as rows that are one shorter, each row has moved one further to the right.
    wide = pad(diagonals[:, :, ::-1], 2, 2 * block).reshape(count, -1)[:, :-block]
    sums = wide.reshape(count, block, 2 * block - 1).sum(1)
    return (sums[:, block - 1 :] + jnp.pad(sums[1:, : block - 1], [(0, 1), (1, 0)])).ravel()


def _call(
    kernel: Callable[..., None],
    form: _Form,
    events: tuple[jax.Array, ...],
    facts: _Facts,
    results: Any,
    products: int,
    by_heads: bool = True,
) -> Any:
    """`events` are q, k, v and any `d_out`. The grid is the row, the block and the head."""
    rows, length, heads, width = events[0].shape
    pairs = rows * heads * length * (length + form.block) // 2
    return pl.pallas_call(
        functools.partial(kernel, form),
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results],
        grid=(rows, length // form.block, heads if by_heads else 1),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        cost_estimate=pl.CostEstimate(
            flops=2 * products * pairs * width,
            transcendentals=pairs,
            bytes_accessed=2 * pairs // form.block * width * events[0].dtype.itemsize,
        ),
        interpret=form.interpret,
        name=f"hstu{kernel.__name__}",
    )(events, facts)


def _forward(form: _Form, events: Any, facts: _Facts, out: Any) -> None:
    (row, query, head), (q, k, v) = map(pl.program_id, range(3)), events
    query_block = _block_index(form, row, query, head)
    queries = q[query_block]

    def add(key: Any, total: jax.Array) -> jax.Array:
        key_block = _block_index(form, row, key, head)
        weights = tiles.weights_of(_tile(form, facts, row, query, key), queries, k[key_block])
        return total + product(weights, v[key_block], (1, 0))

    first, nothing = facts.tiling.first[row, query], jnp.zeros(queries.shape)
    out[query_block] = jax.lax.fori_loop(first, query + 1, add, nothing).astype(out.dtype)


def _backward_to_queries(form: _Form, events: Any, facts: _Facts, d_q: Any) -> None:
    (row, query, head), (q, k, v, d_out) = map(pl.program_id, range(3)), events
    query_block = _block_index(form, row, query, head)
    queries, gradient = q[query_block], d_out[query_block]

    def add(key: Any, total: jax.Array) -> jax.Array:
        tile = _tile(form, facts, row, query, key)
        key_block = _block_index(form, row, key, head)
        keys = k[key_block]
        d_scores = tiles.weights_and_gradient(tile, queries, keys, v[key_block], gradient)[1]
        return total + product(d_scores, keys, (1, 0))

    first, nothing = facts.tiling.first[row, query], jnp.zeros(queries.shape)
    d_q[query_block] = jax.lax.fori_loop(first, query + 1, add, nothing).astype(d_q.dtype)


def _backward_to_keys(form: _Form, events: Any, facts: _Facts, d_k: Any, d_v: Any) -> None:
    (row, key, head), (q, k, v, d_out) = map(pl.program_id, range(3)), events
    key_block = _block_index(form, row, key, head)
    keys, values = k[key_block], v[key_block]

    def add(query: Any, totals: Any) -> Any:
        tile = _tile(form, facts, row, query, key)
        query_block = _block_index(form, row, query, head)
        queries, gradient = q[query_block], d_out[query_block]
        weights, d_scores = tiles.weights_and_gradient(tile, queries, keys, values, gradient)
        return (
            totals[0] + product(d_scores.T, queries, (1, 0)),
            totals[1] + product(weights.T, gradient, (1, 0)),
        )

    last, nothing = facts.tiling.last[row, key], jnp.zeros(keys.shape)
    totals = jax.lax.fori_loop(key, last + 1, add, (nothing, nothing))
    d_k[key_block], d_v[key_block] = (total.astype(d_k.dtype) for total in totals)


def _backward_to_biases(form: _Form, events: Any, facts: _Facts, d_tiles: Any, d_time: Any) -> None:
    (row, diagonal), (q, k, v, d_out) = map(pl.program_id, range(2)), events
    nothing = jnp.zeros((form.block, form.block))

    def add(query: Any, totals: Any) -> Any:
        tile = _tile(form, facts, row, query, query - diagonal)

        def add_head(head: Any, total: jax.Array) -> jax.Array:
            query_block = _block_index(form, row, query, head)
            key_block = _block_index(form, row, query - diagonal, head)
            blocks = q[query_block], k[key_block], v[key_block], d_out[query_block]
            return total + tiles.weights_and_gradient(tile, *blocks)[1]

        def count(bucket: Any, total: jax.Array) -> jax.Array:
            in_bucket = jnp.where(tile.buckets == bucket, d_bias, 0).sum()
            return total + jnp.where(jnp.arange(BUCKET_SLOTS) == bucket, in_bucket, 0)

        d_bias, by_time = jax.lax.fori_loop(0, q.shape[2], add_head, nothing), totals[1]
        if form.timed:
            by_time = count(UNTIMED_BUCKET, by_time)
            by_time = jax.lax.fori_loop(*tiles.timed_buckets(tile), count, by_time)
        return totals[0] + d_bias, by_time

    def add_if_seen(query: Any, totals: Any) -> Any:
        seen = facts.tiling.first[row, query] <= query - diagonal
        return jax.lax.cond(seen, lambda: add(query, totals), lambda: totals)

    d_tiles[row, diagonal], d_time[row, diagonal] = jax.lax.fori_loop(
        diagonal, q.shape[1] // form.block, add_if_seen, (nothing, jnp.zeros(BUCKET_SLOTS))
    )


def _block_index(form: _Form, row: Any, block: Any, head: Any) -> tuple[Any, ...]:
    return row, pl.ds(block * form.block, form.block), head, slice(None)


def _tile(form: _Form, facts: _Facts, row: Any, query: Any, key: Any) -> Tile:
    def down(mark: int) -> jax.Array:
        return facts.tiling.marks[row, mark, pl.ds(query * form.block, form.block)][:, None]

    def apart(request: int, time: int) -> jax.Array:
        times = facts.tiling.marks[row, time, pl.ds(key * form.block, form.block)]
        return down(request) - times[None, :]

    here = (query * form.block + jnp.arange(form.block))[:, None]
    there = (key * form.block + jnp.arange(form.block))[None, :]
    visible = (down(tiles.START) <= there) & (there <= here)
    bias = facts.by_position[jnp.maximum(here - there, 0)]
    if not form.timed:
        return Tile(visible, bias, None)
    buckets = tiles.buckets_of(
        apart(tiles.REQUEST_HIGH, tiles.TIME_HIGH),
        apart(tiles.REQUEST_LOW, tiles.TIME_LOW),
        down(tiles.TIMED) != 0,
    )
    return Tile(visible, bias + facts.by_time[buckets], buckets)
