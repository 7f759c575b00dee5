"""Compiler options, each with its reason and the versions of libtpu that it was compiled with.

The list is short on purpose: libtpu ends the process on a flag that it does not know, and sets that
were tuned for language models do not always compile. It loads without JAX.
"""

import os
import re
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import NamedTuple

from recpod.config import parse_scalar
from recpod.errors import RecpodError, quote

Version = tuple[int, ...]
OptionValue = bool | int | float | str
_LIBTPU = ((0, 0, 42), (0, 0, 53))
"""The versions of libtpu that come with JAX 0.10.2 and 0.12.1."""
_FLAGS = "LIBTPU_INIT_ARGS"


class Option(NamedTuple):
    name: str
    value: bool | int
    reason: str
    libtpu: tuple[Version, Version] | None = _LIBTPU
    """The first and the last version that get it. None for a GPU's option."""

    @property
    def is_start_flag(self) -> bool:
        """Whether libtpu reads it as it starts, so that it cannot be set for one program."""
        return self.name.startswith("megascale_")

    @property
    def is_supported(self) -> bool:
        if self.libtpu is None:
            return True
        first, last = self.libtpu
        installed = libtpu_version()
        return installed is not None and first <= installed <= last


ACROSS_SLICES = (
    Option(
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        True,
        "lets the gradients' sum between slices overlap with computing",
    ),
    Option(
        "xla_tpu_data_parallel_opt_different_sized_ops",
        True,
        "does so for operations of unlike sizes too",
    ),
    Option(
        "megascale_grpc_enable_xor_tracer",
        False,
        "the tracer leaks host memory in traffic between slices",
    ),
)
SEVERAL_GPUS = (
    Option(
        "xla_gpu_enable_latency_hiding_scheduler",
        True,
        "lets the collectives overlap with computing",
        libtpu=None,
    ),
)


def libtpu_version() -> Version | None:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("libtpu"))[:3]))
    except metadata.PackageNotFoundError:
        return None


def set_start_flags() -> None:
    """Put the flags that libtpu reads as it starts into the environment.

    The number of slices is not known yet, so a single slice gets them too. A flag that the user set
    stays. Once JAX has started it is too late, and `describe` says so.
    """
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        return
    for option in ACROSS_SLICES:
        if option.is_start_flag and option.is_supported and _start_value(option.name) is None:
            flag = f"--{option.name}={_text(option.value)}"
            os.environ[_FLAGS] = f"{os.environ.get(_FLAGS, '')} {flag}".strip()


def program_options(options: Iterable[Option], asked: Iterable[str]) -> dict[str, OptionValue]:
    """A rule's options, overridden by `hardware.compiler_options`, as `jax.jit` takes them."""
    chosen: dict[str, OptionValue] = {
        option.name: option.value
        for option in options
        if option.is_supported and not option.is_start_flag
    }
    for entry in asked:
        name, _, value = map(str.strip, entry.removeprefix("--").partition("="))
        if not (name and value):
            raise RecpodError(
                f"hardware.compiler_options takes NAME=VALUE, or NAME=default, not {quote(entry)}."
            )
        if name.startswith("megascale_"):
            raise RecpodError(f"libtpu reads {name} as it starts: set {_FLAGS}=--{name}={value}.")
        chosen[name] = parse_scalar(value)
    return {name: value for name, value in chosen.items() if value != "default"}


def describe(options: Iterable[Option], chosen: dict[str, OptionValue]) -> list[str]:
    """A line for each option in force, with its reason, and for each that the rule left out."""
    values = {name: _text(value) for name, value in chosen.items()}
    lines = {name: f"{name}={value}" for name, value in values.items()}
    for option in options:
        name = option.name
        value = _start_value(name) if option.is_start_flag else values.get(name)
        if value == _text(option.value):
            lines[name] = f"{name}={value}: {option.reason}"
        elif value is not None:
            lines[name] = f"{name}={value}"
        elif option.libtpu and not option.is_supported:
            first, last = (".".join(map(str, version)) for version in option.libtpu)
            lines[name] = f"{name} is left out: it is for libtpu {first} to {last}"
        elif option.is_start_flag:
            lines[name] = f"{name} is left out: call recpod.join() before anything uses JAX"
    return list(lines.values())


def _start_value(name: str) -> str | None:
    """The flag's last value in the environment. `--NAME` means true, and `--noNAME` false."""
    matches = re.findall(rf"--(no)?{name}\b(?:=(\S+))?", os.environ.get(_FLAGS, ""))
    if not matches:
        return None
    negation, value = matches[-1]
    return value or _text(not negation)


def _text(value: OptionValue) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
