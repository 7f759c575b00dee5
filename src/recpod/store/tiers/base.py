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
Meanwhile = Callable[[], object] | None
"""Work to do while a tier waits for its rows. No deadline counts its time."""


class KeptTable(Protocol):
    """The table, as a tier's slow work sees it."""

    def steady(self) -> AbstractContextManager[Ledger]:
        """The ledger, caught up and held at one version. Keep it short: writers wait."""

    def alone(self) -> AbstractContextManager[Ledger]:
        """The ledger, while nothing else reads the table."""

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
        self, keys: np.ndarray, out: np.ndarray, mark: Mark, meanwhile: Meanwhile
    ) -> np.ndarray:
        """As `read`. A tier that has to wait for its rows may call `meanwhile` first."""
        return self.read(keys, out, mark)

    def surely_absent(self, keys: np.ndarray) -> np.ndarray:
        """The positions of keys that it lacks, as far as it can tell without reading rows."""
        return np.zeros(0, np.int64)

    def direct(self) -> Direct | None:
        """Its arrays, if it is whole and a kernel can read them."""
        return None

    def offer(self, keys: np.ndarray, rows: np.ndarray, mark: Mark, insist: bool) -> None:
        """Take in the worthwhile rows of those that it missed, or with `insist` all of them."""

    def follow(self, ledger: Ledger) -> None:
        """Catch up quickly, or else go cold. Nothing reads meanwhile."""

    def push(self, table: KeptTable) -> None:
        """Catch up where that is too slow for `follow`. A writer calls it before it returns."""

    def keep(self, table: KeptTable) -> None:
        """Fill or repair it, while lookups go on."""

    def describe(self) -> dict[str, int | None]:
        """`rows` held, `capacity` in rows, and `bytes` of this host's memory."""
        raise NotImplementedError

    def close(self, removed: bool) -> None:
        """With `removed`, the table is gone for good."""
