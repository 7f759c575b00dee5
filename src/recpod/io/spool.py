"""Arrays with an entry for each event or row, which are made a part at a time.

For prepared data they lie in files of a `scratch` folder, so that the same code reads data of any
size. The files have no names, and nothing is left of them however the process ends.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from recpod.errors import RecpodError
from recpod.keys.mapped import is_mapped, release

PART = 1 << 20
"""Entries at a time."""
Scratch = Path | None


class Spool:
    """An array that grows at its end."""

    def __init__(self, scratch: Scratch, dtype: DTypeLike) -> None:
        self._scratch = scratch
        self._dtype = np.dtype(dtype)
        self._parts: list[np.ndarray] = []
        with _writing(scratch):
            self._file = scratch and tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115

    def append(self, part: np.ndarray) -> None:
        part = np.ascontiguousarray(part, self._dtype).reshape(-1)
        if not self._file:
            self._parts.append(part)
            return
        with _writing(self._scratch):
            self._file.write(part.view(np.uint8).data)

    def finish(self) -> np.ndarray:
        if not self._file:
            parts, self._parts = self._parts, []
            return np.concatenate([np.zeros(0, self._dtype), *parts], dtype=self._dtype)
        with _writing(self._scratch), self._file:
            self._file.flush()
            return mapped(self._file, self._dtype, mmap.ACCESS_WRITE)


def spooled(scratch: Scratch, dtype: DTypeLike, parts: Iterable[np.ndarray]) -> np.ndarray:
    spool = Spool(scratch, dtype)
    for part in parts:
        spool.append(part)
    return spool.finish()


def moved(scratch: Scratch, array: np.ndarray) -> np.ndarray:
    """A large array, moved out of memory."""
    if not scratch or array.size < PART or is_mapped(array):
        return array
    return spooled(scratch, array.dtype, [array]).reshape(array.shape)


def zeros(scratch: Scratch, dtype: DTypeLike, count: int) -> np.ndarray:
    """On disk the zeros are really written: a sparse file kills its writer if the disk fills up."""
    if not scratch:
        return np.zeros(count, dtype)
    return spooled(
        scratch, dtype, (np.zeros(span.stop - span.start, dtype) for span in slices(count))
    )


def where(
    scratch: Scratch, count: int, test: Callable[[slice], np.ndarray] | None = None
) -> np.ndarray:
    """The positions below `count`, or those of them that `test` marks."""

    def positions(span: slice) -> np.ndarray:
        candidates = np.arange(span.start, span.stop)
        return candidates[test(span)] if test else candidates

    return spooled(scratch, np.int64, map(positions, slices(count)))


def among(
    scratch: Scratch, positions: np.ndarray, test: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Those of `positions` that `test` marks."""
    return spooled(scratch, np.int64, (part[test(part)] for part in parts(positions)))


def slices(count: int, size: int | None = None) -> Iterator[slice]:
    size = size or PART
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def parts(array: np.ndarray, size: int | None = None) -> Iterator[np.ndarray]:
    """The array in parts. A mapped part leaves memory when the next is asked for."""
    for span in slices(len(array), size):
        yield array[span]
        release(array[span])


def thin(array: np.ndarray, most: int = 1 << 20) -> np.ndarray:
    """Evenly spaced entries, for a statistic."""
    return np.array(array[:: max(-(-len(array) // most), 1)])


def open_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """A file of raw values as a read-only array."""
    with path.open("rb") as file:
        return mapped(file, dtype)


def mapped(file: IO[bytes], dtype: DTypeLike, access: int = mmap.ACCESS_READ) -> np.ndarray:
    if not os.fstat(file.fileno()).st_size:
        return np.zeros(0, dtype)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), dtype)


@contextlib.contextmanager
def _writing(scratch: Scratch) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecpodError(f"Cannot write working files in {scratch}: {error.strerror}.") from None
