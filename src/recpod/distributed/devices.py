"""A job's devices as a mesh, and arrays on it. One device is a mesh of size one."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from recpod.distributed.hosts import Hosts
from recpod.errors import RecpodError
from recpod.hardware.accelerators import Accelerator, detect, slice_of
from recpod.hardware.rules import choose
from recpod.hardware.settings import HardwareConfig

AXES = ACROSS, WITHIN = "across", "within"
"""The mesh: slices, or hosts of GPUs, and the devices of one, whose links are far faster."""
SPLIT, COPIED = PartitionSpec(AXES), PartitionSpec()
"""An array whose first axis runs over the devices, and one that each has whole."""
_NUMBERS_AT_ONCE = 1 << 23


class Devices:
    """In the order of their hosts' ranks. Every host must make the same calls in the same order."""

    def __init__(
        self,
        hosts: Hosts | None = None,
        devices: Sequence[Any] | None = None,
        hardware: HardwareConfig | None = None,
        imagined: Accelerator | None = None,
    ) -> None:
        """`imagined` devices are those of that accelerator, and can only be compiled for."""
        self.hosts = hosts = hosts or Hosts()
        devices = jax.devices() if devices is None else devices
        self.kind, self.platform = devices[0].device_kind, devices[0].platform
        self.accelerator, self._imagined = imagined or detect(devices, hosts.count), bool(imagined)
        ordered = sorted(devices, key=slice_of) if imagined else self._by_rank(devices)
        self.count, each = len(ordered), len(ordered) // hosts.count
        self.local = range(each * hosts.rank, each * (hosts.rank + 1))
        shape = choose(self.accelerator, hardware or HardwareConfig()).mesh
        self.mesh = Mesh(np.array(ordered).reshape(shape), AXES)
        self._own = [ordered[at] for at in self.local]
        self._split, self._copied = (NamedSharding(self.mesh, spec) for spec in (SPLIT, COPIED))
        self._copy = jax.jit(lambda array: array, out_shardings=self._copied)
        self._sum = self.each(lambda own: jax.lax.psum(own, AXES), (SPLIT,), COPIED)
        if hosts.count > 1:
            with _without_output():  # Gloo connects on first use, waits only 30 s, and says so
                self.gather(np.zeros(1))
                for axis in AXES if self.platform == "cpu" else ():
                    add = self.each(functools.partial(jax.lax.psum, axis_name=axis), SPLIT, SPLIT)
                    jax.block_until_ready(add(self.split([np.zeros(1, np.float32)] * each)))

    def _by_rank(self, devices: Sequence[Any]) -> list[Any]:
        each = sum(device.process_index == jax.process_index() for device in devices)
        facts = {"devices": f"{each} x {self.kind}"}
        self.hosts.agree("counting devices", facts, "Use hosts alike.")
        processes = self.hosts.gather("ordering devices", jax.process_index())
        ordered = sorted(devices, key=lambda device: processes.index(device.process_index))
        if len(list(itertools.groupby(ordered, slice_of))) != len(set(map(slice_of, ordered))):
            raise RecpodError("The hosts of a TPU slice are apart. List them slice by slice.")
        return ordered

    @functools.cached_property
    def memory(self) -> int | None:
        """The bytes that a device may use, if it says. A CPU does not."""
        if self._imagined:
            return self.accelerator.chip.memory or None
        own = (self._own[0].memory_stats() or {}).get("bytes_limit", 0)
        return min(self.hosts.gather("measuring memory", own)) or None

    def each(self, function: Callable[..., Any], takes: Any, gives: Any, **options: Any) -> Any:
        """`function`, compiled to run on every device's own part. Nothing is summed unasked."""
        return jax.jit(
            jax.shard_map(
                function, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False
            ),
            **options,
        )

    def split(self, parts: Sequence[Any]) -> Any:
        """One tree of `SPLIT` arrays, from a tree for each of this host's devices."""
        if self.count == 1:
            return jax.device_put(parts[0], self._split)

        def join(*arrays: jax.Array) -> jax.Array:
            shape = (self.count * len(arrays[0]), *arrays[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, self._split, arrays)

        placed = (jax.device_put(*pair) for pair in zip(parts, self._own, strict=True))
        return jax.tree.map(join, *placed)

    def split_shapes(self, part: Any) -> Any:
        """The shapes that `split` gives, from one device's tree."""

        def joined(array: Any) -> jax.ShapeDtypeStruct:
            shape = (self.count * len(array), *array.shape[1:])
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._split)

        return jax.tree.map(joined, part)

    def place(self, array: np.ndarray, spec: PartitionSpec) -> jax.Array:
        """An array that every host has whole."""
        sharding = NamedSharding(self.mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, lambda at: np.array(array[at]))

    def parts(self, array: jax.Array) -> list[np.ndarray]:
        """What this host's devices have of it."""
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        return [np.asarray(shards[device]) for device in self._own]

    def whole(self, array: jax.Array) -> np.ndarray:
        """A copy, on every host."""
        copied = array if array.is_fully_replicated else self._copy(array)
        return np.array(copied.addressable_data(0))

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Every host's array of this shape, stacked. They travel as bytes, so int64 stays exact."""
        if self.hosts.count == 1:
            return array[None]
        each = 1 << (array.nbytes // len(self.local)).bit_length()  # so that few shapes compile
        padded = np.zeros((len(self.local), each), np.uint8)
        padded.ravel()[: array.nbytes] = np.ascontiguousarray(array).ravel().view(np.uint8)
        found = self.whole(self.split(list(padded))).reshape(self.hosts.count, -1)
        return found[:, : array.nbytes].copy().view(array.dtype).reshape(len(found), *array.shape)

    def broadcast(self, arrays: dict[str, np.ndarray], rank: int) -> dict[str, np.ndarray]:
        """One host's arrays of 32-bit numbers, to the bit. The others give some of those shapes."""
        if self.hosts.count == 1:
            return arrays
        flat = np.concatenate([array.ravel().view(np.int32) for array in arrays.values()])
        for first in range(0, len(flat), _NUMBERS_AT_ONCE):
            part, mine = flat[first : first + _NUMBERS_AT_ONCE], self.hosts.rank == rank
            parts = [part * (mine and at == self.local.start) for at in self.local]
            part[:] = self.whole(self._sum(self.split(parts)))
        ends = np.cumsum([array.size for array in arrays.values()])
        found = zip(arrays.items(), np.split(flat, ends), strict=False)
        return {name: part.view(like.dtype).reshape(like.shape) for (name, like), part in found}

    def share_out(self, count: int, work: Callable[[np.ndarray], Sequence[Any]]) -> list[Any]:
        """Arrays with a row for each of `count` positions, which `work` makes for a host's share.

        Shares are of one size, so `work` may call collectives. What fills the last up is dropped.
        """
        each = -(-count // self.hosts.count)
        own = np.minimum(np.arange(each) + each * self.hosts.rank, count - 1)
        return [np.concatenate(self.gather(np.asarray(part)))[:count] for part in work(own)]


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    """The standard output may be for JSON alone."""
    sys.stdout.flush()
    kept, nothing = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nothing)
