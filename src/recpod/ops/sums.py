"""Adding up the vectors that belong to one row, inside a compiled function.

A TPU's compiler sorts before every large scatter, and takes a quarter of a minute over each sort.
So there each function sorts once, itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.keys import index
from recpod.ops import target
from recpod.ops.cpu import calling

NO_ROW = np.iinfo(np.int32).max
"""Fills up an array of rows. It sorts last, and is outside every table."""


class Terms(NamedTuple):
    """Vectors to add, and the index in the result that each is added to.

    With `weights`, the last axis of `indices` is a bag, whose members all take its one vector.
    """

    indices: jax.Array
    vectors: jax.Array
    weights: jax.Array | None = None


def sum_at(count: int, width: int, terms: Sequence[Terms]) -> jax.Array:
    """`[count, width]`: at each index, the sum of its vectors."""
    total = jnp.zeros((count, width))
    if target.current().platform in ("cpu", "gpu"):
        for indices, vectors, weights in terms:
            weighted = vectors if weights is None else vectors[..., None, :] * weights[..., None]
            total = _add(total, indices.ravel(), weighted.reshape(-1, width))
        return total
    flat_vectors = [term.vectors.reshape(-1, width) for term in terms]
    sources, factors, first = [], [], 0
    for (indices, _, weights), vectors in zip(terms, flat_vectors, strict=True):
        bag_size = indices.size // len(vectors)
        sources.append(first + jnp.arange(indices.size) // bag_size)
        factors.append(jnp.ones(indices.size) if weights is None else weights.ravel())
        first += len(vectors)
    indices, order = _sort(jnp.concatenate([term.indices.ravel() for term in terms]))
    vectors = jnp.concatenate(flat_vectors)[jnp.concatenate(sources)[order]]
    return _add(total, indices, vectors * jnp.concatenate(factors)[order, None], is_sorted=True)


def sum_by_row(rows: jax.Array, vectors: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The distinct `rows` in some order, filled up to `count` with `NO_ROW`, and their sums."""
    total = jnp.zeros((count, vectors.shape[1]))
    if target.current().platform == "cpu":  # XLA sorts slowly there
        shapes = [(count,), rows.shape]
        unique, inverse = calling.call(_unique_by_hash, shapes, rows, dtype=jnp.int32, threads=1)
        return unique, _add(total, inverse, vectors)
    rows, order = _sort(rows)
    inverse = jnp.append(True, rows[1:] != rows[:-1]).cumsum() - 1
    unique = jnp.full(count, NO_ROW).at[inverse].set(rows, indices_are_sorted=True)
    return unique, _add(total, inverse, vectors[order], is_sorted=True)


def _sort(values: jax.Array) -> Sequence[jax.Array]:
    """The sorted values, and the index that each had."""
    return jax.lax.sort((values, jnp.arange(len(values))), num_keys=1, is_stable=False)


def _add(
    total: jax.Array, indices: jax.Array, vectors: jax.Array, is_sorted: bool = False
) -> jax.Array:
    return total.at[indices].add(
        vectors, mode="promise_in_bounds", wrap_negative_indices=False, indices_are_sorted=is_sorted
    )


def _unique_by_hash(
    thread: int, threads: int, rows: np.ndarray, unique: np.ndarray, inverse: np.ndarray
) -> None:
    is_row = rows != NO_ROW
    distinct, inverse[is_row] = index.distinct(rows[is_row])
    unique[: len(distinct)] = distinct
    unique[len(distinct) :] = NO_ROW
    inverse[~is_row] = len(distinct)
