"""Files and folders that appear whole or not at all, even after kill -9 or a full disk."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from recpod.errors import WriteError

DRAFTS = f".{'[0-9a-f]' * 12}*.draft"
"""Matches what a killed writer may have left beside its target, and no name that a person picks."""


def draft_in(folder: Path) -> Path:
    """A new name that `DRAFTS` matches."""
    return folder / f".{secrets.token_hex(6)}.draft"


@contextlib.contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """A path to write a file or a folder at, which is synced and renamed to `target` at the end."""
    draft = draft_in(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        sync_all(draft)
        draft.replace(target)
        sync(target.parent)
    except OSError as error:
        raise WriteError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        remove(draft)


def write_json(target: Path, value: object) -> None:
    with publishing(target) as draft:
        draft.write_bytes(json_bytes(value))


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def remove(path: Path) -> None:
    """Delete a file or a folder, as far as that is possible."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def sync_all(path: Path) -> None:
    """Sync a file, or a folder with all that is in it."""
    for entry in [*(path.rglob("*") if path.is_dir() else []), path]:
        sync(entry)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
