"""`recpod plan` and `recpod doctor`, and how their results read."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from recpod import api
from recpod.cli import options, output
from recpod.config import parse_assignments
from recpod.messages import size_text

_MEMORY = {
    "tables": "tables",
    "optimizer": "optimizer state",
    "dense": "dense weights",
    "activations": "activations",
    "other": "batch, code and padding",
    "needed": "in all",
    "available": "available",
    "offloaded": "offloaded to the host",
}


def plan(
    context: typer.Context,
    accelerator: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The accelerator to plan for, such as v6e-256, tpu7x-64, h100-8 or cpu.",
        ),
    ],
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA...]",
            help="The data to plan for. Without it, the plan uses the preset's own data.",
        ),
    ] = None,
    slices: Annotated[
        int, Option(metavar="N", help="The number of TPU slices, or of hosts with GPUs.")
    ] = 1,
    model: options.Model = None,
    preset: options.Preset = None,
    user_col: options.User = None,
    item_col: options.Item = None,
    session_col: options.Session = None,
    time_col: options.Time = None,
    label_col: options.Label = None,
    weight_col: options.Weight = None,
    categorical_cols: options.Categorical = None,
    numeric_cols: options.Numeric = None,
    multi_hot_cols: options.MultiHot = None,
    ignore_cols: options.Ignore = None,
    config: options.Config = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Check whether training fits an accelerator.

    It compiles the training step for that accelerator, which this machine need not have.
    """
    report = api.plan(
        data or None,
        accelerator=accelerator,
        slices=slices,
        model=model,
        preset=preset,
        config=config,
        settings=parse_assignments(settings),
        **options.columns(context),
    )
    output.show(report, _plan_lines, as_json)


def doctor(as_json: options.Json = False) -> None:
    """Check that this machine is ready to train.

    It checks versions, devices and permissions, and compares each kernel with its plain
    implementation.
    """
    result = api.doctor()
    output.show(result, _doctor_lines, as_json)
    raise typer.Exit(0 if result["passed"] else 1)


def _plan_lines(report: dict[str, Any]) -> list[str]:
    memory = report["memory"]
    name = f"{report['model']} on {report['name']}"
    sizes = [
        [f"  {text}", size_text(memory[key])] for key, text in _MEMORY.items() if memory.get(key)
    ]
    lines = [*report["notes"], "", "Memory on each device:", *output.aligned(sizes), ""]
    if not report["fits"]:
        over = f", by at least {size_text(memory['over'])} on a device" if memory["over"] else ""
        remedies = [f"  {remedy}" for remedy in report["remedies"]]
        return [*lines, f"{name} DOES NOT FIT{over}.", *remedies]
    collectives = [
        f"{totals['count']} {kind} ({size_text(totals['bytes'])})"
        for kind, totals in report["collectives"].items()
    ]
    lines.append(f"Collectives: {', '.join(collectives) or 'none'}.")
    if copies := report["table_copies"]:
        lines.append(f"The step copies a whole table, in {', '.join(copies[:5])}.")
    if estimate := report["estimate"]:
        lines.append(
            f"Estimate from published peak rates: a step takes at least "
            f"{1000 * estimate['step_seconds_at_least']:.3g} ms, limited by {estimate['limit']}. "
            "A real one takes longer."
        )
    verdict = "fits" if memory["available"] else "has no limit on memory"
    return [*lines, f"{name} compiles and {verdict}. It was compiled, not run."]


def _doctor_lines(result: dict[str, Any]) -> list[str]:
    rows = []
    for check in result["checks"]:
        status = check["status"].upper() if check["status"] == "failed" else check["status"]
        rows.append([status, check["name"], check["found"]])
        if check["remedy"]:
            rows.append(["", "", check["remedy"]])
    return output.aligned(rows)
