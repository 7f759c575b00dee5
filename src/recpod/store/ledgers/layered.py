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
        if not self.overlay.used:
            return self.base.index, self.base.rows, NO_INDEX, NO_ROWS
        return self.base.index, self.base.rows, self.overlay.index, self.overlay.rows

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        overlay = self.overlay
        hits = self.base.read(keys, out)
        if overlay.used:
            places = overlay.find(keys)
            out[places >= 0] = overlay.rows[places[places >= 0]]
            hits = np.where(places == ABSENT, hits, places >= 0)
        return hits

    def scan(self) -> Iterator[Chunk]:
        """Every row as it is at this call: in the base's order, and then the new keys."""
        overlay = self.overlay
        return _overlaid(self.base.scan(), overlay.copy()) if overlay.used else self.base.scan()


def _overlaid(chunks: Iterator[Chunk], overlay: Rows) -> Iterator[Chunk]:
    is_yielded = np.zeros(len(overlay.rows), bool)
    for keys, rows in chunks:
        places = overlay.find(keys)
        newer = places >= 0
        rows = rows.copy()
        rows[newer] = overlay.rows[places[newer]]
        is_yielded[places[newer]] = True
        is_live = newer | (places == ABSENT)
        yield keys[is_live], rows[is_live]
    for keys, places in overlay.entries():
        keys, places = keys[places >= 0], places[places >= 0]
        is_new = ~is_yielded[places]
        yield keys[is_new], overlay.rows[places[is_new]]
