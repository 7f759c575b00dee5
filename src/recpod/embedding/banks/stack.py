"""One array of rows with its optimizer slots, updated in place a few rows at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from recpod.embedding.optimizers import RowOptimizer
from recpod.ops import dropout, target
from recpod.schema import AnyArray

CHUNK = 2048
"""Distinct rows updated at a time. The loop runs only as far as a batch has any."""

StackState = dict[str, AnyArray]
"""A stack's arrays, or some rows of them, by the names that `Stack.columns` has."""


def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)


def put(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Write `values` into the first columns of `rows`. A row that is out of range is skipped."""
    columns = values.shape[-1]
    region = array.at[rows] if columns == array.shape[1] else array.at[rows, :columns]
    return region.set(values, mode="drop", wrap_negative_indices=False)


def in_chunks(size: int) -> int:
    """`size`, rounded up to a number of rows that `Stack.update` takes."""
    return size if size <= CHUNK else -(-size // CHUNK) * CHUNK


@dataclass(frozen=True)
class Stack:
    """Tables of one width, end to end, so that one gather and one scatter serve them all.

    With `average` above 0 it also keeps an exponential moving average of every row. A row is
    constant between the steps that touch it, so its average is caught up in closed form when it
    is next touched or read, and equals the one that a pass over the table at each step would give.
    """

    rows: int
    width: int
    init_std: float
    optimizer: RowOptimizer
    average: float
    frozen: bool = False
    """Whether `fixed` counts each row's columns that never move."""

    @functools.cached_property
    def columns(self) -> dict[str, tuple[int, type]]:
        """The state's arrays, each with its width and type."""
        slots = jax.eval_shape(lambda: self.optimizer.init(1, self.width))
        columns: dict[str, tuple[int, type]] = {"weights": (self.width, np.float32)}
        columns |= {f"slot{index}": (slot.shape[1], np.float32) for index, slot in enumerate(slots)}
        if self.average:
            columns |= {"average": (self.width, np.float32), "averaged_at": (1, np.int32)}
        return columns | ({"fixed": (1, np.int32)} if self.frozen else {})

    @property
    def row_bytes(self) -> int:
        return 4 * sum(width for width, _ in self.columns.values())

    @property
    def held_bytes(self) -> int:
        """The bytes of a row on a device. `row_bytes` are its bytes in a checkpoint."""
        return self.row_bytes

    def empty(self) -> StackState:
        """A state of zeros, laid out as a device holds it."""
        return self.blank(self.rows, jnp)

    def blank(self, rows: int, library: ModuleType = np) -> StackState:
        return {n: library.zeros((rows, width), kind) for n, (width, kind) in self.columns.items()}

    def init(self, seed: jax.Array, bank_rows: Callable[[jax.Array], jax.Array]) -> StackState:
        """A row's vector depends on the seed and on its uint32 in `bank_rows(rows)` alone."""
        size = min(self.rows, 32 * CHUNK)
        state = self.empty()

        def fill(chunk: jax.Array, weights: jax.Array) -> jax.Array:
            first = jnp.minimum(chunk * size, self.rows - size)
            vectors = self.random(seed, bank_rows(first + jnp.arange(size)))
            return self._write(weights, vectors, first)

        chunks = -(-self.rows // size)
        return {**state, "weights": jax.lax.fori_loop(0, chunks, fill, state["weights"])}

    def random(self, seed: jax.Array, bank_rows: jax.Array) -> jax.Array:
        uniform = dropout.uniform(dropout.fold(seed, bank_rows), (self.width,))
        return uniform * (self.init_std * 3**0.5)

    def overwrite(self, state: StackState, rows: jax.Array, values: StackState) -> StackState:
        """Set these rows in some of the arrays, from the first column on."""
        return state | {name: put(state[name], rows, new) for name, new in values.items()}

    def stored(self, state: StackState, step: jax.Array, rows: jax.Array) -> StackState:
        return jax.tree.map(lambda array: take(array, rows), state)

    def weights(self, state: StackState, rows: jax.Array) -> jax.Array:
        return take(state["weights"], rows)[..., : self.width]

    def update(
        self,
        state: StackState,
        rows: jax.Array,
        count: jax.Array,
        gradients: jax.Array,
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> StackState:
        """Update the first `count` of `rows`, which are distinct or else `NO_ROW`."""
        if target.current().platform == "gpu":  # it would run the chunks one after another
            state, old = jax.lax.optimization_barrier((state, self.stored(state, step, rows)))
            return self.overwrite(state, rows, self._advance(old, gradients, step, learning_rate))
        size = min(CHUNK, len(rows))

        def gather(chunk: jax.Array, state: StackState) -> StackState:
            return self.stored(state, step, jax.lax.dynamic_slice_in_dim(rows, chunk * size, size))

        def update_chunk(
            chunk: jax.Array, carry: tuple[StackState, StackState]
        ) -> tuple[StackState, StackState]:
            state, old = carry
            chunk_rows = jax.lax.dynamic_slice_in_dim(rows, chunk * size, size)
            gradient = jax.lax.dynamic_slice_in_dim(gradients, chunk * size, size)
            state = self.overwrite(
                state, chunk_rows, self._advance(old, gradient, step, learning_rate)
            )
            # Gathering for the next turn, after the scatter, leaves XLA no reader of the old
            # arrays to protect: otherwise it may copy a whole table.
            return state, gather(chunk + 1, state)

        chunks = (count + size - 1) // size
        return jax.lax.fori_loop(0, chunks, update_chunk, (state, gather(jnp.int32(0), state)))[0]

    def read(self, state: StackState, step: jax.Array, rows: jax.Array) -> jax.Array:
        """The rows after `step` steps: their averages if those are kept."""
        picked = self.stored(state, step, rows)
        if not self.average:
            return picked["weights"]
        mean = self._average_after(picked, step) / (1 - self.average**step)
        # A row that no step touched keeps its bits, so that a delta need not hold it.
        untouched = picked["averaged_at"] == 0
        return self._unless_fixed(picked, jnp.where(untouched, picked["weights"], mean))

    def _write(self, weights: jax.Array, vectors: jax.Array, first: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(weights, vectors, first, 0)

    def _advance(
        self, old: StackState, gradient: jax.Array, step: jax.Array, learning_rate: jax.Array
    ) -> StackState:
        names = sorted(name for name in old if name.startswith("slot"))
        old_slots = tuple(old[name] for name in names)
        direction, slots = self.optimizer.direction(gradient, old_slots, step + 1)
        new = old | dict(zip(names, slots, strict=True))
        new["weights"] = self._unless_fixed(old, old["weights"] - learning_rate * direction)
        if self.average:
            before = self._average_after(old, step)
            new["average"] = self.average * before + (1 - self.average) * new["weights"]
            new["averaged_at"] = jnp.full_like(old["averaged_at"], step + 1)
        return new

    def _unless_fixed(self, rows: StackState, moved: jax.Array) -> jax.Array:
        if not self.frozen:
            return moved
        return jnp.where(jnp.arange(self.width) < rows["fixed"], rows["weights"], moved)

    def _average_after(self, rows: StackState, step: jax.Array) -> jax.Array:
        decay = self.average ** (step - rows["averaged_at"]).astype(jnp.float32)
        return decay * rows["average"] + (1 - decay) * rows["weights"]
