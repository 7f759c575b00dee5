"""Prometheus's text format.

It is written here because prometheus-client adds `_total` to every counter's name, and dashboards
made for Triton expect none.
"""

import time
from collections import defaultdict
from itertools import accumulate
from typing import Any

from recpod.serving.telemetry.statistics import LATENCIES, PHASES, REASONS, Snapshot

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
_AGES = {
    "created": ("recpod_model_age_seconds", "Since the version was trained"),
    "loaded": ("recpod_model_loaded_seconds", "Since the version was loaded"),
}


def exposition(snapshot: Snapshot, load_failures: dict[str, int]) -> str:
    families: dict[tuple[str, str, str], list[str]] = defaultdict(list)

    def add(name: str, kind: str, about: str, value: float, end: str = "", **labels: Any) -> None:
        pairs = ",".join(f'{label}="{_escaped(labels[label])}"' for label in sorted(labels))
        families[name, kind, about].append(f"{name}{end}{{{pairs}}} {value}")

    for (model, version), sums in snapshot.items():
        own: Any = {"model": model, "version": version}
        add(
            "nv_inference_request_success", "counter", "Requests answered", sums["requests",], **own
        )
        for reason in REASONS:
            count = sums["failures", reason]
            add(
                "nv_inference_request_failure",
                "counter",
                "Requests failed",
                count,
                reason=reason,
                **own,
            )
        add("nv_inference_count", "counter", "Rows answered", sums["rows",], **own)
        add("nv_inference_exec_count", "counter", "Batches run", sums["executions",], **own)
        add(
            "nv_inference_pending_request_count",
            "gauge",
            "Requests queued",
            sums["pending",],
            **own,
        )
        for phase in PHASES:
            name = f"nv_inference_{phase.replace('success', 'request')}_duration_us"
            add(name, "counter", "Summed over requests", int(sums["seconds", phase] * 1e6), **own)
        latency = "recpod_request_seconds", "histogram", "Of requests answered"
        counts = accumulate(sums["latency", at] for at in range(len(LATENCIES) + 1))
        for limit, count in zip((*LATENCIES, "+Inf"), counts, strict=True):
            add(*latency, count, "_bucket", le=limit, **own)
        add(*latency, sums["seconds", "success"], "_sum", **own)
        add(*latency, sums["requests",], "_count", **own)
        for (first, *rest), value in sums.items():
            if first in COUNTERS:
                labels = dict(zip(COUNTERS[first][0], rest, strict=True))
                add(f"recpod_{first}_total", "counter", COUNTERS[first][1], value, **labels, **own)
            elif first == "latest" and rest[0] in _AGES:
                name, about = _AGES[rest[0]]
                add(name, "gauge", about, round(time.time() - value, 3), **own)
    for model, count in load_failures.items():
        add("recpod_load_failures_total", "counter", "Loads that failed", count, model=model)
    return "".join(
        "\n".join([f"# HELP {name} {about}", f"# TYPE {name} {kind}", *lines, ""])
        for (name, kind, about), lines in families.items()
    )


def _escaped(value: Any) -> str:
    return str(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
