"""Cutting text without quotes into columns of strings, in half the time that Arrow takes."""

import numpy as np
import pyarrow as pa

from recpod.kernel_cache import kernel
from recpod.keys.machine import address_of, copy_bytes, equal_bytes, lowest_bit

_NEWLINE, _BLOCK, _COPY = 10, 64, 32
_U = np.uint64


def split(raw: bytes, separator: int, schema: pa.Schema) -> pa.Table | None:
    """None unless every line has a cell for each column, and ends with a line feed.

    There must be two columns or more, and under 2 GiB.
    """
    text, width = np.frombuffer(raw, np.uint8), len(schema)
    if not raw.endswith(b"\n"):
        return None
    ends = np.empty(len(text) + 1, np.int32)  # only the pages that are written take memory
    count, lines = _find_ends(text, separator, ends)
    if count != lines * width or (text[ends[width : count + 1 : width]] != _NEWLINE).any():
        return None
    bounds, cells = np.empty((width, lines + 1), np.int64), np.empty(len(text) + _COPY, np.uint8)
    _gather(text, ends, bounds, cells)
    columns = [
        pa.LargeStringArray.from_buffers(lines, *map(pa.py_buffer, buffers))
        for buffers in zip(bounds, np.split(cells, bounds[:-1, -1].cumsum()), strict=True)
    ]
    return pa.table(columns, schema=schema)


@kernel
def _find_ends(text: np.ndarray, separator: int, ends: np.ndarray) -> tuple[int, int]:
    """Cell `n` lies between `ends[n]` and `ends[n + 1]`. It counts the cells and the lines."""
    address, whole = address_of(text), len(text) // _BLOCK * _BLOCK
    ends[0], count, lines = -1, 0, 0
    for first in range(0, whole, _BLOCK):
        feeds = equal_bytes(address + first, _NEWLINE)
        marks = feeds | equal_bytes(address + first, separator)
        while marks:
            count, bit = count + 1, lowest_bit(marks)
            ends[_U(count)], lines = first + bit, lines + (feeds >> bit & 1)
            marks &= marks - 1
    for offset in range(whole, len(text)):
        if text[offset] == _NEWLINE or text[offset] == separator:
            count += 1
            ends[count], lines = offset, lines + (text[offset] == _NEWLINE)
    return count, lines


@kernel
def _gather(text: np.ndarray, ends: np.ndarray, bounds: np.ndarray, cells: np.ndarray) -> None:
    """The columns' text end to end. Each one's `bounds` start from 0."""
    source, target, width = address_of(text), address_of(cells), len(bounds)
    for column in range(width):
        column_bounds, filled = bounds[column], 0
        column_bounds[0] = 0
        for line in range(len(column_bounds) - 1):
            first = ends[_U(line * width + column)] + 1
            size = ends[_U(line * width + column + 1)] - first
            if size <= _COPY and first + _COPY <= len(text):  # a fixed size needs no call
                copy_bytes(target + filled, source + first, _COPY)
            else:
                copy_bytes(target + filled, source + first, size)
            filled += size
            column_bounds[_U(line + 1)] = filled
        target += filled
