"""HSTU's pointwise attention over packed rows (Zhai et al. 2024, arXiv:2402.17152)."""

import functools
import importlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.pallas.tiles import buckets_of, pad
from recpod.schema import Layout

_BLOCK_QUERIES = 128
"""How many queries `blockwise_attention` takes at a time."""


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    position_bias: jax.Array,
    time_bias: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`plain_attention`, by the method that the current target names, and never by a fallback.

    A CPU has no kernel for this alone, but one for all of `hstu_block`.
    """
    platform, method, interpret = target.current()
    position_bias = position_bias.astype(jnp.float32)
    time_bias = None if time_bias is None else time_bias.astype(jnp.float32)
    if method == "plain":
        return plain_attention(q, k, v, position_bias, time_bias, layout)
    if method == "blockwise":
        return blockwise_attention(q, k, v, position_bias, time_bias, layout)
    kernels = importlib.import_module(f"recpod.ops.pallas.{platform}")  # Pallas is slow to load
    return kernels.attention(q, k, v, position_bias, time_bias, layout, interpret=interpret)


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
    has only the events at those indices.
    """
    keys = jnp.arange(k.shape[1])
    if queries is not None:
        q = q[:, queries]
        layout = jax.tree.map(lambda array: array[:, queries], layout)._replace(times=layout.times)
    back = (keys if queries is None else queries)[:, None] - keys[None, :]
    bias = position_bias[jnp.maximum(back, 0)][None]
    if time_bias is not None:
        bias = bias + time_bias[time_buckets(layout)]
    visible = (back >= 0) & (back <= layout.positions[:, :, None])
    scores = jnp.einsum("rihd,rjhd->rhij", q, k, preferred_element_type=jnp.float32)
    weights = jnp.where(visible[:, None], jax.nn.silu(scores + bias[:, None]), 0)
    return jnp.einsum("rhij,rjhd->rihd", weights.astype(v.dtype), v)


def blockwise_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    position_bias: jax.Array,
    time_bias: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`plain_attention` for a few queries at a time, which the backward pass computes again.

    Its memory is linear in the length. It skips no masked block.
    """
    inputs = jax.tree.map(jnp.asarray, (q, k, v, position_bias, time_bias, layout))
    attend = functools.partial(plain_attention, *inputs)
    rows, length, heads, width = q.shape
    if length <= _BLOCK_QUERIES:
        return attend()
    blocks = pad(jnp.arange(length), 0, _BLOCK_QUERIES).reshape(-1, _BLOCK_QUERIES)
    results = jax.lax.map(jax.checkpoint(attend), blocks)
    return results.swapaxes(0, 1).reshape(rows, -1, heads, width)[:, :length]


def candidate_attention(
    history: Sequence[jax.Array],
    times: jax.Array,
    biases: tuple[jax.Array, jax.Array | None],
    layout: Layout,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
) -> jax.Array:
    """`plain_attention` for candidates that each see a row's history and themselves alone.

    `q`, `k` and `v` are the candidates', and `layout` is `[rows, 1]`, for all of them. `history`
    has the keys and values of the events at `times`, in the slots before the candidates' position.
    """
    position_bias, time_bias = biases
    history_k, history_v = (array.reshape(*array.shape[:2], *q.shape[2:]) for array in history)
    back = layout.positions - jnp.arange(history_k.shape[1])
    bias, self_bias = position_bias[jnp.maximum(back, 0)], position_bias[0]
    if time_bias is not None:
        bias += time_bias[time_buckets(layout._replace(times=times))[:, 0]]
        self_bias += time_bias[time_buckets(layout)]
    history_v = jnp.where(back[..., None, None] > 0, history_v, 0)
    weights = jax.nn.silu(jnp.einsum("rihd,rjhd->rhij", q, history_k) + bias[:, None, None])
    from_self = jax.nn.silu((q * k).sum(-1) + self_bias)[..., None] * v
    return jnp.einsum("rhij,rjhd->rihd", weights, history_v) + from_self


def time_buckets(layout: Layout) -> jax.Array:
    """`[rows, query, key]`: the bucket of the time from each event to each request."""
    high, low = (
        layout.request_times[:, :, None, half] - layout.times[:, None, :, half] for half in (0, 1)
    )
    return buckets_of(high, low, layout.timed[:, :, None])
