"""What a model's version has done, as sums that can be added over workers."""

import bisect
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

LATENCIES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)
"""The upper ends of the histogram's buckets, in seconds."""
REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
PHASES = ("success", "queue", "compute_input", "compute_infer", "compute_output")

Sums = dict[tuple[Any, ...], float]
Snapshot = dict[tuple[str, str], Sums]
"""By model and version. A sum whose first key is `latest` is a time, and not added but compared."""


class Statistics:
    """Only the event loop writes it. Times are seconds."""

    def __init__(self) -> None:
        self.rows, self.pending, self._last = 0, 0, 0.0
        self._total = self._queue = self._input = self._infer = self._output = self._failing = 0.0
        self._histogram = [0] * (len(LATENCIES) + 1)
        self._failures = dict.fromkeys(REASONS, 0)
        self._batches: dict[int, list[float]] = defaultdict(lambda: [0, 0.0])

    def succeeded(
        self, rows: int, began: float, read: float, started: float, ran: float, ended: float
    ) -> None:
        self.rows += rows
        self._total += ended - began
        self._input += read - began
        self._queue += started - read
        self._infer += ran - started
        self._output += ended - ran
        self._histogram[bisect.bisect_left(LATENCIES, ended - began)] += 1
        self._last = ended

    def failed(self, reason: str, began: float) -> None:
        self._last = time.monotonic()
        self._failures[reason] += 1
        self._failing += self._last - began

    def executed(self, rows: int, seconds: float) -> None:
        own = self._batches[rows]
        own[0] += 1
        own[1] += seconds

    def sums(self) -> Sums:
        times = self._total, self._queue, self._input, self._infer, self._output, self._failing
        return {
            ("rows",): self.rows,
            ("pending",): self.pending,
            ("requests",): sum(self._histogram),
            ("executions",): sum(count for count, _ in self._batches.values()),
            ("latest", "inference"): self._last and time.time() - time.monotonic() + self._last,
            **{
                ("seconds", phase): own for phase, own in zip((*PHASES, "fail"), times, strict=True)
            },
            **{("failures", reason): count for reason, count in self._failures.items()},
            **{("latency", at): count for at, count in enumerate(self._histogram)},
            **{("batches", rows): own[0] for rows, own in self._batches.items()},
            **{("batch seconds", rows): own[1] for rows, own in self._batches.items()},
        }


def added(snapshots: Iterable[Snapshot]) -> Snapshot:
    total: dict[tuple[str, str], Any] = defaultdict(Counter)
    for snapshot in snapshots:
        for version, sums in snapshot.items():
            own = total[version]
            for key, value in sums.items():
                own[key] = max(own[key], value) if key[0] == "latest" else own[key] + value
    return dict(sorted(total.items(), key=lambda item: (item[0][0], int(item[0][1]))))


def as_triton(snapshot: Snapshot) -> dict[str, Any]:
    """The reply of the statistics extension."""
    return {"model_stats": [_entry(*version, sums) for version, sums in snapshot.items()]}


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
        "batch_stats": list(map(batch, sorted(key[1] for key in sums if key[0] == "batches"))),
        "memory_usage": [],
    }
