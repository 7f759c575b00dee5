"""An update to a table, and the watermark that says which updates something holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from recpod.keys.index import distinct

Chunk = tuple[np.ndarray, np.ndarray]
"""Some keys, and their rows."""

NO_KEYS = np.zeros(0, np.int64)


class Mark(NamedTuple):
    """A table's state. The stamp hashes its whole history, so equal marks mean equal rows."""

    version: int
    stamp: int

    def __str__(self) -> str:
        return f"{self.version}:{self.stamp:016x}"

    @classmethod
    def parse(cls, text: str) -> "Mark":
        version, stamp = text.split(":")
        return cls(int(version), int(stamp, 16))


@dataclass(frozen=True)
class Update:
    """Rows to write and keys to delete. No key occurs twice in it.

    `positions` say how far it takes the table in each stream.
    """

    keys: np.ndarray
    rows: np.ndarray
    deleted: np.ndarray
    positions: dict[str, int] = field(default_factory=dict)

    def same_rows(self, other: "Update") -> bool:
        pairs = (self.keys, other.keys), (self.rows, other.rows), (self.deleted, other.deleted)
        return all(np.array_equal(*pair) for pair in pairs)


def merged(updates: Sequence[Update], row_bytes: int) -> Update:
    """One update with the effect of these in turn. Each may even repeat a key: the last wins."""
    keys = [NO_KEYS]
    sources = [NO_KEYS]  # each key's row among all the updates' rows, or -1 for a deletion
    positions = {}
    first = 0
    for update in updates:
        keys += [update.keys, update.deleted]
        sources += [np.arange(first, first + len(update.keys)), np.full(len(update.deleted), -1)]
        first += len(update.keys)
        positions.update(update.positions)
    unique, inverse = distinct(np.concatenate(keys))
    last = np.zeros(len(unique), np.int64)
    np.maximum.at(last, inverse, np.arange(len(inverse)))
    source = np.concatenate(sources)[last]
    no_rows = np.zeros((0, row_bytes), np.uint8)
    rows = np.concatenate([no_rows, *(update.rows for update in updates)])
    is_upsert = source >= 0
    return Update(unique[is_upsert], rows[source[is_upsert]], unique[~is_upsert], positions)


def chunk_rows(row_bytes: int) -> int:
    """How many rows a scan or an import handles at once."""
    return max((1 << 24) // (row_bytes + 64), 1)
