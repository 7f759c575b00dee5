"""The embedding back end in plain JAX, for one device or a mesh."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.distributed.devices import AXES, Devices
from recpod.embedding.backend import InitialRows, Rows, TableState
from recpod.embedding.banks.bank import EVERY_DEVICE, Bank
from recpod.embedding.banks.base import (
    BankedBackend,
    distinct_rows,
    split_like,
    stack_tables,
    table_loads,
)
from recpod.embedding.banks.exchange import Route, deliver, fetch
from recpod.embedding.banks.stack import Stack, StackState, in_chunks, take
from recpod.embedding.banks.tiled import TiledStack
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import make_plan
from recpod.hardware.settings import HardwareConfig
from recpod.messages import size_text
from recpod.ops.pooling import pool
from recpod.ops.sums import NO_ROW, Terms, sum_at, sum_by_row
from recpod.schema import AnyArray, Feature, TableShape


class ShardedBatch(NamedTuple):
    """One device's batch, as `ShardedBackend` prepares it."""

    indices: dict[str, AnyArray]  # by feature: among the bank's copied rows, and then its route's
    weights: dict[str, AnyArray]  # by pooled feature
    routes: dict[str, Route]  # by bank
    touched: dict[str, AnyArray]  # by bank: 1 for each copied row in use


