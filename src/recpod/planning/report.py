"""A plan: the real step, compiled, and what the compiler says of it."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import jax

from recpod.distributed.devices import Devices, PyTree
from recpod.embedding.banks.base import stack_tables
from recpod.embedding.choice import find_backend
from recpod.errors import RecpodError, TooLargeError
from recpod.hardware import compiler
from recpod.hardware.accelerators import Accelerator
from recpod.hardware.jaxprs import activation_names, product_flops
from recpod.hardware.rules import choose
from recpod.hardware.virtual_devices import check_compiler, virtual_devices
from recpod.messages import size_text
from recpod.planning import hlo
from recpod.planning.launch import PlanRequest
from recpod.planning.workload import Workload, make_workload
from recpod.training.compiling import check_batch, device_bytes
from recpod.training.step import Stepper
from recpod.workflows.train import hardware_settings

_TRIES = 3
"""How many larger accelerators are compiled for, in search of one that fits."""
_SMALL_TABLE = 1 << 26
"""Below this many bytes on a device, the compiler may rightly copy a table to faster memory."""


class _TableBytes(NamedTuple):
    """The least that the tables take on one device."""

    weights: int
    with_state: int


def reports(request: PlanRequest, accelerator: Accelerator) -> Iterator[dict[str, Any]]:
    """The plan. If it does not fit, it is yielded again once an accelerator that does is known."""
    compiler.set_start_flags()
    workload = make_workload(request)
    report = _plan(workload, accelerator)
    if report["fits"]:
        yield report
        return
    report["remedies"] = _state_remedies(workload, accelerator, report["memory"]["available"])
    yield report
    if larger := _plan_on_larger(workload, accelerator, report):
        remedy = f"{larger['name']} fits, with {size_text(larger['memory']['needed'])} on a device."
        fitting = {name: larger[name] for name in ("accelerator", "slices")}
        yield report | {"would_fit": fitting, "remedies": [remedy, *report["remedies"]]}


def _plan(workload: Workload, accelerator: Accelerator) -> dict[str, Any]:
    objective, train = workload.objective, workload.train
    hardware = hardware_settings(workload.sections)
    rows = objective.batches.rows
    choice = choose(accelerator, hardware)
    # A mistake in the settings is named before a missing compiler.
    check_batch(rows, objective.targets_per_row, choice)
    find_backend(choice.settings, accelerator, train.table_optimizer or "sgd")
    available = int(1e9 * (hardware.device_gb or 0)) or accelerator.chip.memory or None
    report: dict[str, Any] = {
        "name": str(accelerator),
        "accelerator": accelerator.name,
        "slices": accelerator.slices,
        "devices": accelerator.total,
        "model": workload.model,
        "batch": {"rows": rows, "targets": rows * objective.targets_per_row},
        "rule": choice.rule.pattern,
        "hardware": asdict(choice.settings)
        | {"mesh": list(choice.mesh), "compiler_options": choice.options, "placement": None},
        "compiled": False,
        "fits": False,
        "notes": choice.describe(),
        "would_fit": None,
        "remedies": [],
    }
    weights, state = _table_bytes(workload, accelerator)
    memory = {"available": available, "tables": weights, "optimizer": state - weights}
    try:
        if available and state > available:
            raise TooLargeError("The tables and their optimizer state are too large alone.", state)
        check_compiler(accelerator)
        devices = Devices(None, virtual_devices(accelerator), hardware, accelerator)
        stepper = Stepper(objective, train, hardware, workload.starts, devices)
        stepper.fit_memory()
    except TooLargeError as error:
        over = error.needed and available and error.needed - available
        report["notes"].append(str(error))
        return report | {"memory": memory | {"needed": error.needed, "over": over}}
    report["hardware"]["micro_batches"] = stepper.micro_batches
    return report | {"compiled": True, "fits": True, **_facts(stepper)}


def _facts(stepper: Stepper) -> dict[str, Any]:
    """What the compiler says of a step that fits."""
    compiled = stepper.compiled()
    jaxpr = stepper.traced().jaxpr.jaxpr
    analysis = compiled.memory_analysis()
    text = compiled.as_text()
    assert analysis is not None and text is not None
    needed = device_bytes(compiled)
    tables = stepper.backend.shapes()
    dense = stepper.layout.placed_shapes()
    weights = _bytes([bank["weights"] for bank in tables.values()])
    memory = {
        "tables": weights,
        "optimizer": _bytes([tables, dense]) - weights - _bytes(dense["dense"]),
        "dense": _bytes(dense["dense"]),
        "activations": analysis.temp_size_in_bytes,
    }
    memory |= {"other": needed - sum(memory.values()), "needed": needed, "over": 0}
    memory |= {"available": stepper.memory, "offloaded": analysis.host_temp_size_in_bytes}
    large = [array for array in jax.tree.leaves(tables) if _bytes(array) > _SMALL_TABLE]
    return {
        "notes": stepper.describe(),
        "memory": memory,
        "collectives": hlo.collectives(text),
        "table_copies": hlo.whole_copies(text, large, stepper.devices.count),
        "activations": activation_names(jaxpr),
        "estimate": _estimate(stepper, product_flops(jaxpr), _bytes(dense)),
    }


def _estimate(stepper: Stepper, flops: int, dense_state: int) -> dict[str, Any] | None:
    """Each resource's time at its published peak, as if all overlapped perfectly."""
    chip, devices, slices = stepper.devices.accelerator
    if not chip.peaks:
        return None
    gradients = sum(x.size * 4 for x in jax.tree.leaves(stepper.layout.shapes["dense"]))
    rows = stepper.backend.bytes_per_step
    within = (2 * gradients + rows) * (1 - 1 / devices)
    across = (2 * gradients / devices + rows) * (1 - 1 / slices)
    seconds = {
        "compute": flops / chip.peaks.flops,
        "memory": 2 * (dense_state + rows) / chip.peaks.memory,
        "links within a slice": within / chip.peaks.within_slice,
        "links between slices": across / chip.peaks.across_slices,
    }
    limit = max(seconds, key=lambda resource: seconds[resource])
    return {"step_seconds_at_least": seconds[limit], "limit": limit, "seconds": seconds}


