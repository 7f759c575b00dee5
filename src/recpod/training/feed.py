"""Getting batches to the devices: split among them, packed for several steps, and sent ahead.

A host makes only its own devices' rows.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from operator import itemgetter
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from recpod.distributed.devices import Devices
from recpod.hardware.cores import usable_cores
from recpod.hardware.settings import HardwareConfig
from recpod.schema import AnyArray, Feature

Rows = dict[str, np.ndarray]

_CALL_BYTES = 1 << 25
"""The most input that one call of several steps takes on a device."""
_INPUT_THREADS = 8
"""With more than this, they mostly wait for Python's lock."""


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


class DeviceBatch(NamedTuple):
    """A global batch on the devices, ready for `Stepper.step`."""

    prepared: object  # only the embedding back end can read it
    inputs: LossInputs


class PackedBatches(NamedTuple):
    """One device's batches for the steps of one call."""

    buffers: dict[str, AnyArray]  # by type: `[steps, numbers]`
    count: AnyArray  # [1]: how many of the steps have a batch


CallInput = DeviceBatch | PackedBatches
"""What one call of the compiled program takes: one step's batch, or those of several."""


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


class Feeder:
    """Makes the input of each call of the compiled step, and sends it to the devices."""

    def __init__(
        self,
        make_batches: Callable[[int, range], list[DeviceBatch]],
        devices: Devices,
        hardware: HardwareConfig,
    ) -> None:
        """`make_batches` takes a step and some devices. Its arrays must keep their shapes."""
        self._make_batches, self._devices, self._hardware = make_batches, devices, hardware

    @functools.cached_property
    def steps_per_call(self) -> int:
        """The other back ends do work on the host between two steps."""
        most = self._hardware.steps_per_call or 1
        if most == 1 or self._hardware.embedding != "sharded":
            return 1
        return max(min(most, _CALL_BYTES // self.packer.batch_bytes), 1)

    @property
    def threads(self) -> int:
        """A CPU needs its cores for the step, and the other back ends prepare batches in order."""
        if self._devices.platform == "cpu" or self._hardware.embedding != "sharded":
            return 1
        return max(min(usable_cores() - 1, _INPUT_THREADS), 1)

    @functools.cached_property
    def packer(self) -> BatchPacker[DeviceBatch]:
        return BatchPacker(self._make_batches(0, range(1))[0])

    def shapes(self) -> CallInput:
        """Those of the first call's input."""
        if self.steps_per_call > 1:
            return self._devices.split_shapes(self.packer.empty(self.steps_per_call, 0))
        return self._devices.split_shapes(self._make_batches(0, range(1))[0])

    def feed(self, steps: range, pool: Executor) -> Future[CallInput]:
        """Start to make and send the batches of a call's steps. The pool must work in order."""
        devices = self._devices
        if self.steps_per_call == 1:
            return pool.submit(lambda: devices.split(self._make_batches(steps[0], devices.local)))
        packs = [self.packer.empty(self.steps_per_call, len(steps)) for _ in devices.local]

        def make(step: int) -> None:
            for pack, batch in zip(packs, self._make_batches(step, devices.local), strict=True):
                self.packer.write(pack, step - steps.start, batch)

        def send(made: list[Future[None]]) -> CallInput:
            for batch in made:
                batch.result()
            return devices.split(packs)

        return pool.submit(send, [pool.submit(make, step) for step in steps])
