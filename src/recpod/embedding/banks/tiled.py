"""A stack as a TPU should hold it.

A TPU stores an array whose width is no multiple of 128 by columns, to save the padding. To gather
rows from a wide one, or from one of a single column, it then first copies it whole, at every step.
So wide arrays are padded here, and single columns are vectors.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from recpod.embedding.banks.stack import CHUNK, Stack, State, put, take

_LANES, _SUBLANES, _NARROW = 128, 8, 32


def _held(width: int) -> tuple[int, ...]:
    unit = _SUBLANES if width <= _NARROW else _LANES
    return (-(-width // unit) * unit,)


@dataclass(frozen=True)
class TiledStack(Stack):
    @property
    def held_bytes(self) -> int:
        return 4 * sum(shape[0] if shape else 1 for shape in self._shapes.values())

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        columns = self.columns.items()
        return {n: _held(width) if width > 1 or n == "weights" else () for n, (width, _) in columns}

    def empty(self) -> State:
        shapes = self._shapes.items()
        return {name: jnp.zeros((self.rows, *own), self.columns[name][1]) for name, own in shapes}

    def overwrite(self, state: State, rows: jax.Array, values: State) -> State:
        """In chunks, since for a long scatter XLA turns a narrow array into a padded copy."""
        size = min(CHUNK, len(rows))

        def chunk(at: jax.Array, state: State) -> State:  # the last one overlaps the one before
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=at * size)
            return self._put(
                state, *jax.tree.map(lambda x: cut(x, slice_size=size), (rows, values))
            )

        if size == len(rows):
            return self._put(state, rows, values)
        return jax.lax.fori_loop(0, -(-len(rows) // size), chunk, state)

    def stored(self, state: State, step: jax.Array, rows: jax.Array) -> State:
        found = {name: take(array, rows).reshape(*rows.shape, -1) for name, array in state.items()}
        return {name: array[..., : self.columns[name][0]] for name, array in found.items()}

    def weights(self, state: State, rows: jax.Array) -> jax.Array:
        """Seeing that only bfloat16 is needed of them, XLA would round the whole table first."""
        bits = jax.lax.bitcast_convert_type(super().weights(state, rows), jnp.uint32)
        return jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(bits), jnp.float32)

    def _put(self, state: State, rows: jax.Array, values: State) -> State:
        state = dict(state)
        for name, new in values.items():
            if state[name].ndim == 1:
                own = state[name].at[rows]
                state[name] = own.set(new[..., 0], mode="drop", wrap_negative_indices=False)
                continue
            spare = (state[name].shape[1] - self.width) * (new.shape[-1] == self.width)
            state[name] = put(state[name], rows, jnp.pad(new, [(0, 0), (0, spare)]))
        return state

    def _write(self, weights: jax.Array, vectors: jax.Array, first: jax.Array) -> jax.Array:
        whole = jnp.pad(vectors, [(0, 0), (0, weights.shape[1] - self.width)])
        return super()._write(weights, jax.lax.optimization_barrier(whole), first)
