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
from recpod.embedding.backend import InitialRows, Rows, TableState
from recpod.embedding.banks.base import BankedBackend, stack_tables, table_loads
from recpod.embedding.banks.stack import StackState
from recpod.embedding.optimizers import OptimizerName
from recpod.embedding.plan import make_plan
from recpod.embedding.sparsecore.inputs import (
    TABLE,
    FeatureIds,
    PartitionLimits,
    StepShapes,
    feature_specs,
    pack,
    padded_count,
)
from recpod.embedding.sparsecore.layout import CoreBank, CoreStack, aligned
from recpod.hardware.settings import HardwareConfig
from recpod.schema import PADDING, AnyArray, Feature, TableShape

log = logging.getLogger(__name__)

_DEFAULT_DISTINCT = 2048
"""The default of `hardware.exchange_rows`. The compiler refuses about three times as many."""


class SparseCoreBatch(NamedTuple):
    """One device's batch, as `SparseCoreBackend` prepares it."""

    step_shapes: dict[str, StepShapes]  # by bank
    rounds: dict[str, list[Any]]  # by bank: the library's input for each round
    mean_factors: dict[str, AnyArray]  # by feature that takes a mean: 1 / the size of each bag


class SparseCoreBackend(BankedBackend):
    """An `EmbeddingBackend` whose checkpoints are the same as those of `ShardedBackend`.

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
        self.plan = make_plan(table_loads(stacked), devices.count, memory=memory, split=True)
        self._core_banks = {
            name: CoreBank(group, stack, self.plan, devices.accelerator.chip.sparse_cores)
            for name, (group, stack) in stacked.items()
        }
        table_format = embedding_table_format(devices.mesh, SPLIT)
        super().__init__(self._core_banks, features, starts or {}, devices, table_format)
        self._most_distinct = (hardware and hardware.exchange_rows) or _DEFAULT_DISTINCT
        self._limits = dict.fromkeys(stacked, PartitionLimits())
        if batches := sample():
            self._within_limits(batches)

    def describe(self) -> list[str]:
        lines = [self.plan.describe()[0]]
        for name, (ids, distinct, _, rounds) in self._limits.items():
            bank = self._core_banks[name]
            unit = "round" if rounds == 1 else "rounds"
            lines.append(
                f"  {len(bank.sizes)} of width {bank.stack.width} are stacked on {bank.cores} "
                f"SparseCores. In each of {rounds} {unit}, one asks another "
                f"for up to {ids:,} ids, {distinct:,} distinct."
            )
        return lines

    @property
    def bytes_per_step(self) -> int:
        """This is for a batch that reaches the limits."""
        total = 0
        for name, bank in self._core_banks.items():
            pairs = (
                bank.cores_per_device
                * (bank.cores - bank.cores_per_device)
                * self._limits[name].rounds
            )
            total += 8 * (aligned(bank.stack.width) + 1) * pairs * self._limits[name].distinct
        return total

    def prepare(self, batches: Sequence[Rows]) -> list[SparseCoreBatch]:
        before = self._limits
        prepared = self._within_limits(batches)
        if self._limits != before:
            log.info("A batch has more ids than SparseCore was compiled for. Compiling again.")
        return prepared

    def lookup(self, state: TableState, prepared: SparseCoreBatch) -> dict[str, jax.Array]:
        vectors = {}
        for name, bank in self._core_banks.items():
            step_shapes = prepared.step_shapes[name]
            specs = feature_specs(bank, step_shapes)
            variables = self._variables(name, state[name])
            rounds = [
                embedding.tpu_sparse_dense_matmul(inputs, variables, specs, **_device_counts(bank))
                for inputs in prepared.rounds[name]
            ]
            for index, feature in enumerate(self._features_of(name)):
                first, *later = (by_feature[index] for by_feature in rounds)
                shape = step_shapes.shapes[index]
                summed = sum(later, first)[: math.prod(shape)].reshape(*shape, -1)
                vectors[feature.name] = summed * prepared.mean_factors.get(feature.name, 1)
        return vectors

    def update(
        self,
        state: TableState,
        prepared: SparseCoreBatch,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> TableState:
        updated = {}
        hyperparameters = jnp.float32(learning_rate), jnp.float32(step)
        for name, bank in self._core_banks.items():
            step_shapes = prepared.step_shapes[name]
            padded = []
            for feature, shape in zip(self._features_of(name), step_shapes.shapes, strict=True):
                gradient = gradients[feature.name] * prepared.mean_factors.get(feature.name, 1)
                flat = gradient.reshape(-1, bank.stack.width)
                padded.append(jnp.pad(flat, [(0, padded_count(shape, bank) - len(flat)), (0, 0)]))
            specs = feature_specs(bank, step_shapes)
            variables = self._variables(name, state[name])
            for inputs in prepared.rounds[name]:
                variables = embedding.tpu_sparse_dense_matmul_grad(
                    padded, inputs, variables, specs, step=hyperparameters, **_device_counts(bank)
                )
            updated[name] = dict(zip(bank.stack.columns, jax.tree.leaves(variables), strict=True))
        return updated

    def _within_limits(self, batches: Sequence[Rows]) -> list[SparseCoreBatch]:
        """Prepare the batches, and do so again under higher limits until every host's fit."""
        while True:
            prepared, needs = zip(*map(self._prepare, batches), strict=True)
            by_host = self._devices.hosts.gather("SparseCore's limits", np.max(needs, 0).tolist())
            by_bank = dict(zip(self._limits, np.max(by_host, 0).tolist(), strict=True))
            limits = {
                name: self._limits[name].to_hold(PartitionLimits(*needed), self._most_distinct)
                for name, needed in by_bank.items()
            }
            if limits == self._limits:
                return list(prepared)
            self._limits = limits

    def _prepare(self, rows: Rows) -> tuple[SparseCoreBatch, list[PartitionLimits]]:
        prepared = SparseCoreBatch({}, {}, {})
        needs = []
        for name, bank in self._core_banks.items():
            features = [self._feature_ids(f, rows[f.name]) for f in self._features_of(name)]
            limits = self._limits[name]
            prepared.step_shapes[name] = StepShapes(limits, tuple(ids.shape for ids in features))
            prepared.rounds[name], needed = pack(bank, features, limits)
            needs.append(needed)
        for feature in self._features:
            if feature.pooling == "mean":
                sizes = (rows[feature.name] != PADDING).sum(-1, keepdims=True)
                prepared.mean_factors[feature.name] = 1 / sizes.clip(1).astype(np.float32)
        return prepared, needs

    def _feature_ids(self, feature: Feature, rows: np.ndarray) -> FeatureIds:
        stacked = self._bank_rows(feature, rows).ravel()
        if not feature.pooling:
            return FeatureIds(stacked, np.arange(rows.size), rows.shape)
        present = np.flatnonzero(rows != PADDING)
        return FeatureIds(stacked[present], present // rows.shape[-1], rows.shape[:-1])

    def _variables(self, name: str, state: StackState) -> dict[str, Any]:
        weights, *slots = (state[column] for column in self._core_banks[name].stack.columns)
        return {TABLE: embedding.EmbeddingVariables(weights, tuple(slots))}


def _device_counts(bank: CoreBank) -> dict[str, int]:
    return {"global_device_count": bank.devices, "num_sc_per_device": bank.cores_per_device}