def _plan_on_larger(
    workload: Workload, accelerator: Accelerator, report: dict[str, Any]
) -> dict[str, Any] | None:
    """The plan for the smallest accelerator that fits. It may add remedies to `report`."""
    hardware = dict(workload.sections["hardware"])
    hardware.pop("mesh", None)
    workload = workload._replace(sections=workload.sections | {"hardware": hardware})
    candidates = [
        candidate
        for candidate in accelerator.larger()
        if _table_bytes(workload, candidate).with_state < report["memory"]["available"]
    ]
    for candidate in candidates[:_TRIES]:
        try:
            plan = _plan(workload, candidate)
        except RecpodError as error:
            report["remedies"].insert(0, f"{candidate} holds the tables. {error}")
            break
        if plan["fits"]:
            return plan
    if not candidates or len(candidates) > _TRIES:
        report["remedies"].append("Shrink train.batch_size or the model, or take a larger chip.")
    return None


def _state_remedies(workload: Workload, accelerator: Accelerator, available: int) -> list[str]:
    """The settings that would shrink the tables' state on a device."""
    before = _table_bytes(workload, accelerator).with_state
    remedies = []
    changes: dict[str, Any] = {"average": 0, "table_optimizer": "rowwise_adagrad"}
    for name, value in changes.items():
        lean = workload._replace(train=replace(workload.train, **{name: value}))
        after = _table_bytes(lean, accelerator).with_state
        if after < before:
            caveat = ", which is still too much" if after > available else ""
            remedies.append(
                f"train.{name}={value} brings the tables' state from {size_text(before)} to "
                f"{size_text(after)} on a device{caveat}."
            )
    if before > available and accelerator.slices == 1:
        remedies.append(
            f"On one host, hardware.embedding=host keeps the tables' state, "
            f"{size_text(before * accelerator.total)}, in its memory."
        )
    return remedies


def _table_bytes(workload: Workload, accelerator: Accelerator) -> _TableBytes:
    if hardware_settings(workload.sections).tables_on_host:
        return _TableBytes(0, 0)
    tables, train = workload.objective.tables, workload.train
    stacked = stack_tables(tables, train.table_optimizer or "sgd", train.average or 0, {})
    state = sum(
        table.rows * stack.row_bytes for group, stack in stacked.values() for table in group
    )
    weights = sum(4 * table.rows * table.width for table in tables)
    return _TableBytes(weights // accelerator.total, state // accelerator.total)


def _bytes(shapes: PyTree) -> int:
    """What these arrays take on one device."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(shapes)
    )
