"""What a tier in front of the ledger does, and what it may ask of its table."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from recpod.store.changes import Mark
from recpod.store.ledgers.base import Ledger
from recpod.store.ledgers.layered import Direct

OUTCOMES = ("missed", "hit", "stale", "down")
MISSED, HIT, STALE, DOWN = range(4)


class Keeping(Protocol):
    """The table, as a tier's slow work sees it."""

    def steady(self) -> AbstractContextManager[Ledger]:
        """The ledger, caught up and held at one version. Keep it short: writers wait."""

    def alone(self) -> AbstractContextManager[Ledger]:
        """The same, while nothing else reads."""

    def hottest(self) -> Iterator[np.ndarray]:
        """The keys to warm with, best first. Some may repeat, or no longer exist."""

    @property
    def stopping(self) -> bool:
        """Whether long work should give up."""


class Tier:
    """An interface. A tier has a watermark, and answers only for the mark that it is at."""

    name: str
    whole = False
    """Whether a miss means that the key does not exist."""
    needs_keeping = False
    """Whether `keep` should run every second."""
    cold = True
    """Whether `keep` has work to do."""

    def read(self, keys: np.ndarray, out: np.ndarray, mark: Mark) -> np.ndarray:
        """Copy the rows that are here into `out`. Returns each key's outcome, as uint8."""
        raise NotImplementedError

    def read_while(
        self, keys: np.ndarray, out: np.ndarray, mark: Mark, meanwhile: Callable[[], object]
    ) -> np.ndarray:
        """`read`. A tier that has to wait for its rows may call `meanwhile` first."""
        return self.read(keys, out, mark)

    def surely_absent(self, keys: np.ndarray) -> np.ndarray:
        """The positions of keys that it lacks, as far as it can tell without reading rows."""
        return np.zeros(0, np.int64)

    def direct(self) -> Direct | None:
        """Its arrays, if it is whole and a kernel can read them."""
        return None

    def offer(self, keys: np.ndarray, rows: np.ndarray, mark: Mark, insist: bool) -> None:
        """Rows that it missed and a later tier had."""

    def follow(self, ledger: Ledger) -> None:
        """Catch up quickly, or else go cold. Nothing reads meanwhile."""

    def push(self, table: Keeping) -> None:
        """Catching up that is too slow for `follow`, which a writer does before it returns."""

    def keep(self, table: Keeping) -> None:
        """Fill or repair it, while lookups go on."""

    def describe(self) -> dict[str, int | None]:
        """`rows` held, `capacity` in rows, and `bytes` of this host's memory."""
        raise NotImplementedError

    def close(self, removed: bool) -> None:
        """With `removed`, the table is gone for good."""
