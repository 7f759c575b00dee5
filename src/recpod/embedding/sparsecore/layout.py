"""How SparseCore wants tables held: rows dealt round its cores, and every array of one shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from recpod.embedding.banks.bank import Bank
from recpod.embedding.banks.stack import Stack, StackState
from recpod.embedding.plan import ShardingPlan
from recpod.errors import RecpodError
from recpod.ops.sums import NO_ROW
from recpod.schema import TableShape

ALIGNMENT = 8
_LANES = 128
"""Outside SparseCore an array is reached as lines of so many numbers. Only in that shape does the
rest of the chip read SparseCore's layout as it lies: in any other it copies the array whole."""


def aligned(size: float, unit: int = ALIGNMENT) -> int:
    return -int(-size // unit) * unit


@dataclass(frozen=True)
class CoreStack(Stack):
    """On the device each array is float32 and as wide as the weights, for SparseCore updates every
    number alone. So `averaged_at` is repeated along a row, and `fixed` is a mask."""

    @property
    def held_bytes(self) -> int:
        return 4 * aligned(self.width) * len(self.columns)

    def empty(self) -> StackState:
        return {name: jnp.zeros((self.rows, aligned(self.width))) for name in self.columns}

    def overwrite(self, state: StackState, rows: jax.Array, values: StackState) -> StackState:
        state = dict(state)
        columns = jnp.arange(aligned(self.width))
        for name, new in values.items():
            if name == "averaged_at":
                new = jnp.broadcast_to(new, (*new.shape[:-1], len(columns)))
            elif name == "fixed":
                new = columns < new
            lines = state[name].reshape(-1, _LANES)
            index = self._line_index(rows, new.shape[-1])
            new = jnp.asarray(new, jnp.float32).reshape(*index[0].shape, *lines.shape[len(index) :])
            state[name] = lines.at[index].set(new, mode="drop").reshape(state[name].shape)
        return state

    def stored(self, state: StackState, step: jax.Array, rows: jax.Array) -> StackState:
        index = self._line_index(rows, aligned(self.width))
        wide = {
            name: array.reshape(-1, _LANES).at[index].get(mode="clip").reshape(*rows.shape, -1)
            for name, array in state.items()
        }
        if self.frozen:
            wide["fixed"] = wide["fixed"].sum(-1, keepdims=True)
        return {n: wide[n][..., :width].astype(kind) for n, (width, kind) in self.columns.items()}

    def advance(self, gradient: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
        """SparseCore runs this on a row. `operands` are the `columns`, the rate and the step."""
        *arrays, learning_rate, step = operands
        old = dict(zip(self.columns, arrays, strict=True))
        new = replace(self, frozen=False)._advance(old, gradient, step, learning_rate)
        if self.average:  # the compiler refuses a result that depends on no row
            new["averaged_at"] = jnp.maximum(new["averaged_at"], old["averaged_at"])
        if self.frozen:
            new["weights"] = jnp.where(old["fixed"] > 0, old["weights"], new["weights"])
        return tuple(new[name] for name in self.columns)

    def _line_index(self, rows: jax.Array, columns: int) -> tuple[jax.Array, ...]:
        """The index of these rows' first columns: by whole lines if it can be, else by number."""
        width, rows = aligned(self.width), jnp.minimum(rows, self.rows)[..., None]
        if columns == width and width % _LANES == 0:
            return (rows * (width // _LANES) + jnp.arange(width // _LANES),)
        group, within = jnp.divmod(rows, _LANES)  # so that no product overflows
        line, lane = jnp.divmod(within * width + jnp.arange(columns), _LANES)
        return group * width + line, lane

    def _write(self, weights: jax.Array, vectors: jax.Array, first: jax.Array) -> jax.Array:
        width = aligned(self.width)
        new = jnp.pad(vectors, [(0, 0), (0, width - self.width)]).reshape(-1, _LANES)
        lines = super()._write(weights.reshape(-1, _LANES), new, first // _LANES * width)
        return lines.reshape(weights.shape)


class CoreBank(Bank):
    """Bank row `r` is on core `r % cores`, counted through the devices. A device has the rows of
    its first core, and then those of its next."""

    def __init__(
        self, tables: Sequence[TableShape], stack: Stack, plan: ShardingPlan, cores_per_device: int
    ) -> None:
        super().__init__(tables, stack, plan)
        self.cores_per_device = cores_per_device
        self.cores = cores_per_device * self.devices
        self._depth = aligned(self.rows / self.cores, _LANES)
        if self._depth * self.cores >= NO_ROW:
            raise RecpodError(
                f"SparseCore numbers under 2^31 rows of one width, and the tables have "
                f"{self.rows:,}. Set hardware.embedding=sharded."
            )
        self.stack = replace(stack, rows=self._depth * cores_per_device)

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        depth, core = np.divmod(np.asarray(rows, np.int64), self.cores)
        return core // self.cores_per_device, core % self.cores_per_device * self._depth + depth

    def bank_rows(self, device: jax.Array, rows: jax.Array) -> jax.Array:
        core, depth = jnp.divmod(rows, self._depth)
        return (depth * self.cores + device * self.cores_per_device + core).astype(jnp.uint32)
