"""The embedding back end for tables that are larger than the devices: in host memory or on disk."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.distributed.devices import AXES, Devices
from recpod.embedding.backend import InitialRows, Rows, TableState
from recpod.embedding.banks.bank import Bank
from recpod.embedding.banks.base import (
    BankedBackend,
    distinct_rows,
    split_like,
    stack_tables,
    table_loads,
)
from recpod.embedding.banks.stack import Stack, in_chunks
from recpod.embedding.banks.window import StagingWindow, check_room
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import make_plan
from recpod.errors import RecpodError
from recpod.hardware.settings import HardwareConfig
from recpod.messages import size_text
from recpod.ops import dropout
from recpod.ops.pooling import pool
from recpod.ops.sums import NO_ROW, Terms, sum_at
from recpod.schema import AnyArray, Feature, TableShape


class HostBatch(NamedTuple):
    """One device's batch, as `HostBackend` prepares it."""

    indices: dict[str, AnyArray]  # by feature: where its rows are in the window
    weights: dict[str, AnyArray]  # by pooled feature
    rows: dict[str, AnyArray]  # by bank: the rows that the window must hold, for all devices
    counts: dict[str, AnyArray]  # by bank: how many of those are in use


class HostBackend(BankedBackend):
    """An `EmbeddingBackend` whose state is only a `StagingWindow` on each bank.

    The other rows are kept here, so it serves one state at a time: the last that `init` gave.
    """

    def __init__(
        self,
        tables: Sequence[TableShape],
        features: Sequence[Feature],
        optimizer: OptimizerName,
        average: float = 0.0,
        *,
        starts: Mapping[str, InitialRows] | None = None,
        devices: Devices,
        hardware: HardwareConfig,
        sample: Callable[[], Sequence[Rows]],
        memory: int | None = None,
    ) -> None:
        if devices.hosts.count > 1:
            raise RecpodError(
                f"hardware.embedding={hardware.embedding} is for one host. On {devices.hosts.count}"
                ", leave it out, and the tables are spread over their devices."
            )
        on_disk = hardware.embedding == "disk"
        self._folder = (hardware.table_folder or tempfile.gettempdir()) if on_disk else None
        if self._folder and not Path(self._folder).is_dir():
            raise RecpodError(f"hardware.table_folder {self._folder} is not a folder.")
        stacked = stack_tables(tables, optimizer, average, starts or {})
        self._plan = make_plan(table_loads(stacked), 1)
        banks = {name: Bank(group, stack, self._plan) for name, (group, stack) in stacked.items()}
        super().__init__(banks, features, starts or {}, devices)
        batch = sample()[0]
        self._windows: dict[str, StagingWindow] = {}
        for name, bank in banks.items():
            uses = devices.count * sum(batch[f.name].size for f in self._features_of(name))
            size = in_chunks(min(max(uses, 1), bank.rows))
            self._windows[name] = StagingWindow(bank.stack, size, devices, self._folder)
        self._transfers = self._windows

    def describe(self) -> list[str]:
        where = f"in a file in {self._folder}" if self._folder else "in host memory"
        held = sum(w.stack.rows * w.stack.row_bytes for w in self._windows.values())
        return [
            f"Tables with their optimizer state: {size_text(self._plan.device_bytes)} {where}, of "
            f"which a device holds at most {size_text(held)}."
        ]

    @property
    def bytes_per_step(self) -> int:
        sums = sum(4 * window.stack.rows * window.stack.width for window in self._windows.values())
        return round(2 * sums * (1 - 1 / self._devices.count))

    def prepare(self, batches: Sequence[Rows]) -> list[HostBatch]:
        rows: dict[str, np.ndarray] = {}
        counts: dict[str, np.ndarray] = {}
        prepared = [HostBatch({}, self._pooling_weights(batch), rows, counts) for batch in batches]
        for name, window in self._windows.items():
            bank_rows = {
                (device, feature.name): self._bank_rows(feature, batch[feature.name])
                for device, batch in enumerate(batches)
                for feature in self._features_of(name)
            }
            unique, inverse = distinct_rows(bank_rows.values())
            window.prefetch(unique)
            rows[name] = np.zeros(window.stack.rows, np.int32)
            rows[name][: len(unique)] = unique
            counts[name] = np.array([len(unique)], np.int32)
            for (device, feature_name), indices in split_like(inverse, bank_rows).items():
                prepared[device].indices[feature_name] = indices
        return prepared

    def enter(self, state: TableState, prepared: HostBatch) -> TableState:
        entered = {}
        for name, window in self._windows.items():
            rows = np.asarray(prepared.rows[name].addressable_data(0))
            (count,) = np.asarray(prepared.counts[name].addressable_data(0))
            entered[name] = window.enter(state[name], rows[:count].copy())
        return entered

    def lookup(self, state: TableState, prepared: HostBatch) -> dict[str, jax.Array]:
        vectors = {}
        for name, window in self._windows.items():
            for feature in self._features_of(name):
                looked_up = window.stack.weights(state[name], prepared.indices[feature.name])
                if feature.pooling:
                    looked_up = pool(looked_up, prepared.weights[feature.name])
                vectors[feature.name] = looked_up
        return vectors

    def update(
        self,
        state: TableState,
        prepared: HostBatch,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> TableState:
        updated = {}
        for name, window in self._windows.items():
            stack, count = window.stack, prepared.counts[name][0]
            terms = [
                Terms(prepared.indices[f.name], gradients[f.name], prepared.weights.get(f.name))
                for f in self._features_of(name)
            ]
            summed = jax.lax.psum(sum_at(stack.rows, stack.width, terms), AXES)
            rows = jnp.where(jnp.arange(stack.rows) < count, jnp.arange(stack.rows), NO_ROW)
            updated[name] = stack.update(state[name], rows, count, summed, step, learning_rate)
        return updated

    def _stack(self, name: str) -> Stack:
        return self._windows[name].stack

    def _random(self, seed: np.uint32) -> TableState:
        if not self._folder:
            check_room(self._plan.device_bytes, None)
        return {
            name: window.init(dropout.fold(jnp.uint32(seed), index))
            for index, (name, window) in enumerate(self._windows.items())
        }
