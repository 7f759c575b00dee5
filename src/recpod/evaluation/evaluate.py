"""Evaluating a model on a split, and laying the scores out as `metrics.json` has them."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.shuffling import shuffle
from recpod.data.split import Split
from recpod.evaluation.findings import Findings
from recpod.evaluation.metrics.estimate import Estimate
from recpod.io import spool

Scores = Mapping[str, Estimate]


class SplitResults(NamedTuple):
    """What is known once a split's test part has been scored."""

    parts: dict[str, Scores]
    """The model's scores: on `test`, and perhaps on subsets of it."""
    baselines: dict[str, Scores]
    protocol: dict[str, Any]
    cases: pa.Table
    lead: dict[str, Any] | None = None
    """Over the best baseline, unless the sections on whole lists have that."""


class Evaluator(abc.ABC):
    """One model on one data set. If the hosts share the model, all of them must make each call."""

    @abc.abstractmethod
    def score(self, positions: np.ndarray) -> Scores:
        """The model's metrics on these held-out events or rows."""

    @abc.abstractmethod
    def test(self, split: Split) -> SplitResults:
        """Only the first host's result has all of the baselines."""

    def affordable(self, positions: np.ndarray) -> np.ndarray:
        """Those of the held-out cases that are scored one by one."""
        return positions

    def lists(
        self, split: Split, previous_run: "Evaluator | None"
    ) -> tuple[dict[str, Any], pa.Table | None]:
        """Any sections of `metrics.json` on whole lists, and the `Findings.horizon_cases`."""
        return {}, None


def evaluate(
    evaluator: Evaluator,
    split: Split,
    *,
    validation: Scores | None = None,
    previous_run: Evaluator | None = None,
) -> Findings:
    """`previous_run` has the model that a warm start began from, which is one more baseline."""
    whole_split, split = split, replace(split, test=evaluator.affordable(split.test))
    parts, baselines, protocol, cases, lead = evaluator.test(split)
    protocol = {**split.protocol, "test_cases": len(split.test), **protocol}
    if len(split.test) < len(whole_split.test):
        protocol["sampled_from"] = len(whole_split.test)
    if validation:
        parts = {"validation": validation, **parts}
        protocol["validation_cases"] = len(evaluator.affordable(split.validation))
    if previous_run:
        baselines["previous_run"] = previous_run.score(split.test)

    def laid_out(show: Callable[[Estimate], Any]) -> dict[str, Any]:
        return {**_shown(parts, show), "baselines": _shown(baselines, show)}

    values = laid_out(lambda estimate: estimate.value)
    intervals = laid_out(lambda estimate: [estimate.low, estimate.high])
    lists, horizon_cases = evaluator.lists(whole_split, previous_run)
    scores = {**lists, "protocol": protocol, **values, "intervals": intervals}
    return Findings(scores | ({"lead": lead} if lead else {}), cases, horizon_cases)


def _shown(groups: Mapping[str, Scores], show: Callable[[Estimate], Any]) -> dict[str, Any]:
    return {
        group: {metric: show(estimate) for metric, estimate in scores.items()}
        for group, scores in groups.items()
    }


def latest(positions: np.ndarray, times: np.ndarray | None, size: int) -> np.ndarray:
    """About `size` of the positions, in their order. Without times, the last."""
    if times is None or len(positions) <= size:
        return np.array(positions[-size:])
    start = np.quantile(times[spool.thin(positions)], 1 - size / len(positions), method="lower")
    recent = spool.among(None, positions, lambda part: times[part] >= start)
    return recent[-2 * size :]  # a whole day may share one time


def sample(positions: np.ndarray, size: int | None) -> np.ndarray:
    """At most `size` of the positions: the same ones every time, and in their order."""
    count = min(len(positions), size or len(positions))
    return positions[np.sort(shuffle(len(positions), [0])(np.arange(count)))]
