"""A table's hot rows on JAX devices. The host keeps the directory, and fetches what is missed."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from recpod.kernel_cache import frozen
from recpod.keys.index import distinct
from recpod.store import Table
from recpod.store.changes import Mark
from recpod.store.kernels import lookup as kernels
from recpod.store.ledgers.base import Ledger
from recpod.store.locks import Mutex
from recpod.store.settings import Size, rows_within
from recpod.store.tiers.slots import Slots

_AXIS = "rows"
_WARM_BYTES = 1 << 24
_NO_MARK = Mark(-1, 0)
"""No table is ever at it, so following from it empties the directory."""


class DeviceCache:
    """A cache of a table's rows on accelerators, as float32.

    It starts warm, admits keys by frequency, and follows the table's updates. Each of `devices`
    holds a copy, or with `sharded` a part of one. `size` is the size of one copy, as in `Tiers`.

        vectors = DeviceCache(store.table("shop/items"), "10%").lookup(keys)
    """

    def __init__(
        self,
        table: Table,
        size: Size,
        *,
        devices: Sequence[jax.Device] | None = None,
        sharded: bool = False,
    ) -> None:
        self.table, self._chain = table, table.chain
        mesh = Mesh(np.array(devices or jax.local_devices()), (_AXIS,))
        parts = mesh.size if sharded else 1
        capacity = rows_within("size", size, len(table), 4 * table.width)
        self._directory = Slots(capacity, 0, "least_used")
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._gather, self._scatter = _programs(mesh, sharded)
        placement = NamedSharding(mesh, PartitionSpec(_AXIS if sharded else None))
        shape = (-(-capacity // parts) * parts, table.width)
        self.rows = jnp.zeros(shape, jnp.float32, device=placement)
        self._lock = Mutex(table.name)
        self._mark = _NO_MARK
        self._hit = self._missed = self._unique = 0
        self._warm()

    def lookup(self, keys: ArrayLike) -> jax.Array:
        """As `Table.lookup`, for keys on the host. The result is on every device."""
        flat, shape = self.table.flat_keys(keys)
        with self._lock.held():
            vectors = self._chain.at_one_version(lambda: self._lookup(flat))
        return vectors.reshape(*shape, self.table.width)

    def counters(self) -> dict[str, int]:
        """Count the keys `requested`, `hit` and `missed`, the `rows` held, and the `capacity`.

        `unique` counts the distinct missed keys, which the table's own tiers were asked for.
        """
        counts = {"hit": self._hit, "missed": self._missed, "unique": self._unique}
        size = {"rows": len(self._directory), "capacity": self._directory.capacity}
        return {"requested": self._hit + self._missed, **counts, **size}

    def _lookup(self, keys: np.ndarray) -> jax.Array:
        self._follow(self._chain.ledger)
        places = self._directory.read(keys, _no_rows(keys))
        missed = np.flatnonzero(places < 0)
        unique, inverse = distinct(keys[missed])
        fetched = np.zeros((_padded(len(unique)), self.table.width), np.float32)
        exists = np.empty(len(unique), bool)
        if len(unique):
            self._chain.run_tiered(kernels.gather, frozen(unique), fetched[: len(unique)], exists)
        places[missed] = -1 - inverse
        sent = jax.device_put(fetched, self._everywhere)
        vectors = self._gather(self.rows, sent, places.astype(np.int32))
        if exists.any():
            targets = np.full(len(fetched), -1)
            targets[np.flatnonzero(exists)] = self._directory.admit(
                unique[exists], _no_rows(unique[exists]), insist=False
            )
            self._write(targets, sent)
        self._hit += len(keys) - len(missed)
        self._missed += len(missed)
        self._unique += len(unique)
        return vectors

    def _follow(self, ledger: Ledger) -> None:
        if ledger.mark == self._mark:
            return
        update = ledger.since(self._mark)
        if update is None:
            self._directory.clear()
        else:
            self._directory.drop(update.deleted)
            places = self._directory.read(update.keys, _no_rows(update.keys))
            cached = np.flatnonzero(places >= 0)
            if len(cached):
                cached = np.resize(cached, _padded(len(cached)))
                self._write(places[cached], self._chain.spec.decode(update.rows[cached]))
        self._mark = ledger.mark

    def _write(self, targets: np.ndarray, rows: np.ndarray | jax.Array) -> None:
        """Where a later row displaced an earlier one, only the later is written."""
        last = len(targets) - 1 - np.unique(targets[::-1], return_index=True)[1]
        final = np.full(len(targets), -1, np.int32)
        final[last] = targets[last]
        mark = self._mark
        self._mark = _NO_MARK  # as it stays if the write fails
        self.rows = self._scatter(self.rows, rows, final)
        self._mark = mark

    def _warm(self) -> None:
        directory, spec = self._directory, self._chain.spec
        size = _padded(min(directory.capacity, _WARM_BYTES // (4 * spec.width)))
        for chunk in self._chain.hottest():
            for first in range(0, len(chunk), size):
                keys = chunk[first : first + size]
                with self._chain.steady() as ledger:
                    if len(directory) >= min(directory.capacity, ledger.count):
                        return
                    self._follow(ledger)
                    stored = np.zeros((size, spec.row_bytes), np.uint8)
                    existing = np.flatnonzero(ledger.read(keys, stored[: len(keys)]))
                targets = np.full(size, -1)
                targets[existing] = directory.fill(keys[existing], _no_rows(existing))
                self._write(targets, spec.decode(stored))


def _no_rows(keys: np.ndarray) -> np.ndarray:
    return np.empty((len(keys), 0), np.uint8)


def _padded(count: int) -> int:
    """A power of two, so that few shapes are compiled."""
    return 1 << max(count - 1, 63).bit_length()


@functools.cache
def _programs(
    mesh: Mesh, sharded: bool
) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """A place counts from 0 in the cache's rows, and down from -1 in the fetched ones."""

    def local_places(rows: jax.Array, places: jax.Array) -> jax.Array:
        """Places in this device's part, and past its end for all others."""
        local = places - (jax.lax.axis_index(_AXIS) * len(rows) if sharded else 0)
        return jnp.where((places >= 0) & (local >= 0), local, len(rows))

    def gather(rows: jax.Array, fetched: jax.Array, places: jax.Array) -> jax.Array:
        cached = rows.at[local_places(rows, places)].get(mode="fill", fill_value=0)
        if sharded:  # as integers, because a sum of floats would lose the sign of a zero
            cached = jax.lax.psum(cached.view(jnp.uint32), _AXIS).view(jnp.float32)
        return jnp.where((places >= 0)[:, None], cached, fetched[jnp.maximum(-1 - places, 0)])

    def scatter(rows: jax.Array, new: jax.Array, places: jax.Array) -> jax.Array:
        return rows.at[local_places(rows, places)].set(new, mode="drop")

    table, whole = PartitionSpec(_AXIS if sharded else None), PartitionSpec()
    spread = functools.partial(jax.shard_map, mesh=mesh, in_specs=(table, whole, whole))
    gathering, scattering = spread(gather, out_specs=whole), spread(scatter, out_specs=table)
    return jax.jit(gathering), jax.jit(scattering, donate_argnums=0)
