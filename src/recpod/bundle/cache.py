"""Folders in the cache that processes share, and that last only while some process holds them.

An entry is a folder named by a checksum. Its holders have a shared lock on it, and the first one
fills it. Nothing is synced, because an entry that has lost its holders is never used again.
The locks are on files that are open for writing, so that they also hold between hosts on NFS.
"""

import contextlib
import math
import os
import re
import weakref
from collections.abc import Callable
from pathlib import Path

from recpod.errors import WriteError
from recpod.fs.atomic import remove
from recpod.fs.locks import BusyError, locked_file, try_lock
from recpod.fs.mirror import cache_folder

_WAIT_SECONDS = 3600
_ROOT_LOCK, _HOLDERS = ".lock", "holders"


class CachedFolder:
    """It is held until `release`, or until it is collected. `key` is 64 hexadecimal digits.

    `fill` writes the contents into an empty folder, unless another holder has done that.
    """

    def __init__(self, key: str, fill: Callable[[Path], None]) -> None:
        root = cache_folder("versions")
        self.path = root / key / "whole"
        try:
            self._finalizer = weakref.finalize(self, _release, root, _hold(root / key))
            try:
                self._fill_once(fill)
            except BaseException:
                self.release()
                raise
        except BusyError as error:
            raise WriteError(str(error)) from None
        except OSError as error:
            raise WriteError(
                f"Cannot write a copy of the model to {root}: {error.strerror}. Set "
                "XDG_CACHE_HOME to a folder with room for it."
            ) from None

    def release(self) -> None:
        self._finalizer()

    def _fill_once(self, fill: Callable[[Path], None]) -> None:
        lock, draft = self.path.with_name("filling"), self.path.with_name("draft")
        with _locked(lock, _WAIT_SECONDS):
            if not self.path.exists():
                remove(draft)
                draft.mkdir()
                fill(draft)
                draft.rename(self.path)


def _hold(entry: Path) -> int:
    entry.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _locked(entry.parent / _ROOT_LOCK, _WAIT_SECONDS):
        _sweep(entry.parent)
        entry.mkdir(exist_ok=True)
        descriptor = os.open(entry / _HOLDERS, os.O_RDWR | os.O_CREAT, 0o600)
        try_lock(descriptor, math.inf, shared=True)  # only a sweep excludes it, and none is running
    return descriptor


def _release(root: Path, descriptor: int) -> None:
    os.close(descriptor)
    # If another process has the root, the entry is swept later.
    with contextlib.suppress(BusyError, OSError), _locked(root / _ROOT_LOCK, 0):
        _sweep(root)


def _sweep(root: Path) -> None:
    """Delete the entries that no process holds."""
    for entry in root.iterdir():
        if re.fullmatch("[0-9a-f]{64}", entry.name):
            with contextlib.suppress(BusyError, OSError):
                with _locked(entry / _HOLDERS, 0):
                    pass  # none can come meanwhile, since this process has the root's lock
                remove(entry)


def _locked(file: Path, seconds: float) -> contextlib.AbstractContextManager[None]:
    return locked_file(file, seconds, mode=0o600)
