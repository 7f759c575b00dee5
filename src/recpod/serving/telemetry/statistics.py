"""What a model's version has done, as sums that can be added over workers."""

import bisect
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

LATENCIES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)
"""The upper ends of the histogram's buckets, in seconds."""
REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
PHASES = ("success", "queue", "compute_input", "compute_infer", "compute_output")

Sums = dict[tuple[Any, ...], float]
Snapshot = dict[tuple[str, str], Sums]
"""By model and version. A key that begins with `latest` holds a time, and workers' times are merged
by taking the latest."""


class Statistics:
    """Only the event loop writes it. Times are seconds."""

    def __init__(self) -> None:
        self.rows = 0
        self.pending = 0
        self._last_request = 0.0
        self._total = self._queue = self._input = self._infer = self._output = self._failing = 0.0
        self._histogram = [0] * (len(LATENCIES) + 1)
        self._failures = dict.fromkeys(REASONS, 0)
        self._batches: dict[int, list[float]] = defaultdict(lambda: [0, 0.0])
        """By their rows: how many batches ran, and for how long."""

    def succeeded(
        self, rows: int, began: float, queued: float, started: float, ran: float, ended: float
    ) -> None:
        """The request's batch `started` and `ran` to its end, and then its reply was encoded."""
        self.rows += rows
        self._total += ended - began
        self._input += queued - began
        self._queue += started - queued
        self._infer += ran - started
        self._output += ended - ran
        self._histogram[bisect.bisect_left(LATENCIES, ended - began)] += 1
        self._last_request = ended

    def failed(self, reason: str, began: float) -> None:
        self._last_request = time.monotonic()
        self._failures[reason] += 1
        self._failing += self._last_request - began

    def executed(self, rows: int, seconds: float) -> None:
        totals = self._batches[rows]
        totals[0] += 1
        totals[1] += seconds

    def sums(self) -> Sums:
        to_epoch = time.time() - time.monotonic()
        sums: Sums = {
            ("rows",): self.rows,
            ("pending",): self.pending,
            ("requests",): sum(self._histogram),
            ("executions",): sum(count for count, _ in self._batches.values()),
            ("latest", "inference"): self._last_request + to_epoch if self._last_request else 0.0,
            ("seconds", "success"): self._total,
            ("seconds", "queue"): self._queue,
            ("seconds", "compute_input"): self._input,
            ("seconds", "compute_infer"): self._infer,
            ("seconds", "compute_output"): self._output,
            ("seconds", "fail"): self._failing,
        }
        for reason, failures in self._failures.items():
            sums["failures", reason] = failures
        for bucket, requests in enumerate(self._histogram):
            sums["latency", bucket] = requests
        for rows, (count, seconds) in self._batches.items():
            sums["batches", rows] = count
            sums["batch seconds", rows] = seconds
        return sums


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    """One snapshot from those of all the workers. A key that no worker has reads as 0."""
    merged: Snapshot = defaultdict(lambda: defaultdict(int))
    for snapshot in snapshots:
        for version, sums in snapshot.items():
            totals = merged[version]
            for key, value in sums.items():
                totals[key] = max(totals[key], value) if key[0] == "latest" else totals[key] + value
    return dict(sorted(merged.items(), key=lambda item: (item[0][0], int(item[0][1]))))


def as_triton(snapshot: Snapshot) -> dict[str, Any]:
    """The reply of the statistics extension."""
    return {
        "model_stats": [_entry(name, version, sums) for (name, version), sums in snapshot.items()]
    }


def _entry(name: str, version: str, sums: Sums) -> dict[str, Any]:
    def duration(count: float = 0, seconds: float = 0) -> dict[str, int]:
        return {"count": int(count), "ns": int(seconds * 1e9)}

    def batch(rows: int) -> dict[str, Any]:
        """Requests are read and written one by one, outside their batch."""
        count = sums["batches", rows]
        return {
            "batch_size": rows,
            "compute_input": duration(count),
            "compute_infer": duration(count, sums["batch seconds", rows]),
            "compute_output": duration(count),
        }

    batch_sizes = sorted(key[1] for key in sums if key[0] == "batches")
    failures = sum(sums["failures", reason] for reason in REASONS)
    return {
        "name": name,
        "version": version,
        "last_inference": int(1000 * sums["latest", "inference"]),
        "inference_count": sums["rows",],
        "execution_count": sums["executions",],
        "inference_stats": {
            **{phase: duration(sums["requests",], sums["seconds", phase]) for phase in PHASES},
            "fail": duration(failures, sums["seconds", "fail"]),
            "cache_hit": duration(),
            "cache_miss": duration(),
        },
        "response_stats": {},
        "batch_stats": [batch(rows) for rows in batch_sizes],
        "memory_usage": [],
    }
