"""A base that does not change, under the updates since."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from recpod.keys.buckets import ABSENT
from recpod.store.changes import Chunk
from recpod.store.ledgers.rows import NO_INDEX, NO_ROWS, MutableRows, Rows

Direct = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The first four arguments of a lookup kernel."""


class Base(Protocol):
    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy the rows that are here into `out`, and say which those are."""

    def scan(self) -> Iterator[Chunk]:
        """Every row as it is at this call."""


class Layered:
    """The overlay is changed in place, or swapped for an empty one once the base has its rows."""

    def __init__(self, base: Base, row_bytes: int) -> None:
        self.base, self._row_bytes = base, row_bytes
        self.clear()

    def clear(self) -> None:
        self.overlay = MutableRows(self._row_bytes, tombstones=True)

    def direct(self) -> Direct | None:
        if not isinstance(self.base, Rows):
            return None
        newer = (
            (self.overlay.index, self.overlay.rows) if self.overlay.used else (NO_INDEX, NO_ROWS)
        )
        return self.base.index, self.base.rows, *newer

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        overlay = self.overlay
        found = self.base.read(keys, out)
        if overlay.used:
            at = overlay.find(keys)
            out[at >= 0] = overlay.rows[at[at >= 0]]
            found = np.where(at == ABSENT, found, at >= 0)
        return found

    def scan(self) -> Iterator[Chunk]:
        """Every row as it is at this call: in the base's order, and then the new keys."""
        overlay = self.overlay
        return _overlaid(self.base.scan(), overlay.copy()) if overlay.used else self.base.scan()


def _overlaid(chunks: Iterator[Chunk], overlay: Rows) -> Iterator[Chunk]:
    given = np.zeros(len(overlay.rows), bool)
    for keys, rows in chunks:
        at = overlay.find(keys)
        newer, rows = at >= 0, rows.copy()
        rows[newer], given[at[newer]] = overlay.rows[at[newer]], True
        kept = newer | (at == ABSENT)
        yield keys[kept], rows[kept]
    for keys, at in overlay.entries():
        keys, at = keys[at >= 0], at[at >= 0]
        yield keys[~given[at]], overlay.rows[at[~given[at]]]
