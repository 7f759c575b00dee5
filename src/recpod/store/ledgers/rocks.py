"""Rows in RocksDB as HPS lays them out: a column family for each table, raw keys and raw rows.

One process at a time can open a database for writing. The others read it as it was when they
opened it. A table's watermark is in the default column family, and is written with its rows.
"""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from recpod.errors import RecpodError, import_extra
from recpod.fs.locks import BusyError
from recpod.store.changes import Chunk, Mark, chunk_rows
from recpod.store.ledgers.rows import Rows
from recpod.store.locks import PATIENCE
from recpod.store.spec import TableSpec, as_bytes, from_bytes

if TYPE_CHECKING:
    from rocksdict import BlockBasedOptions, Options, Rdict, RdictIter

BLOCK_CACHE_BYTES = 1 << 26
"""For each table."""
_SST_BYTES = 1 << 28
_SST_FORMAT = 5
"""The newest that HPS's RocksDB 6.29 reads."""
_DATA_FILES = (".sst", ".log", ".blob")
T = TypeVar("T")


def is_database(path: Path) -> bool:
    return (path / "CURRENT").is_file()


def families(path: Path) -> list[str]:
    """The names of the column families, without the default one.

    A new database would delete the files in its folder that are named like its own, so a folder
    that has such files and no database is an error.
    """
    data_files = [file for file in path.glob("[0-9]*") if file.suffix in _DATA_FILES]
    if not is_database(path):
        if data_files:
            raise OSError(f"{path}, which holds {data_files[0].name} but no file CURRENT")
        return []
    names = _at_one_manifest(path, lambda: _library().Rdict.list_cf(str(path)))
    return [name for name in names if name != "default"]


class Family:
    """One table's rows, as a `Base`. Opening it raises OSError, and reading it `RecpodError`."""

    def __init__(self, database: "Rdict", path: Path, spec: TableSpec) -> None:
        self._path, self._spec = path, spec
        with _failing(path):
            # rocksdict's types do not say that a list of keys gets a list of values.
            self._rows: Any = database.get_column_family(spec.tag)
            self.watermark: str = (database.get(_watermark_key(spec.tag)) or b"").decode()

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        spec = self._spec
        hits = spec.can_hold(keys)
        with self._reading():
            values = self._rows.get(as_bytes(spec.pack_keys(keys[hits])))
            if None in values:
                hits[hits] = [value is not None for value in values]
                values = [value for value in values if value is not None]
            out[hits] = from_bytes(values, spec.row_bytes)
        return hits

    def scan(self) -> Iterator[Chunk]:
        with self._reading():
            cursor = self._rows.iter()
            cursor.seek_to_first()
        return self._chunks(cursor)

    def _chunks(self, cursor: "RdictIter") -> Iterator[Chunk]:
        spec, pairs = self._spec, _pairs(cursor)
        with self._reading():
            while batch := list(itertools.islice(pairs, chunk_rows(spec.row_bytes))):
                keys = from_bytes([key for key, _ in batch], spec.key_bytes)
                rows = from_bytes([row for _, row in batch], spec.row_bytes)
                yield spec.unpack_keys(keys.tobytes()), rows

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with _failing(self._path):
                yield
        except OSError as error:
            raise RecpodError(f"Cannot read {self._spec.name}: {error}.") from None


def snapshot(path: Path, spec: TableSpec) -> Family:
    return Family(_read_only(path, spec.tag), path, spec)


def first_pair(path: Path, tag: str) -> tuple[bytes, bytes] | None:
    """A key and its row, which show their sizes."""
    with _failing(path):
        cursor = _read_only(path, tag).get_column_family(tag).iter()
        cursor.seek_to_first()
        return next(_pairs(cursor), None)


@dataclass
class _Database:
    handle: "Rdict"
    process: int = field(default_factory=os.getpid)
    tags: set[str] = field(default_factory=set)


_OPEN: dict[Path, _Database] = {}
_OPENING = threading.RLock()


