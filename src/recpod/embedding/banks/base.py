"""What all back ends do outside the step: start, read, dump and restore their banks."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from recpod.distributed.devices import AXES, COPIED, SPLIT, Devices
from recpod.embedding.backend import (
    InitialRows,
    Rows,
    StateSharding,
    StoredBank,
    TableShapes,
    TableState,
)
from recpod.embedding.banks.bank import Bank
from recpod.embedding.banks.stack import Stack, StackState
from recpod.embedding.banks.transfer import DeviceTransfer
from recpod.embedding.optimizers import ROW_OPTIMIZERS, OptimizerName
from recpod.embedding.plan import TableLoad
from recpod.keys.index import distinct
from recpod.ops import dropout
from recpod.ops.pooling import pooling_weights
from recpod.schema import PADDING, Feature, TableShape

Key = TypeVar("Key")
StackedTables = dict[str, tuple[list[TableShape], Stack]]
_INITIAL_ROWS_AT_ONCE = 1 << 16


def stack_tables(
    tables: Sequence[TableShape],
    optimizer: OptimizerName,
    average: float,
    starts: Mapping[str, InitialRows],
    kind: type[Stack] = Stack,
) -> StackedTables:
    """Each bank's tables, and its stack with no rows yet. Checkpoints depend on this grouping."""
    groups: dict[tuple[int, float], list[TableShape]] = {}
    for table in tables:
        groups.setdefault((table.width, table.init_std), []).append(table)
    stacked = {}
    for index, ((width, init_std), members) in enumerate(groups.items()):
        frozen = any(starts[table.name].frozen for table in members if table.name in starts)
        stack = kind(0, width, init_std, ROW_OPTIMIZERS[optimizer], average, frozen)
        stacked[f"bank{index}"] = members, stack
    return stacked


def table_loads(stacked: StackedTables) -> dict[str, TableLoad]:
    """Each table's size, before any batch has shown its traffic."""
    return {
        table.name: TableLoad(table.rows, stack.held_bytes, 0)
        for tables, stack in stacked.values()
        for table in tables
    }


