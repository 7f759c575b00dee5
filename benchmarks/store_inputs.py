"""The table and the batches of the store's benchmark, and how two sides are raced on them."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

BATCH, BAG = 26_624, 26
Side = Callable[[list[np.ndarray]], list[float]]
"""Given batches of row numbers, the seconds that each took."""


def write_table(folder: Path, rows: int, width: int) -> None:
    """As HPS's files, with random int64 keys."""
    random = np.random.default_rng(0)
    random.integers(-(2**63), 2**63 - 1, rows).tofile(folder / "key")
    with (folder / "emb_vector").open("wb") as file:
        for first in range(0, rows, 1 << 18):
            random.random((min(1 << 18, rows - first), width), np.float32).tofile(file)


def read_table(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    keys = np.fromfile(folder / "key", np.int64)
    return keys, np.memmap(folder / "emb_vector", np.float32, "r").reshape(len(keys), -1)


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Batches:
    """Fresh row numbers at each call. Hot rows are scattered, so a file's order is no help."""

    def __init__(self, rows: int, distribution: str) -> None:
        self._random, self._distribution = np.random.default_rng(1), distribution
        self._row_of_rank = self._random.permutation(rows)

    def __call__(self, calls: int, size: int = BATCH) -> list[np.ndarray]:
        from recpod.store.tools.bench import zipf_ranks

        rows, count = len(self._row_of_rank), calls * size
        if self._distribution == "uniform":
            return np.split(self._random.integers(rows, size=count), calls)
        return np.split(self._row_of_rank[zipf_ranks(self._random, count, rows, 1.2)], calls)


def timed(call: Callable[[np.ndarray], object], keys: np.ndarray | None = None) -> Side:
    """With `keys`, `call` is given keys, which are found from the rows before the clock starts."""

    def side(batches: list[np.ndarray]) -> list[float]:
        seconds = []
        for batch in batches if keys is None else [keys[rows] for rows in batches]:
            began = time.perf_counter()
            call(batch)
            seconds.append(time.perf_counter() - began)
        return seconds

    return side


def race(
    sides: dict[str, Side], batches: Batches, calls: int, warmup: dict[str, int] | None = None
) -> dict[str, dict[str, float]]:
    """Keys a second: in the first call, and at the median of 15 rounds of turns."""
    cold = {name: BATCH / side(batches(1))[0] for name, side in sides.items()}
    for name, side in sides.items():
        for _ in range((warmup or {}).get(name, 1)):
            side(batches(calls))
    rounds = [{name: sum(side(batches(calls))) for name, side in sides.items()} for _ in range(15)]
    return {
        name: {"cold": cold[name], "warm": BATCH * calls / median(each[name] for each in rounds)}
        for name in sides
    }
