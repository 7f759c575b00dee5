"""Locks on files and folders, between threads and processes. They end when their holder dies."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from recpod.errors import RecpodError


class BusyError(RecpodError):
    """A lock was not free by its deadline."""


def try_lock(descriptor: int, seconds: float = 0, *, shared: bool = False) -> bool:
    """Whether the lock was had within `seconds`. It lasts until the descriptor is closed.

    Raises OSError on a file system without locks.
    """
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    deadline = time.monotonic() + seconds
    pause = 1e-4
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        pause = min(2 * pause, 0.01)
        time.sleep(pause)


@contextlib.contextmanager
def locked_folder(
    folder: Path, seconds: float = 0, *, busy: str = "", required: bool = True
) -> Iterator[None]:
    """Hold a folder alone, or raise BusyError with the message `busy` after `seconds`.

    NFS and Lustre may have no locks on folders. There the block runs only if it is not `required`.
    """
    with _opened(folder, os.O_RDONLY) as descriptor:
        try:
            if not try_lock(descriptor, seconds):
                raise _busy_error(folder, seconds, busy)
        except OSError:
            if required:
                raise
        yield


@contextlib.contextmanager
def locked_file(
    file: Path, seconds: float = 0, *, busy: str = "", mode: int = 0o666
) -> Iterator[None]:
    """As `locked_folder`, for a file that is made if need be, and that its holder may delete.

    The file is open for writing, because NFS shares no other lock between hosts.
    """
    deadline = time.monotonic() + seconds
    while True:
        with _opened(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode) as descriptor:
            is_locked = try_lock(descriptor, deadline - time.monotonic())
            if is_locked and os.fstat(descriptor).st_nlink:  # or its last holder deleted it
                yield
                return
        if time.monotonic() >= deadline:
            raise _busy_error(file, seconds, busy)


@contextlib.contextmanager
def _opened(path: Path, flags: int, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child would otherwise keep the lock
        os.close(descriptor)


def _busy_error(path: Path, seconds: float, message: str) -> BusyError:
    return BusyError(
        message or f"Another process has held {path} for {seconds:g} seconds. Try again."
    )
