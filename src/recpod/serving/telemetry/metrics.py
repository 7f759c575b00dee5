"""Prometheus's text format.

It is written here because prometheus-client adds `_total` to every counter's name, and dashboards
made for Triton expect none.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from recpod.serving.telemetry.statistics import LATENCIES, PHASES, REASONS, Snapshot, Sums

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
COUNTERS = {
    "unknown_ids": ((), "Ids in requests that have no vector of their own"),
    "popular_rows": ((), "Histories with no known item, which got the most popular"),
    "widened_searches": ((), "Index searches repeated because too few items were eligible"),
    "log_dropped": ((), "Requests left out of the request log, whose writer failed or fell behind"),
    "store_requested": (("table",), "Keys looked up"),
    "store_defaulted": (("table",), "Keys that no tier has"),
    "store_tier_keys": (("table", "tier", "outcome"), "Keys that a tier was asked for"),
    "store_kafka": (("count",), "What the Kafka feed has done"),
}
"""A back end's counters, with their labels. Each is served as `recpod_NAME_total`."""


class _Family(NamedTuple):
    name: str
    kind: str
    help: str


class _Sample(NamedTuple):
    family: _Family
    value: float
    labels: Mapping[str, object] = {}
    suffix: str = ""


_SUCCESSES = _Family("nv_inference_request_success", "counter", "Requests answered")
_FAILURES = _Family("nv_inference_request_failure", "counter", "Requests failed")
_ROWS = _Family("nv_inference_count", "counter", "Rows answered")
_BATCHES = _Family("nv_inference_exec_count", "counter", "Batches run")
_PENDING = _Family("nv_inference_pending_request_count", "gauge", "Requests queued")
_LATENCY = _Family("recpod_request_seconds", "histogram", "Of requests answered")
_LOAD_FAILURES = _Family("recpod_load_failures_total", "counter", "Loads that failed")
_AGES = {
    "created": _Family("recpod_model_age_seconds", "gauge", "Since the version was trained"),
    "loaded": _Family("recpod_model_loaded_seconds", "gauge", "Since the version was loaded"),
}


def exposition(snapshot: Snapshot, load_failures: Mapping[str, int]) -> str:
    lines: dict[_Family, list[str]] = defaultdict(list)
    for (model, version), sums in snapshot.items():
        for sample in _samples(sums):
            lines[sample.family].append(_line(sample, model=model, version=version))
    for model, count in load_failures.items():
        lines[_LOAD_FAILURES].append(_line(_Sample(_LOAD_FAILURES, count), model=model))
    return "".join(
        f"# HELP {family.name} {family.help}\n# TYPE {family.name} {family.kind}\n{''.join(block)}"
        for family, block in lines.items()
    )


def _samples(sums: Sums) -> Iterator[_Sample]:
    """The samples of one version of a model."""
    yield _Sample(_SUCCESSES, sums["requests",])
    for reason in REASONS:
        yield _Sample(_FAILURES, sums["failures", reason], {"reason": reason})
    yield _Sample(_ROWS, sums["rows",])
    yield _Sample(_BATCHES, sums["executions",])
    yield _Sample(_PENDING, sums["pending",])
    for phase in PHASES:
        name = f"nv_inference_{phase.replace('success', 'request')}_duration_us"
        microseconds = int(sums["seconds", phase] * 1e6)
        yield _Sample(_Family(name, "counter", "Summed over requests"), microseconds)
    counts = accumulate(sums["latency", bucket] for bucket in range(len(LATENCIES) + 1))
    for limit, count in zip((*LATENCIES, "+Inf"), counts, strict=True):
        yield _Sample(_LATENCY, count, {"le": limit}, suffix="_bucket")
    yield _Sample(_LATENCY, sums["seconds", "success"], suffix="_sum")
    yield _Sample(_LATENCY, sums["requests",], suffix="_count")
    for (name, *label_values), value in sums.items():
        if name in COUNTERS:
            label_names, description = COUNTERS[name]
            labels = dict(zip(label_names, label_values, strict=True))
            yield _Sample(_Family(f"recpod_{name}_total", "counter", description), value, labels)
        elif name == "latest" and label_values[0] in _AGES:
            yield _Sample(_AGES[label_values[0]], round(time.time() - value, 3))


def _line(sample: _Sample, **model_labels: str) -> str:
    labels = {**sample.labels, **model_labels}
    pairs = ",".join(f'{label}="{_escaped(labels[label])}"' for label in sorted(labels))
    return f"{sample.family.name}{sample.suffix}{{{pairs}}} {sample.value}\n"


def _escaped(value: object) -> str:
    return str(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
