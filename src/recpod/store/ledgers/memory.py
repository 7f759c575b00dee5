"""Ledgers without a folder: a table that lives only in memory, and one that never changes."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np

from recpod.keys.index import first_repeat
from recpod.store.changes import Chunk, Mark, Update, merged
from recpod.store.ledgers import log
from recpod.store.ledgers.base import WRITER_PATIENCE, Ledger
from recpod.store.ledgers.files import Checksum, repeated_key
from recpod.store.ledgers.layered import Direct
from recpod.store.ledgers.rows import NO_INDEX, NO_ROWS, MutableRows, Rows
from recpod.store.ledgers.source import RowSource
from recpod.store.locks import Mutex
from recpod.store.spec import TableSpec

_RECENT_UPDATES = 1024
_RECENT_BYTES = 1 << 26


class FixedLedger(Ledger):
    """Mapped files, such as a bundle's. `stamp` must follow from their content."""

    tier = "disk"

    def __init__(self, spec: TableSpec, rows: Rows, stamp: int) -> None:
        self.spec, self._rows = spec, rows
        self.identity = f"{spec.name}/{stamp:x}"
        self.mark = Mark(0, stamp)
        self.count = len(rows.rows)
        self.positions = {}

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._rows.read(keys, out)

    def scan(self) -> Iterator[Chunk]:
        return self._rows.scan()

    def direct(self) -> Direct:
        return self._rows.index, self._rows.rows, NO_INDEX, NO_ROWS


class MemoryLedger(Ledger):
    """It remembers its latest updates, so that a cache can follow them."""

    tier = "ram"

    def __init__(self, spec: TableSpec, source: RowSource) -> None:
        self.spec = spec
        self.identity = secrets.token_hex(8)
        self.positions = {}
        self._writer = Mutex(spec.name)
        self._recent: deque[tuple[Mark, Update]] = deque()
        self._recent_bytes = 0
        self._pending: Callable[[], None] | None = None
        self._rows, self.mark, self.count = self._load(source, 0)

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._rows.read(keys, out)

    def scan(self) -> Iterator[Chunk]:
        return self._rows.copy().scan()

    def hottest(self) -> Iterator[np.ndarray]:
        return (keys for keys, _ in Rows(self._rows.index, self._rows.rows).entries())

    def direct(self) -> Direct:
        return self._rows.index, self._rows.rows, NO_INDEX, NO_ROWS

    def behind(self) -> bool:
        return self._pending is not None

    def prepare(self) -> Callable[[], None]:
        return self._pending or super().prepare()

    def between(self, before: int, after: int) -> Update | None:
        updates = [update for mark, update in self._recent if before <= mark.version < after]
        if len(updates) != after - before:
            return None
        return updates[0] if len(updates) == 1 else merged(updates, self.spec.row_bytes)

    def since(self, mark: Mark) -> Update | None:
        known = any(mark == before for before, _ in reversed(self._recent))
        return self.between(mark.version, self.mark.version) if known else None

    def writing(self, seconds: float = WRITER_PATIENCE) -> AbstractContextManager[None]:
        return self._writer.held(seconds)

    def append(self, update: Update, count: int) -> None:
        after, _ = log.encode(self.mark, update, count)
        copied = Update(update.keys.copy(), update.rows.copy(), update.deleted.copy())

        def adopt() -> None:
            self._rows.apply(copied)
            self._remember(copied)
            self.positions = self.positions | update.positions
            self.mark, self.count = after, count
            self._pending = None

        self._pending = adopt

    def replace(self, source: RowSource) -> None:
        loaded = self._load(source, self.mark.version + 1)

        def adopt() -> None:
            self._recent.clear()
            self._rows, self.mark, self.count = loaded
            self._recent_bytes = 0
            self._pending = None
            self.origin = {"version": self.mark.version}

        self._pending = adopt

    def _remember(self, update: Update) -> None:
        self._recent.append((self.mark, update))
        self._recent_bytes += update.rows.nbytes + update.deleted.nbytes
        while len(self._recent) > _RECENT_UPDATES or self._recent_bytes > _RECENT_BYTES:
            _, oldest = self._recent.popleft()
            self._recent_bytes -= oldest.rows.nbytes + oldest.deleted.nbytes

    def _load(self, source: RowSource, version: int) -> tuple[MutableRows, Mark, int]:
        rows = MutableRows(self.spec.row_bytes, MutableRows.room_for(source.count or 0))
        checksum = Checksum()
        for keys, encoded in source.encoded(self.spec):
            is_repeat = rows.find(keys) >= 0
            if (within_chunk := first_repeat(keys)) is not None:
                is_repeat[within_chunk] = True
            if is_repeat.any():
                first = int(is_repeat.argmax())
                raise repeated_key(source.label, keys[first], checksum.count + first)
            rows.put(keys, encoded)
            checksum.add(keys, encoded)
        return rows, checksum.mark(self.spec, version), checksum.count
