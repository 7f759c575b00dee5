"""The rows that decide how data is read. They are the same whether it is read whole or in pieces.

They are its first rows, and for a column that is empty in those, the first that have a value.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recpod.io import sources
from recpod.io.cells.values import blank
from recpod.io.frame import Frame

CELLS, MOST_ROWS, LEAST_ROWS = 1 << 21, 200_000, 1000


def sample_of(frame: Frame) -> Frame:
    head = _head(frame)
    if len(head.table) == len(frame.table):
        return frame
    late = [_filled_rows(frame, name, LEAST_ROWS) for name in empty_columns(head)]
    if not any(map(len, late)):
        return head
    return frame.take(pa.array(np.union1d(np.arange(len(head.table)), np.concatenate(late))))


def sample_of_pieces(pieces: Iterator[Frame], to_the_end: bool) -> Frame:
    """Unless it reads `to_the_end`, it misses the columns that are empty in the first rows."""
    frames: list[Frame] = []
    rows, wanted = 0, None
    for frame in pieces:
        frames.append(frame)
        rows += len(frame.table)
        if wanted is None and rows >= LEAST_ROWS:
            wanted = _head_size(sources.joined(frames))
        if wanted is not None and rows >= wanted:
            break
    head = _head(sources.joined(frames))
    if not to_the_end:
        return head
    filled = set(head.names).difference(empty_columns(head))
    taken: Counter[str] = Counter()
    for frame in pieces:
        late = np.zeros(0, np.int64)
        for name in (name for name in frame.names if name not in filled):
            rows_with_value = _filled_rows(frame, name, LEAST_ROWS - taken[name])
            taken[name] += len(rows_with_value)
            late = np.union1d(late, rows_with_value)
        if len(late):
            frames.append(replace(frame.take(pa.array(late)), rejects=()))
    return sample_of(sources.joined(frames))


def empty_columns(frame: Frame) -> list[str]:
    return [name for name in frame.names if blank(frame.column(name)).all()]


def _head(frame: Frame) -> Frame:
    return replace(frame, table=frame.table.slice(0, _head_size(frame)))


def _head_size(frame: Frame) -> int:
    first = replace(frame, table=frame.table.slice(0, LEAST_ROWS))
    width = max(len(first.names) - len(empty_columns(first)), 1)
    return min(max(CELLS // width, LEAST_ROWS), MOST_ROWS)


def _filled_rows(frame: Frame, name: str, most: int) -> np.ndarray:
    return np.flatnonzero(~blank(frame.column(name)))[:most]
