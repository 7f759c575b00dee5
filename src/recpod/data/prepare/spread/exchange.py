"""The shared folder through which tasks pass their data."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from recpod.data.prepare.grouping import placed
from recpod.distributed.cluster import unseen_folder
from recpod.fs import atomic
from recpod.fs.objects import Url
from recpod.kernel_cache import frozen, kernel
from recpod.keys.buckets import hashed

Columns = Mapping[str, Any]
"""NumPy's or Arrow's arrays, of one length."""
Shared = TypeVar("Shared")
Job = TypeVar("Job")
T = TypeVar("T")


class Workers(Protocol):
    cores: int

    def map(
        self, function: Callable[[Shared, Job], T], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[T]:
        """The results in order."""


@dataclass(frozen=True)
class Exchange:
    """Most of its files are tables in sections, of which a reader takes only its own."""

    folder: Path | Url

    @contextlib.contextmanager
    def create(self, name: str, durable: bool = False) -> Iterator[pa.NativeFile]:
        """Only a `durable` file is sure to be whole after a loss of power."""
        target = self.folder / name
        if isinstance(target, Url):
            with target.create() as stream:
                yield stream
            return
        self.check_shared()
        draft = atomic.draft_in(target.parent)  # a task that is thought lost may still be writing
        with pa.OSFile(str(draft), "wb") as stream:
            yield stream
        if durable:
            atomic.sync(draft)
        draft.replace(target)

    def check_shared(self) -> None:
        if isinstance(self.folder, Path) and not self.folder.is_dir():
            raise unseen_folder(self.folder)

    def read_bytes(self, name: str) -> bytes | None:
        file = self.folder / name
        return file.read_bytes() if file.is_file() else None

    def write(self, name: str, sections: Iterable[Columns]) -> str:
        """There must be a section. Returns the file's `checksum`."""
        batches = (pa.record_batch(dict(section)) for section in sections)
        first = next(batches)
        with self.create(name) as stream:
            summed = _Summed(stream)
            with pa.ipc.new_file(summed, first.schema) as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
        return summed.hash.hexdigest()

    def checksum(self, name: str) -> str:
        summed = xxhash.xxh3_64()
        with self._open(name) as stream:
            while chunk := stream.read_buffer(1 << 23):
                summed.update(chunk)
        return summed.hexdigest()

    def read(self, name: str, sections: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """These sections, or all. Text comes as Arrow's arrays, and the rest as NumPy's."""
        with self._open(name) as stream:
            table = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
            for number in range(table.num_record_batches) if sections is None else sections:
                batch = table.get_batch(number)
                yield {
                    name: column.to_numpy(False) if pa.types.is_primitive(column.type) else column
                    for name, column in zip(batch.schema.names, batch.columns, strict=True)
                }

    def gather(self, names: Iterable[str], section: int) -> tuple[dict[str, Any], np.ndarray]:
        """One section of each file, end to end, and the bounds between them."""
        return joined([part for name in names for part in self.read(name, [section])])

    def whole(self, name: str) -> tuple[dict[str, Any], np.ndarray]:
        return joined(list(self.read(name)))

    def _open(self, name: str) -> pa.NativeFile:
        file = self.folder / name
        return file.open() if isinstance(file, Url) else pa.memory_map(str(file))


class _Summed:
    """A stream that hashes what passes through it."""

    closed = False

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream, self.hash = stream, xxhash.xxh3_64()

    def write(self, chunk: pa.Buffer) -> int:
        self.hash.update(chunk)
        return int(self._stream.write(chunk))


def joined(parts: list[dict[str, Any]]) -> tuple[dict[str, Any], np.ndarray]:
    """The columns end to end, and the bounds between the parts, which it empties."""
    bounds = bounds_of([len(next(iter(part.values()))) for part in parts])
    columns = {}
    for name, first in list(parts[0].items()):
        concatenate = np.concatenate if isinstance(first, np.ndarray) else pa.concat_arrays
        columns[name] = concatenate([part.pop(name) for part in parts])
    return columns, bounds


def bounds_of(lengths: Any) -> np.ndarray:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def cut(columns: Columns, bounds: np.ndarray) -> Iterator[Columns]:
    for start, stop in pairwise(bounds.tolist()):
        yield {name: column[start:stop] for name, column in columns.items()}


def dealt(columns: Columns, keys: np.ndarray, sections: int) -> Iterator[Columns]:
    """The rows by a hash of their keys, in their old order within each section."""
    places, sizes = _places(frozen(keys), sections)

    def moved(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return placed(frozen(column), places)
        return column.take(placed(frozen(np.arange(len(places))), places))

    return cut({name: moved(column) for name, column in columns.items()}, bounds_of(sizes))


@kernel
def _places(keys: np.ndarray, sections: int) -> tuple[np.ndarray, np.ndarray]:
    """The hash is taken twice, so that a section's keys still spread over a hash table."""
    places, sizes = np.empty(len(keys), np.int32), np.zeros(sections, np.int64)
    for row, key in enumerate(keys):
        bits = np.uint64(hashed(np.int64(hashed(key)) ^ key >> 17)) >> np.uint64(32)
        places[row] = bits * np.uint64(sections) >> np.uint64(32)
        sizes[places[row]] += 1
    ends = np.cumsum(sizes) - sizes
    for row, section in enumerate(places):
        places[row] = ends[section]
        ends[section] += 1
    return places, sizes
