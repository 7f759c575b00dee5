"""Timing lookups in a user's own table, through the tiers that they mean to use."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from recpod.errors import RecpodError
from recpod.store.table import Table

_MOST_KEYS = 50_000_000


def zipf_ranks(random: np.random.Generator, count: int, size: int, exponent: float) -> np.ndarray:
    """Ranks below `size`, by the inverse of a continuous power law as in HPS's own profiler."""
    power = 1 - exponent
    drawn = (1 + random.random(count) * ((size + 1) ** power - 1)) ** (1 / power)
    return np.minimum(drawn.astype(np.int64) - 1, size - 1)


def measure(
    table: Table, batch: int, calls: int, threads: int, distribution: Literal["zipf", "uniform"]
) -> dict[str, Any]:
    """Each call has fresh keys, of the table's first 50M. Under Zipf, the first are the hottest."""
    if min(batch, calls, threads) < 1:
        raise RecpodError("The batch, the calls and the threads must each be at least 1.")
    with table.chain.steady() as ledger:
        chunks, wanted = ledger.hottest(), min(ledger.count, _MOST_KEYS)
    if not wanted:
        raise RecpodError(f"{table.name} is empty.")
    parts = []
    count = 0
    for chunk in chunks:
        parts.append(chunk)
        count += len(chunk)
        if count >= wanted:
            break
    keys = np.concatenate(parts)[:wanted]
    table.lookup(keys[:1])  # which loads the kernels

    def work(seed: int) -> list[float]:
        random = np.random.default_rng(seed)
        seconds = []
        for _ in range(calls):
            if distribution == "zipf":
                asked = keys[zipf_ranks(random, batch, len(keys), 1.2)]
            else:
                asked = keys[random.integers(len(keys), size=batch)]
            began = time.perf_counter()
            table.lookup(asked)
            seconds.append(time.perf_counter() - began)
        return seconds

    with ThreadPoolExecutor(threads) as pool:
        seconds = np.array(list(pool.map(work, range(threads))))
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {
        "table": table.name,
        "keys_per_second": float((batch * calls / seconds.sum(1)).sum()),
        "first_ms": float(seconds[:, 0].mean() * 1000),
        "median_ms": float(median),
        "p99_ms": float(p99),
        "counters": table.counters(),
    }
