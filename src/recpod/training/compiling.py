"""Whether a batch splits over the devices, and whether a compiled step fits in them."""

import re
from typing import Any

import jax

from recpod.errors import RecpodError, TooLargeError, quote
from recpod.hardware.rules import HardwareChoice


def check_batch(rows: int, targets_per_row: int, choice: HardwareChoice) -> None:
    """Refuse a batch that does not split evenly, because padding it wastes the devices' time."""
    parts, devices = choice.settings.micro_batches or 1, choice.accelerator.total
    if parts > rows:
        raise RecpodError(f"hardware.micro_batches must be at most the batch's {rows} rows.")
    unit = devices * parts
    if choice.settings.pad_batch or rows % unit == 0:
        return
    below = rows // unit * unit
    choices = " or ".join(str(size * targets_per_row) for size in (below, below + unit) if size)
    of_events = f" of {targets_per_row:,} events" if targets_per_row > 1 else ""
    in_parts = f" in {parts} micro-batches" if parts > 1 else ""
    raise RecpodError(
        f"The batch's {rows:,} rows{of_events} do not split over {devices:,} devices{in_parts}. "
        f"The nearest: train.batch_size={choices}. "
        "hardware.pad_batch=true keeps the batch, and fills the devices up."
    )


def compile_step(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """The compiler's refusals that a setting can put right become `RecpodError`s."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        text = str(error)
        if match := re.search(r"HLO temporaries \(([\d.]+)([MGT])\) exceeds available HBM", text):
            needed = float(match[1]) * 1024 ** (2 + "MGT".index(match[2]))
            raise TooLargeError(text, int(needed)) from None
        if "RESOURCE_EXHAUSTED" in text and "vmem" not in text.lower():
            raise TooLargeError(text) from None
        if "logical replica count" in text:
            raise RecpodError(
                "A round has more ids than a SparseCore's memory holds. Lower "
                "hardware.exchange_rows, as to 1024, or train.batch_size."
            ) from None
        if re.search("compile option|While setting option|FAILED_PRECONDITION", text):
            raise RecpodError(
                f"The compiler refuses an option: {quote(text.splitlines()[0], 400)}. See "
                "hardware.compiler_options and LIBTPU_INIT_ARGS."
            ) from None
        raise


def device_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that a program needs on one device, by the compiler's own count."""
    use: Any = compiled.memory_analysis()
    fresh = use.output_size_in_bytes - use.alias_size_in_bytes
    code = use.generated_code_size_in_bytes
    return int(use.argument_size_in_bytes + use.temp_size_in_bytes + fresh + code)
