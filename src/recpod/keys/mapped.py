"""Arrays that are files: asking for their pages early, and giving them back."""

import mmap

import numpy as np
from numba import types

from recpod.kernel_cache import kernel

_PAGE = mmap.PAGESIZE
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


def is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def fetch_ahead(array: np.ndarray, firsts: np.ndarray, counts: np.ndarray | int = 1) -> None:
    """Have the disk read these runs of rows, all at once. Touching them would read one by one."""
    if is_mapped(array):
        starts = array.ctypes.data + np.asarray(firsts, np.int64) * array.strides[0]
        _advise(starts, starts + np.asarray(counts) * array.strides[0], mmap.MADV_WILLNEED)


def release(*arrays: np.ndarray | None) -> None:
    """Stop their pages counting as this process's memory. The system may still cache them."""
    for array in arrays:
        if array is not None and array.size and is_mapped(array):
            start, stop = np.lib.array_utils.byte_bounds(array)
            _advise(np.array([start]), np.array([stop]), mmap.MADV_DONTNEED)


@kernel
def _advise(starts: np.ndarray, stops: np.ndarray, advice: int) -> None:
    for run in range(len(starts)):
        page = starts[run] // _PAGE * _PAGE
        _madvise(page, stops[run] - page, np.intc(advice))
