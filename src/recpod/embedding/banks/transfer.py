"""A bank's rows to and from the hosts, outside the step and a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from recpod.distributed.devices import COPIED, SPLIT, Devices
from recpod.embedding.backend import StateSharding
from recpod.embedding.banks.bank import EVERY_DEVICE, Bank
from recpod.embedding.banks.exchange import Route, deliver, fetch
from recpod.embedding.banks.stack import StackState

_Out = TypeVar("_Out", np.ndarray, dict[str, np.ndarray])
_BYTES_AT_ONCE = 1 << 22
_MANY_TABLES, _FEW_ROWS = 64, 256
"""A bundle is written a table at a time, and each read is padded to its program's size. So a bank
of many tables has a second, small program."""


class DeviceTransfer:
    """Every host makes each call, with distinct bank rows of its own choosing, or none."""

    def __init__(self, bank: Bank, devices: Devices, sharding: StateSharding) -> None:
        self._bank, self._devices = bank, devices
        self._size = min(bank.rows, max(_BYTES_AT_ONCE // bank.stack.row_bytes, devices.count))

        def capacity(route: Route) -> int:
            return min(len(route.rows), len(route.rows) // devices.count + 64)

        def reader(view: Callable[[StackState, jax.Array, jax.Array], Any]) -> Callable[..., Any]:
            def on_device(state: StackState, step: jax.Array, route: Route) -> Any:
                return fetch(route, capacity(route), lambda rows: view(state, step, rows))

            return devices.per_device(on_device, (SPLIT, COPIED, SPLIT), SPLIT)

        def put(state: StackState, route: Route, values: StackState) -> StackState:
            return deliver(route, capacity(route), values, bank.stack.overwrite, state)

        self._vectors, self._stored = reader(bank.stack.read), reader(bank.stack.stored)
        self._put = devices.per_device(put, SPLIT, SPLIT, donate_argnums=0, out_shardings=sharding)

    def vectors(self, state: StackState, step: int, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), self._bank.stack.width), np.float32)
        return self._get(self._vectors, state, step, rows, out)

    def stored(self, state: StackState, rows: np.ndarray) -> dict[str, np.ndarray]:
        return self._get(self._stored, state, 0, rows, self._bank.stack.blank(len(rows)))

    def overwrite(
        self, state: StackState, rows: np.ndarray, values: dict[str, np.ndarray]
    ) -> StackState:
        homes, stack_rows = self._bank.locate(rows)
        for copied in (False, True) if self._bank.copied else (False,):
            for size, shares in self._turns(np.flatnonzero((homes == EVERY_DEVICE) == copied)):
                by_device = []
                for share in shares:
                    route, order = self._bank.route(homes[share].clip(0), stack_rows[share], size)
                    if copied:  # every device gets all of these rows
                        starts = np.zeros_like(route.starts)
                        route = Route(route.rows, starts, starts + len(share))
                    sent = {
                        name: _in_route_order(array[share], order, size)
                        for name, array in values.items()
                    }
                    by_device.append((route, sent))
                routes, routed_values = self._devices.split(by_device)
                state = self._put(state, routes, routed_values)
                jax.block_until_ready(state)  # or the turns' buffers would pile up
        return state

    def _get(
        self, program: Callable[..., Any], state: StackState, step: int, rows: np.ndarray, out: _Out
    ) -> _Out:
        homes, stack_rows = self._bank.locate(rows)
        # Different CPUs may round their copies differently, so a row is always read from one.
        homes = np.where(homes == EVERY_DEVICE, stack_rows % self._devices.count, homes)
        for size, shares in self._turns(np.arange(len(rows))):
            routes = [self._bank.route(homes[share], stack_rows[share], size) for share in shares]
            fetched = program(state, np.int32(step), self._devices.split([r for r, _ in routes]))
            for array, target in zip(jax.tree.leaves(fetched), jax.tree.leaves(out), strict=True):
                parts = self._devices.local_shards(array)
                for share, (_, order), part in zip(shares, routes, parts, strict=True):
                    target[share] = part[order]
        return out

    def _turns(self, positions: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
        """In each turn, the size of a route, and a share for each of this host's devices."""
        local_count = len(self._devices.local)
        most = max(self._devices.hosts.gather("moving table rows", len(positions)))
        few = len(self._bank.sizes) > _MANY_TABLES and most <= _FEW_ROWS
        size = min(self._size, _FEW_ROWS) if few else self._size
        for first in range(0, most, local_count * size):
            yield size, np.array_split(positions[first : first + local_count * size], local_count)


def _in_route_order(values: np.ndarray, order: np.ndarray, size: int) -> np.ndarray:
    ordered = np.zeros((size, *values.shape[1:]), values.dtype)
    ordered[order] = values
    return ordered
