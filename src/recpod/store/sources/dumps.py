"""Tables as files of other tools: HPS's `key` and `emb_vector`, and both kinds of SOK dump."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.store.changes import Chunk, chunk_rows
from recpod.store.ledgers.files import KEYS, VECTORS
from recpod.store.ledgers.source import RowSource

_PAIRS = ((KEYS, VECTORS), ("_keys.file", "_values.file"), ("-key", "-weight"))
"""How the names of a table's two files end: in HPS, `sok.Saver` and `sok.dump`."""
_SOK_HEADER = struct.Struct(">256xI32xI")  # the kind of file, and its type
_SOK_KEYS, _SOK_WEIGHTS = range(2)
_SOK_TYPES = ("<i4", "<i8", "<u4", "<u8", "<f2", "<f4", "<f8")


@dataclass(frozen=True)
class _Array:
    path: Path
    dtype: np.dtype
    start: int = 0

    def __len__(self) -> int:
        size, item = self.path.stat().st_size - self.start, self.dtype.itemsize
        if size % item:
            raise RecpodError(
                f"{self.path} holds {size:,} bytes of {self.dtype.name}, which is not a multiple "
                f"of {item}. Was it cut short?"
            )
        return size // item

    def parts(self, total: int, size: int) -> Iterator[np.ndarray]:
        """They are read, because a mapped file that shrinks would crash the process."""
        for first in range(0, total, size):
            count, offset = min(size, total - first), self.start + first * self.dtype.itemsize
            try:
                part = np.fromfile(self.path, self.dtype, count, offset=offset)
            except OSError as error:
                raise RecpodError(f"Cannot read {self.path}: {error.strerror}.") from None
            if len(part) < count:
                raise RecpodError(f"{self.path} shrank while it was read.")
            yield part


def from_dump(
    path: Path, wanted: str | None, width: int | None, key_bytes: int | None
) -> RowSource:
    """`path` is a folder, or either file of a table. `wanted` picks one of a folder's tables."""
    try:
        name, key_file, vector_file = _choose(path, wanted)
        if key_file.name.endswith("-key"):
            keys, vectors = _sok_array(key_file, _SOK_KEYS), _sok_array(vector_file, _SOK_WEIGHTS)
            width = _check_meta_info(key_file.parent / "meta_info", name, len(keys), width)
        else:
            vectors = _Array(vector_file, np.dtype("<f4"))
            short = key_file.name != KEYS and _has_short_keys(key_file, vectors, width, key_bytes)
            keys = _Array(key_file, np.dtype("<u4" if short else "<i8"))
        return _source(keys, vectors, width)
    except OSError as error:
        raise RecpodError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _choose(path: Path, wanted: str | None) -> tuple[str, Path, Path]:
    """A table's name, its file of keys and its file of vectors."""
    path.stat()  # which raises if it does not exist
    tables = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        for key_end, vector_end in _PAIRS:
            if not file.name.endswith((key_end, vector_end)):
                continue
            name = file.name.removesuffix(key_end if file.name.endswith(key_end) else vector_end)
            # HPS's files have no name before their endings, and SOK's must have one.
            if bool(name) == (key_end != KEYS) and not name.startswith("."):
                tables[name] = file.with_name(name + key_end), file.with_name(name + vector_end)
    if not tables:
        raise RecpodError(
            f"{path} holds no table. Give a folder with `key` and `emb_vector`, a SOK dump, a "
            "RocksDB folder or a Redis URL."
        )
    if wanted is None and len(tables) > 1:
        raise RecpodError(f"{path} holds several tables: {', '.join(tables)}. Give --from-table.")
    for name, (key_file, vector_file) in tables.items():
        if wanted is None or _plain(name) == _plain(wanted):
            return name, key_file, vector_file
    raise RecpodError(f"{path} has no table {quote(wanted)}. {suggest(str(wanted), tables)}")


def _plain(name: str) -> str:
    """A variable's name as SOK puts it in a file's."""
    return re.sub(r"\W", "_", name)


def _has_short_keys(keys: Path, vectors: _Array, width: int | None, key_bytes: int | None) -> bool:
    """`sok.Saver` writes keys in the variable's own type, and records it nowhere."""
    if key_bytes is None and width and keys.stat().st_size * width == 4 * len(vectors):
        raise RecpodError(
            f"{keys} fits vectors of width {width} only if its keys have 32 bits. If they do, give "
            f"--key-bytes 4. Otherwise the width is {2 * width}."
        )
    return key_bytes == 4 and not (width and keys.stat().st_size * width == 8 * len(vectors))


def _sok_array(path: Path, kind: int) -> _Array:
    with path.open("rb") as file:
        header = file.read(_SOK_HEADER.size)
    stored_kind, code = _SOK_HEADER.unpack(header) if len(header) == _SOK_HEADER.size else (-1, -1)
    content, codes = ("keys", range(4)) if kind == _SOK_KEYS else ("weights", range(4, 7))
    if stored_kind != kind or code not in codes:
        raise RecpodError(f"{path} lacks the header of SOK's {content}.")
    return _Array(path, np.dtype(_SOK_TYPES[code]), _SOK_HEADER.size)


def _check_meta_info(path: Path, name: str, count: int, width: int | None) -> int | None:
    """The table's width, if `meta_info` lists the table."""
    if not path.exists():
        return width
    raw = path.read_bytes()
    tables = int.from_bytes(raw[:4], "big")
    if len(raw) < 4 + tables * (20 + 256):
        raise RecpodError(f"{path} is too short for the {tables:,} tables that it lists.")
    widths = np.frombuffer(raw, ">u4", tables, 4 + 8 * tables).tolist()
    counts = np.frombuffer(raw, ">u8", tables, 4 + 12 * tables).tolist()
    names = np.frombuffer(raw, "S256", tables, 4 + 20 * tables).tolist()
    for listed, rows, listed_width in zip(names, counts, widths, strict=True):
        if _plain(listed.decode(errors="replace").strip()) == _plain(name):
            if (rows, listed_width) != (count, width or listed_width):
                raise RecpodError(
                    f"{path} gives {name} {rows:,} rows of width {listed_width}, not {count:,} of "
                    f"width {width or listed_width}."
                )
            return listed_width
    return width


def _source(keys: _Array, vectors: _Array, given_width: int | None) -> RowSource:
    count, numbers, item = len(keys), len(vectors), vectors.dtype.itemsize
    if not count:
        raise RecpodError(f"{keys.path} holds no keys.")
    width = given_width or numbers // count
    if not width or numbers != count * width:
        fits = f" It fits width {numbers // count}." if numbers and not numbers % count else ""
        need = (
            f"of width {width} need {count * width * item:,}"
            if given_width
            else "do not divide that"
        )
        raise RecpodError(
            f"{vectors.path} has {numbers * item:,} bytes of vectors, and the {count:,} keys in "
            f"{keys.path.name} {need}.{fits}"
        )

    def chunks() -> Iterator[Chunk]:
        size = chunk_rows(item * width)
        pairs = zip(keys.parts(count, size), vectors.parts(numbers, size * width), strict=True)
        return ((key_chunk, flat.reshape(-1, width)) for key_chunk, flat in pairs)

    stats = [array.path.stat() for array in (keys, vectors)]
    fingerprint = " ".join(
        f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" for stat in stats
    )
    return RowSource(str(keys.path), width, count, chunks, fingerprint)
