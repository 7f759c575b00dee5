"""How two forms of one model do on a run's held-out cases, when they are served."""

import time
from collections.abc import Sequence
from statistics import median

import pyarrow as pa

from recpod.inference.exchanges import Arrays, replay, to_arrays
from recpod.inference.tensors import Query, Tensors
from recpod.tasks.predictor import Predictor

_TIMED_CALLS, _ROWS_AT_ONCE = 200, 512


def compare(predictors: Sequence[Predictor], cases: pa.Table) -> dict[str, list[float]]:
    """Each metric, and the median `milliseconds` for one case, with a value for each model."""
    requests = predictors[0].requests_of(cases)
    metrics = [predictor.metrics(replies(predictor, cases)) for predictor in predictors]
    seconds: list[list[float]] = [[] for _ in predictors]
    for call in range(_TIMED_CALLS):  # the models take turns, so that a slow spell meets them all
        arrays = to_arrays(predictors[0].inputs, requests.slice(call % len(requests), 1))
        for predictor, times in zip(predictors, seconds, strict=True):
            times.append(_timed(predictor, predictor.parse(Tensors.of(arrays))))
    return {
        **{name: [values[name] for values in metrics] for name in metrics[0]},
        "milliseconds": [1000 * median(times) for times in seconds],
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


def replies(predictor: Predictor, cases: pa.Table) -> pa.Table:
    """The cases, each with the reply that a server would give."""

    def answer(arrays: Arrays, rows: int) -> Arrays:
        return predictor.run([predictor.parse(Tensors.of(arrays))])[0].outputs

    requests = predictor.requests_of(cases)
    return replay(predictor.inputs, predictor.outputs, requests, answer, [_ROWS_AT_ONCE])


def _timed(predictor: Predictor, query: Query) -> float:
    began = time.perf_counter()
    predictor.run([query])
    return time.perf_counter() - began
