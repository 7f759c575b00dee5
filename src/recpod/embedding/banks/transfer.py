"""A bank's rows to and from the hosts, outside the step and a few megabytes at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from recpod.distributed.devices import COPIED, SPLIT, Devices
from recpod.embedding.banks.bank import EVERY_DEVICE, Bank
from recpod.embedding.banks.exchange import Route, deliver, fetch
from recpod.embedding.banks.stack import State

_BYTES_AT_ONCE = 1 << 22
_MANY_TABLES, _FEW_ROWS = 64, 256
"""A bundle is written a table at a time, and each read is padded to its program's size. So a bank
of many tables has a second, small program."""


class Transfer:
    """Every host makes each call, with distinct bank rows of its own choosing, or none."""

    def __init__(self, bank: Bank, devices: Devices, held: Any) -> None:
        self._bank, self._devices = bank, devices
        self._size = min(bank.rows, max(_BYTES_AT_ONCE // bank.stack.row_bytes, devices.count))

        def capacity(route: Route) -> int:
            return min(len(route.rows), len(route.rows) // devices.count + 64)

        def get(view: Any) -> Any:
            def on_device(state: State, step: jax.Array, route: Route) -> Any:
                return fetch(route, capacity(route), lambda rows: view(state, step, rows))

            return devices.each(on_device, (SPLIT, COPIED, SPLIT), SPLIT)

        def put(state: State, route: Route, values: State) -> State:
            return deliver(route, capacity(route), values, bank.stack.overwrite, state)

        self._vectors, self._stored = get(bank.stack.read), get(bank.stack.stored)
        self._put = devices.each(put, SPLIT, SPLIT, donate_argnums=0, out_shardings=held)

    def vectors(self, state: State, step: int, rows: np.ndarray) -> np.ndarray:
        """As they are evaluated and exported."""
        found = np.empty((len(rows), self._bank.stack.width), np.float32)
        return self._get(self._vectors, state, step, rows, found)

    def stored(self, state: State, rows: np.ndarray) -> dict[str, np.ndarray]:
        """All that the state has of them."""
        return self._get(self._stored, state, 0, rows, self._bank.stack.blank(len(rows)))

    def overwrite(self, state: State, rows: np.ndarray, values: dict[str, np.ndarray]) -> State:
        """See `Stack.overwrite`. It consumes the old state."""
        homes, places = self._bank.locate(rows)
        for copied in (False, True) if self._bank.copied else (False,):
            for size, shares in self._turns(np.flatnonzero((homes == EVERY_DEVICE) == copied)):
                parts = []
                for at in shares:
                    route, order = self._bank.route(homes[at].clip(0), places[at], size)
                    if copied:
                        everyone = np.ones_like(route.starts)
                        route = Route(route.rows, 0 * everyone, len(at) * everyone)
                    parts.append((route, {n: _laid(v[at], order, size) for n, v in values.items()}))
                state = self._put(state, *self._devices.split(parts))
                jax.block_until_ready(state)  # or the turns' buffers would pile up
        return state

    def _get(
        self, program: Callable[..., Any], state: State, step: int, rows: Any, out: Any
    ) -> Any:
        homes, places = self._bank.locate(rows)
        # Unlike CPUs may round their copies differently, so each row is always read from one.
        homes = np.where(homes == EVERY_DEVICE, places % self._devices.count, homes)
        for size, shares in self._turns(np.arange(len(rows))):
            routes = [self._bank.route(homes[at], places[at], size) for at in shares]
            found = program(state, np.int32(step), self._devices.split([r for r, _ in routes]))
            for array, target in zip(jax.tree.leaves(found), jax.tree.leaves(out), strict=True):
                parts = self._devices.parts(array)
                for at, (_, order), part in zip(shares, routes, parts, strict=True):
                    target[at] = part[order]
        return out

    def _turns(self, positions: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
        """In each turn, the size of a route, and a share for each of this host's devices."""
        own = len(self._devices.local)
        most = max(self._devices.hosts.gather("moving table rows", len(positions)))
        few = len(self._bank.sizes) > _MANY_TABLES and most <= _FEW_ROWS
        size = min(self._size, _FEW_ROWS) if few else self._size
        for first in range(0, most, own * size):
            yield size, np.array_split(positions[first : first + own * size], own)


def _laid(values: np.ndarray, order: np.ndarray, size: int) -> np.ndarray:
    laid = np.zeros((size, *values.shape[1:]), values.dtype)
    laid[order] = values
    return laid
