"""Adding up the vectors that belong to one row, inside a compiled function.

A TPU's compiler sorts before every large scatter, and takes a quarter of a minute over each sort.
So off the CPU, each function sorts once, itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.keys import index
from recpod.ops import target
from recpod.ops.cpu import calling as cpu

NOTHING = np.iinfo(np.int32).max


class Terms(NamedTuple):
    """A vector for each place. Or with `weights`, one for each bag on the places' last axis."""

    places: jax.Array
    vectors: jax.Array
    weights: jax.Array | None = None


def sum_at(count: int, width: int, terms: Sequence[Terms]) -> jax.Array:
    """`[count, width]`: at each place, the sum of its vectors."""
    total = jnp.zeros((count, width))
    if target.current().platform == "cpu":
        for places, vectors, weights in terms:
            own = vectors if weights is None else vectors[..., None, :] * weights[..., None]
            total = _add(total, places.ravel(), own.reshape(-1, width))
        return total
    flat, sources, shares = [own.vectors.reshape(-1, width) for own in terms], [], []
    for at, (places, _, weights) in enumerate(terms):
        first, bag = sum(map(len, flat[:at])), places.size // len(flat[at])
        sources.append(first + jnp.arange(places.size) // bag)
        shares.append(jnp.ones(places.size) if weights is None else weights.ravel())
    places, order = _sorted(jnp.concatenate([own.places.ravel() for own in terms]))
    vectors = jnp.concatenate(flat)[jnp.concatenate(sources)[order]]
    return _add(total, places, vectors * jnp.concatenate(shares)[order, None], rising=True)


def sum_by_row(rows: jax.Array, vectors: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The distinct `rows` in some order, filled up to `count` with `NOTHING`, and their sums."""
    total = jnp.zeros((count, vectors.shape[1]))
    if target.current().platform == "cpu":  # XLA sorts slowly there
        unique, places = cpu.call(_hashed, [(count,), rows.shape], rows, dtype=jnp.int32, threads=1)
        return unique, _add(total, places, vectors)
    rows, order = _sorted(rows)
    places = jnp.append(True, rows[1:] != rows[:-1]).cumsum() - 1
    unique = jnp.full(count, NOTHING).at[places].set(rows, indices_are_sorted=True)
    return unique, _add(total, places, vectors[order], rising=True)


def _sorted(values: jax.Array) -> Any:
    return jax.lax.sort((values, jnp.arange(len(values))), num_keys=1, is_stable=False)


def _add(total: jax.Array, places: jax.Array, vectors: jax.Array, rising: bool = False) -> Any:
    return total.at[places].add(
        vectors, mode="promise_in_bounds", wrap_negative_indices=False, indices_are_sorted=rising
    )


def _hashed(
    share: int, shares: int, values: np.ndarray, unique: np.ndarray, places: np.ndarray
) -> None:
    real = values != NOTHING
    found, places[real] = index.distinct(values[real])
    unique[: len(found)], unique[len(found) :], places[~real] = found, NOTHING, len(found)
