"""A device's ids in SparseCore's form, by jax-tpu-embedding, and the limits that they must keep.

A partition is the ids that one core asks of another. The compiler needs limits for it, beyond which
the library drops ids or ends the process. So the library is never given those limits here: it packs
with room to spare, and reports the limits that the ids need.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from recpod.embedding.sparsecore.layout import ALIGNMENT, CoreBank, CoreStack, aligned
from recpod.errors import RecpodError

TABLE = "stack"
_HEADROOM = 1.25
_MOST_IDS = 1 << 26
"""The library's sort has no key for more ids than this in a device's batch."""


class PartitionLimits(NamedTuple):
    """The sizes that SparseCore is compiled for, or that a batch was seen to need."""

    ids: int = 0
    """The ids in a partition."""
    distinct: int = 0
    """The distinct ids in a partition."""
    buffer: int = 0
    """The room for all of a core's ids."""
    rounds: int = 1
    """A core's memory holds only so many distinct rows. Beyond that, rows are looked up in rounds,
    each row in one of them, so it is still updated once."""

    def to_hold(self, needed: "PartitionLimits", most_distinct: int) -> "PartitionLimits":
        """These limits, raised where they are too low. `most_distinct` is a round's hard limit."""
        if needed.distinct > most_distinct:
            rounds = math.ceil(self.rounds * 1.1 * needed.distinct / most_distinct)
            return PartitionLimits(rounds=rounds)
        return PartitionLimits(
            _raised(self.ids, needed.ids),
            min(_raised(self.distinct, needed.distinct), aligned(most_distinct)),
            _raised(self.buffer, needed.buffer),
            self.rounds,
        )


def _raised(limit: int, needed: int) -> int:
    if limit >= max(needed, 1):
        return limit
    return aligned(_HEADROOM * needed + 2 * needed**0.5 + 1)


@jax.tree_util.register_static
@dataclass(frozen=True)
class StepShapes:
    """What the step is compiled for."""

    limits: PartitionLimits
    shapes: tuple[tuple[int, ...], ...]
    """The shape of each feature's vectors, without their width."""


class FeatureIds(NamedTuple):
    """One feature: its bank rows, and for each the rising number of the vector that it adds to."""

    rows: np.ndarray
    vectors: np.ndarray
    shape: tuple[int, ...]


class _Optimizer(embedding_spec.CustomOptimizerSpec):
    """The library's own optimizers have other epsilons, and keep no average."""

    def get_hyperparameters(self, step: Any = None) -> Any:
        return step  # both the learning rate and the step


def padded_count(shape: tuple[int, ...], bank: CoreBank) -> int:
    """Each core of a device takes an equal run of a feature's vectors."""
    return bank.cores_per_device * aligned(math.prod(shape) / bank.cores_per_device)


@functools.lru_cache(64)
def feature_specs(bank: CoreBank, step_shapes: StepShapes) -> list[Any]:
    """The library sees one table: the bank."""
    stack = bank.stack
    assert isinstance(stack, CoreStack)
    slots = (jax.nn.initializers.zeros,) * (len(stack.columns) - 1)
    table = embedding_spec.TableSpec(
        name=TABLE,
        vocabulary_size=stack.rows * bank.devices,
        embedding_dim=stack.width,
        initializer=jax.nn.initializers.zeros,
        optimizer=_Optimizer(0.0, None, _lowered_update(stack), slots),
        combiner="sum",
        max_ids_per_partition=step_shapes.limits.ids,
        max_unique_ids_per_partition=step_shapes.limits.distinct,
        suggested_coo_buffer_size_per_device=step_shapes.limits.buffer * bank.cores_per_device,
    )
    counts = [bank.devices * padded_count(shape, bank) for shape in step_shapes.shapes]
    specs = [
        embedding_spec.FeatureSpec(
            name=f"{index:06}",
            table_spec=table,
            input_shape=(count, 1),
            output_shape=(count, stack.width),
        )
        for index, count in enumerate(counts)
    ]
    embedding.prepare_feature_specs_for_training(specs, bank.devices, bank.cores_per_device)
    return specs


@functools.cache
def _lowered_update(stack: CoreStack) -> str:
    """The library would lower it without the arguments that it does not use, and then fail."""
    row = jax.ShapeDtypeStruct((1, aligned(stack.width)), np.float32)
    operands = [row] * (len(stack.columns) + 3)  # with the gradient, the rate and the step
    return jax.jit(stack.advance, keep_unused=True).lower(*operands).as_text()


def pack(
    bank: CoreBank, features: list[FeatureIds], limits: PartitionLimits
) -> tuple[list[Any], PartitionLimits]:
    """An input for each round, and the limits that it needs. It is of use within `limits` only."""
    if sum(max(len(ids.rows), math.prod(ids.shape)) for ids in features) >= _MOST_IDS:
        raise RecpodError("SparseCore takes under 2^26 ids from a device. Lower train.batch_size.")
    rounds = [features]
    if limits.rounds > 1:
        turns = [((ids.rows // bank.cores * 0x9E3779B1) >> 16) % limits.rounds for ids in features]
        rounds = [
            [_select(ids, turn == number) for ids, turn in zip(features, turns, strict=True)]
            for number in range(limits.rounds)
        ]
    packed = [_pack_round(bank, round_features, limits.buffer) for round_features in rounds]
    inputs, needs = zip(*packed, strict=True)
    most_ids, most_distinct, buffer = np.max(needs, 0).tolist()
    return list(inputs), PartitionLimits(most_ids, most_distinct, buffer, limits.rounds)


def _select(ids: FeatureIds, mask: np.ndarray) -> FeatureIds:
    return FeatureIds(ids.rows[mask], ids.vectors[mask], ids.shape)


def _pack_round(
    bank: CoreBank, features: list[FeatureIds], buffer: int
) -> tuple[Any, tuple[int, ...]]:
    counts = [padded_count(ids.shape, bank) for ids in features]
    cuts = [
        np.arange(bank.cores_per_device + 1) * (count // bank.cores_per_device) for count in counts
    ]
    by_core = [
        np.diff(ids.vectors.searchsorted(cut)) for ids, cut in zip(features, cuts, strict=True)
    ]
    needed = aligned(int(np.sum(by_core, 0).max()) + ALIGNMENT * bank.cores)
    room = max(needed, buffer)
    roomy = StepShapes(PartitionLimits(room, room, room), tuple(ids.shape for ids in features))
    inputs, stats = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
        [np.stack([ids.vectors, _positions_in_bags(ids.vectors)], 1) for ids in features],
        [ids.rows.astype(np.int32) for ids in features],
        [np.array([count, room]) for count in counts],
        feature_specs(bank, roomy),
        1,
        bank.devices,
        num_sc_per_device=bank.cores_per_device,
        allow_id_dropping=True,
        batch_number=1,  # at each hundredth it would warn of the room to spare
    )
    if any(stats.id_drop_counters.values()):
        raise RuntimeError("jax-tpu-embedding dropped ids, though it had room for all")
    most_ids = int(stats.max_ids_per_partition[TABLE].max())
    most_distinct = int(stats.max_unique_ids_per_partition[TABLE].max())
    return inputs, (most_ids, most_distinct, needed)


def _positions_in_bags(vectors: np.ndarray) -> np.ndarray:
    indices = np.arange(len(vectors))
    return indices - np.maximum.accumulate(indices * (np.diff(vectors, prepend=-1) > 0))
