"""How each accelerator trains, unless a `hardware.` setting says otherwise."""

import re
from dataclasses import asdict, replace
from typing import NamedTuple

from recpod.config import with_defaults
from recpod.errors import RecpodError, nearest
from recpod.hardware import compiler
from recpod.hardware.accelerators import Accelerator
from recpod.hardware.compiler import ACROSS_SLICES, SEVERAL_GPUS, Option
from recpod.hardware.remat import Remat
from recpod.hardware.settings import HardwareConfig


class Rule(NamedTuple):
    pattern: str
    """Matched against all of `Accelerator.selector`."""
    settings: HardwareConfig
    options: tuple[Option, ...] = ()


_CPU = HardwareConfig(precision="float32", attention="kernel", embedding="sharded", pad_batch=True)
# Models name the results of their matrix products. Computing the rest again costs almost nothing.
_FAST = replace(_CPU, precision="bfloat16", remat_save=".*", pad_batch=False)
# A GPU finishes a small model's step sooner than Python can start the next.
_GPU = replace(_FAST, steps_per_call=16)
_KNOWN_TPU = "(v5e|v5p|v6e|tpu7x)"
_KNOWN_GPU = "(l4|a100|h100|h200|b200)"

RULES = (
    Rule("cpu-.*", _CPU),
    Rule(rf"{_KNOWN_TPU}-\d+x1", _FAST),
    Rule(f"{_KNOWN_TPU}-.*", _FAST, ACROSS_SLICES),
    Rule("tpu-.*", replace(_FAST, attention="blockwise")),
    Rule(f"{_KNOWN_GPU}-1x1", _GPU),
    Rule(f"{_KNOWN_GPU}-.*", _FAST, SEVERAL_GPUS),
    # Older cards have no bfloat16, and Pallas refuses a card that it does not list.
    Rule(".*", replace(_FAST, precision="float32", attention="blockwise")),
)
"""The first rule that matches is taken. By default the mesh has a row for each slice, and a step is
cut into as few micro-batches as fit."""


class HardwareChoice(NamedTuple):
    accelerator: Accelerator
    rule: Rule
    settings: HardwareConfig
    """The user's settings, with the rule's for those left unset."""
    mesh: tuple[int, int]
    remat: Remat | None
    options: dict[str, compiler.OptionValue]

    def describe(self) -> list[str]:
        settings = self.settings
        across, within = self.mesh
        facts = [
            f"mesh {across} x {within}",
            f"{settings.precision} compute with float32 state",
            f"{settings.attention} attention",
            f"{settings.embedding} tables",
            f"remat {self.remat or 'off'}",
        ]
        return [
            f"Hardware: {self.accelerator}, by the rule {self.rule.pattern}",
            "  " + "; ".join(facts),
            *(f"  {line}" for line in compiler.describe(self.rule.options, self.options)),
        ]


def choose(accelerator: Accelerator, asked: HardwareConfig) -> HardwareChoice:
    rule = next(rule for rule in RULES if re.fullmatch(rule.pattern, accelerator.selector))
    settings = with_defaults(asked, **asdict(rule.settings))
    save = settings.remat_save or None
    offload = settings.remat_offload or None
    recompute = settings.remat_recompute or None
    remat = Remat(save, offload, recompute) if save or offload or recompute else None
    options = compiler.program_options(rule.options, settings.compiler_options)
    mesh = _mesh(accelerator, settings.mesh)
    return HardwareChoice(accelerator, rule, settings, mesh, remat, options)


def _mesh(accelerator: Accelerator, asked: tuple[int, ...] | None) -> tuple[int, int]:
    """The mesh's shape. Each of its rows must lie within one slice."""
    count, devices = accelerator.total, accelerator.devices
    if not asked:
        return accelerator.slices, devices
    valid = [within for within in range(1, devices + 1) if devices % within == 0]
    for within in valid:
        if asked in ((count // within, within), (-1, within), (count // within, -1)):
            return count // within, within
    wanted = asked[-1] if asked[-1] > 0 else count / max(asked[0], 1)
    choices = " or ".join(f"{count // within},{within}" for within in nearest(wanted, valid))
    raise RecpodError(
        f"hardware.mesh={','.join(map(str, asked))} does not divide {accelerator}. It is two "
        f"numbers, across and within, whose product is {count}, and of which the second divides "
        f"{devices}. One may be -1. The nearest: {choices}."
    )
