"""Seeded made-up data for benchmarks and trials, as in `synthetic:events,users=500,seed=1`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.config import bounded, build, parse_assignments
from recpod.errors import RecpodError, quote, suggest

PREFIX = "synthetic:"
_MLPERF_SIZES = (
    *(40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282),
    *(10, 2209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973),
    *(108, 36),
)
_MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Events:
    """Users who mostly step to one of a few items that follow their last, else to a popular one."""

    users: int = bounded(1000, 1)
    items: int = bounded(500, 1)
    length: int = bounded(40, 1)
    seed: int = bounded(0, 0)

    def table(self) -> pa.Table:
        random = np.random.default_rng(self.seed)
        lengths = 2 + random.geometric(1 / self.length, self.users)
        users = np.repeat(np.arange(self.users), lengths)
        followers = random.integers(0, self.items, (self.items, 4))
        items = zipf(random, len(users), self.items)
        firsts = np.cumsum(lengths) - lengths
        for position in range(1, lengths.max()):
            events = firsts[lengths > position] + position
            events = events[random.random(len(events)) < 0.7]
            items[events] = followers[items[events - 1], random.integers(0, 4, len(events))]
        return pa.table({"user": users, "item": items, "timestamp": timestamps(random, lengths)})


@dataclass(frozen=True)
class Clicks:
    """Rows whose label depends on every column."""

    rows: int = bounded(20_000, 1)
    numeric: int = bounded(4, 0)
    categorical: int = bounded(6, 1)
    values: int = bounded(1000, 1)
    seed: int = bounded(0, 0)

    def table(self) -> pa.Table:
        random = np.random.default_rng(self.seed)
        columns = {f"x{index}": random.normal(size=self.rows) for index in range(self.numeric)}
        logits = np.full(self.rows, -1.0) + sum(0.5 * values for values in columns.values())
        for index in range(self.categorical):
            ids = columns[f"f{index}_id"] = zipf(random, self.rows, self.values)
            logits += random.normal(size=self.values)[ids] * 0.7
        return pa.table(
            {"label": (random.logistic(size=self.rows) < logits).astype(int), **columns}
        )


@dataclass(frozen=True)
class MLPerf:
    """Rows of the shape that MLPerf's DLRM-DCNv2 trains on. `scale` shrinks its tables.

    As there, the other ids of a bag follow from its first.
    """

    rows: int = bounded(20_000, 1)
    scale: float = bounded(1.0, above=0)
    seed: int = bounded(0, 0)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = (max(round(size * self.scale), min(size, 100)) for size in _MLPERF_SIZES)
        return {f"f{index}_id": size for index, size in enumerate(sizes)}

    def table(self) -> pa.Table:
        random = np.random.default_rng(self.seed)
        columns = {f"x{index}": random.normal(size=self.rows) for index in range(13)}
        logits = sum(0.3 * values for values in columns.values()) - 1
        for (name, size), bag in zip(self.sizes.items(), _MLPERF_BAGS, strict=True):
            first = zipf(random, self.rows, size)
            ids = (first[:, None] + 40_503 * np.arange(bag) ** 3) % size
            bags = pa.ListArray.from_arrays(np.arange(self.rows + 1) * bag, ids.ravel())
            columns[name] = bags if bag > 1 else first
            logits = logits + 0.3 * np.sin(first)
        return pa.table(
            {"label": (random.logistic(size=self.rows) < logits).astype(int), **columns}
        )


def generate(name: str) -> pa.Table:
    kind, *options = name.removeprefix(PREFIX).split(",")
    sources: dict[str, type[Any]] = {"events": Events, "clicks": Clicks, "mlperf": MLPerf}
    if kind not in sources:
        raise RecpodError(f"Unknown synthetic source {quote(kind)}. {suggest(kind, sources)}")
    return build(sources[kind], parse_assignments(options), kind).table()


def zipf(random: np.random.Generator, count: int, values: int, exponent: float = 1.1) -> np.ndarray:
    """Ids below `values` with Zipf frequencies. The tail wraps round, and hot ids are scattered."""
    return (random.zipf(exponent, count) - 1) % values * 2_654_435_761 % values


def timestamps(random: np.random.Generator, lengths: np.ndarray) -> np.ndarray:
    """Rising epoch seconds for histories of these lengths, from seconds to days apart."""
    clock = np.cumsum(np.exp(random.uniform(0, 12, lengths.sum())).astype(np.int64))
    begins = 1_700_000_000 + random.integers(0, 10**7, len(lengths))
    return clock + np.repeat(begins - clock[np.cumsum(lengths) - lengths], lengths)
