"""Memory that the processes of one user share. The last of them to leave deletes it."""

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import xxhash

from recpod.errors import RecpodError
from recpod.fs.locks import BusyError, locked_file, try_lock
from recpod.store.kernels.slots import CAPACITY
from recpod.store.ledgers import mapping
from recpod.store.locks import PATIENCE
from recpod.store.tiers.slots import Slots, bytes_for

_LAYOUT = 1
"""Part of each name, so that releases with other layouts keep apart."""


def shared_folder() -> Path:
    root = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())
    folder = root / f"recpod-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise RecpodError(f"{folder} must be a folder that only you can use. Delete it.")
    return folder


class Segment:
    """Processes that give the same `name` share `slots`. The first of them sets the capacity."""

    def __init__(self, name: str, capacity: int, row_bytes: int, eviction: str) -> None:
        folder = shared_folder()
        for abandoned in folder.glob("*.lock"):
            _delete_if_unused(abandoned.with_suffix(""), 0)
        self._path = folder / xxhash.xxh3_128_hexdigest(f"{_LAYOUT} {name} {eviction}".encode())
        size = bytes_for(capacity, row_bytes)
        with self.held(10 * PATIENCE):
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
                self.leave = weakref.finalize(self, _leave, self._path, descriptor, os.getpid())
                is_first = try_lock(descriptor)
                if is_first:
                    mapping.reserve(self._path, size)
            except OSError as error:
                self._path.unlink(missing_ok=True)
                raise RecpodError(
                    f"Cannot take {size:,} bytes in {folder}: {error.strerror}. Give ram_size a "
                    "smaller value, or the container more (docker run --shm-size)."
                ) from None
            try_lock(descriptor, math.inf, shared=True)  # which says that it is in use
            with self._path.open("r+b") as file:  # a mapping keeps its descriptor's lock alive
                block = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            capacity = capacity if is_first else int(block.view(np.int64)[CAPACITY])
            self.slots = Slots(capacity, row_bytes, eviction, block)

    def held(self, seconds: float) -> AbstractContextManager[None]:
        return _held(self._path, seconds)


def _held(path: Path, seconds: float) -> AbstractContextManager[None]:
    return locked_file(path.with_suffix(".lock"), seconds, mode=0o600)


def _leave(path: Path, descriptor: int, process: int) -> None:
    os.close(descriptor)
    if process == os.getpid():
        _delete_if_unused(path, 1)


def _delete_if_unused(path: Path, seconds: float) -> None:
    with contextlib.suppress(BusyError, OSError), _held(path, seconds), path.open("ab") as file:
        if try_lock(file.fileno()):
            path.unlink()
            path.with_suffix(".lock").unlink()
