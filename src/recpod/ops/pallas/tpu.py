"""HSTU's attention as Pallas kernels for a TPU: one forward, and two backward.

A step of the grid takes one tile, for all heads, so its bias is made once. A tile that no query
sees is neither fetched nor computed. A TPU gathers slowly, so the position bias comes as the first
8 rows of each diagonal's tile, and the kernel doubles them by rolling.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from recpod.ops.pallas import tiles
from recpod.ops.pallas.tiles import BUCKET_SLOTS, Tile, Tiling, pad, product
from recpod.schema import UNTIMED_BUCKET, Layout

_SUBLANES, _LANES = 8, 128
_TILE_BYTES = 1 << 19
"""The most that a block of one array may take, so that a step fits in `_VMEM_BYTES`."""
_VMEM_BYTES = 48 << 20


class _KernelConfig(NamedTuple):
    """What the kernels are compiled for, beside their arrays' shapes."""

    block: int
    heads: int
    timed: bool
    interpret: bool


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
    rows, length, heads, _ = q.shape
    block = block or _block_for(length, heads * q.shape[3] * q.dtype.itemsize)
    qkv = [pad(array.reshape(rows, length, -1), 1, block) for array in (q, k, v)]
    strips = _strips(pad(position_bias[:length], 0, block), block)
    by_time = pad(jnp.zeros(1) if time_bias is None else time_bias, 0, BUCKET_SLOTS)
    config = _KernelConfig(block, heads, time_bias is not None, interpret)
    out = _fused(config, (*qkv, strips, by_time.reshape(-1, _LANES)), tiles.tiling(layout, block))
    return out[:, :length].reshape(q.shape)


def _block_for(length: int, event_bytes: int) -> int:
    if length <= 128:
        return 128
    block = 512 if length >= 2048 else 256
    while block > 128 and block * event_bytes > _TILE_BYTES:
        block //= 2
    return block


