"""The embedding back end on a TPU's SparseCores, which pool, exchange and update the rows."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding
from jax_tpu_embedding.sparsecore.utils.utils import embedding_table_format

from recpod.distributed.devices import SPLIT, Devices
from recpod.embedding.backend import InitialRows, Rows
from recpod.embedding.banks.base import Banks, stack_tables
from recpod.embedding.banks.stack import State
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import Load, make_plan
from recpod.embedding.sparsecore.inputs import (
    TABLE,
    Bags,
    Form,
    Limits,
    feature_specs,
    pack,
    padded_count,
)
from recpod.embedding.sparsecore.layout import CoreBank, CoreStack, aligned
from recpod.hardware.settings import HardwareConfig
from recpod.schema import PADDING, Feature, TableShape

log = logging.getLogger(__name__)

_DISTINCT = 2048
"""The default of `hardware.exchange_rows`. The compiler refuses about three times as many."""


class Prepared(NamedTuple):
    """One device's batch. The first two are by bank."""

    forms: dict[str, Form]
    rounds: dict[str, list[Any]]
    shares: dict[str, Any]  # by feature that takes a mean: one over the size of each bag


class SparseCoreBackend(Banks):
    """See `EmbeddingBackend` and `ShardedBackend`, whose checkpoints it shares.

    Its limits come from `sample`. A batch that needs more raises them on every host, and so changes
    the structure of what `prepare` returns, for which the step is compiled again.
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
        hardware: HardwareConfig | None = None,
        sample: Callable[[], Sequence[Rows]] = tuple,
        memory: int | None = None,
    ) -> None:
        stacked = stack_tables(tables, optimizer, average, starts or {}, CoreStack)
        loads = {t.name: Load(t.rows, s.held_bytes, 0) for own, s in stacked.values() for t in own}
        self.plan = make_plan(loads, devices.count, memory=memory, split=True)
        each = devices.accelerator.chip.sparse_cores
        self._cores = {name: CoreBank(*own, self.plan, each) for name, own in stacked.items()}
        held = embedding_table_format(devices.mesh, SPLIT)
        super().__init__(self._cores, features, starts or {}, devices, held)
        self._most = (hardware and hardware.exchange_rows) or _DISTINCT
        self._limits = dict.fromkeys(stacked, Limits())
        if batches := sample():
            self._within_limits(batches)

    def describe(self) -> list[str]:
        lines = [self.plan.describe()[0]]
        for name, (ids, distinct, _, rounds) in self._limits.items():
            bank = self._cores[name]
            lines.append(
                f"  {len(bank.sizes)} of width {bank.stack.width} are stacked on {bank.cores} "
                f"SparseCores. In each of {rounds} round{'s' * (rounds > 1)}, one asks another "
                f"for up to {ids:,} ids, {distinct:,} distinct."
            )
        return lines

    @property
    def bytes_a_step(self) -> int:
        """At the limits."""
        total = 0
        for name, bank in self._cores.items():
            pairs = bank.each * (bank.cores - bank.each) * self._limits[name].rounds
            total += 8 * (aligned(bank.stack.width) + 1) * pairs * self._limits[name].distinct
        return total

    def prepare(self, batches: Sequence[Rows]) -> list[Prepared]:
        before, prepared = self._limits, self._within_limits(batches)
        if self._limits != before:
            log.info("A batch has more ids than SparseCore was compiled for. Compiling again.")
        return prepared

    def lookup(self, state: dict[str, State], prepared: Prepared) -> dict[str, jax.Array]:
        vectors = {}
        for name, bank in self._cores.items():
            form, arrays = prepared.forms[name], self._variables(name, state[name])
            specs, counts = feature_specs(bank, form), _counts(bank)
            rounds = [
                embedding.tpu_sparse_dense_matmul(inputs, arrays, specs, **counts)
                for inputs in prepared.rounds[name]
            ]
            for feature, shape, *parts in zip(
                self._features_of(name), form.shapes, *rounds, strict=True
            ):
                summed = sum(parts[1:], parts[0])[: math.prod(shape)].reshape(*shape, -1)
                vectors[feature.name] = summed * prepared.shares.get(feature.name, 1)
        return vectors

    def update(
        self,
        state: dict[str, State],
        prepared: Prepared,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> dict[str, State]:
        updated, moment = {}, (jnp.float32(learning_rate), jnp.float32(step))
        for name, bank in self._cores.items():
            form, arrays, own = prepared.forms[name], self._variables(name, state[name]), []
            for feature, shape in zip(self._features_of(name), form.shapes, strict=True):
                gradient = gradients[feature.name] * prepared.shares.get(feature.name, 1)
                flat = gradient.reshape(-1, bank.stack.width)
                own.append(jnp.pad(flat, [(0, padded_count(shape, bank) - len(flat)), (0, 0)]))
            for inputs in prepared.rounds[name]:
                arrays = embedding.tpu_sparse_dense_matmul_grad(
                    own, inputs, arrays, feature_specs(bank, form), step=moment, **_counts(bank)
                )
            updated[name] = dict(zip(bank.stack.columns, jax.tree.leaves(arrays), strict=True))
        return updated

    def _within_limits(self, batches: Sequence[Rows]) -> list[Prepared]:
        while True:
            prepared, met = zip(*map(self._prepare, batches), strict=True)
            everyone = self._devices.hosts.gather("SparseCore's limits", np.max(met, 0).tolist())
            limits = {
                name: own.to_hold(Limits(*most), self._most)
                for (name, own), most in zip(
                    self._limits.items(), np.max(everyone, 0).tolist(), strict=True
                )
            }
            if limits == self._limits:
                return list(prepared)
            self._limits = limits

    def _prepare(self, rows: Rows) -> tuple[Prepared, list[Limits]]:
        prepared, met = Prepared({}, {}, {}), []
        for name, bank in self._cores.items():
            bags = [self._bags(feature, rows[feature.name]) for feature in self._features_of(name)]
            prepared.forms[name] = Form(self._limits[name], tuple(own.shape for own in bags))
            prepared.rounds[name], own = pack(bank, bags, self._limits[name])
            met.append(own)
        for feature in self._features:
            if feature.pooling == "mean":
                sizes = (rows[feature.name] != PADDING).sum(-1, keepdims=True)
                prepared.shares[feature.name] = 1 / sizes.clip(1).astype(np.float32)
        return prepared, met

    def _bags(self, feature: Feature, rows: np.ndarray) -> Bags:
        stacked = self._bank_rows(feature, rows).ravel()
        if not feature.pooling:
            return Bags(stacked, np.arange(rows.size), rows.shape)
        present = np.flatnonzero(rows != PADDING)
        return Bags(stacked[present], present // rows.shape[-1], rows.shape[:-1])

    def _variables(self, name: str, state: State) -> dict[str, Any]:
        weights, *slots = map(state.__getitem__, self._cores[name].stack.columns)
        return {TABLE: embedding.EmbeddingVariables(weights, tuple(slots))}


def _counts(bank: CoreBank) -> dict[str, Any]:
    return {"global_device_count": bank.devices, "num_sc_per_device": bank.each}
