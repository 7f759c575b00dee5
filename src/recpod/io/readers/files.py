"""From what the user named to files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from recpod.errors import RecpodError
from recpod.fs.objects import Url
from recpod.io.readers import published

_NOT_DATA = re.compile(
    r"^\.|^~\$|\.(md|crc)$|_\$folder\$$"
    r"|^(readme|licen[cs]e|description)($|\.(?!csv|tsv|json|parquet|xlsx))"
    r"|^_(success|(common_|spark_)?metadata|(committed|started)_.*|temporary|_macosx|_pycache__)$",
    re.IGNORECASE,
)
_VERSIONED = {"_delta_log": "Delta", ".hoodie": "Hudi"}
"""The folders that mark a table which keeps the files of its earlier versions."""
_WILDCARD = re.compile(r"[*?\[]")

File = Path | Url
PREPARED, PREPARING = "prepared.json", ".preparing"
_OUTPUT_MARKERS = ("run.json", PREPARED, PREPARING)
"""A folder that holds one of these is no raw data."""


def is_data(parts: Sequence[str]) -> bool:
    return not any(map(_NOT_DATA.search, parts))


def refuse_versioned(table: File, names: Iterable[str]) -> None:
    """`names` are those of the files and folders in and around it."""
    if kind := next((_VERSIONED[name] for name in names if name in _VERSIONED), None):
        raise RecpodError(
            f"{table} holds a {kind} table, whose files include rows that were since replaced or "
            "deleted. Export the table as plain Parquet or CSV, and name that."
        )


def is_prepared(folder: str | os.PathLike[str]) -> bool:
    if url := Url.of(folder):
        return (url / PREPARED).is_file()
    # Unlike Path.is_file, this is simply false for a name that is too long or may not be read.
    return os.path.isfile(Path(folder).expanduser() / PREPARED)  # noqa: PTH113


def find_files(name: str | os.PathLike[str], part: published.Part = "log") -> Sequence[File]:
    """The files of a path, folder or glob, in natural order: `day_2` before `day_10`.

    From the folder of a published data set, it takes only the file that holds `part`.
    """
    files = _all_files(name)
    if Path(name).expanduser() not in files:  # a file that is named is read wherever it lies
        around = {folder for file in files if isinstance(file, Path) for folder in file.parents}
        for folder in around:
            refuse_versioned(folder, (mark for mark in _VERSIONED if (folder / mark).is_dir()))
    paths = [str(file) for file in files]
    known = published.member(paths, part, str(name))
    return [files[paths.index(known)]] if known else files


def _all_files(name: str | os.PathLike[str]) -> Sequence[File]:
    if url := Url.of(name):
        return _find_objects(url)
    path = Path(name).expanduser()
    if path.is_dir():
        _refuse_prepared(path, [child.name for child in path.iterdir()])
        runs = {file.parent for marker in _OUTPUT_MARKERS for file in path.rglob(marker)}
        files = [
            file
            for file in path.rglob("*")
            if file.is_file()
            and runs.isdisjoint(file.parents)
            and is_data(file.relative_to(path).parts)
        ]
        if not files and any(path.glob(f"*/{PREPARED}")):
            raise RecpodError(f"{path} holds prepared folders. Name them all, as in {path}/*")
        if not files:
            raise RecpodError(f"The folder {path} holds no data files.")
        return sorted(files, key=_natural)
    if path.exists():
        return [path]
    if not _WILDCARD.search(str(path)):
        raise RecpodError(f"{path} does not exist. Give a file, a folder or a quoted glob.")
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    fixed = next(depth for depth, part in enumerate(path.parts) if _WILDCARD.search(part))
    matched = [
        file
        for match in sorted(matches, key=_natural)
        if is_data([part for part in match.parts[fixed:] if part not in path.parts])
        for file in _all_files(match)
    ]
    if not matched:
        raise RecpodError(f"No file matches {path}. Check the pattern and the working folder.")
    return list(dict.fromkeys(matched))


def _refuse_prepared(folder: File, names: list[str]) -> None:
    if PREPARED in names:
        raise RecpodError(
            f"{folder} is prepared data. Only train, tune, evaluate, plan and inspect take that, "
            "and not with raw files. Name each prepared folder, or let the shell expand a glob."
        )
    if PREPARING in names:
        raise RecpodError(f"{folder} is not prepared to the end. Repeat `recpod prepare`.")


def _find_objects(url: Url) -> list[Url]:
    """The files on object storage. Only the path before the first wildcard narrows the listing."""
    if url.is_file():
        return [url]
    parts = url.path.split("/")
    fixed = next((depth for depth in range(1, len(parts)) if _WILDCARD.search(parts[depth])), None)
    root = Url(url.scheme, "/".join(parts[:fixed]))
    names = [PurePosixPath(name) for name in root.files()]
    _refuse_prepared(root, list(map(str, names)))
    refuse_versioned(root, (part for name in names for part in name.parts))
    runs = {name.parent for name in names if name.name in _OUTPUT_MARKERS}
    files = [
        root / str(name)
        for name in names
        if runs.isdisjoint(name.parents)
        and is_data(name.parts)
        and _begins_with(name.parts, parts[fixed:] if fixed else [])
    ]
    if not files:
        raise RecpodError(f"No data file is at {url}. Give an object, a prefix or a quoted glob.")
    return sorted(files, key=_natural)


def _begins_with(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_begins_with(parts[depth:], pattern[1:]) for depth in range(len(parts)))
    if not pattern or not parts:
        return not pattern
    return fnmatchcase(parts[0], pattern[0]) and _begins_with(parts[1:], pattern[1:])


def _natural(path: File) -> list[str | int]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def stamp(file: File) -> tuple[int, int]:
    """Its size, and when it was written."""
    if isinstance(file, Url):
        return file.stamp()
    status = file.stat()
    return status.st_size, status.st_mtime_ns
