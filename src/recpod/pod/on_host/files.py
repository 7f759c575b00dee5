"""Receiving the files that differ. Each appears whole, and only such files are ever deleted.

A file that came from elsewhere, or was changed here, is moved aside before another takes its place.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any, Callable  # noqa: UP035  (Python 3.8 cannot subscript the other)

Say = Callable[..., None]

_TREE = ".recpod-sent.json"
"""The times of the working tree's files that were sent."""
_SYNCED = ".recpod-synced.json"
"""The times of all files that were made equal to the launcher's."""
_BACKUPS = ".recpod-kept"


def main(request: dict[str, Any], say: Say) -> dict[str, int]:
    """`files` gives each name's size, time and mode. A file of the same size and time is the same.

    For the others it reports the digest of what it has, and is then sent those that differ.
    """
    folder = Path(request["folder"]).expanduser()
    files = request["files"]
    folder.mkdir(parents=True, exist_ok=True)
    synced = _read_times(folder / _TREE)
    synced.update(_read_times(folder / _SYNCED))
    doubtful = {}
    foreign = set()
    for name, (size, written, _) in files.items():
        stat = (folder / name).stat() if (folder / name).is_file() else None
        if not stat or (stat.st_size, stat.st_mtime_ns) != (size, written):
            doubtful[name] = digest(folder / name) if stat and stat.st_size == size else None
            if stat and stat.st_mtime_ns != synced.get(name):
                foreign.add(name)
    say(doubtful=doubtful)
    names = json.loads(sys.stdin.buffer.readline())
    backup = folder / _BACKUPS / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    if foreign.intersection(names):
        say(kept=str(backup), count=len(foreign.intersection(names)))
    total = 0
    for name in names:
        total += _receive(folder / name, backup / name if name in foreign else None, say)
    for name in doubtful:
        _, written, mode = files[name]
        (folder / name).chmod(mode)
        os.utime(folder / name, ns=(written, written))
        synced[name] = (folder / name).stat().st_mtime_ns
    if doubtful:
        _write_times(folder / _SYNCED, synced)
    removed = _remove_old(folder, set(request["tree"]), files, set(names))
    return {"files": len(names), "bytes": total, "removed": removed}


def digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            sha256.update(chunk)
    return sha256.hexdigest()


def _receive(path: Path, aside: Path | None, say: Say) -> int:
    """The file that is at `path` first moves `aside`, if that is given."""
    draft = path.parent / f".{os.urandom(6).hex()}.draft"
    total = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            while size := int(sys.stdin.buffer.readline()):
                total += file.write(sys.stdin.buffer.read(size))
                say(progress=total)
        if aside:
            aside.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # hosts may share the folder
                shutil.move(str(path), str(aside))
        draft.replace(path)
    except ValueError:
        raise OSError(f"{path} was cut short on its way") from None
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return total


def _remove_old(folder: Path, tree: set[str], files: dict[str, Any], received: set[str]) -> int:
    """Delete the files that have left the working tree, and return how many.

    One that was changed here or was never sent stays: this folder may be the working tree itself.
    """
    before = _read_times(folder / _TREE)
    removed = 0
    for name in before.keys() - files.keys():
        with contextlib.suppress(OSError):
            if (folder / name).stat().st_mtime_ns == before[name]:
                (folder / name).unlink()
                removed += 1
                os.removedirs((folder / name).parent)
    sent = {name: files[name][1] for name in tree if name in received or name in before}
    if sent or before:
        _write_times(folder / _TREE, sent)
    return removed


def _read_times(record: Path) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(record.read_text()))
    return {}


def _write_times(record: Path, times: dict[str, int]) -> None:
    try:
        record.write_text(json.dumps(times))
    except OSError as error:
        raise OSError(f"Cannot write in {record.parent}: {error.strerror}") from None
