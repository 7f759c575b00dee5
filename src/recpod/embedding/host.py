"""The embedding back end for tables that are larger than the devices: in host memory or on disk."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.distributed.devices import AXES, Devices
from recpod.embedding.backend import InitialRows, Rows
from recpod.embedding.banks.bank import Bank
from recpod.embedding.banks.base import Banks, stack_tables
from recpod.embedding.banks.stack import NO_ROW, Stack, State, in_chunks
from recpod.embedding.banks.window import Window, check_room
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import Load, make_plan
from recpod.errors import RecpodError
from recpod.hardware.settings import HardwareConfig
from recpod.keys.index import distinct
from recpod.messages import size_text
from recpod.ops import dropout as noise
from recpod.ops.pooling import pool, pooling_weights
from recpod.ops.sums import Terms, sum_at
from recpod.schema import PADDING, Feature, TableShape


class Prepared(NamedTuple):
    """One device's batch. The first two are by feature, the last two by bank."""

    places: dict[str, Any]  # in the window
    weights: dict[str, Any]  # pooled features only
    rows: dict[str, Any]  # of the window, for all devices
    counts: dict[str, Any]


class HostBackend(Banks):
    """See `EmbeddingBackend`. Its state is only a `Window` on each bank, and the rest is kept here.

    So it serves one state at a time: the last that `init` gave.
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
        loads = {t.name: Load(t.rows, s.row_bytes, 0) for own, s in stacked.values() for t in own}
        self._plan = make_plan(loads, 1)
        banks = {name: Bank(*own, self._plan) for name, own in stacked.items()}
        super().__init__(banks, features, starts or {}, devices)
        batch, self._windows = sample()[0], {}
        for name, bank in banks.items():
            uses = devices.count * sum(batch[f.name].size for f in self._features_of(name))
            size = in_chunks(min(max(uses, 1), bank.rows))
            self._windows[name] = Window(bank.stack, size, devices, self._folder)
        self._transfers = self._windows

    def describe(self) -> list[str]:
        where = f"in a file in {self._folder}" if self._folder else "in host memory"
        held = sum(w.stack.rows * w.stack.row_bytes for w in self._windows.values())
        return [
            f"Tables with their optimizer state: {size_text(self._plan.device_bytes)} {where}, of "
            f"which a device holds at most {size_text(held)}."
        ]

    @property
    def bytes_a_step(self) -> int:
        sums = sum(4 * window.stack.rows * window.stack.width for window in self._windows.values())
        return round(2 * sums * (1 - 1 / self._devices.count))

    def prepare(self, batches: Sequence[Rows]) -> list[Prepared]:
        rows: dict[str, np.ndarray] = {}
        counts: dict[str, np.ndarray] = {}
        prepared = [Prepared({}, {}, rows, counts) for _ in batches]
        for name, window in self._windows.items():
            uses = [
                (own, feature, self._bank_rows(feature, batch[feature.name]), batch[feature.name])
                for own, batch in zip(prepared, batches, strict=True)
                for feature in self._features_of(name)
            ]
            flat = [np.zeros(0, np.int64), *(use[2].ravel() for use in uses)]
            unique, places = distinct(np.concatenate(flat))
            window.expect(unique)
            rows[name] = np.zeros(window.stack.rows, np.int32)
            rows[name][: len(unique)], counts[name] = unique, np.array([len(unique)], np.int32)
            for own, feature, part, given in uses:
                own.places[feature.name] = places[: part.size].reshape(part.shape)
                places = places[part.size :]
                if feature.pooling:
                    own.weights[feature.name] = pooling_weights(given != PADDING, feature.pooling)
        return prepared

    def enter(self, state: dict[str, State], prepared: Prepared) -> dict[str, State]:
        def own(array: jax.Array) -> np.ndarray:
            return np.asarray(array.addressable_data(0))

        rows = {name: own(r)[: own(prepared.counts[name])[0]] for name, r in prepared.rows.items()}
        return {name: w.enter(state[name], rows[name].copy()) for name, w in self._windows.items()}

    def lookup(self, state: dict[str, State], prepared: Prepared) -> dict[str, jax.Array]:
        vectors = {}
        for name, window in self._windows.items():
            for feature in self._features_of(name):
                own = window.stack.weights(state[name], prepared.places[feature.name])
                pooled = pool(own, prepared.weights[feature.name]) if feature.pooling else own
                vectors[feature.name] = pooled
        return vectors

    def update(
        self,
        state: dict[str, State],
        prepared: Prepared,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> dict[str, State]:
        updated = {}
        for name, window in self._windows.items():
            stack, count = window.stack, prepared.counts[name][0]
            terms = [
                Terms(prepared.places[f.name], gradients[f.name], prepared.weights.get(f.name))
                for f in self._features_of(name)
            ]
            summed = jax.lax.psum(sum_at(stack.rows, stack.width, terms), AXES)
            rows = jnp.where(jnp.arange(stack.rows) < count, jnp.arange(stack.rows), NO_ROW)
            updated[name] = stack.update(state[name], rows, count, summed, step, learning_rate)
        return updated

    def _stack(self, name: str) -> Stack:
        return self._windows[name].stack

    def _random(self, seed: np.uint32) -> dict[str, State]:
        if not self._folder:
            check_room(self._plan.device_bytes, None)
        windows = enumerate(self._windows.items())
        return {name: w.init(noise.fold(jnp.uint32(seed), at)) for at, (name, w) in windows}
