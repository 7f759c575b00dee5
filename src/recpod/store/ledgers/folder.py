"""A table's folder: its head, its generations, and how each is published. See docs/formats.md."""

import contextlib
import json
import mmap
import os
import secrets
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, TypeVar

import xxhash

from recpod.errors import RecpodError, quote
from recpod.fs.atomic import DRAFTS, draft_in, publishing, remove
from recpod.fs.locks import locked_file
from recpod.fs.seals import Seal
from recpod.store.changes import Mark
from recpod.store.ledgers.base import RemovedError
from recpod.store.ledgers.files import INDEX, KEYS, VECTORS, write_files
from recpod.store.ledgers.log import Log
from recpod.store.ledgers.source import RowSource
from recpod.store.spec import TableSpec

FORMAT = 1
TABLE, HEAD, BASE, LOG, LOCK = "table.json", "head", "base.json", "log", "lock"
HOT = "hot"
_GENERATION_FILES = {BASE, LOG, KEYS, VECTORS, INDEX, HOT}
_HEAD = struct.Struct("<QQ")  # the word, and its checksum
_REMOVED = 2**64 - 1
_VERSION_BITS = 40
_GENERATIONS = 2**24 - 1
_SEAL = Seal("seal")
T = TypeVar("T")


class RocksLocation(TypedDict):
    """A table's database. A relative `path` starts at the store's root."""

    path: str
    read_only: bool


class Head(NamedTuple):
    """One word holds both the generation in force and the version, so they change together."""

    word: int
    generation: int
    version: int


@dataclass(frozen=True)
class Generation:
    """What a generation starts from. Its rows are in its own files if it has their `checksum`.

    Otherwise they are in RocksDB, where `adopted` is the watermark of rows that were found there.
    `origin` describes the last import, and docs/formats.md lists its fields.
    """

    version: int
    stamp: int
    count: int
    checksum: int | None
    origin: dict[str, Any]
    positions: dict[str, int] = field(default_factory=dict)
    adopted: str | None = None

    @property
    def mark(self) -> Mark:
        return Mark(self.version, self.stamp)

    @classmethod
    def imported(
        cls,
        draft: Path,
        spec: TableSpec,
        source: RowSource,
        version: int,
        positions: dict[str, int],
    ) -> "Generation":
        """Write a source's rows into `draft`."""
        checksum = write_files(draft, source.encoded(spec), source.label)
        origin = {"version": version, "checksum": checksum.value, "files": source.fingerprint}
        mark = checksum.mark(spec, version)
        return cls(mark.version, mark.stamp, checksum.count, checksum.value, origin, positions)

    def save(self, draft: Path) -> None:
        draft.mkdir(parents=True, exist_ok=True)
        _write_sealed(draft / BASE, asdict(self))
        (draft / LOG).touch()


