"""Folders in the cache that processes share, and that last only while some process holds them.

An entry is a folder named by a checksum. Its holders have a shared lock on it, and the first one
fills it. Nothing is synced, because an entry that has lost its holders is never used again.
The locks are on files that are open for writing, so that they also hold between hosts on NFS.
"""

import contextlib
import fcntl
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from recpod.errors import WriteError
from recpod.fs.atomic import remove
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
        descriptor = _open_lock(entry / _HOLDERS)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _release(root: Path, descriptor: int) -> None:
    os.close(descriptor)
    with contextlib.suppress(OSError), _locked(root / _ROOT_LOCK, 0):  # or it is swept later
        _sweep(root)


def _sweep(root: Path) -> None:
    """Delete the entries that no process holds."""
    for entry in root.iterdir():
        if re.fullmatch("[0-9a-f]{64}", entry.name):
            with contextlib.suppress(OSError):
                with _locked(entry / _HOLDERS, 0):
                    pass  # none can come meanwhile, since this process has the root's lock
                remove(entry)


def _open_lock(file: Path) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def _locked(path: Path, seconds: float) -> Iterator[None]:
    """Raises BlockingIOError if another process still has the lock after `seconds`."""
    descriptor, until = _open_lock(path), time.monotonic() + seconds
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= until:
                    raise
                time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)