def _strips(bias: jax.Array, block: int) -> jax.Array:
    """`[diagonal, 8, 2 * block]`: `bias[diagonal * block + row - column]`, where the columns from
    `block` on stand for those below 0."""
    blocks = jnp.pad(bias, (block, 0)).reshape(-1, block)
    backwards = jnp.concatenate([blocks[:-1], blocks[1:]], 1)[:, ::-1]
    return jnp.stack([jnp.roll(backwards, block + 1 + row, 1) for row in range(_SUBLANES)], 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(config: _KernelConfig, floats: tuple[jax.Array, ...], tiling: Tiling) -> jax.Array:
    return _call(_forward, config, floats[:3], floats[3:], tiling, products=2)[0]


def _fused_backward(config: _KernelConfig, inputs: Any, d_out: jax.Array) -> Any:
    (*qkv, strips, by_time), tiling = inputs
    call = functools.partial(
        _call, config=config, events=(*qkv, d_out), biases=(strips, by_time), tiling=tiling
    )
    # The biases' gradients come back by row, so that two cores can share the rows.
    sums = strips.shape, (BUCKET_SLOTS, config.block)
    d_q, d_strips, d_time = call(_backward_to_queries, products=3, sums=sums)
    d_k, d_v = call(_backward_to_keys, products=4, by_keys=True)
    return (d_q, d_k, d_v, d_strips.sum(0), d_time.sum((0, 2)).reshape(by_time.shape)), None


_fused.defvjp(lambda config, *inputs: (_fused(config, *inputs), inputs), _fused_backward)


def _call(
    kernel: Callable[..., None],
    config: _KernelConfig,
    events: tuple[jax.Array, ...],
    biases: tuple[jax.Array, ...],
    tiling: Tiling,
    *,
    products: int,
    sums: tuple[tuple[int, ...], ...] = (),
    by_keys: bool = False,
) -> Any:
    """Run a kernel over `events`, which are q, k, v and any `d_out`.

    The grid's axes are the row, the outer block whose results are added up, and the inner block
    that it meets. `sums` are the shapes of further results, of which each row has one.
    """
    rows, length, width = events[0].shape
    block = config.block
    blocks = length // block
    results = 2 if by_keys else 1

    def spec(shape: tuple[int | None, ...], locate: Callable[..., Any]) -> pl.BlockSpec:
        def index(row: Any, outer: Any, inner: Any, bounds: Any) -> Any:
            # Staying on the nearest tile that is in use fetches nothing.
            bound = bounds[row * blocks + outer]
            if by_keys:
                return locate(row, jnp.clip(inner, outer, bound), outer)
            return locate(row, outer, jnp.clip(inner, bound, outer))

        return pl.BlockSpec(shape, index)

    def of_row(shape: tuple[int, ...]) -> pl.BlockSpec:
        return spec((None, *shape), lambda row, query, key: (row, *[0] * len(shape)))

    of_queries = spec((None, block, width), lambda row, query, key: (row, query, 0))
    of_keys = spec((None, block, width), lambda row, query, key: (row, key, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(rows, blocks, blocks),
        in_specs=[
            [of_queries, of_keys, of_keys, of_queries][: len(events)],
            [
                spec((None, block, 6), lambda row, query, key: (row, query, 0)),
                spec((None, 6, block), lambda row, query, key: (row, 0, key)),
                spec((None, _SUBLANES, 2 * block), lambda row, query, key: (query - key, 0, 0)),
                spec(biases[1].shape, lambda *_: (0, 0)),
            ],
        ],
        out_specs=[
            *[of_keys if by_keys else of_queries] * results,
            *map(of_row, sums),
        ],
        scratch_shapes=[pltpu.VMEM((block, width), jnp.float32)] * results,
    )
    pairs = rows * length * (length + block) // 2
    return pl.pallas_call(
        functools.partial(kernel, config),
        [
            *[jax.ShapeDtypeStruct(events[0].shape, events[0].dtype)] * results,
            *(jax.ShapeDtypeStruct((rows, *shape), jnp.float32) for shape in sums),
        ],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * products * pairs * width,
            transcendentals=pairs * config.heads,
            bytes_accessed=2 * pairs // block * width * events[0].dtype.itemsize,
        ),
        interpret=config.interpret,
        name=f"hstu{kernel.__name__}",
    )(
        (tiling.last if by_keys else tiling.first).ravel(),
        list(events),
        [tiling.marks.swapaxes(1, 2), tiling.marks, *biases],
    )


def _forward(
    config: _KernelConfig, first: Any, events: Any, tile_inputs: Any, out: Any, total: Any
) -> None:
    q, k, v = events
    query, key = pl.program_id(1), pl.program_id(2)

    def add() -> None:
        tile = _tile(config, query, key, *tile_inputs)
        for head in _heads(config, q):
            weights = tiles.weights_of(tile, q[:, head], k[:, head])
            total[:, head] += product(weights, v[:, head], (1, 0))

    _accumulate(add, (_bound(first) <= key) & (key <= query), (total, out))


def _backward_to_queries(
    config: _KernelConfig, first: Any, events: Any, tile_inputs: Any, *results: Any
) -> None:
    d_q, d_strips, d_time, total = results
    query, key = pl.program_id(1), pl.program_id(2)

    @pl.when((query == 0) & (key == 0))
    def _() -> None:
        d_strips[...], d_time[...] = jnp.zeros_like(d_strips), jnp.zeros_like(d_time)

    def add() -> None:
        tile = _tile(config, query, key, *tile_inputs)
        d_bias = jnp.zeros_like(tile.bias)
        for head in _heads(config, total):
            q, k, v, d_out = (array[:, head] for array in events)
            _, d_scores = tiles.weights_and_gradient(tile, q, k, v, d_out)
            total[:, head] += product(d_scores, k, (1, 0))
            d_bias += d_scores
        d_strips[query - key] += _fold_tile(d_bias)

        def add_bucket(bucket: Any, _: None = None) -> None:
            in_bucket = jnp.where(tile.buckets == bucket, d_bias, 0)
            d_time[pl.ds(bucket, 1), :] += in_bucket.sum(0, keepdims=True)

        if config.timed:
            jax.lax.fori_loop(*tiles.timed_buckets(tile), add_bucket, None)
            add_bucket(UNTIMED_BUCKET)

    _accumulate(add, (_bound(first) <= key) & (key <= query), (total, d_q))


def _backward_to_keys(
    config: _KernelConfig, last: Any, events: Any, tile_inputs: Any, *results: Any
) -> None:
    d_k, d_v, k_total, v_total = results
    key, query = pl.program_id(1), pl.program_id(2)

    def add() -> None:
        tile = _tile(config, query, key, *tile_inputs)
        for head in _heads(config, k_total):
            q, k, v, d_out = (array[:, head] for array in events)
            weights, d_scores = tiles.weights_and_gradient(tile, q, k, v, d_out)
            k_total[:, head] += product(d_scores.T, q, (1, 0))
            v_total[:, head] += product(weights.T, d_out, (1, 0))

    _accumulate(add, (key <= query) & (query <= _bound(last)), (k_total, d_k), (v_total, d_v))


def _bound(bounds: Any) -> Any:
    return bounds[pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)]