class TableFolder:
    """`word[0]` is the head as it is now, in any process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        name = f"{path.parent.name}/{path.name}"
        with self.reading():
            try:
                stored = _read_sealed(path / TABLE)
                self._head = os.open(path / HEAD, os.O_RDONLY)
            except FileNotFoundError:
                if path.exists():
                    raise
                raise RemovedError(f"The table {name} was removed.") from None
            weakref.finalize(self, os.close, self._head)
            self.word = memoryview(mmap.mmap(self._head, 16, access=mmap.ACCESS_READ)).cast("Q")
            self.spec = TableSpec.of(name, **stored["spec"])
            self.identity: str = stored["id"]
            self.rocksdb: RocksLocation | None = stored["rocksdb"]

    @staticmethod
    def describe(
        draft: Path, spec: TableSpec, rocksdb: RocksLocation | None, first: Generation
    ) -> None:
        """Complete a new table's folder, whose first generation is `draft / "0"`."""
        first.save(draft / "0")
        stored = {"format": FORMAT, "id": secrets.token_hex(8), "spec": spec.to_json()}
        _write_sealed(draft / TABLE, {**stored, "rocksdb": rocksdb})
        (draft / HEAD).write_bytes(_pack(first.version))
        (draft / LOCK).touch()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise RecpodError(f"Cannot read {error.filename}: {error.strerror}.") from None
        except (OSError, ValueError) as error:
            raise RecpodError(
                f"The table {self.path} is damaged: {error}. Restore it, or remove it and import "
                "it again."
            ) from None

    def head(self) -> Head:
        for _ in range(50):
            packed = os.pread(self._head, _HEAD.size, 0)
            word = int.from_bytes(packed[:8], "little")
            if packed == _pack(word):
                if word == _REMOVED:
                    raise RemovedError(f"The table {self.spec.name} was removed.")
                return Head(word, word >> _VERSION_BITS, word % (1 << _VERSION_BITS))
            time.sleep(0.002)  # it may be half written
        raise ValueError(f"{self.path / HEAD} does not match its checksum")

    def generation(self, number: int) -> Generation:
        return Generation(**_read_sealed(self.path / str(number) / BASE))

    def state(self) -> tuple[Generation, int]:
        """The generation in force, and the version."""
        return self.at_head(lambda head: (self.generation(head.generation), head.version))

    def log(self) -> Log:
        """The log in force, checked to its end."""

        def read(head: Head) -> Log:
            log = self.open_log(head.generation, self.generation(head.generation))
            log.extend(head.version)
            return log

        return self.at_head(read)

    def open_log(self, number: int, start: Generation) -> Log:
        return Log(self.path / str(number) / LOG, start.mark, start.count, self.spec.row_bytes)

    def at_head(self, read: Callable[[Head], T]) -> T:
        """Call `read`, and again if a writer deleted the head's generation meanwhile."""
        with self.reading():
            while True:
                head = self.head()
                try:
                    return read(head)
                except (OSError, ValueError):
                    if self.head().generation == head.generation:
                        raise

    def writing(self, seconds: float) -> AbstractContextManager[None]:
        busy = f"Another writer has held {self.spec.name} for {seconds:g} seconds. Try again."
        return locked_file(self.path / LOCK, seconds, busy=busy)

    def commit(self, number: int, version: int) -> None:
        """The moment at which a change happens. Only the holder of `writing` may call it."""
        self._write_head(number << _VERSION_BITS | version)

    @contextlib.contextmanager
    def next_generation(self) -> Iterator[Path]:
        """A draft to save a generation in. At the end it is in force, and the last is deleted."""
        number = (self.head().generation + 1) % _GENERATIONS
        self._sweep()
        with publishing(self.path / str(number)) as draft:
            yield draft
        self.commit(number, self.generation(number).version)
        self._sweep()

    def mark_removed(self) -> None:
        self._write_head(_REMOVED)

    def is_removed(self) -> bool:
        return self.word[0] == _REMOVED

    def _sweep(self) -> None:
        current = str(self.head().generation)
        for path in list(self.path.iterdir()):
            if path.name != current and _is_generation(path):
                path.rename(draft_in(self.path))  # so that half of one is still known as ours
        for draft in list(self.path.glob(DRAFTS)):
            remove(draft)

    def _write_head(self, word: int) -> None:
        with (self.path / HEAD).open("r+b", buffering=0) as file:
            file.write(_pack(word))
            os.fsync(file.fileno())


def check_removable(path: Path) -> None:
    """Check that a whole folder is a table in this format, though perhaps a damaged one."""
    proofs = []
    with contextlib.suppress(OSError, ValueError):
        proofs.append(bool(_read_sealed(path / TABLE)))  # which refuses a later format
    with contextlib.suppress(OSError), (path / HEAD).open("rb") as file:
        packed = file.read(_HEAD.size + 1)
        proofs.append(packed == _pack(int.from_bytes(packed[:8], "little")))
    if not any(proofs):
        raise RecpodError(
            f"{path} has no whole {TABLE} or {HEAD} of recpod's, so it was not removed. If it is "
            "a damaged table, delete the folder yourself."
        )
    for entry in sorted(path.iterdir()):
        known = entry.name in (TABLE, HEAD, LOCK) or entry.match(DRAFTS) or _is_generation(entry)
        if not known and entry.exists():
            raise RecpodError(
                f"{entry} is or holds something that recpod did not write, so the table was not "
                "removed. Move that away first."
            )


def _is_generation(path: Path) -> bool:
    """A numbered folder with only a generation's files. HPS's two files alone are not one."""
    try:
        names = {file.name for file in path.iterdir()}
    except OSError:
        return False
    return path.name.isdecimal() and names <= _GENERATION_FILES and bool(names - {KEYS, VECTORS})


def _pack(word: int) -> bytes:
    return _HEAD.pack(word, xxhash.xxh3_64_intdigest(word.to_bytes(8, "little")))


def _write_sealed(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(_SEAL.add(value), indent=2) + "\n")


def _read_sealed(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
        written = value.get("format", FORMAT)
    except (ValueError, AttributeError):
        raise ValueError(f"{path} is not a JSON object") from None
    if written != FORMAT:
        raise RecpodError(
            f"{path} has format {quote(written)}, and this recpod reads {FORMAT}. Upgrade recpod."
        )
    if not _SEAL.is_intact(value):
        raise ValueError(f"{path} does not match its checksum")
    del value[_SEAL.field]
    return value
