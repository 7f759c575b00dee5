"""Accelerators by name, as their makers publish them. It loads without JAX."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from recpod.errors import RecpodError, nearest, quote, suggest

if TYPE_CHECKING:
    import jax

MOST_SLICES = 64


class Peaks(NamedTuple):
    """One device's peak rates a second: operations, and bytes from memory and over its links."""

    flops: float  # bfloat16, dense
    memory: float
    within_slice: float
    across_slices: float


@dataclass(frozen=True)
class Chip:
    """The facts are those of one JAX device, which on TPU7x is half a chip."""

    name: str
    platform: str
    kind: str
    """JAX's `device_kind`. On a GPU, what it starts with."""
    memory: int = 0
    """The bytes that a program may use."""
    peaks: Peaks | None = None
    sizes: Mapping[int, str] = field(default_factory=dict)
    """The numbers that its name can end in, each with libtpu's topology."""
    cores: int = 1
    """How much one device adds to the number in the name."""
    sparse_cores: int = 0
    cuda: tuple[int, int, int] = (0, 0, 0)
    """Ten times the compute capability, the multiprocessors, and KiB of shared memory in each."""


def _tpu(
    name: str,
    kind: str,
    gib: float,
    peaks: Peaks,
    sizes: Mapping[int, str],
    cores: int,
    sparse_cores: int,
) -> Chip:
    """`gib` is the memory that the compiler says is available."""
    return Chip(name, "tpu", kind, int(gib * 2**30), peaks, sizes, cores, sparse_cores)


def _gpu(name: str, gb: float, peaks: Peaks, cuda: tuple[int, int, int]) -> Chip:
    """JAX takes three quarters of a card, unless XLA_PYTHON_CLIENT_MEM_FRACTION says more."""
    sizes = dict.fromkeys((1, 2, 4, 8), "")
    return Chip(name, "gpu", f"NVIDIA {name.upper()}", int(0.75e9 * gb), peaks, sizes, cuda=cuda)


def _sizes(topologies: str, cores: int) -> dict[int, str]:
    return {cores * math.prod(map(int, shape.split("x"))): shape for shape in topologies.split()}


_FLAT = _sizes("1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16", 1)
_CUBES = _sizes("2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16", 2)
_ALL = (
    Chip("cpu", "cpu", "cpu", sizes=dict.fromkeys(range(1, 65), "")),
    _tpu("v5e", "TPU v5 lite", 15.74, Peaks(197e12, 859e9, 200e9, 3.1e9), _FLAT, 1, 0),
    _tpu("v5p", "TPU v5", 95.73, Peaks(459e12, 2765e9, 600e9, 6.25e9), _CUBES, 2, 4),
    _tpu("v6e", "TPU v6 lite", 31.24, Peaks(918e12, 1638e9, 400e9, 12.5e9), _FLAT, 1, 2),
    _tpu("tpu7x", "TPU7x", 94.74, Peaks(1154e12, 3690e9, 300e9, 6.25e9), _CUBES, 1, 2),
    _gpu("l4", 23.6, Peaks(121e12, 300e9, 32e9, 12.5e9), (89, 58, 100)),
    _gpu("a100", 85, Peaks(312e12, 2039e9, 300e9, 25e9), (80, 108, 164)),
    _gpu("h100", 85, Peaks(989e12, 3350e9, 450e9, 50e9), (90, 132, 228)),
    _gpu("h200", 150, Peaks(989e12, 4800e9, 450e9, 50e9), (90, 132, 228)),
    _gpu("b200", 191, Peaks(2250e12, 8000e9, 900e9, 50e9), (100, 148, 228)),
)
CHIPS = {chip.name: chip for chip in _ALL}
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}


class Accelerator(NamedTuple):
    """`slices` slices of `devices` devices each. For GPUs, a slice is a host."""

    chip: Chip
    devices: int
    slices: int = 1

    @property
    def name(self) -> str:
        size = self.devices * self.chip.cores
        return "cpu" if (self.chip.name, size) == ("cpu", 1) else f"{self.chip.name}-{size}"

    @property
    def selector(self) -> str:
        """What a rule is matched against, such as `v6e-256x4`."""
        return f"{self.chip.name}-{self.devices * self.chip.cores}x{self.slices}"

    @property
    def total(self) -> int:
        return self.devices * self.slices

    def __str__(self) -> str:
        unit = "hosts" if self.chip.platform == "gpu" else "slices"
        return f"{self.slices} {unit} of {self.name}" if self.slices > 1 else self.name

    def larger(self) -> list["Accelerator"]:
        """The larger ones of the same chip, smallest first: larger slices, then more slices."""
        if self.chip.platform == "cpu":
            return []
        sizes = [size // self.chip.cores for size in self.chip.sizes]
        counts = [2**power for power in range(MOST_SLICES.bit_length())]
        options = [self._replace(devices=size) for size in sizes]
        options += [Accelerator(self.chip, sizes[-1], n) for n in counts if n > self.slices]
        return [option for option in options if option.total > self.total]


def find_accelerator(name: str, slices: int = 1) -> Accelerator:
    """By a name such as `v6e-16`. A TPU's size may also be its topology, as in `v6e-4x4`."""
    family, dash, size = name.strip().lower().removeprefix("tpu-").partition("-")
    chip = CHIPS.get(_ALIASES.get(family, family))
    if chip is None:
        known = [f"{chip_name}{dash}{size}" for chip_name in CHIPS]
        raise RecpodError(
            f"Unknown accelerator {quote(name)}. {suggest(name, known)} "
            f"A name is one of {', '.join(CHIPS)}, a dash and a size, as in v6e-256 or h100-8."
        )
    is_cpu = chip.platform == "cpu"
    most_slices = 1 if is_cpu else MOST_SLICES
    if not (isinstance(slices, int) and 1 <= slices <= most_slices):
        allowed = "1 for cpu" if is_cpu else f"from 1 to {MOST_SLICES}"
        raise RecpodError(f"--slices must be {allowed}, not {quote(slices)}.")
    number = _parse_size(chip, size) if dash else 1
    if number not in chip.sizes:
        choices = [f"{chip.name}-{near}" for near in nearest(number, chip.sizes)]
        largest = max(chip.sizes)
        if number > largest and not is_cpu:
            choices = [f"{choices[0]} with --slices {math.ceil(number / largest)}"]
        raise RecpodError(f"There is no {quote(name)}. The nearest: {' or '.join(choices)}.")
    return Accelerator(chip, number // chip.cores, slices)


def _parse_size(chip: Chip, size: str) -> int:
    """0 if `size` is neither a number nor one of the chip's topologies."""
    if re.fullmatch("[0-9]{1,9}", size):
        return int(size)
    by_topology = {topology: number for number, topology in chip.sizes.items() if topology}
    return by_topology.get(size, 0)


def detect(devices: Sequence["jax.Device"], hosts: int) -> Accelerator:
    """The accelerator that JAX's devices make up. An unlisted chip is named by its platform."""
    platform, kind = devices[0].platform, devices[0].device_kind
    ending = r"\b.*" if platform == "gpu" else ""
    listed = [chip for chip in _ALL if re.fullmatch(re.escape(chip.kind) + ending, kind)]
    chip = listed[0] if listed else Chip(platform, platform, kind)
    slices = hosts if platform == "gpu" else len(set(map(slice_of, devices)))
    return Accelerator(chip, len(devices) // slices, slices)


def slice_of(device: "jax.Device") -> int:
    if device.platform != "tpu":
        return 0
    return getattr(device, "slice_index", None) or 0
