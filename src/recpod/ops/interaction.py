"""DLRM's dot interaction: the dot product of every pair of a row's vectors."""

import jax
import jax.numpy as jnp
import numpy as np

from recpod.ops import target
from recpod.ops.cpu import calling
from recpod.ops.cpu import interaction as interaction_cpu


def plain_interaction(vectors: jax.Array) -> jax.Array:
    """`[batch, n, width]` to the first vector, then the pairs in the order of `np.tril_indices`."""
    first, second = np.tril_indices(vectors.shape[1], -1)
    dots = jnp.einsum("bid,bjd->bij", vectors, vectors)
    return jnp.concatenate([vectors[:, 0], dots[:, first, second]], 1)


def interaction(vectors: jax.Array) -> jax.Array:
    """`plain_interaction`, by the fused kernel on a CPU."""
    platform = target.current().platform
    if platform == "cpu":
        return _fused(vectors.astype(jnp.float32)).astype(vectors.dtype)
    return _without_scatter(vectors) if platform == "gpu" else plain_interaction(vectors)


def _gathered_backward(vectors: jax.Array, d_out: jax.Array) -> tuple[jax.Array]:
    """Each pair's gradient is read from both sides, which takes one gather and one product."""
    _, count, width = vectors.shape
    first, second = np.tril_indices(count, -1)
    columns = np.zeros((count, count), np.int32)
    columns[first, second] = columns[second, first] = width + np.arange(len(first))
    d_dots = jnp.where(np.eye(count, dtype=bool), 0, d_out[:, columns])
    d_first = jnp.pad(d_out[:, None, :width], [(0, 0), (0, count - 1), (0, 0)])
    return (jnp.einsum("bij,bjd->bid", d_dots, vectors) + d_first,)


_without_scatter = jax.custom_vjp(plain_interaction)
_without_scatter.defvjp(lambda vectors: (plain_interaction(vectors), vectors), _gathered_backward)


@jax.custom_vjp
def _fused(vectors: jax.Array) -> jax.Array:
    batch, count, width = vectors.shape
    shape = (batch, width + count * (count - 1) // 2)
    return calling.call(interaction_cpu.forward, [shape], vectors)[0]


def _fused_backward(vectors: jax.Array, d_out: jax.Array) -> tuple[jax.Array]:
    (d_vectors,) = calling.call(interaction_cpu.backward, [vectors.shape], vectors, d_out)
    return (d_vectors,)


_fused.defvjp(lambda vectors: (_fused(vectors), vectors), _fused_backward)
