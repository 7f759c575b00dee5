"""A device's ids in SparseCore's form, by jax-tpu-embedding, and the limits that they must keep.

A partition is the ids that one core asks of another. The compiler needs limits for it, beyond which
the library drops ids or ends the process. So the library is never given those limits here: it packs
with room to spare, and reports what it met.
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
"""In a device's batch. The library's sort has no key for more."""


class Limits(NamedTuple):
    ids: int = 0
    """In a partition, like the next."""
    distinct: int = 0
    buffer: int = 0
    """Places for a device's ids."""
    rounds: int = 1
    """A core's memory holds only so many distinct rows. Beyond that, rows are looked up in rounds,
    each row in one of them, so it is still updated once."""

    def to_hold(self, met: "Limits", most: int) -> "Limits":
        """Itself if it is enough. `most` is the distinct rows of a partition in a round."""
        if met.distinct > most:
            return Limits(rounds=math.ceil(self.rounds * 1.1 * met.distinct / most))
        ids, distinct, buffer = (
            own if own >= max(need, 1) else aligned(_HEADROOM * need + 2 * need**0.5 + 1)
            for own, need in zip(self[:3], met[:3], strict=True)
        )
        return Limits(ids, min(distinct, aligned(most)), buffer, self.rounds)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Form:
    """What the step is compiled for."""

    limits: Limits
    shapes: tuple[tuple[int, ...], ...]
    """Of each feature's vectors, without their width."""


class Bags(NamedTuple):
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
    return bank.each * aligned(math.prod(shape) / bank.each)


@functools.lru_cache(64)
def feature_specs(bank: CoreBank, form: Form) -> list[Any]:
    """The library sees one table: the bank."""
    stack = bank.stack
    assert isinstance(stack, CoreStack)
    slots = (jax.nn.initializers.zeros,) * (len(stack.columns) - 1)
    table = embedding_spec.TableSpec(
        name=TABLE,
        vocabulary_size=stack.rows * bank.devices,
        embedding_dim=stack.width,
        initializer=jax.nn.initializers.zeros,
        optimizer=_Optimizer(0.0, None, _lowered(stack), slots),
        combiner="sum",
        max_ids_per_partition=form.limits.ids,
        max_unique_ids_per_partition=form.limits.distinct,
        suggested_coo_buffer_size_per_device=form.limits.buffer * bank.each,
    )
    counts = [bank.devices * padded_count(shape, bank) for shape in form.shapes]
    specs = [
        embedding_spec.FeatureSpec(
            name=f"{at:06}", table_spec=table, input_shape=(n, 1), output_shape=(n, stack.width)
        )
        for at, n in enumerate(counts)
    ]
    embedding.prepare_feature_specs_for_training(specs, bank.devices, bank.each)
    return specs


@functools.cache
def _lowered(stack: CoreStack) -> str:
    """The library would lower it without the arguments that it does not use, and then fail."""
    row = jax.ShapeDtypeStruct((1, aligned(stack.width)), np.float32)
    return (
        jax.jit(stack.advance, keep_unused=True).lower(*[row] * (len(stack.columns) + 3)).as_text()
    )


def pack(bank: CoreBank, features: list[Bags], limits: Limits) -> tuple[list[Any], Limits]:
    """An input for each round, which is of use if the limits that were met are within `limits`."""
    if sum(max(len(bags.rows), math.prod(bags.shape)) for bags in features) >= _MOST_IDS:
        raise RecpodError("SparseCore takes under 2^26 ids from a device. Lower train.batch_size.")
    rounds = [features]
    if limits.rounds > 1:
        turns = [((b.rows // bank.cores * 0x9E3779B1) >> 16) % limits.rounds for b in features]
        rounds = [
            [_chosen(bags, own == turn) for bags, own in zip(features, turns, strict=True)]
            for turn in range(limits.rounds)
        ]
    inputs, met = zip(*(_pack_round(bank, own, limits.buffer) for own in rounds), strict=True)
    return list(inputs), Limits(*np.max(met, 0).tolist())._replace(rounds=limits.rounds)


def _chosen(bags: Bags, mask: np.ndarray) -> Bags:
    return Bags(bags.rows[mask], bags.vectors[mask], bags.shape)


def _pack_round(bank: CoreBank, features: list[Bags], buffer: int) -> tuple[Any, tuple[int, ...]]:
    counts = [padded_count(bags.shape, bank) for bags in features]
    cuts = [np.arange(bank.each + 1) * (count // bank.each) for count in counts]
    by_core = [np.diff(b.vectors.searchsorted(at)) for b, at in zip(features, cuts, strict=True)]
    needed = aligned(int(np.sum(by_core, 0).max()) + ALIGNMENT * bank.cores)
    room = max(needed, buffer)
    inputs, stats = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
        [np.stack([bags.vectors, _places_in_bags(bags.vectors)], 1) for bags in features],
        [bags.rows.astype(np.int32) for bags in features],
        [np.array([count, room]) for count in counts],
        feature_specs(bank, Form(Limits(room, room, room), tuple(b.shape for b in features))),
        1,
        bank.devices,
        num_sc_per_device=bank.each,
        allow_id_dropping=True,
        batch_number=1,  # at each hundredth it would warn of the room to spare
    )
    if any(stats.id_drop_counters.values()):
        raise RuntimeError("jax-tpu-embedding dropped ids, though it had room for all")
    met = stats.max_ids_per_partition[TABLE], stats.max_unique_ids_per_partition[TABLE]
    return inputs, (*(int(own.max()) for own in met), needed)


def _places_in_bags(vectors: np.ndarray) -> np.ndarray:
    places = np.arange(len(vectors))
    return places - np.maximum.accumulate(places * (np.diff(vectors, prepend=-1) > 0))
