"""Arrays over mapped memory, which is aligned and goes back to the system when dropped."""

import contextlib
import math
import mmap
import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from recpod.errors import RecpodError

_COPIED_BYTES = 1 << 16
"""Smaller files are copied: a mapping holds its file open, and a model may have thousands."""
_CACHE_LINE = 64


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """In huge pages where the system has them, since lookups land all over."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise RecpodError(
            f"Cannot allocate {size:,} bytes. Give the tier a smaller size."
        ) from None
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


def mapped(
    path: Path, shape: tuple[int, ...], dtype: DTypeLike, writable: bool = False
) -> np.ndarray:
    """A whole file, or a copy of a small one. One of another size is a ValueError."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    with path.open("r+b" if writable else "rb") as file:
        actual = os.fstat(file.fileno()).st_size
        if actual != size:
            raise ValueError(f"{path} has {actual:,} bytes where {size:,} are expected")
        if not size:  # an empty file cannot be mapped
            return np.zeros(shape, dtype)
        if size <= _COPIED_BYTES and not writable:
            room = np.empty(size + _CACHE_LINE, np.uint8)
            copy = room[-room.ctypes.data % _CACHE_LINE :][:size]
            copy[:] = np.frombuffer(file.read(size), np.uint8)
            copy.flags.writeable = False
            return copy.view(dtype).reshape(shape)
        memory = mmap.mmap(
            file.fileno(), size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        )
    # Reading ahead loads a file that fits in memory sooner, and thrashes on one that does not.
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 2:
        memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, dtype).reshape(shape)


def reserve(path: Path, size: int) -> None:
    """Fill a file with zeros. A hole in a mapped file would turn a full disk into SIGBUS."""
    block = memoryview(bytes(min(size, 1 << 22)))
    with path.open("wb") as file:
        for written in range(0, size, len(block) or 1):
            file.write(block[: size - written])
