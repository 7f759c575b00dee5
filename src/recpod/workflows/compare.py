"""Runs on the same test cases, each against the first, case by case."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from recpod.errors import RecpodError
from recpod.evaluation.metrics.clicks import click_differences
from recpod.evaluation.metrics.estimate import Estimate
from recpod.evaluation.metrics.ranks import rank_differences

_PROTOCOL = ("split", "seen", "ties", "validation_from", "test_from", "test_cases")


def compare(runs: Sequence[tuple[str, Mapping[str, Any], pa.Table]]) -> dict[str, Any]:
    """Each run is its name, its metrics and its cases."""
    (base, first, cases), results = runs[0], []
    for name, metrics, own in runs:
        if metrics["protocol"].get("trained_on"):
            raise RecpodError(
                f"{name} cannot be compared: the run that it started from had trained on its test "
                "cases. Use `evaluate` on later data."
            )
        _check(f"{base} and {name}", first, metrics, own["position"].equals(cases["position"]))
        results.append({"run": name, "model": metrics["model"], "test": metrics["test"]})
        if len(results) > 1:
            found = _differences(own, cases)
            results[-1]["difference"] = {metric: e.value for metric, e in found.items()}
            results[-1]["intervals"] = {metric: [e.low, e.high] for metric, e in found.items()}
    return {"protocol": first["protocol"], "runs": results}


def _check(both: str, first: Mapping[str, Any], other: Mapping[str, Any], alike: bool) -> None:
    facts = {name: [own["protocol"].get(name) for own in (first, other)] for name in _PROTOCOL}
    differing = [f"their {name} is {a} and {b}" for name, (a, b) in facts.items() if a != b]
    if first["data"]["fingerprint"] != other["data"]["fingerprint"]:
        differing.append("they read other data, or other columns of it")
    if differing or not alike:
        remedy = "Train both on the same data, with the same --split and --seen."
        if any("warm_start" in own["protocol"] for own in (first, other)):
            remedy = "A warm start holds out only new data. Use `evaluate` on later data for both."
        raise RecpodError(
            f"{both} cannot be compared: {'; '.join(differing[:3]) or 'their test cases differ'}. "
            f"{remedy}"
        )


def _differences(own: pa.Table, base: pa.Table) -> dict[str, Estimate]:
    if "rank" in base.column_names:
        return rank_differences(*(c.to_numpy() for c in (own["rank"], base["rank"], base["user"])))
    found: dict[str, Estimate] = {}
    for action in (n.removeprefix("logit") for n in base.column_names if n.startswith("logit")):
        columns = own["logit" + action], base["logit" + action], base["label" + action]
        differences = click_differences(*(column.to_numpy() for column in columns))
        found |= {metric + action: estimate for metric, estimate in differences.items()}
    return found
