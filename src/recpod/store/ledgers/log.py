"""The append-only file of a table's updates. docs/formats.md has the layout."""

import json
import os
import struct
import weakref
from array import array
from pathlib import Path

import numpy as np
import xxhash

from recpod.store.changes import Mark, Update, merged

_STAMP = struct.Struct("<Q")
_HEADER = struct.Struct("<Q5q")  # stamp, version, rows afterwards, upserts, deletes, JSON bytes
_LEAST_COST = 4096


def encode(before: Mark, update: Update, count: int) -> tuple[Mark, bytearray]:
    """The record that follows `before`, and the mark that it leads to."""
    positions = json.dumps(update.positions).encode() if update.positions else b""
    upserts, deletes = len(update.keys), len(update.deleted)
    record = bytearray(_HEADER.pack(0, before.version + 1, count, upserts, deletes, len(positions)))
    for part in (update.keys, update.deleted, update.rows):
        record += np.ascontiguousarray(part).ravel().data
    record += positions
    stamp = _stamp(before.stamp, record)
    _STAMP.pack_into(record, 0, stamp)
    return Mark(before.version + 1, stamp), record


def _stamp(previous: int, record: bytes | bytearray) -> int:
    return xxhash.xxh3_64_intdigest(memoryview(record)[_STAMP.size :], previous)


class Log:
    """Knows the records that `extend` has checked. It stays readable once its file is deleted."""

    def __init__(self, path: Path, start: Mark, count: int, row_bytes: int) -> None:
        self.path, self.start, self.count, self._row_bytes = path, start, count, row_bytes
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._ends, self._stamps = array("q", [0]), array("Q", [start.stamp])

    @property
    def mark(self) -> Mark:
        return Mark(self.start.version + len(self._stamps) - 1, self._stamps[-1])

    @property
    def cost(self) -> int:
        """What replaying it takes, as bytes. Small records cost more than their size."""
        return max(self._ends[-1], _LEAST_COST * (len(self._ends) - 1))

    def has(self, mark: Mark) -> bool:
        index = mark.version - self.start.version
        return 0 <= index < len(self._stamps) and self._stamps[index] == mark.stamp

    def extend(self, version: int) -> None:
        """Check the records up to `version`. One that is cut or changed is a ValueError."""
        size = os.fstat(self._descriptor).st_size
        while self.mark.version < version:
            first = self._ends[-1]
            whole = False
            if first + _HEADER.size <= size:
                header = self._read(first, _HEADER.size)
                stamp, _, count, upserts, deletes, extra = _HEADER.unpack(header)
                length = _HEADER.size + upserts * (8 + self._row_bytes) + 8 * deletes + extra
                whole = 0 < length <= size - first
            if not whole or _stamp(self._stamps[-1], self._read(first, length)) != stamp:
                raise ValueError(f"{self.path} lacks a whole version {self.mark.version + 1}")
            self._ends.append(first + length)
            self._stamps.append(stamp)
            self.count = count

    def between(self, before: int, after: int) -> Update:
        """What takes the table from one version to another."""
        updates = [self._update(version - self.start.version) for version in range(before, after)]
        return updates[0] if len(updates) == 1 else merged(updates, self._row_bytes)

    def append(self, record: bytearray) -> None:
        """Write after the last known record, over anything that a killed writer left there."""
        with self.path.open("r+b") as file:
            file.truncate(self._ends[-1])
            file.seek(self._ends[-1])
            file.write(record)
            file.flush()
            os.fsync(file.fileno())

    def _update(self, index: int) -> Update:
        record = self._read(self._ends[index], self._ends[index + 1] - self._ends[index])
        *_, upserts, deletes, extra = _HEADER.unpack_from(record)
        keys = np.frombuffer(record, "<i8", upserts + deletes, _HEADER.size)
        rows = np.frombuffer(record, "u1", upserts * self._row_bytes, _HEADER.size + keys.nbytes)
        positions = json.loads(record[-extra:]) if extra else {}
        return Update(keys[:upserts], rows.reshape(-1, self._row_bytes), keys[upserts:], positions)

    def _read(self, first: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, first)
