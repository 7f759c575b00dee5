"""Counts in which old events fade, and what the models that weight a history by recency share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from recpod.config import bounded
from recpod.errors import RecpodError
from recpod.models.base import FittedModel, Grid, History, Interactions, ModelConfig, Weights
from recpod.models.counting.popularity import tie_breaks
from recpod.schema import SECONDS_A_DAY

NO_FADING = 0.0
"""As a half-life."""
_EVENTS_AT_ONCE = 1 << 22
_MOST_SAMPLED_TIMES = 100_000


@dataclass(frozen=True)
class TrendingConfig(ModelConfig):
    half_life_days: float | None = bounded(None, 0)
    """An event that is this many days older counts half as much. 0 turns this decay off. Default:
    tuned, among fractions of the log's time span, or 0 if the log has no times."""


@dataclass(frozen=True)
class FadingConfig(TrendingConfig):
    half_life_events: float | None = bounded(None, 0)
    """An event that is this many places further back in its history counts half as much. 0 turns
    this decay off. Default: tuned, among 0, 64, 16, 4 and 1."""


class FadingModel(FittedModel):
    """Its weights include those of `trend_weights`."""

    config: FadingConfig

    def __init__(self, config: FadingConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.reads_time = bool(config.half_life_days)

    @classmethod
    def grids(cls, config: Any, events: Interactions) -> dict[str, Grid]:
        days = half_lives_in_days(config, events, [2, 8, 32, 128, 512])
        lengths = np.diff(events.starts).astype(float)
        typical_length = (lengths**2).sum() / max(lengths.sum(), 1)  # of a random event's history
        places = [NO_FADING, *(n for n in (64.0, 16.0, 4.0, 1.0) if n <= typical_length / 2)]
        return {
            "half_life_days": Grid(days, min(2, len(days) - 1), needs_fit=False),
            "half_life_events": Grid(places, needs_fit=False),
        }

    def score_empty(self) -> np.ndarray | None:
        return self.weights.get("trend")

    def history_counts(self, history: History) -> np.ndarray:
        """How often each item is in the history. The latest event counts 1, and others less."""
        days, places = self.config.half_life_days, self.config.half_life_events
        halvings = np.zeros(len(history.items))
        if days and history.seconds is not None:
            halvings += (history.seconds.max() - history.seconds) / (days * SECONDS_A_DAY)
        if places:
            halvings += np.arange(len(halvings))[::-1] / places
        return np.bincount(history.items, np.exp2(-halvings), len(self.weights["tie_breaks"]))

    def history_weights(self, history: History) -> tuple[np.ndarray, np.ndarray]:
        """The distinct items and their weights. One event weighs up to 1, and repeats add less."""
        counts = self.history_counts(history)
        items = np.flatnonzero(counts > 1e-9)
        return items, np.log2(1 + counts[items]).astype(np.float32)


def faded_counts(events: Interactions, half_life_days: float | None) -> np.ndarray:
    """Each item's number of events, where one at the log's latest time counts 1."""
    if not half_life_days or events.seconds is None:
        return events.counts.astype(np.float64)
    now, counts = events.seconds.max(), np.zeros(len(events.counts))
    for start in range(0, len(events.items), _EVENTS_AT_ONCE):
        part = slice(start, start + _EVENTS_AT_ONCE)
        halvings = (now - events.seconds[part]) / (half_life_days * SECONDS_A_DAY)
        counts += np.bincount(events.items[part], np.exp2(-halvings), len(counts))
    return counts + 1e-9 * tie_breaks(events.counts)


def trend_weights(events: Interactions, tie_scale: float = 1e-6) -> dict[str, np.ndarray]:
    """What is popular now: as scores for an empty history, and scaled down to break ties."""
    trend = faded_counts(events, span_in_days(events) / 32)
    return {"trend": trend, "tie_breaks": tie_scale * tie_breaks(trend)}


def span_in_days(events: Interactions) -> float:
    """Twice the median age of an event, so that a few very old dates do not stretch it."""
    if events.seconds is None:
        return 0.0
    sample = events.seconds[:: -(-len(events.seconds) // _MOST_SAMPLED_TIMES)]
    return 2 * float(np.median(events.seconds.max() - sample)) / SECONDS_A_DAY


def half_lives_in_days(
    config: TrendingConfig, events: Interactions, divisors: list[int]
) -> list[float]:
    """No fading, and then fractions of the log's span, whether that is hours or years."""
    if config.half_life_days and events.seconds is None:
        raise RecpodError(
            "model.half_life_days needs a log with times. Name their column with --time-col."
        )
    span = span_in_days(events)
    return [NO_FADING, *(float(f"{span / divisor:.2g}") for divisor in divisors if span)]


def who_had_what(events: Interactions) -> scipy.sparse.csr_array:
    """Users by items, with 1 where the user had the item at least once."""
    shape = len(events.starts) - 1, len(events.counts)
    entries = np.ones(len(events.items), np.float32), events.items, events.starts
    matrix = scipy.sparse.csr_array(entries, shape, copy=True)
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def row_lists(matrix: scipy.sparse.sparray) -> tuple[np.ndarray, np.ndarray]:
    """The bounds and columns of a matrix's rows, in the one type that kernels are compiled for."""
    rows = matrix.tocsr()
    return rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
