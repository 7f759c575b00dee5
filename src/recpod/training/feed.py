"""Splitting a global batch among the devices, and packing several steps' batches together.

A host makes only its own devices' rows.
"""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from recpod.schema import AnyArray, Feature

Rows = dict[str, np.ndarray]


class LossInputs(Protocol):
    """What a loss needs beside its vectors: a named tuple of arrays over a batch's rows."""

    @property
    def weights(self) -> AnyArray:
        """1 for a target, and 0 for padding."""

    def _replace(self, *, weights: AnyArray) -> Self: ...


Inputs = TypeVar("Inputs", bound=LossInputs)
_Inputs_co = TypeVar("_Inputs_co", bound=LossInputs, covariant=True)
Batch = TypeVar("Batch")


class Batches(Protocol[_Inputs_co]):
    """Global batches of `rows` rows, each a function of the data, the seed and the step only."""

    rows: int
    steps_per_epoch: int

    def batch(self, step: int, share: range | None = None) -> tuple[Rows, _Inputs_co]:
        """Each feature's table rows, and the loss's inputs, for a `share` of the batch's rows."""


def split_batch(
    batches: Batches[Inputs], features: Sequence[Feature], step: int, devices: range, rows_each: int
) -> list[tuple[Rows, Inputs]]:
    """The `rows_each` rows of a step's batch that go to each of these devices.

    Past the batch's end come copies of its last row, with weight 0. So the batch is the same on any
    number of devices, and touches the same table rows.
    """
    last = batches.rows - 1
    share = range(min(devices.start * rows_each, last), min(devices.stop * rows_each, batches.rows))
    rows, inputs = batches.batch(step, share)
    shared = {feature.name for feature in features if feature.shared}
    by_device = []
    for device in devices:
        wanted = np.arange(device * rows_each, (device + 1) * rows_each)
        indices = np.minimum(wanted, last) - share.start
        # A slice needs no copy.
        select = itemgetter(slice(indices[0], indices[-1] + 1) if wanted[-1] <= last else indices)
        device_rows = {name: x if name in shared else select(x) for name, x in rows.items()}
        device_inputs = jax.tree.map(select, inputs)
        weights = device_inputs.weights
        is_real = (wanted <= last).reshape(-1, *[1] * (weights.ndim - 1))
        by_device.append((device_rows, device_inputs._replace(weights=weights * is_real)))
    return by_device


class PackedBatches(NamedTuple):
    """One device's batches for the steps of one call."""

    buffers: dict[str, AnyArray]  # by type: `[steps, numbers]`
    count: AnyArray  # [1]: how many of the steps have a batch


class BatchPacker(Generic[Batch]):
    """Lays a batch's arrays end to end, in one buffer for each type.

    Sending an array to a GPU takes about as long as a small model's step, whatever its size.
    """

    def __init__(self, example: Batch) -> None:
        arrays, self._structure = jax.tree.flatten(example)
        self._sizes: Counter[str] = Counter()
        self._places = []
        for array in arrays:
            kind = jax.dtypes.canonicalize_dtype(array.dtype).name
            start = self._sizes[kind]
            self._places.append((kind, slice(start, start + array.size), array.shape))
            self._sizes[kind] += array.size
        self.batch_bytes = sum(np.dtype(kind).itemsize * n for kind, n in self._sizes.items())

    def empty(self, steps: int, count: int) -> PackedBatches:
        buffers = {kind: np.empty((steps, size), kind) for kind, size in self._sizes.items()}
        return PackedBatches(buffers, np.array([count], np.int32))

    def write(self, packed: PackedBatches, index: int, batch: Batch) -> None:
        for (kind, span, shape), array in zip(self._places, jax.tree.leaves(batch), strict=True):
            np.copyto(np.asarray(packed.buffers[kind])[index, span].reshape(shape), array)

    def read(self, packed: PackedBatches, index: jax.Array) -> Batch:
        """Inside a compiled function."""
        rows = {kind: buffer[index] for kind, buffer in packed.buffers.items()}
        arrays = [rows[kind][span].reshape(shape) for kind, span, shape in self._places]
        return jax.tree.unflatten(self._structure, arrays)
