"""The embedding back end in plain JAX, for one device or a mesh."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recpod.distributed.devices import AXES, Devices
from recpod.embedding.backend import InitialRows, Rows
from recpod.embedding.banks.bank import EVERY_DEVICE, Bank
from recpod.embedding.banks.base import Banks, stack_tables
from recpod.embedding.banks.exchange import Route, deliver, fetch
from recpod.embedding.banks.stack import NO_ROW, Stack, State, in_chunks, take
from recpod.embedding.banks.tiled import TiledStack
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import Load, make_plan
from recpod.hardware.settings import HardwareConfig
from recpod.keys.index import distinct
from recpod.messages import size_text
from recpod.ops.pooling import pool, pooling_weights
from recpod.ops.sums import Terms, sum_at, sum_by_row
from recpod.schema import PADDING, Feature, TableShape


class Prepared(NamedTuple):
    """One device's batch. The first two are by feature, the last two by bank."""

    places: dict[str, Any]  # among the bank's copied rows, and then those of its route
    weights: dict[str, Any]  # pooled features only
    routes: dict[str, Route]
    touched: dict[str, Any]  # 1 for each copied row in use


class ShardedBackend(Banks):
    """See `EmbeddingBackend`. A step's cost follows the batch, never the tables.

    `sample` gives a few batches of one device, the same on every host, to plan from.
    """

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
        loads = {t.name: Load(t.rows, s.held_bytes, 0) for own, s in stacked.values() for t in own}
        make_plan(loads, devices.count, hardware.placement, memory, split=True)  # before sampling
        batches = sample() if devices.count > 1 else ()
        loads |= {t: loads[t]._replace(asked=n) for t, n in _asked(features, batches).items()}
        self.plan = make_plan(loads, devices.count, hardware.placement, memory)
        banks = {name: Bank(*own, self.plan) for name, own in stacked.items()}
        super().__init__(banks, features, starts or {}, devices)
        routes = [prepared.routes for prepared in self.prepare(batches)]
        self._capacities = {
            name: hardware.exchange_rows
            or capacity_for([own[name] for own in routes if name in own])
            for name in self._banks
        }

    def describe(self) -> list[str]:
        sent = size_text(self.bytes_a_step)
        return [*self.plan.describe(), f"A device sends about {sent} of table rows in a step."]

    @property
    def bytes_a_step(self) -> int:
        return sum(bytes_a_step(bank, self._capacities[name]) for name, bank in self._banks.items())

    def prepare(self, batches: Sequence[Rows]) -> list[Prepared]:
        return list(map(self._prepare, batches))

    def _prepare(self, rows: Rows) -> Prepared:
        prepared, parts = Prepared({}, {}, {}, {}), dict[str, dict[str, np.ndarray]]()
        routed: Counter[str] = Counter()
        for feature in self._features:
            own, name = rows[feature.name], self._bank_of[feature.tables[0]]
            parts.setdefault(name, {})[feature.name] = self._bank_rows(feature, own)
            away = sum(self.plan.placements[t].kind != "replicated" for t in feature.tables)
            routed[name] += own.size // len(feature.tables) * away
            if feature.pooling:
                prepared.weights[feature.name] = pooling_weights(own != PADDING, feature.pooling)
        for name, arrays in parts.items():
            unique, inverse = distinct(np.concatenate([each.ravel() for each in arrays.values()]))
            places = self._place(name, unique, routed[name], prepared)[inverse]
            for feature_name, part in arrays.items():
                prepared.places[feature_name] = places[: part.size].reshape(part.shape)
                places = places[part.size :]
        return prepared

    def lookup(self, state: dict[str, State], prepared: Prepared) -> dict[str, jax.Array]:
        vectors = {}
        for name, bank in self._banks.items():
            route, weights = prepared.routes.get(name), state[name]["weights"]
            serve = functools.partial(bank.stack.weights, state[name])
            found = weights[: bank.copied, : bank.stack.width]
            if route and bank.devices > 1:
                found = jnp.concatenate([found, fetch(route, self._capacities[name], serve)])
            for feature in self._features_of(name):
                places = prepared.places[feature.name]
                alone = bank.devices == 1
                own = serve(take(route.rows, places)) if route and alone else take(found, places)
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
        updated = dict(state)
        for name, bank in self._banks.items():
            route, names = prepared.routes.get(name), [f.name for f in self._features_of(name)]
            terms = [
                Terms(prepared.places[n], gradients[n], prepared.weights.get(n)) for n in names
            ]
            summed = sum_at(
                bank.copied + (len(route.rows) if route else 0), bank.stack.width, terms
            )
            apply = functools.partial(bank.stack.update, step=step, learning_rate=learning_rate)
            if route and bank.devices == 1:
                updated[name] = apply(updated[name], route.rows, route.ends[0], summed)
            elif route:
                receive, own = functools.partial(_receive, apply), summed[bank.copied :]
                updated[name] = deliver(route, self._capacities[name], own, receive, updated[name])
            if name in prepared.touched:
                copies = _sum_copies(summed[: bank.copied], prepared.touched[name])
                updated[name] = apply(updated[name], *copies)
        return updated

    def _place(self, name: str, rows: np.ndarray, most: int, prepared: Prepared) -> np.ndarray:
        """Enter distinct rows in `prepared`, with room to route `most`. Returns their places."""
        bank = self._banks[name]
        homes, places = bank.locate(rows)
        away = homes != EVERY_DEVICE
        if bank.copied:
            prepared.touched[name] = np.zeros(bank.copied, np.float32)
            prepared.touched[name][places[~away]] = 1
        if size := in_chunks(min(most, bank.rows - bank.copied)):
            prepared.routes[name], order = bank.route(homes[away], places[away], size)
            places[away] = bank.copied + order
        return places.astype(np.int32)


