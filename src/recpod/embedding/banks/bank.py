"""Tables of one width, and where each of their rows lives under a plan."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from recpod.embedding.banks.exchange import Route
from recpod.embedding.banks.stack import NO_ROW, Stack
from recpod.embedding.plan import ShardingPlan
from recpod.errors import RecpodError
from recpod.kernel_cache import kernel
from recpod.schema import TableShape

EVERY_DEVICE = -1


class Bank:
    """A bank row counts through the tables end to end, whatever the plan.

    Each device has a `stack`: the `copied` rows of replicated tables, then its rows of split
    tables, then the tables that it has whole.
    """

    def __init__(self, tables: Sequence[TableShape], stack: Stack, plan: ShardingPlan) -> None:
        self.devices, sizes = plan.devices, np.array([table.rows for table in tables], np.int64)
        self._firsts, self.rows = sizes.cumsum() - sizes, int(sizes.sum())
        self.sizes = {table.name: table.rows for table in tables}
        self.first_row = dict(zip((t.name for t in tables), self._firsts.tolist(), strict=True))
        kinds = np.array([plan.placements[table.name].kind for table in tables])
        homes = np.array([plan.placements[table.name].device for table in tables])
        self._homes = np.where(kinds == "replicated", EVERY_DEVICE, homes)
        self._strides = np.where(kinds == "rows", self.devices, 1)
        self._lengths, self._bases = -(-sizes // self._strides), np.zeros(len(tables), np.int64)
        filled = np.zeros(self.devices, np.int64)
        for kind in ("replicated", "rows", "whole"):
            for at in np.flatnonzero(kinds == kind):
                self._bases[at] = filled[homes[at]]
                filled[homes[at] if kind == "whole" else slice(None)] += self._lengths[at]
        if filled.max() >= NO_ROW:
            raise RecpodError(
                f"The tables need {filled.max():,} rows on a device, which holds under 2^31. Use "
                "more devices, raise data.min_count or lower data.hash_buckets."
            )
        self.copied = int(sizes[kinds == "replicated"].sum())
        self.stack = replace(stack, rows=int(filled.max()))

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each bank row's device, or `EVERY_DEVICE`; and its row in the stack there."""
        facts = self._firsts, self._strides, self._homes, self._bases
        return _locate(np.asarray(rows, np.int64), *facts, self.devices)

    def route(self, devices: np.ndarray, rows: np.ndarray, size: int) -> tuple[Route, np.ndarray]:
        """A route of `size` to distinct stack rows on these devices, and their places in it."""
        filled, places = np.full(size, NO_ROW, np.int32), np.arange(len(rows), dtype=np.int32)
        bounds = np.append(0, np.bincount(devices, minlength=self.devices).cumsum()).astype(
            np.int32
        )
        if self.devices == 1:
            filled[: len(rows)] = rows
        else:  # sorting rows with their positions in the low bits is far faster than an argsort
            _deal(np.sort(rows << 32 | places), devices, bounds[:-1].copy(), filled, places)
        return Route(filled, bounds[:-1], bounds[1:]), places

    def bank_rows(self, device: jax.Array, rows: jax.Array) -> jax.Array:
        """The inverse of `locate`, modulo 2^32, on a device. A row that only pads gets any."""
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
    found, places = np.empty_like(rows), np.empty_like(rows)
    for at, row in enumerate(rows):
        table, left = 0, len(firsts)
        while left > 1:  # a binary search without a branch to mispredict
            table += left // 2 * (firsts[table + left // 2] <= row)
            left -= left // 2
        own = row - firsts[table]
        depth = own if strides[table] == 1 else own // devices
        device = homes[table] + own - depth * strides[table]
        found[at], places[at] = device - devices * (device >= devices), bases[table] + depth
    return found, places


@kernel
def _deal(
    ordered: np.ndarray, devices: np.ndarray, ends: np.ndarray, rows: np.ndarray, places: np.ndarray
) -> None:
    for entry in ordered:
        at = entry & 0xFFFFFFFF
        places[at] = end = ends[devices[at]]
        rows[end], ends[devices[at]] = entry >> 32, end + 1