class Holder:
    """The right to write one table's column family."""

    def __init__(self, path: Path, spec: TableSpec, identity: str) -> None:
        self._path, self._spec, self._identity = path, spec, identity
        self._database = _OPEN[path]
        self._database.tags.add(spec.tag)
        self.family: Family | None = None

    @classmethod
    def claim(cls, path: Path, spec: TableSpec, identity: str) -> "Holder | None":
        """None if the database or the table has a holder, or cannot be written."""
        with _OPENING:
            if path not in _OPEN:
                try:
                    named = {name: _options() for name in ["default", *families(path)]}
                    with _failing(path):
                        _OPEN[path] = _Database(_library().Rdict(str(path), _options(), named))
                except (OSError, BusyError):
                    return None
            free = spec.tag not in _OPEN[path].tags and _OPEN[path].process == os.getpid()
            return cls(path, spec, identity) if free else None

    def __bool__(self) -> bool:
        """False in a forked child, where the parent still writes."""
        return self._database.process == os.getpid()

    def open(self) -> Family:
        self.family = Family(self._database.handle, self._path, self._spec)
        return self.family

    def load(self, rows: Rows, scratch: Path) -> None:
        """Replace all rows, by way of sorted files, which RocksDB takes in as they are."""
        assert rows.keys is not None
        spec = self._spec
        size = chunk_rows(spec.row_bytes)
        order = np.argsort(spec.pack_keys(rows.keys).view(f">u{spec.key_bytes}").ravel())
        per_file = max(_SST_BYTES // (8 + spec.row_bytes), 1)
        self._drop_family()
        with _failing(self._path):
            family = self._database.handle.create_column_family(spec.tag, _options())
            moving = _library().IngestExternalFileOptions()
            moving.set_move_files(True)
            for first in range(0, len(order), per_file):
                in_file = order[first : first + per_file]
                writer = _library().SstFileWriter(_options())
                writer.open(str(scratch))
                for start in range(0, len(in_file), size):
                    batch = in_file[start : start + size]
                    keys = as_bytes(spec.pack_keys(rows.keys[batch]))
                    for key, row in zip(keys, as_bytes(rows.rows[batch]), strict=True):
                        writer[key] = row
                writer.finish()
                family.ingest_external_file([str(scratch)], moving)
                scratch.unlink(missing_ok=True)

    def write(self, overlay: Rows, mark: Mark, sync: bool = False) -> None:
        """One atomic batch. The table's log has it already, so it need not be synced."""
        spec, handle = self._spec, self._database.handle
        with _failing(self._path):
            batch = _library().WriteBatch(True)
            family = handle.get_column_family_handle(spec.tag)
            for keys, places in overlay.entries():
                packed, live = spec.pack_keys(keys), places >= 0
                rows = as_bytes(overlay.rows[places[live]])
                for key, row in zip(as_bytes(packed[live]), rows, strict=True):
                    batch.put(key, row, family)
                for key in as_bytes(packed[~live & spec.can_hold(keys)]):
                    batch.delete(key, family)
            batch.put(_watermark_key(spec.tag), f"{self._identity} {mark}".encode())
            handle.write(batch)
            if sync:
                handle.flush_wal(True)

    def has_foreign_rows(self) -> bool:
        """Whether the column family has rows that this table did not write."""
        if self._spec.tag not in families(self._path) or self._is_ours():
            return False
        return first_pair(self._path, self._spec.tag) is not None

    def give_up(self, keep_rows: bool) -> None:
        """Clear a removed table, unless a later one of the same name has taken its rows over."""
        with contextlib.suppress(OSError), _failing(self._path):
            if self._is_ours():
                if not keep_rows:
                    self._drop_family()
                self._database.handle.delete(_watermark_key(self._spec.tag))

    def release(self) -> None:
        """The database closes once nothing refers to it."""
        with _OPENING:
            self._database.tags.discard(self._spec.tag)
            if not self._database.tags:
                del _OPEN[self._path]
            del self._database, self.family

    def _is_ours(self) -> bool:
        with _failing(self._path):
            watermark = self._database.handle.get(_watermark_key(self._spec.tag)) or b""
        return watermark.startswith(self._identity.encode())

    def _drop_family(self) -> None:
        with _failing(self._path):
            watermark = f"{self._identity} {Mark(-1, 0)}"  # which no log leads to
            self._database.handle.put(_watermark_key(self._spec.tag), watermark.encode())
            if self._spec.tag in families(self._path):
                self._database.handle.drop_column_family(self._spec.tag)


def _library() -> Any:
    return import_extra("rocksdict", "rocksdb")


def _options() -> "Options":
    library = _library()
    options = library.Options(raw_mode=True)
    options.create_if_missing(True)
    options.optimize_for_point_lookup(BLOCK_CACHE_BYTES >> 20)
    options.set_block_based_table_factory(_sst_options())
    options.set_compression_type(library.DBCompressionType.none())  # floats do not compress
    return options


def _sst_options() -> "BlockBasedOptions":
    """The options of `optimize_for_point_lookup`, in a format that HPS can still open."""
    library = _library()
    options = library.BlockBasedOptions()
    options.set_format_version(_SST_FORMAT)
    options.set_checksum_type(library.ChecksumType.crc32c())
    options.set_data_block_index_type(library.DataBlockIndexType.binary_and_hash())
    options.set_bloom_filter(10, False)
    options.set_block_cache(library.Cache(BLOCK_CACHE_BYTES))
    return options


def _read_only(path: Path, tag: str) -> "Rdict":
    library = _library()
    named = {"default": _options(), tag: _options()}
    if not is_database(path):
        raise OSError(f"{path} holds no RocksDB database")
    access = library.AccessType.read_only()
    return _at_one_manifest(path, lambda: library.Rdict(str(path), _options(), named, access))


def _at_one_manifest(path: Path, read: Callable[[], T]) -> T:
    """What `read` returns or raises, from a call during which the holder retired no file.

    A reader opens the manifest first and the write-ahead logs second. If the holder flushes a log
    in between, RocksDB reports no error, and the reader lacks that log's rows. No lock can hold a
    flush back, since RocksDB starts them by itself, but each one grows the manifest.
    """
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        before = _file_states(path)
        try:
            with _failing(path):
                result = read()
        except OSError:
            if before <= _file_states(path):
                raise
        else:
            if before <= _file_states(path):
                return result
    raise BusyError(f"RocksDB at {path} kept changing for {PATIENCE:g} seconds. Try again.")


def _file_states(path: Path) -> set[tuple[str, int]]:
    """The name of each file that opening reads, with its size if it is a manifest."""
    states = set()
    for file in path.iterdir():
        if file.name.startswith("MANIFEST-"):
            with contextlib.suppress(FileNotFoundError):
                states.add((file.name, file.stat().st_size))
        elif file.suffix in _DATA_FILES or file.name.startswith("OPTIONS-"):
            states.add((file.name, 0))
    return states


def _pairs(cursor: "RdictIter") -> Iterator[tuple[bytes, bytes]]:
    while cursor.valid():
        yield cursor.key(), cursor.value()
        cursor.next()
    cursor.status()  # a damaged block ends the rows as the last one does


def _watermark_key(tag: str) -> bytes:
    return f"recpod/1/{tag}".encode()


@contextlib.contextmanager
def _failing(path: Path) -> Iterator[None]:
    """rocksdict raises plain `Exception`s."""
    try:
        yield
    except (RecpodError, OSError):
        raise
    except Exception as error:
        raise OSError(f"RocksDB at {path}: {error}") from None
