"""One block of HSTU (Zhai et al. 2024, arXiv:2402.17152), over packed rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from recpod.ops import dropout as noise
from recpod.ops import target
from recpod.ops.attention import attention
from recpod.ops.cpu import block as block_cpu
from recpod.ops.cpu import calling as cpu
from recpod.ops.norms import layer_norm
from recpod.schema import Layout


class Weights(NamedTuple):
    uvqk: jax.Array  # [4, width, width]
    out: jax.Array
    out_bias: jax.Array
    by_position: jax.Array
    by_time: jax.Array | None


def hstu_block(
    x: jax.Array, weights: Weights, heads: int, layout: Layout, drop: noise.Dropout, name: str
) -> jax.Array:
    """`x` and the result are `[rows, length, width]`. `name` is for remat."""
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
    weights: Weights,
    heads: int,
    attend: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    drop: noise.Dropout,
    name: str,
) -> jax.Array:
    """The block, with `attend(q, k, v)` as its attention."""
    u, v, q, k = projections(x, weights, name)
    mixed = attend(*(part.reshape(*x.shape[:2], heads, -1) for part in (q, k, v)))
    mixed = checkpoint_name(mixed.reshape(x.shape), f"{name}/attention")
    mixed /= len(weights.by_position)  # the model's own limit, so padding cannot change a score
    return x + (drop(u * layer_norm(mixed)) @ weights.out + weights.out_bias)


def projections(x: jax.Array, weights: Weights, name: str) -> list[jax.Array]:
    """U, V, Q and K."""
    normed, names = layer_norm(x), (f"{name}/{letter}" for letter in "uvqk")
    return [jax.nn.silu(y) for y in map(checkpoint_name, (normed @ w for w in weights.uvqk), names)]


def _on_cpu(
    x: jax.Array, weights: Weights, heads: int, layout: Layout, drop: noise.Dropout
) -> jax.Array:
    given = x, *weights[:4], jnp.zeros(0) if weights.by_time is None else weights.by_time
    positions = jnp.clip(layout.positions, 0, jnp.arange(x.shape[1]))
    times = (own[..., half] for own in (layout.times, layout.request_times) for half in (0, 1))
    places = jnp.stack([own.astype(jnp.int32).ravel() for own in (positions, *times, layout.timed)])
    floats = tuple(own.astype(jnp.float32) for own in given)
    return _fused(heads, drop.rate * drop.on, floats, (places, drop.streams(x.shape).ravel()))


def _forward(heads: int, rate: float, floats: Any, integers: Any, saves: bool = True) -> Any:
    shape, threads = floats[0].shape, min(cpu.cores(), len(floats[0]))
    shapes = [shape, block_cpu.saved_shape(threads, *shape) if saves else (0,)]
    kernel = functools.partial(block_cpu.forward, heads, float(rate))
    y, saved = cpu.call(kernel, shapes, *floats, *integers, threads=threads)
    return y, (floats, integers, saved)


def _backward(heads: int, rate: float, kept: Any, d_y: jax.Array) -> Any:
    floats, integers, saved = kept
    shapes = [d_y.shape, *((len(saved), *weight.shape) for weight in floats[1:])]
    kernel = functools.partial(block_cpu.backward, heads, float(rate))
    d_x, *by_thread = cpu.call(kernel, shapes, *floats, *integers, saved, d_y, threads=len(saved))
    return (d_x, *(own.sum(0) for own in by_thread)), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(heads: int, rate: float, floats: Any, integers: Any) -> jax.Array:
    return _forward(heads, rate, floats, integers, saves=False)[0]


_fused.defvjp(_forward, _backward)