def distinct_rows(arrays: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of all these arrays, and for each entry in turn its index among them."""
    return distinct(np.concatenate([np.zeros(0, np.int64), *(array.ravel() for array in arrays)]))


def split_like(flat: np.ndarray, arrays: Mapping[Key, np.ndarray]) -> dict[Key, np.ndarray]:
    """Cut `flat` into consecutive pieces that have the shapes of `arrays`."""
    pieces, start = {}, 0
    for key, array in arrays.items():
        pieces[key] = flat[start : start + array.size].reshape(array.shape)
        start += array.size
    return pieces


class RowAccess(Protocol):
    """Reaches distinct rows of one bank, outside the step."""

    def vectors(self, state: StackState, step: int, rows: np.ndarray) -> np.ndarray:
        """The rows as they are evaluated and exported."""

    def stored(self, state: StackState, rows: np.ndarray) -> dict[str, np.ndarray]:
        """All that the state has of the rows."""

    def overwrite(
        self, state: StackState, rows: np.ndarray, values: dict[str, np.ndarray]
    ) -> StackState:
        """As `Stack.overwrite` does. It consumes the old state."""


class BankedBackend:
    """The part of an `EmbeddingBackend` that does not depend on how a step reaches the rows."""

    def __init__(
        self,
        banks: Mapping[str, Bank],
        features: Sequence[Feature],
        starts: Mapping[str, InitialRows],
        devices: Devices,
        sharding: StateSharding | None = None,
    ) -> None:
        self._banks, self._features, self._starts, self._devices = banks, features, starts, devices
        self.state_sharding = sharding or jax.NamedSharding(devices.mesh, SPLIT)
        self._bank_of = {table: name for name, bank in banks.items() for table in bank.first_row}
        self._transfers: Mapping[str, RowAccess] = {
            name: DeviceTransfer(bank, devices, self.state_sharding) for name, bank in banks.items()
        }
        self.stored: Mapping[str, StoredBank] = {
            name: StoredBank(bank.rows, bank.stack.row_bytes) for name, bank in banks.items()
        }
        self._create = devices.per_device(
            self._random_state, (COPIED,), SPLIT, out_shardings=self.state_sharding
        )

    def init(self, seed: int, starts: bool = True) -> TableState:
        state = self._random(np.uint32(seed))
        if starts:
            for table, initial in self._starts.items():
                name = self._bank_of[table]
                state[name] = self._write_initial_rows(state[name], table, initial)
        return state

    def shapes(self) -> TableShapes:
        def joined(on_device: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (self._devices.count * on_device.shape[0], *on_device.shape[1:])
            return jax.ShapeDtypeStruct(shape, on_device.dtype, sharding=self.state_sharding)

        empty = {name: jax.eval_shape(self._stack(name).empty) for name in self._banks}
        return jax.tree.map(joined, empty)

    def enter(self, state: TableState, prepared: Any) -> TableState:
        return state

    def read(self, state: TableState, step: int, rows: Rows) -> dict[str, np.ndarray]:
        by_table = {}
        for name, bank in self._banks.items():
            bank_rows = {
                table: table_rows + np.int64(bank.first_row[table])
                for table, table_rows in rows.items()
                if table in bank.first_row
            }
            unique, inverse = distinct_rows(bank_rows.values())
            vectors = self._transfers[name].vectors(state[name], step, unique)
            for table, indices in split_like(inverse, bank_rows).items():
                by_table[table] = vectors[indices]
        return by_table

    def dump(self, state: TableState, name: str, rows: range) -> dict[str, np.ndarray]:
        return self._transfers[name].stored(state[name], np.arange(rows.start, rows.stop))

    def restore(self, state: TableState, name: str, first: int, arrays: Rows | None) -> TableState:
        values = dict(arrays or self._banks[name].stack.blank(0))
        rows = first + np.arange(len(values["weights"]))
        return {**state, name: self._transfers[name].overwrite(state[name], rows, values)}

    def _write_initial_rows(
        self, state: StackState, table: str, initial: InitialRows
    ) -> StackState:
        """The hosts take turns at the rows, and each makes the same number of calls."""
        name, hosts = self._bank_of[table], self._devices.hosts
        for turn in range(0, len(initial.rows), hosts.count * _INITIAL_ROWS_AT_ONCE):
            first = turn + hosts.rank * _INITIAL_ROWS_AT_ONCE
            share = slice(first, first + _INITIAL_ROWS_AT_ONCE)
            rows = initial.rows[share] + self._banks[name].first_row[table]
            values = {"weights": initial.vectors(share)}
            if initial.slots:
                values |= initial.slots(share)
            if initial.frozen:
                values["fixed"] = np.full((len(rows), 1), initial.columns, np.int32)
            state = self._transfers[name].overwrite(state, rows, values)
        return state

    def _stack(self, name: str) -> Stack:
        """What a device holds of a bank."""
        return self._banks[name].stack

    def _random(self, seed: np.uint32) -> TableState:
        return dict(self._create(seed))

    def _random_state(self, seed: jax.Array) -> TableState:
        device = jax.lax.axis_index(AXES)
        return {
            name: bank.stack.init(
                dropout.fold(seed, index), functools.partial(bank.bank_rows, device)
            )
            for index, (name, bank) in enumerate(self._banks.items())
        }

    def _features_of(self, bank: str) -> list[Feature]:
        return [f for f in self._features if self._bank_of[f.tables[0]] == bank]

    def _pooling_weights(self, rows: Rows) -> dict[str, np.ndarray]:
        return {
            feature.name: pooling_weights(rows[feature.name] != PADDING, feature.pooling)
            for feature in self._features
            if feature.pooling
        }

    def _bank_rows(self, feature: Feature, rows: np.ndarray) -> np.ndarray:
        bank = self._banks[self._bank_of[feature.tables[0]]]
        sizes = np.array([bank.sizes[table] for table in feature.tables], np.uint32)
        if (rows.astype(np.uint32) >= sizes).any():  # JAX would clamp it without a word
            raise IndexError(f"feature {feature.name!r} has a row outside its table")
        return rows + np.array([bank.first_row[table] for table in feature.tables], np.int64)