def _asked(features: Sequence[Feature], batches: Sequence[Rows]) -> dict[str, float]:
    """Each table's distinct rows in a batch, on average."""
    asked: dict[str, float] = {}
    for batch in batches:
        uses: dict[str, list[np.ndarray]] = {}
        for feature in features:
            columns = batch[feature.name].reshape(-1, len(feature.tables)).T
            for table, column in zip(feature.tables, columns, strict=True):
                uses.setdefault(table, []).append(column)
        for table, own in uses.items():
            asked[table] = asked.get(table, 0) + len(np.unique(np.concatenate(own))) / len(batches)
    return asked


def bytes_a_step(bank: Bank, capacity: int) -> int:
    """From one device, if one round is enough: rows and vectors each way, and an all-reduce."""
    others = bank.devices - 1
    rows = others * capacity * (bank.rows > bank.copied) + bank.copied * others / bank.devices
    return round(8 * (bank.stack.width + 1) * rows)


def capacity_for(routes: Sequence[Route]) -> int:
    """A little above the most in the sample, so that a second round is rare."""
    most = max((int((route.ends - route.starts).max()) for route in routes), default=0)
    return 8 * int((most + 2 * most**0.5) / 8 + 1)


def _receive(apply: Any, state: State, rows: jax.Array, gradients: jax.Array) -> State:
    """Sum what several devices sent for one row, and update it once."""
    unique, summed = sum_by_row(rows, gradients, in_chunks(len(rows)))
    return apply(state, unique, (unique != NO_ROW).sum(), summed)


def _sum_copies(gradients: jax.Array, touched: jax.Array) -> tuple[Any, Any, Any]:
    """What `Stack.update` takes, for the copied rows that any device touched."""
    total = jax.lax.psum(jnp.column_stack([gradients, touched]), AXES)
    total = jnp.pad(total, [(0, in_chunks(len(total)) - len(total)), (0, 0)])
    rows, used = jnp.arange(len(total)), total[:, -1] > 0
    # With a count that it knew, XLA would unroll the update's loop, and then copy the table.
    return jnp.where(used, rows, NO_ROW), ((rows + 1) * used).max(), total[:, :-1]
