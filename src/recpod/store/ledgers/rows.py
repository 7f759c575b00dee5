"""Rows behind a key index, in files or in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from recpod.kernel_cache import frozen
from recpod.keys import buckets
from recpod.keys.buckets import ABSENT, DELETED
from recpod.store.changes import Chunk, Update, chunk_rows
from recpod.store.ledgers import mapping

NO_INDEX = frozen(np.zeros((0, 8), np.int64))
NO_ROWS = frozen(np.zeros((0, 0), np.uint8))


class Rows:
    """Rows that never change. With `keys`, in the order of `rows`, a scan keeps that order."""

    def __init__(self, index: np.ndarray, rows: np.ndarray, keys: np.ndarray | None = None) -> None:
        self.index, self.rows, self.keys = frozen(index), frozen(rows), keys

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or `ABSENT` or `DELETED`."""
        return buckets.find(self.index, frozen(keys))

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy the rows that are here into `out`, and say which those are."""
        places = self.find(keys)
        hits = places >= 0
        out[hits] = self.rows[places[hits]]
        return hits

    def scan(self) -> Iterator[Chunk]:
        size = chunk_rows(self.rows.shape[1])
        if self.keys is None:
            for keys, places in self.entries():
                yield keys[places >= 0], self.rows[places[places >= 0]]
            return
        for first in range(0, len(self.keys), size):
            yield self.keys[first : first + size], self.rows[first : first + size]

    def entries(self) -> Iterator[Chunk]:
        """Every key of the index, with its row's number or `DELETED`."""
        size = chunk_rows(self.rows.shape[1]) // 3 + 1
        for first in range(0, len(self.index), size):
            yield buckets.entries(self.index[first : first + size])


class MutableRows(Rows):
    """Rows in private memory. Nothing may read them while they change.

    With `tombstones` it remembers deleted keys, and so can lie over older rows.
    """

    def __init__(self, row_bytes: int, room: int = 0, tombstones: bool = False) -> None:
        self._tombstones = tombstones
        self._index = mapping.zeros((buckets.buckets_for(room), 8), np.int64)
        self._rows = mapping.zeros((room, row_bytes), np.uint8)
        self.used = 0
        """An upper bound on both the rows taken and the keys in the index."""
        super().__init__(self._index, self._rows)

    @classmethod
    def of(cls, chunks: Iterable[Chunk], row_bytes: int, count: int) -> "MutableRows":
        rows = cls(row_bytes, cls.room_for(count))
        for keys, chunk in chunks:
            rows.put(keys, chunk)
        return rows

    @staticmethod
    def room_for(count: int) -> int:
        return count + count // 25

    def apply(self, update: Update) -> None:
        self._make_room(len(update.keys) + len(update.deleted))
        self.put(update.keys, update.rows)
        self._delete(update.deleted)

    def put(self, keys: np.ndarray, rows: np.ndarray) -> int:
        """Write the rows of distinct keys. Returns how many of them are new."""
        self._make_room(len(keys))
        places = self.find(keys)
        new = np.flatnonzero(places < 0)
        places[new] = np.arange(self.used, self.used + len(new))
        self._rows[places] = rows
        self.used += len(new)
        buckets.assign(self._index, frozen(keys[new]), places[new])
        return len(new)

    def copy(self) -> Rows:
        return Rows(self._index.copy(), self._rows[: self.used].copy())

    def _delete(self, keys: np.ndarray) -> None:
        known = self.find(keys) != ABSENT
        if self._tombstones:
            self.used += int(np.count_nonzero(~known))
        gone = keys if self._tombstones else keys[known]
        buckets.assign(self._index, frozen(gone), np.full(len(gone), DELETED))

    def _make_room(self, more: int) -> None:
        """Move to larger arrays if need be, and leave behind the rows that no key points at."""
        if self.used + more <= len(self._rows):
            return
        live = sum(int(np.sum((places >= 0) | self._tombstones)) for _, places in self.entries())
        room = live + more + max(live // 4, 1024)
        larger = MutableRows(self._rows.shape[1], room, self._tombstones)
        for keys, places in self.entries():
            larger.put(keys[places >= 0], self._rows[places[places >= 0]])
            larger._delete(keys[places < 0])
        vars(self).update(vars(larger))
