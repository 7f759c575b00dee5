"""A version as what changed since an earlier one of its model.

Its folder has the whole bundle's manifest, and every file but the tables' rows. To be opened it is
assembled in the cache, where that manifest's checksums prove it equal to a full export.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.bundle.cache import CachedFolder
from recpod.errors import RecpodError, WriteError, quote
from recpod.fs.atomic import write_json
from recpod.fs.folder import MANIFEST
from recpod.keys.index import KeyIndex
from recpod.store.changes import Chunk
from recpod.store.ledgers import mapping
from recpod.store.ledgers.files import INDEX, KEYS, VECTORS, write_files
from recpod.store.ledgers.rows import Rows

FILE, FORMAT = "delta.json", 1
MOST_IN_A_ROW = 64
_CHUNK_ROWS = 1 << 16
_SOURCES = "sources.parquet"
"""Each row's position in the base version, or -1 if it is new or changed."""
_KEYS, _VECTORS = "changed_keys", "changed_rows"
"""Not named as a whole table's files, so that nothing takes them for one."""
TABLE_FILES = _SOURCES, _KEYS, _VECTORS
Read = Callable[[np.ndarray], Chunk]


def chain(version: Path) -> list[Path]:
    """The versions that this one is made from, the nearest first. A whole one has none."""
    bases: list[Path] = []
    while (version / FILE).exists():
        try:
            facts = json.loads((version / FILE).read_bytes())
            if facts["format"] != FORMAT:
                raise RecpodError(f"{version} has format {quote(facts['format'])}. Upgrade recpod.")
            base = version.resolve().parent / f"{facts['base']:d}"
            seal = facts["base_sha256"]
        except (OSError, ValueError, KeyError, TypeError):
            raise RecpodError(f"{version / FILE} is damaged. Copy or export it again.") from None
        if _manifest(base).get("sha256") != seal or len(bases) == MOST_IN_A_ROW:
            raise RecpodError(
                f"{version} is a delta, and {base} is not the version that it was made from. "
                "Restore that, or export the run without --delta."
            )
        bases.append(base)
        version = base
    return bases


def write_table(folder: Path, rows: Rows, before: Rows | None) -> int:
    """Returns how many rows are new or changed."""
    assert rows.keys is not None
    sources = np.full(len(rows.keys), -1)
    folder.mkdir(parents=True, exist_ok=True)
    index = None if before is None or before.keys is None else KeyIndex(before.keys, before.index)
    with (folder / _KEYS).open("wb") as keys, (folder / _VECTORS).open("wb") as vectors:
        for first in range(0, len(sources), _CHUNK_ROWS):
            batch = slice(first, first + _CHUNK_ROWS)
            if before is not None and index is not None and len(index):
                old_rows = index.find(np.array(rows.keys[batch]))
                same = (before.rows[old_rows] == rows.rows[batch]).all(1)
                sources[batch] = np.where(same, old_rows, -1)
            keys.write(rows.keys[batch][sources[batch] < 0].tobytes())
            vectors.write(rows.rows[batch][sources[batch] < 0].tobytes())
    packing = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    table = pa.table({"row": sources})
    pyarrow.parquet.write_table(table, folder / _SOURCES, compression="zstd", **packing)
    return int((sources < 0).sum())


def write_rest(
    draft: Path, whole: Path, manifest: Mapping[str, Any], base: int, base_seal: str
) -> None:
    """Complete a delta with all that is not a table's rows, and with the name of its base."""
    _copy_plain_files(whole, draft, manifest)
    write_json(draft / FILE, {"format": FORMAT, "base": base, "base_sha256": base_seal})


def assemble(version: Path, manifest: Mapping[str, Any]) -> CachedFolder:
    """The whole bundle. Whoever opens it verifies its checksums."""
    versions = [version, *chain(version)]
    for name in _plain_files(manifest):
        if not (version / name).is_file():  # or it would pass for a cache that cannot be written
            raise RecpodError(f"{version} is damaged: it lacks {name}. Copy or export it again.")

    def fill(draft: Path) -> None:
        _copy_plain_files(version, draft, manifest)
        for entry in manifest["tables"]:
            write_files(draft / entry["folder"], _chunks(versions, entry, draft), str(version))

    key = hashlib.sha256(os.fsencode(version.resolve() / manifest["sha256"])).hexdigest()
    return CachedFolder(key, fill)


def _chunks(versions: list[Path], entry: Mapping[str, Any], scratch: Path) -> Iterator[Chunk]:
    try:
        read = _reader(versions, entry["name"], scratch)
        for first in range(0, entry["rows"], _CHUNK_ROWS):
            yield read(np.arange(first, min(first + _CHUNK_ROWS, entry["rows"])))
    except (OSError, ValueError, LookupError, pa.ArrowException) as error:
        raise RecpodError(
            f"{versions[0]}, or a version that it is made from, is damaged: {quote(error, 200)}. "
            "Copy it again, or export the run without --delta."
        ) from None


def _reader(versions: list[Path], table: str, scratch: Path) -> Read:
    """A function that gives keys and rows by position, in the first of `versions`."""
    entry = {listed["name"]: listed for listed in _manifest(versions[0])["tables"]}[table]
    folder, count = versions[0] / entry["folder"], entry["rows"]
    key_file, row_file = KEYS, VECTORS
    if len(versions) > 1:
        sources = pyarrow.parquet.ParquetFile(folder / _SOURCES).read()["row"].to_numpy()
        changed = np.flatnonzero(sources < 0)
        count = len(changed)
        key_file, row_file = _KEYS, _VECTORS
    keys = _mapped_copy(folder / key_file, (count,), np.int64, scratch)
    rows = _mapped_copy(folder / row_file, (count, 4 * entry["width"]), np.uint8, scratch)
    if count == entry["rows"]:
        return lambda positions: (keys[positions], rows[positions])
    older = _reader(versions[1:], table, scratch)

    def read(positions: np.ndarray) -> Chunk:
        is_changed = sources[positions] < 0
        places = changed.searchsorted(positions[is_changed])
        out_keys = np.empty(len(positions), keys.dtype)
        out_rows = np.empty((len(positions), rows.shape[1]), rows.dtype)
        out_keys[is_changed], out_rows[is_changed] = keys[places], rows[places]
        out_keys[~is_changed], out_rows[~is_changed] = older(sources[positions[~is_changed]])
        return out_keys, out_rows

    return read


def _mapped_copy(file: Path, shape: tuple[int, ...], dtype: type, scratch: Path) -> np.ndarray:
    """Mapping the file itself would end the process if someone truncated it meanwhile."""
    with file.open("rb") as source, tempfile.NamedTemporaryFile(dir=scratch) as copy:
        try:
            shutil.copyfileobj(source, copy)
            copy.flush()
        except OSError as error:
            raise WriteError(f"Cannot copy {file} to {scratch}: {error.strerror}.") from None
        try:
            return mapping.mapped(Path(copy.name), shape, dtype)
        except ValueError:
            raise ValueError(f"{file} has the wrong size") from None


def _copy_plain_files(source: Path, to: Path, manifest: Mapping[str, Any]) -> None:
    for name in _plain_files(manifest):
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, to / name)


def _plain_files(manifest: Mapping[str, Any]) -> list[str]:
    """The files that a delta holds whole: all but the tables' keys, rows and indexes."""
    names = [*manifest["files"], MANIFEST]
    return [name for name in names if PurePosixPath(name).name not in (KEYS, VECTORS, INDEX)]


def _manifest(version: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((version / MANIFEST).read_bytes()))
    return {}
