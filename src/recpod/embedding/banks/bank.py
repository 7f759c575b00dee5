"""Tables of one width, and where each of their rows lives under a plan."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from recpod.embedding.banks.exchange import Route
from recpod.embedding.banks.stack import Stack
from recpod.embedding.plan import ShardingPlan
from recpod.errors import RecpodError
from recpod.kernel_cache import kernel
from recpod.ops.sums import NO_ROW
from recpod.schema import TableShape

EVERY_DEVICE = -1


class Bank:
    """A bank row counts through the tables end to end, whatever the plan.

    Each device has a `stack`: the `copied` rows of replicated tables, then its rows of split
    tables, then the tables that it has whole.
    """

    def __init__(self, tables: Sequence[TableShape], stack: Stack, plan: ShardingPlan) -> None:
        sizes = np.array([table.rows for table in tables], np.int64)
        self.devices = plan.devices
        self.rows = int(sizes.sum())
        self._firsts = sizes.cumsum() - sizes
        self.sizes = {table.name: table.rows for table in tables}
        self.first_row = dict(zip((t.name for t in tables), self._firsts.tolist(), strict=True))
        kinds = np.array([plan.placements[table.name].kind for table in tables])
        homes = np.array([plan.placements[table.name].device for table in tables])
        self._homes = np.where(kinds == "replicated", EVERY_DEVICE, homes)
        self._strides = np.where(kinds == "rows", self.devices, 1)
        lengths = -(-sizes // self._strides)
        self._bases = np.zeros(len(tables), np.int64)  # each table's first row in a stack
        filled = np.zeros(self.devices, np.int64)
        for kind in ("replicated", "rows", "whole"):
            for index in np.flatnonzero(kinds == kind):
                self._bases[index] = filled[homes[index]]
                holders = homes[index] if kind == "whole" else slice(None)
                filled[holders] += lengths[index]
        if filled.max() >= NO_ROW:
            raise RecpodError(
                f"The tables need {filled.max():,} rows on a device, which holds under 2^31. Use "
                "more devices, raise data.min_count or lower data.hash_buckets."
            )
        self.copied = int(sizes[kinds == "replicated"].sum())
        self.stack = replace(stack, rows=int(filled.max()))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each bank row's device, or `EVERY_DEVICE`; and its row in the stack there."""
        rows = np.asarray(rows, np.int64)
        return _locate(rows, self._firsts, self._strides, self._homes, self._bases, self.devices)

    def route(self, devices: np.ndarray, rows: np.ndarray, size: int) -> tuple[Route, np.ndarray]:
        """A route of `size` to distinct stack rows on these devices, and each row's index in it."""
        routed = np.full(size, NO_ROW, np.int32)
        indices = np.arange(len(rows), dtype=np.int32)
        counts = np.bincount(devices, minlength=self.devices)
        bounds = np.append(0, counts.cumsum()).astype(np.int32)
        if self.devices == 1:
            routed[: len(rows)] = rows
        else:  # sorting rows with their indices in the low bits is far faster than an argsort
            ordered = np.sort(rows << 32 | indices)
            _group_by_device(ordered, devices, bounds[:-1].copy(), routed, indices)
        return Route(routed, bounds[:-1], bounds[1:]), indices

    def bank_rows(self, device: jax.Array, rows: jax.Array) -> jax.Array:
        """The inverse of `locate`, modulo 2^32, on a device. Padding gets an arbitrary row."""
        strides, homes = self._strides.astype(np.int32), self._homes.astype(np.int32)
        held = (homes < 0) | (strides > 1) | (homes == device)
        starts = jnp.where(held, self._bases.astype(np.int32), NO_ROW)
        order = jnp.argsort(starts)
        table = order[jnp.searchsorted(starts[order], rows, "right") - 1]
        firsts = self._firsts.astype(np.uint32) + ((device - homes) % strides).astype(jnp.uint32)
        depth = (rows - starts[table]).astype(jnp.uint32)
        return firsts[table] + depth * jnp.asarray(strides, jnp.uint32)[table]


@kernel
def _locate(
    rows: np.ndarray,
    firsts: np.ndarray,
    strides: np.ndarray,
    homes: np.ndarray,
    bases: np.ndarray,
    devices: int,
) -> tuple[np.ndarray, np.ndarray]:
    homes_of_rows, stack_rows = np.empty_like(rows), np.empty_like(rows)
    for index, row in enumerate(rows):
        table, left = 0, len(firsts)
        while left > 1:  # a binary search without a branch to mispredict
            table += left // 2 * (firsts[table + left // 2] <= row)
            left -= left // 2
        table_row = row - firsts[table]
        depth = table_row if strides[table] == 1 else table_row // devices
        device = homes[table] + table_row - depth * strides[table]
        homes_of_rows[index] = device - devices * (device >= devices)  # no branch here either
        stack_rows[index] = bases[table] + depth
    return homes_of_rows, stack_rows


@kernel
def _group_by_device(
    ordered: np.ndarray,
    devices: np.ndarray,
    ends: np.ndarray,
    routed: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Append each row to its device's run in `routed`, and note in `indices` where it went."""
    for entry in ordered:
        source = entry & 0xFFFFFFFF
        end = ends[devices[source]]
        indices[source] = end
        routed[end] = entry >> 32
        ends[devices[source]] = end + 1