class ShardedBackend(BankedBackend):
    """An `EmbeddingBackend` on the devices. A step's cost follows the batch, never the tables."""

    def __init__(
        self,
        tables: Sequence[TableShape],
        features: Sequence[Feature],
        optimizer: OptimizerName,
        average: float = 0.0,
        *,
        starts: Mapping[str, InitialRows] | None = None,
        devices: Devices | None = None,
        hardware: HardwareConfig | None = None,
        sample: Callable[[], Sequence[Rows]] = tuple,
        memory: int | None = None,
    ) -> None:
        devices, hardware = devices or Devices(), hardware or HardwareConfig()
        kind = TiledStack if devices.platform == "tpu" else Stack
        stacked = stack_tables(tables, optimizer, average, starts or {}, kind)
        loads = table_loads(stacked)
        # This refuses tables that cannot fit, before any time is spent on the sample.
        make_plan(loads, devices.count, hardware.placement, memory, split=True)
        batches = sample() if devices.count > 1 else ()
        for table, asked in _mean_distinct_rows(features, batches).items():
            loads[table] = loads[table]._replace(rows_per_step=asked)
        self.plan = make_plan(loads, devices.count, hardware.placement, memory)
        banks = {name: Bank(group, stack, self.plan) for name, (group, stack) in stacked.items()}
        super().__init__(banks, features, starts or {}, devices)
        prepared = self.prepare(batches)
        self._capacities = {}
        for name in banks:
            routes = [batch.routes[name] for batch in prepared if name in batch.routes]
            self._capacities[name] = hardware.exchange_rows or capacity_for(routes)

    def describe(self) -> list[str]:
        sent = size_text(self.bytes_per_step)
        return [*self.plan.describe(), f"A device sends about {sent} of table rows in a step."]

    @property
    def bytes_per_step(self) -> int:
        return sum(
            bytes_per_step(bank, self._capacities[name]) for name, bank in self._banks.items()
        )

    def prepare(self, batches: Sequence[Rows]) -> list[ShardedBatch]:
        return list(map(self._prepare, batches))

    def _prepare(self, rows: Rows) -> ShardedBatch:
        prepared = ShardedBatch({}, self._pooling_weights(rows), {}, {})
        by_bank: dict[str, dict[str, np.ndarray]] = {}
        most_routed: Counter[str] = Counter()
        for feature in self._features:
            name, table_rows = self._bank_of[feature.tables[0]], rows[feature.name]
            by_bank.setdefault(name, {})[feature.name] = self._bank_rows(feature, table_rows)
            remote = sum(self.plan.placements[t].kind != "replicated" for t in feature.tables)
            most_routed[name] += table_rows.size // len(feature.tables) * remote
        for name, bank_rows in by_bank.items():
            unique, inverse = distinct_rows(bank_rows.values())
            indices = self._route(name, unique, most_routed[name], prepared)
            prepared.indices.update(split_like(indices[inverse], bank_rows))
        return prepared

    def lookup(self, state: TableState, prepared: ShardedBatch) -> dict[str, jax.Array]:
        vectors = {}
        for name, bank in self._banks.items():
            route = prepared.routes.get(name)
            serve = functools.partial(bank.stack.weights, state[name])
            at_hand = state[name]["weights"][: bank.copied, : bank.stack.width]
            if route and bank.devices > 1:
                at_hand = jnp.concatenate([at_hand, fetch(route, self._capacities[name], serve)])
            for feature in self._features_of(name):
                indices = prepared.indices[feature.name]
                if route and bank.devices == 1:
                    looked_up = serve(take(route.rows, indices))
                else:
                    looked_up = take(at_hand, indices)
                if feature.pooling:
                    looked_up = pool(looked_up, prepared.weights[feature.name])
                vectors[feature.name] = looked_up
        return vectors

    def update(
        self,
        state: TableState,
        prepared: ShardedBatch,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> TableState:
        updated = dict(state)
        for name, bank in self._banks.items():
            route = prepared.routes.get(name)
            terms = [
                Terms(prepared.indices[f.name], gradients[f.name], prepared.weights.get(f.name))
                for f in self._features_of(name)
            ]
            routed = len(route.rows) if route else 0
            summed = sum_at(bank.copied + routed, bank.stack.width, terms)
            apply = functools.partial(bank.stack.update, step=step, learning_rate=learning_rate)
            if route and bank.devices == 1:
                updated[name] = apply(updated[name], route.rows, route.ends[0], summed)
            elif route:
                receive = functools.partial(_receive, apply)
                sent = summed[bank.copied :]
                updated[name] = deliver(route, self._capacities[name], sent, receive, updated[name])
            if name in prepared.touched:
                rows, count, total = _sum_copies(summed[: bank.copied], prepared.touched[name])
                updated[name] = apply(updated[name], rows, count, total)
        return updated

    def _route(self, name: str, rows: np.ndarray, most: int, prepared: ShardedBatch) -> np.ndarray:
        """Enter distinct rows in `prepared`, with room to route `most`. Returns their indices."""
        bank = self._banks[name]
        homes, indices = bank.locate(rows)
        remote = homes != EVERY_DEVICE
        if bank.copied:
            prepared.touched[name] = np.zeros(bank.copied, np.float32)
            prepared.touched[name][indices[~remote]] = 1
        if size := in_chunks(min(most, bank.rows - bank.copied)):
            prepared.routes[name], order = bank.route(homes[remote], indices[remote], size)
            indices[remote] = bank.copied + order
        return indices.astype(np.int32)


def _mean_distinct_rows(features: Sequence[Feature], batches: Sequence[Rows]) -> dict[str, float]:
    """Each table's distinct rows in a batch, on average."""
    asked: dict[str, float] = {}
    for batch in batches:
        uses: dict[str, list[np.ndarray]] = {}
        for feature in features:
            columns = batch[feature.name].reshape(-1, len(feature.tables)).T
            for table, column in zip(feature.tables, columns, strict=True):
                uses.setdefault(table, []).append(column)
        for table, columns_of_table in uses.items():
            asked[table] = asked.get(table, 0) + len(
                np.unique(np.concatenate(columns_of_table))
            ) / len(batches)
    return asked


def bytes_per_step(bank: Bank, capacity: int) -> int:
    """What one device sends if one round is enough: rows and vectors, and an all-reduce."""
    others = bank.devices - 1
    exchanged = others * capacity if bank.rows > bank.copied else 0
    reduced = bank.copied * others / bank.devices
    return round(8 * (bank.stack.width + 1) * (exchanged + reduced))


def capacity_for(routes: Sequence[Route]) -> int:
    """A little above the most in the sample, so that a second round is rare."""
    most = max((int((route.ends - route.starts).max()) for route in routes), default=0)
    return 8 * int((most + 2 * most**0.5) / 8 + 1)


def _receive(
    apply: Callable[..., StackState], state: StackState, rows: jax.Array, gradients: jax.Array
) -> StackState:
    """Sum what several devices sent for one row, and update it once."""
    unique, summed = sum_by_row(rows, gradients, in_chunks(len(rows)))
    return apply(state, unique, (unique != NO_ROW).sum(), summed)


def _sum_copies(gradients: jax.Array, touched: jax.Array) -> tuple[jax.Array, ...]:
    """What `Stack.update` takes, for the copied rows that any device touched."""
    total = jax.lax.psum(jnp.column_stack([gradients, touched]), AXES)
    total = jnp.pad(total, [(0, in_chunks(len(total)) - len(total)), (0, 0)])
    rows, used = jnp.arange(len(total)), total[:, -1] > 0
    # With a count that it knew, XLA would unroll the update's loop, and then copy the table.
    return jnp.where(used, rows, NO_ROW), ((rows + 1) * used).max(), total[:, :-1]
