"""HSTU's pointwise attention over packed rows (Zhai et al. 2024, arXiv:2402.17152)."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.pallas.tiles import buckets_of, pad
from recpod.schema import Layout

_QUERIES = 128
"""In a block of `blockwise_attention`."""


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    position_bias: jax.Array,
    time_bias: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`plain_attention`, in the way that the current target names. No way stands in for another.

    A CPU has no kernel for this alone, but one for all of `hstu_block`.
    """
    platform, way, interpret = target.current()
    by_position = position_bias.astype(jnp.float32)
    biases = by_position, None if time_bias is None else time_bias.astype(jnp.float32)
    if way != "kernel":
        plain = plain_attention if way == "plain" else blockwise_attention
        return plain(q, k, v, *biases, layout)
    kernels = importlib.import_module(f"recpod.ops.pallas.{platform}")  # Pallas is slow to load
    return kernels.attention(q, k, v, *biases, layout, interpret=interpret)


def plain_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    position_bias: jax.Array,
    time_bias: jax.Array | None,
    layout: Layout,
    queries: jax.Array | None = None,
) -> jax.Array:
    """The sum of `silu(q·k + bias) v` over each event's own window, up to and with itself.

    `q`, `k`, `v` and the result are `[rows, length, heads, width]`. `position_bias` is indexed by
    how many events back the key is, and `time_bias` by `time_buckets`. With `queries`, the result
    has only the events at those places.
    """
    keys = jnp.arange(k.shape[1])
    if queries is not None:
        q, asked = q[:, queries], jax.tree.map(lambda part: part[:, queries], layout)
        layout = asked._replace(times=layout.times)
    back = (keys if queries is None else queries)[:, None] - keys[None, :]
    bias = position_bias[jnp.maximum(back, 0)][None]
    if time_bias is not None:
        bias = bias + time_bias[time_buckets(layout)]
    visible = (back >= 0) & (back <= layout.positions[:, :, None])
    scores = jnp.einsum("rihd,rjhd->rhij", q, k, preferred_element_type=jnp.float32)
    weights = jnp.where(visible[:, None], jax.nn.silu(scores + bias[:, None]), 0)
    return jnp.einsum("rhij,rjhd->rihd", weights.astype(v.dtype), v)


def blockwise_attention(q: jax.Array, *rest: Any) -> jax.Array:
    """`plain_attention` for a few queries at a time, which the backward pass computes again.

    Its memory is linear in the length. It skips no masked block.
    """
    length, inputs = q.shape[1], jax.tree.map(jnp.asarray, (q, *rest))
    if length <= _QUERIES:
        return plain_attention(*inputs)
    blocks = pad(jnp.arange(length), 0, _QUERIES).reshape(-1, _QUERIES)
    one = jax.checkpoint(lambda at: plain_attention(*(*inputs, at)))
    return jax.lax.map(one, blocks).swapaxes(0, 1).reshape(len(q), -1, *q.shape[2:])[:, :length]


def candidate_attention(
    kept: Sequence[jax.Array], times: jax.Array, biases: Any, layout: Layout, *own: jax.Array
) -> jax.Array:
    """`plain_attention` for candidates that each see a row's history and themselves alone.

    `own` is their `q`, `k` and `v`, and `layout` is `[rows, 1]`, for all of them. The history has
    the keys and values `kept`, and these `times`, in the slots before the candidates' position.
    """
    (q, own_k, own_v), (position_bias, time_bias) = own, biases
    k, v = (part.reshape(*part.shape[:2], *q.shape[2:]) for part in kept)
    back = layout.positions - jnp.arange(k.shape[1])
    bias, own_bias = position_bias[jnp.maximum(back, 0)], position_bias[0]
    if time_bias is not None:
        bias += time_bias[time_buckets(layout._replace(times=times))[:, 0]]
        own_bias += time_bias[time_buckets(layout)]
    v = jnp.where(back[..., None, None] > 0, v, 0)
    weights = jax.nn.silu(jnp.einsum("rihd,rjhd->rhij", q, k) + bias[:, None, None])
    itself = jax.nn.silu((q * own_k).sum(-1) + own_bias)[..., None] * own_v
    return jnp.einsum("rhij,rjhd->rihd", weights, v) + itself


def time_buckets(layout: Layout) -> jax.Array:
    """`[rows, query, key]`: the bucket of the time from each event to each request."""
    high, low = (
        layout.request_times[:, :, None, half] - layout.times[:, None, :, half] for half in (0, 1)
    )
    return buckets_of(high, low, layout.timed[:, :, None])
