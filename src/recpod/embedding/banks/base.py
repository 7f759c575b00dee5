"""What all back ends do outside the step: start, read, dump and restore their banks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from recpod.distributed.devices import AXES, COPIED, SPLIT, Devices
from recpod.embedding.backend import InitialRows, Rows, Stored
from recpod.embedding.banks.bank import Bank
from recpod.embedding.banks.stack import Stack, State
from recpod.embedding.banks.transfer import Transfer
from recpod.embedding.optimizers import ROW_OPTIMIZERS, OptimizerName
from recpod.keys.index import distinct
from recpod.ops import dropout as noise
from recpod.schema import Feature, TableShape

_START_ROWS = 1 << 16


def stack_tables(
    tables: Sequence[TableShape],
    optimizer: OptimizerName,
    average: float,
    starts: Mapping[str, InitialRows],
    kind: type[Stack] = Stack,
) -> dict[str, tuple[list[TableShape], Stack]]:
    """Each bank's tables, and its stack with no rows yet. Checkpoints depend on this grouping."""
    groups: dict[tuple[int, float], list[TableShape]] = {}
    for table in tables:
        groups.setdefault((table.width, table.init_std), []).append(table)
    stacked = {}
    for at, (key, members) in enumerate(groups.items()):
        frozen = any(starts[table.name].frozen for table in members if table.name in starts)
        stacked[f"bank{at}"] = members, kind(0, *key, ROW_OPTIMIZERS[optimizer], average, frozen)
    return stacked


class Mover(Protocol):
    """Reaches distinct bank rows outside the step. `Transfer` says how."""

    def vectors(self, state: State, step: int, rows: np.ndarray) -> np.ndarray: ...

    def stored(self, state: State, rows: np.ndarray) -> dict[str, np.ndarray]: ...

    def overwrite(self, state: State, rows: np.ndarray, values: dict[str, np.ndarray]) -> State: ...


class Banks:
    """The part of an `EmbeddingBackend` that does not depend on how a step reaches the rows."""

    def __init__(
        self,
        banks: Mapping[str, Bank],
        features: Sequence[Feature],
        starts: Mapping[str, InitialRows],
        devices: Devices,
        held: Any = None,
    ) -> None:
        self._banks, self._features, self._starts, self._devices = banks, features, starts, devices
        self.held = held or jax.NamedSharding(devices.mesh, SPLIT)
        self._bank_of = {table: name for name, bank in banks.items() for table in bank.first_row}
        self._transfers: Mapping[str, Mover] = {
            name: Transfer(bank, devices, self.held) for name, bank in banks.items()
        }
        self.stored: Mapping[str, Stored] = {
            name: Stored(bank.rows, bank.stack.row_bytes) for name, bank in banks.items()
        }
        self._create = devices.each(self._random_state, (COPIED,), SPLIT, out_shardings=self.held)

    def init(self, seed: int, starts: bool = True) -> dict[str, State]:
        state, hosts = self._random(np.uint32(seed)), self._devices.hosts
        for table, start in self._starts.items() if starts else ():
            name = self._bank_of[table]
            for turn in range(0, len(start.rows), hosts.count * _START_ROWS):
                own = slice(first := turn + hosts.rank * _START_ROWS, first + _START_ROWS)
                rows = start.rows[own] + self._banks[name].first_row[table]
                values = {"weights": start.vectors(own)} | (start.slots(own) if start.slots else {})
                if start.frozen:
                    values["fixed"] = np.full((len(rows), 1), start.columns, np.int32)
                state[name] = self._transfers[name].overwrite(state[name], rows, values)
        return state

    def shapes(self) -> dict[str, State]:
        def joined(own: Any) -> jax.ShapeDtypeStruct:
            shape = (self._devices.count * own.shape[0], *own.shape[1:])
            return jax.ShapeDtypeStruct(shape, own.dtype, sharding=self.held)

        empty = {name: jax.eval_shape(self._stack(name).empty) for name in self._banks}
        return jax.tree.map(joined, empty)

    def enter(self, state: dict[str, State], prepared: Any) -> dict[str, State]:
        return state

    def read(self, state: dict[str, State], step: int, rows: Rows) -> dict[str, np.ndarray]:
        found = {}
        for name, bank in self._banks.items():
            tables = [table for table in rows if table in bank.first_row]
            own = {t: rows[t].ravel() + np.int64(bank.first_row[t]) for t in tables}
            unique, places = distinct(np.concatenate([np.zeros(0, np.int64), *own.values()]))
            vectors = self._transfers[name].vectors(state[name], step, unique)
            for table, part in own.items():
                found[table] = vectors[places[: len(part)].reshape(rows[table].shape)]
                places = places[len(part) :]
        return found

    def dump(self, state: dict[str, State], name: str, rows: range) -> dict[str, np.ndarray]:
        return self._transfers[name].stored(state[name], np.arange(rows.start, rows.stop))

    def restore(
        self, state: dict[str, State], name: str, first: int, arrays: Rows | None
    ) -> dict[str, State]:
        values = dict(arrays or self._banks[name].stack.blank(0))
        rows = first + np.arange(len(values["weights"]))
        return {**state, name: self._transfers[name].overwrite(state[name], rows, values)}

    def _stack(self, name: str) -> Stack:
        """What a device holds of a bank."""
        return self._banks[name].stack

    def _random(self, seed: np.uint32) -> dict[str, State]:
        return dict(self._create(seed))

    def _random_state(self, seed: jax.Array) -> dict[str, State]:
        device = jax.lax.axis_index(AXES)
        return {
            name: bank.stack.init(noise.fold(seed, at), functools.partial(bank.bank_rows, device))
            for at, (name, bank) in enumerate(self._banks.items())
        }

    def _features_of(self, bank: str) -> list[Feature]:
        return [f for f in self._features if self._bank_of[f.tables[0]] == bank]

    def _bank_rows(self, feature: Feature, rows: np.ndarray) -> np.ndarray:
        bank = self._banks[self._bank_of[feature.tables[0]]]
        sizes = np.array([bank.sizes[table] for table in feature.tables], np.uint32)
        if (rows.astype(np.uint32) >= sizes).any():  # JAX would clamp it without a word
            raise IndexError(f"feature {feature.name!r} has a row outside its table")
        return rows + np.array([bank.first_row[table] for table in feature.tables], np.int64)
