"""How two forms of one model do on a run's held-out cases."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle import heldout
from recpod.data.events.histories import Histories
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.evaluation.metrics.ranks import CUTOFF, MISS, rank_metrics
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.packed import Packed

_TIMED_CALLS = 200


def compare(models: Sequence[Any], cases: pa.Table) -> dict[str, list[float]]:
    """Each metric, and the median `milliseconds` for one case, with a value for each model."""
    measure: Any = _of_ranker if isinstance(models[0], Ranker) else _of_recommender
    metrics, calls = zip(*(measure(model, cases) for model in models), strict=True)
    seconds = [[_timed(call, at % len(cases)) for call in calls] for at in range(_TIMED_CALLS)]
    return {
        **{name: [own[name] for own in metrics] for name in metrics[0]},
        "milliseconds": [1000 * median(own) for own in zip(*seconds, strict=True)],
    }


def describe(changes: dict[str, list[float]]) -> list[str]:
    units, lines = {"milliseconds": ("ms for one case", 1.0), "bytes": ("MB", 1e6)}, []
    for name, (before, after) in changes.items():
        if name in units:
            label, unit = units[name]
            values = f"{before / unit:.3f} -> {after / unit:.3f}  ({after / before - 1:+.0%})"
        else:
            label, values = name, f"{before:.5f} -> {after:.5f}  ({after - before:+.5f})"
        lines.append(f"  {label:16}{values}")
    return lines


def _timed(call: Callable[[int], object], at: int) -> float:
    began = time.perf_counter()
    call(at)
    return time.perf_counter() - began


def _of_ranker(model: Ranker, cases: pa.Table) -> tuple[dict[str, float], Callable[[int], object]]:
    packed, labels = Packed.of(model.features(cases)), cases[heldout.LABEL].to_numpy()
    both = labels.min() < labels.max()
    metrics = click_metrics(model.scorer.score(packed)[0], labels) if both else {}
    values = {name: estimate.value for name, estimate in metrics.items()}
    return values, lambda at: model.scorer.score(packed.take(slice(at, at + 1)))


def _of_recommender(
    model: Recommender, cases: pa.Table
) -> tuple[dict[str, float], Callable[[int], object]]:
    histories = histories_of(model, cases)
    targets = model.positions(cases[heldout.TARGET].combine_chunks())
    hits = (model.scorer.top(histories, CUTOFF)[0] == targets[:, None]) & (targets[:, None] >= 0)
    metrics = rank_metrics(np.where(hits.any(1), hits.argmax(1) + 1, MISS), np.arange(len(hits)))
    values = {name: estimate.value for name, estimate in metrics.items() if "@" in name}
    return values, lambda at: model.scorer.top(histories[at : at + 1], CUTOFF)


def histories_of(model: Recommender, cases: pa.Table) -> Histories:
    lists, times, asked = cases["history"].combine_chunks(), None, None
    if "timestamps" in cases.column_names:
        times = cases["timestamps"].combine_chunks().flatten().to_numpy()
        asked = np.array(cases["request_time"])
    bounds = lists.offsets.to_numpy()
    return model.histories(lists.flatten(), bounds - bounds[0], times, asked)
