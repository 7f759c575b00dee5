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
    if target.current().platform != "cpu":
        return plain_interaction(vectors)
    return _fused(vectors.astype(jnp.float32)).astype(vectors.dtype)


@jax.custom_vjp
def _fused(vectors: jax.Array) -> jax.Array:
    batch, count, width = vectors.shape
    shape = (batch, width + count * (count - 1) // 2)
    return calling.call(interaction_cpu.forward, [shape], vectors)[0]


def _fused_backward(vectors: jax.Array, d_out: jax.Array) -> tuple[jax.Array]:
    (d_vectors,) = calling.call(interaction_cpu.backward, [vectors.shape], vectors, d_out)
    return (d_vectors,)


_fused.defvjp(lambda vectors: (_fused(vectors), vectors), _fused_backward)
