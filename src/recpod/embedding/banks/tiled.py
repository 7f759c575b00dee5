"""A stack as a TPU should hold it.

A TPU stores an array whose width is no multiple of 128 by columns, to save the padding. To gather
rows from a wide one, or from one of a single column, it then first copies it whole, at every step.
So wide arrays are padded here, and single columns are vectors.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from recpod.embedding.banks.stack import CHUNK, Stack, StackState, put, take

_LANES, _SUBLANES, _NARROW = 128, 8, 32


def _padded_width(width: int) -> int:
    unit = _SUBLANES if width <= _NARROW else _LANES
    return -(-width // unit) * unit


@dataclass(frozen=True)
class TiledStack(Stack):
    @property
    def held_bytes(self) -> int:
        return 4 * sum(shape[0] if shape else 1 for shape in self._shapes.values())

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row in each array."""
        return {
            name: (_padded_width(width),) if width > 1 or name == "weights" else ()
            for name, (width, _) in self.columns.items()
        }

    def empty(self) -> StackState:
        shapes = self._shapes.items()
        return {
            name: jnp.zeros((self.rows, *shape), self.columns[name][1]) for name, shape in shapes
        }

    def overwrite(self, state: StackState, rows: jax.Array, values: StackState) -> StackState:
        """It goes in chunks, since for a long scatter XLA makes a padded copy of a narrow array."""
        if len(rows) <= CHUNK:
            return self._put(state, rows, values)

        def put_chunk(chunk: jax.Array, state: StackState) -> StackState:
            # The last chunk overlaps the one before it.
            cut = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=chunk * CHUNK, slice_size=CHUNK
            )
            return self._put(state, cut(rows), jax.tree.map(cut, values))

        return jax.lax.fori_loop(0, -(-len(rows) // CHUNK), put_chunk, state)

    def stored(self, state: StackState, step: jax.Array, rows: jax.Array) -> StackState:
        padded = {name: take(array, rows).reshape(*rows.shape, -1) for name, array in state.items()}
        return {name: array[..., : self.columns[name][0]] for name, array in padded.items()}

    def weights(self, state: StackState, rows: jax.Array) -> jax.Array:
        """Seeing that only bfloat16 is needed of them, XLA would round the whole table first."""
        bits = jax.lax.bitcast_convert_type(super().weights(state, rows), jnp.uint32)
        return jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(bits), jnp.float32)

    def _put(self, state: StackState, rows: jax.Array, values: StackState) -> StackState:
        state = dict(state)
        for name, new in values.items():
            if state[name].ndim == 1:
                region = state[name].at[rows]
                state[name] = region.set(new[..., 0], mode="drop", wrap_negative_indices=False)
                continue
            spare = state[name].shape[1] - self.width if new.shape[-1] == self.width else 0
            state[name] = put(state[name], rows, jnp.pad(new, [(0, 0), (0, spare)]))
        return state

    def _write(self, weights: jax.Array, vectors: jax.Array, first: jax.Array) -> jax.Array:
        whole = jnp.pad(vectors, [(0, 0), (0, weights.shape[1] - self.width)])
        return super()._write(weights, jax.lax.optimization_barrier(whole), first)