def _accumulate(add: Callable[[], None], in_use: Any, *pairs: tuple[Any, Any]) -> None:
    """Over the grid's last axis, each total starts at 0 and ends in its result."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        for total, _ in pairs:
            total[...] = jnp.zeros_like(total)

    pl.when(in_use)(add)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        for total, result in pairs:
            result[...] = total[...].astype(result.dtype)


def _heads(config: _KernelConfig, block: Any) -> Iterator[slice]:
    width = block.shape[1] // config.heads
    return (slice(head * width, (head + 1) * width) for head in range(config.heads))


def _tile(
    config: _KernelConfig, query: Any, key: Any, queries: Any, keys: Any, strip: Any, by_time: Any
) -> Tile:
    shape = (config.block, config.block)

    def by_query(mark: int) -> jax.Array:
        return jnp.broadcast_to(queries[:, mark : mark + 1], shape)

    def apart(request: int, time: int) -> jax.Array:
        return by_query(request) - keys[time : time + 1, :]

    query_index = query * config.block + jax.lax.broadcasted_iota(jnp.int32, shape, 0)
    key_index = key * config.block + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    visible = (by_query(tiles.START) <= key_index) & (key_index <= query_index)
    bias = _unfold_strip(strip[...])
    if not config.timed:
        return Tile(visible, bias, None)
    buckets = tiles.buckets_of(
        apart(tiles.REQUEST_HIGH, tiles.TIME_HIGH),
        apart(tiles.REQUEST_LOW, tiles.TIME_LOW),
        by_query(tiles.TIMED) != 0,
    )
    columns = [_look_up(by_time, lanes) for lanes in jnp.split(buckets, shape[1] // _LANES, 1)]
    return Tile(visible, bias + jnp.concatenate(columns, 1), buckets)


def _look_up(table: Any, indices: jax.Array) -> jax.Array:
    """A TPU can gather among the lanes of one register, and the table takes two."""
    low, high = (
        jnp.take_along_axis(
            jnp.broadcast_to(table[row : row + 1, :], indices.shape),
            indices & (_LANES - 1),
            1,
            mode="promise_in_bounds",
        )
        for row in range(2)
    )
    return jnp.where(indices < _LANES, low, high)


def _unfold_strip(strip: jax.Array) -> jax.Array:
    """The whole tile, from one of `_strips`."""
    block = strip.shape[1] // 2
    while len(strip) < block:
        strip = jnp.concatenate([strip, pltpu.roll(strip, len(strip), 1)])
    return strip[:, :block]


def _fold_tile(tile: jax.Array) -> jax.Array:
    """The transpose of `_unfold_strip`."""
    strip = jnp.concatenate([tile, jnp.zeros_like(tile)], 1)
    while (half := len(strip) // 2) >= _SUBLANES:
        strip = strip[:half] + pltpu.roll(strip[half:], strip.shape[1] - half, 1)
    return strip
