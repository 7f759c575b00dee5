"""One block of HSTU (Zhai et al. 2024, arXiv:2402.17152), over packed rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from recpod.ops import target
from recpod.ops.attention import attention
from recpod.ops.cpu import block as block_cpu
from recpod.ops.cpu import calling
from recpod.ops.dropout import Dropout
from recpod.ops.norms import layer_norm
from recpod.schema import Layout

_Arrays = tuple[jax.Array, ...]
_Residuals = tuple[_Arrays, _Arrays, jax.Array]


class BlockWeights(NamedTuple):
    uvqk: jax.Array  # [4, width, width]
    out: jax.Array
    out_bias: jax.Array
    by_position: jax.Array
    by_time: jax.Array | None


def hstu_block(
    x: jax.Array, weights: BlockWeights, heads: int, layout: Layout, drop: Dropout, name: str
) -> jax.Array:
    """`x` and the result are `[rows, length, width]`. Remat knows the block by its `name`."""
    if len(weights.by_position) < x.shape[1]:  # the kernels check no bounds
        raise ValueError("a row is longer than the position bias")
    x = checkpoint_name(x, f"{name}/input")
    if target.current().on_cpu:
        return _on_cpu(x, weights, heads, layout, drop).astype(x.dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return attention(q, k, v, weights.by_position, weights.by_time, layout)

    return around_attention(x, weights, heads, attend, drop, name)


def around_attention(
    x: jax.Array,
    weights: BlockWeights,
    heads: int,
    attend: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    drop: Dropout,
    name: str,
) -> jax.Array:
    """The block, with `attend(q, k, v)` as its attention."""
    u, v, q, k = projections(x, weights, name)
    by_head = (*x.shape[:2], heads, -1)
    mixed = attend(q.reshape(by_head), k.reshape(by_head), v.reshape(by_head))
    mixed = checkpoint_name(mixed.reshape(x.shape), f"{name}/attention")
    mixed /= len(weights.by_position)  # the model's own limit, so padding cannot change a score
    return x + (drop(u * layer_norm(mixed)) @ weights.out + weights.out_bias)


def projections(x: jax.Array, weights: BlockWeights, name: str) -> list[jax.Array]:
    """The block's U, V, Q and K, in that order."""
    normed = layer_norm(x)
    return [
        jax.nn.silu(checkpoint_name(normed @ matrix, f"{name}/{letter}"))
        for letter, matrix in zip("uvqk", weights.uvqk, strict=True)
    ]


def _on_cpu(
    x: jax.Array, weights: BlockWeights, heads: int, layout: Layout, drop: Dropout
) -> jax.Array:
    if weights.by_time is None:
        weights = weights._replace(by_time=jnp.zeros(0))
    positions = jnp.clip(layout.positions, 0, jnp.arange(x.shape[1]))
    halves = [times[..., half] for times in (layout.times, layout.request_times) for half in (0, 1)]
    layout_rows = [row.astype(jnp.int32).ravel() for row in (positions, *halves, layout.timed)]
    floats = tuple(jnp.asarray(array, jnp.float32) for array in (x, *weights))
    integers = jnp.stack(layout_rows), drop.streams(x.shape).ravel()
    return _fused(heads, float(drop.rate) if drop.on else 0.0, floats, integers)


def _forward(
    heads: int, rate: float, floats: _Arrays, integers: _Arrays, saves: bool = True
) -> tuple[jax.Array, _Residuals]:
    x = floats[0]
    threads = min(calling.cores(), len(x))
    shapes = [x.shape, block_cpu.saved_shape(threads, *x.shape) if saves else (0,)]
    kernel = functools.partial(block_cpu.forward, heads, rate)
    y, saved = calling.call(kernel, shapes, *floats, *integers, threads=threads)
    return y, (floats, integers, saved)


def _backward(
    heads: int, rate: float, residuals: _Residuals, d_y: jax.Array
) -> tuple[_Arrays, None]:
    floats, integers, saved = residuals
    threads = len(saved)
    shapes = [d_y.shape, *((threads, *weight.shape) for weight in floats[1:])]
    kernel = functools.partial(block_cpu.backward, heads, rate)
    d_x, *by_thread = calling.call(kernel, shapes, *floats, *integers, saved, d_y, threads=threads)
    return (d_x, *(gradient.sum(0) for gradient in by_thread)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(heads: int, rate: float, floats: _Arrays, integers: _Arrays) -> jax.Array:
    return _forward(heads, rate, floats, integers, saves=False)[0]


_fused.defvjp(_forward, _backward)
