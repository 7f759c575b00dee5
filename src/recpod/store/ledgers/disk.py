"""The ledger of a table in a folder, whose rows are in mapped files or in RocksDB."""

import contextlib
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import Chunk, Mark, Update, chunk_rows, merged
from recpod.store.ledgers import mapping, rocks
from recpod.store.ledgers.base import WRITER_PATIENCE, Ledger, RemovedError
from recpod.store.ledgers.files import KEYS, Checksum, open_files, write_files
from recpod.store.ledgers.folder import HOT, Generation, Head, TableFolder
from recpod.store.ledgers.layered import Base, Direct, Layered
from recpod.store.ledgers.log import Log, encode
from recpod.store.ledgers.rows import Rows
from recpod.store.ledgers.source import RowSource
from recpod.store.spec import TableSpec

log = logging.getLogger(__name__)

LEAST_LOG_BYTES = 1 << 26
"""A log is compacted above this cost. With files, it must also pass a sixteenth of the base."""


@dataclass(frozen=True)
class _OpenGeneration:
    """A generation in use. `logs` ends with its own, after the one that led to it if known."""

    number: int
    start: Generation
    logs: tuple[Log, ...]
    layers: Layered
    hot: np.ndarray | None


class DiskLedger(Ledger):
    """Any number of processes read and write it. Of those, one may hold its RocksDB."""

    tier = "disk"

    def __init__(self, folder: TableFolder, spec: TableSpec) -> None:
        self.folder, self.spec, self.identity = folder, spec, folder.identity
        self._word = folder.word
        self._seen = -1
        """The head's word that this ledger has caught up with."""
        self._open: _OpenGeneration
        self._holder: rocks.Holder | None = None
        self.needs_keeping = folder.rocksdb is not None and not folder.rocksdb["read_only"]
        self._claim()
        try:
            self.prepare()()
        except BaseException:
            self.close()
            raise
        self.tidy()

    @property
    def start(self) -> Generation:
        return self._open.start

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        return self._open.layers.read(keys, out)

    def scan(self) -> Iterator[Chunk]:
        return self._open.layers.scan()

    def hottest(self) -> Iterator[np.ndarray]:
        hot, size = self._open.hot, chunk_rows(self.spec.row_bytes)
        if hot is None:
            return super().hottest()
        imported = (hot[first : first + size] for first in range(0, len(hot), size))
        return itertools.chain(imported, super().hottest())

    def direct(self) -> Direct | None:
        return self._open.layers.direct()

    def behind(self) -> bool:
        return self._word[0] != self._seen

    def prepare(self) -> Callable[[], None]:
        def read(head: Head) -> Callable[[], None]:
            if self._seen >= 0 and head.generation == self._open.number:
                return self._extend(head.word, head.version)
            return self._reopen(head.generation)

        return self.folder.at_head(read)

    def tidy(self) -> None:
        """Write the overlay through to RocksDB. Until it is cleared, it hides those very keys."""
        layers = self._open.layers
        if self._holder and layers.base is self._holder.family and layers.overlay.used:
            try:
                self._holder.write(layers.overlay, self.mark)
                layers.clear()
            except OSError as error:
                log.warning(f"{self.spec.name}: updates wait in the log, because {error}.")

    def between(self, before: int, after: int) -> Update | None:
        logs = self._open.logs
        if before < logs[0].start.version:
            return None
        parts = []
        for updates in logs:
            first, last = max(before, updates.start.version), min(after, updates.mark.version)
            if first < last:
                parts.append(updates.between(first, last))
        return parts[0] if len(parts) == 1 else merged(parts, self.spec.row_bytes)

    def since(self, mark: Mark) -> Update | None:
        is_logged = any(updates.has(mark) for updates in self._open.logs)
        if mark.version > self.mark.version or not is_logged:
            return None
        return self.between(mark.version, self.mark.version)

    @contextlib.contextmanager
    def writing(self, seconds: float = WRITER_PATIENCE) -> Iterator[None]:
        try:
            with self.folder.writing(seconds):
                yield
        except OSError as error:
            self.folder.head()  # which says so if the table was removed
            raise RecpodError(
                f"Cannot write {self.folder.path}: {error.strerror or error}."
            ) from error

    def append(self, update: Update, count: int) -> None:
        after, record = encode(self.mark, update, count)
        self._open.logs[-1].append(record)
        self.folder.commit(self._open.number, after.version)

    def replace(self, source: RowSource) -> None:
        with self.folder.next_generation() as draft:
            version = self.mark.version + 1
            start = Generation.imported(draft, self.spec, source, version, self.positions)
            if source.fingerprint is None:  # an HPS config must still notice that its files change
                last_files = {name: self.origin[name] for name in ("files", "checksum")}
                start = replace(start, origin=start.origin | last_files | {"overwritten": True})
            start.save(draft)

    def compaction_due(self) -> bool:
        cost = self._open.logs[-1].cost
        if not self.needs_keeping:
            return cost > max(LEAST_LOG_BYTES, self.start.count * self.spec.row_bytes // 16)
        wanted = cost > LEAST_LOG_BYTES or self.start.checksum is not None
        return wanted and self._claim()

    def compact(self) -> None:
        start = replace(self.start, count=self.count, positions=self.positions, adopted=None)
        start = replace(start, version=self.mark.version, stamp=self.mark.stamp, checksum=None)
        with self.folder.next_generation() as draft:
            if self._holder:
                self._settle(self._holder, draft)
            else:
                self._check_base()  # or the new checksum would vouch for damaged rows
                start = replace(start, checksum=write_files(draft, self.scan(), "the table").value)
            start.save(draft)

    def verify(self) -> None:
        """Read every row of the base. The log was checked on opening."""
        with self.folder.reading():
            self._check_base()
            count = sum(len(keys) for keys, _ in self.scan())
            if count != self.count:
                raise ValueError(f"it holds {count:,} rows where {self.count:,} are expected")

    def close(self) -> None:
        if holder := self._holder:
            self._holder = None
            try:
                self.folder.head()
            except RemovedError:
                never_opened = self._seen < 0
                holder.give_up(keep_rows=never_opened or "adopted" in self.origin)
            except ValueError:
                pass
            finally:
                holder.release()

    def _claim(self) -> bool:
        """Threads may claim at once, and the one that gets nothing must not undo the other."""
        if self.needs_keeping and not self._holder:
            holder = rocks.Holder.claim(self._database, self.spec, self.identity)
            if holder:
                self._holder = holder
        return bool(self._holder)

    @property
    def _database(self) -> Path:
        return database_of(self.folder)

    def _extend(self, word: int, version: int) -> Callable[[], None]:
        current_log = self._open.logs[-1]
        current_log.extend(version)
        update = current_log.between(self.mark.version, current_log.mark.version)

        def adopt() -> None:
            self._open.layers.overlay.apply(update)
            self.positions = self.positions | update.positions
            self.mark, self.count, self._seen = current_log.mark, current_log.count, word

        return adopt

    def _reopen(self, number: int) -> Callable[[], None]:
        path = self.folder.path / str(number)
        start = self.folder.generation(number)
        new_log = self.folder.open_log(number, start)
        base, base_mark = self._base(path, start)
        hot = None
        if (path / HOT).exists():
            hot = mapping.mapped(path / HOT, ((path / HOT).stat().st_size // 8,), np.int64)
        word, current_number, version = (
            self.folder.head()
        )  # again, because RocksDB may be ahead by now
        if current_number != number:
            raise ValueError("the generation is past")
        new_log.extend(version)
        if base_mark is None or not new_log.has(base_mark):
            raise ValueError(f"{self._database} holds other rows for it than its log leads to")
        logged = new_log.between(start.version, version)
        layers = Layered(base, self.spec.row_bytes)
        if base_mark.version == start.version:
            layers.overlay.apply(logged)
        else:
            layers.overlay.apply(new_log.between(base_mark.version, version))
        opened = _OpenGeneration(
            number, start, (*self._leading_to(start.mark), new_log), layers, hot
        )
        positions = start.positions | logged.positions

        def adopt() -> None:
            self._open, self.positions = opened, positions
            self.origin = start.origin
            self.mark, self.count, self._seen = new_log.mark, new_log.count, word

        return adopt

    def _base(self, path: Path, start: Generation) -> tuple[Base, Mark | None]:
        """A generation's rows, and the state that they are in."""
        if start.checksum is not None:
            return open_files(path, start.count, self.spec.row_bytes), start.mark
        family = self._holder.open() if self._holder else rocks.snapshot(self._database, self.spec)
        if family.watermark == start.adopted:
            return family, start.mark
        identity, _, mark = family.watermark.partition(" ")
        return family, Mark.parse(mark) if identity == self.identity else None

    def _leading_to(self, mark: Mark) -> tuple[Log, ...]:
        """The last generation's log, if it ends at `mark`. Tiers catch up from it."""
        if self._seen < 0:
            return ()
        last = self._open.logs[-1]
        with contextlib.suppress(ValueError):
            last.extend(mark.version)
        return (last,) if last.mark == mark else ()

    def _settle(self, holder: rocks.Holder, draft: Path) -> None:
        """Put every row in RocksDB. The order of the import is kept, for warming."""
        layers = self._open.layers
        path = self.folder.path / str(self._open.number)
        draft.mkdir()
        if isinstance(layers.base, Rows):
            if self.origin.get("vacant") and holder.has_foreign_rows():
                raise RecpodError(
                    f"another program has written its rows in {self._database} since the import. "
                    "Remove the table and open the config again, to choose which rows to keep."
                )
            holder.load(layers.base, draft / "rows.sst")
        holder.write(layers.overlay, self.mark, sync=True)
        for name in (KEYS, HOT):
            if (path / name).exists():
                try:
                    os.link(path / name, draft / HOT)
                except OSError:
                    shutil.copyfile(path / name, draft / HOT)

    def _check_base(self) -> None:
        base = self._open.layers.base
        if not isinstance(base, Rows):
            return
        checksum = Checksum()
        for keys, rows in base.scan():
            if (base.find(keys) != np.arange(checksum.count, checksum.count + len(keys))).any():
                raise OSError("its index does not match its keys")
            checksum.add(keys, rows)
        if checksum.value != self.start.checksum:
            raise OSError("its rows do not match their checksum")


def database_of(folder: TableFolder) -> Path:
    """Its path is stored from the store's root where it can be, so that they move together."""
    assert folder.rocksdb
    return (folder.path.parents[1] / folder.rocksdb["path"]).resolve()
