"""A table's rows as files: `key` and `emb_vector` as HPS has them, and `index`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from recpod.errors import RecpodError
from recpod.kernel_cache import frozen
from recpod.keys import buckets
from recpod.store.changes import Chunk, Mark, chunk_rows
from recpod.store.ledgers import mapping
from recpod.store.ledgers.rows import Rows
from recpod.store.spec import TableSpec

KEYS, VECTORS, INDEX = "key", "emb_vector", "index"


class Checksum:
    """A checksum of keys and rows in order, however they are cut into chunks."""

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self._keys, self._rows = xxhash.xxh3_64(), xxhash.xxh3_64()
        self.count = 0
        for keys, rows in chunks:
            self.add(keys, rows)

    def add(self, keys: np.ndarray, rows: np.ndarray) -> None:
        self._keys.update(np.ascontiguousarray(keys).data)
        self._rows.update(np.ascontiguousarray(rows).ravel().data)
        self.count += len(keys)

    @property
    def value(self) -> int:
        return xxhash.xxh3_64_intdigest(self._keys.digest() + self._rows.digest())

    def mark(self, spec: TableSpec, version: int) -> Mark:
        """The mark of a table that holds just these rows."""
        layout = f"{spec.dtype} {spec.width} {spec.key_bytes} {version}"
        return Mark(version, xxhash.xxh3_64_intdigest(layout.encode(), self.value))


def write_files(folder: Path, chunks: Iterable[Chunk], source: str) -> Checksum:
    """`source` names the rows in the error for a key that occurs twice."""
    folder.mkdir(parents=True, exist_ok=True)
    checksum = Checksum()
    with (folder / KEYS).open("wb") as key_file, (folder / VECTORS).open("wb") as vector_file:
        for chunk in chunks:
            keys, rows = np.ascontiguousarray(chunk[0], "<i8"), np.ascontiguousarray(chunk[1])
            key_file.write(keys.data)
            vector_file.write(rows.ravel().data)
            checksum.add(keys, rows)
    shape = (buckets.buckets_for(checksum.count), 8)
    mapping.reserve(folder / INDEX, shape[0] * buckets.LINE)
    index = mapping.mapped(folder / INDEX, shape, np.int64, writable=True)
    fill_index(index, mapping.mapped(folder / KEYS, (checksum.count,), np.int64), source)
    return checksum


def open_files(folder: Path, count: int, row_bytes: int, vectors: str = VECTORS) -> Rows:
    """Map what `write_files` wrote, and read none of it. A wrong size is a ValueError."""
    return Rows(
        mapping.mapped(folder / INDEX, (buckets.buckets_for(count), 8), np.int64),
        mapping.mapped(folder / vectors, (count, row_bytes), np.uint8),
        mapping.mapped(folder / KEYS, (count,), np.int64),
    )


def repeated_key(source: str, key: int, row: int) -> RecpodError:
    return RecpodError(
        f"{source}: the key {key} occurs twice, the second time in row {row} (from 0). "
        "Keep one of them."
    )


def fill_index(index: np.ndarray, keys: np.ndarray, source: str) -> None:
    size = chunk_rows(0)
    for first in range(0, len(keys), size):
        batch = frozen(keys[first : first + size])
        repeated = buckets.assign(index, batch, np.arange(first, first + len(batch)))
        if repeated >= 0:
            raise repeated_key(source, batch[repeated], first + repeated)
