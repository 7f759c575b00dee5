"""Runs on the same test cases, each against the first, case by case."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from recpod.bundle.format import find_bundle, read_manifest
from recpod.errors import RecpodError
from recpod.evaluation import lists
from recpod.evaluation.findings import read_cases
from recpod.tasks.registry import task_of
from recpod.workflows.evaluate import stored_scores

_PROTOCOL = ("split", "seen", "ties", "validation_from", "test_from", "test_cases")


class _Run(NamedTuple):
    name: str
    metrics: dict[str, Any]
    cases: pa.Table
    horizon_cases: pa.Table | None

    @staticmethod
    def read(name: str, path: Path) -> "_Run":
        metrics = stored_scores(path, None)
        horizon_cases = read_cases(path, lists.FILE) if lists.HORIZON in metrics else None
        return _Run(name, metrics, read_cases(path), horizon_cases)


def compare(folders: Sequence[tuple[str, Path]]) -> dict[str, Any]:
    """Each run is given by its name and its folder."""
    runs = [_Run.read(name, path) for name, path in folders]
    base, task = runs[0], task_of(read_manifest(find_bundle(folders[0][1])))
    results = []
    for run in runs:
        _check_comparable(base, run)
        result = {"run": run.name, "model": run.metrics["model"], "test": run.metrics["test"]}
        if run is not base:
            differences = task.differences(run.cases, base.cases)
            result["difference"] = {metric: e.value for metric, e in differences.items()}
            result["intervals"] = {metric: [e.low, e.high] for metric, e in differences.items()}
        if run.horizon_cases is not None and base.horizon_cases is not None:
            result[lists.HORIZON] = _over_horizon(run.horizon_cases, base.horizon_cases)
        results.append(result)
    return {"protocol": base.metrics["protocol"], "runs": results}


def _over_horizon(cases: pa.Table, base: pa.Table) -> dict[str, Any]:
    """Runs that are comparable have the same targets, and one list for each user."""
    users = cases["user"].combine_chunks().dictionary_encode().indices.to_numpy()
    targets = lists.Targets(users, users, cases["repeat"].to_numpy())
    return lists.lead(targets, cases["rank"].to_numpy(), base["rank"].to_numpy())


def _check_comparable(base: _Run, run: _Run) -> None:
    first, second = base.metrics["protocol"], run.metrics["protocol"]
    if second.get("trained_on"):
        raise RecpodError(
            f"{run.name} cannot be compared: the run that it started from had trained on its test "
            "cases. Use `evaluate` on later data."
        )
    reasons = [
        f"their {fact} is {first.get(fact)} and {second.get(fact)}"
        for fact in _PROTOCOL
        if first.get(fact) != second.get(fact)
    ]
    if first.get("test_file") != second.get("test_file"):
        raise RecpodError(
            f"{base.name} and {run.name} cannot be compared: they were not scored on the same "
            "--test file. Train both with the same one."
        )
    if base.metrics["data"]["fingerprint"] != run.metrics["data"]["fingerprint"]:
        reasons.append("they read other data, or other columns of it")
    if not reasons and run.cases["position"].equals(base.cases["position"]):
        return
    remedy = "Train both on the same data, with the same --split and --seen."
    if "warm_start" in first or "warm_start" in second:
        remedy = "A warm start holds out only new data. Use `evaluate` on later data for both."
    why = "; ".join(reasons[:3]) or "their test cases differ"
    raise RecpodError(f"{base.name} and {run.name} cannot be compared: {why}. {remedy}")
