"""Leaving out rows that cannot be read, on request, with a record of each."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.cells.values import mask, to_text
from recpod.io.frame import SKIP_HINT, Column, Frame, Reject, UnreadableError

FILE, REASON = "rejects.csv", "unreadable"
COLUMNS = ["file", "line", "column", "value", "problem", "row"]
T = TypeVar("T")


def read_or_skip(
    frame: Frame, read: Callable[[Frame], T], skip: bool, filtered: int = 0
) -> tuple[Frame, T]:
    """The rows that were read, and what `read` made of them.

    With `skip`, it is tried again without the rows that it refuses. `filtered` counts the readable
    rows that were dropped before.
    """
    total = len(frame.table) + len(frame.rejects) + filtered
    while True:
        if frame.choices is None and frame.rejects:
            check_few(len(frame.rejects), total, frame.rejects[-1])
        try:
            return frame, read(frame)
        except UnreadableError as error:
            if not skip:
                raise RecpodError(f"{error} {SKIP_HINT}") from None
            frame = _without(frame, error)


def check_few(rejected: int, total: int, last: Reject) -> None:
    """Refuse to skip most of the rows, since that is a sign of a wrong setting."""
    if 2 * rejected > total:
        raise RecpodError(
            f"{rejected:,} of {total:,} rows cannot be read, which is too many to skip. "
            f"In {last.place}, {last.value!r:.80} {last.problem}"
        )


def as_table(rejects: Sequence[Reject]) -> pa.Table:
    files, lines = [], []
    for reject in rejects:
        file, _, line = reject.place.rpartition(", ")  # as in `log.csv, line 12`
        files.append(file)
        lines.append(int(line.split()[1]))
    columns = {"file": pa.array(files, pa.string()), "line": pa.array(lines, pa.int64())}
    for name in COLUMNS[2:]:
        columns[name] = pa.array([getattr(reject, name) for reject in rejects], pa.string())
    return pa.table(columns)


def from_table(table: pa.Table) -> tuple[Reject, ...]:
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return tuple(
        Reject(f"{file}, line {line}", column, value, problem, row)
        for file, line, column, value, problem, row in rows
    )


def _without(frame: Frame, error: UnreadableError) -> Frame:
    """A row that several columns refuse is listed once, under the first of them."""
    errors = [error, *error.others]
    causes = np.full(len(frame.table), -1)  # for each row, its place in `errors`
    for index, cause in enumerate(errors):
        causes[_holding(frame.column(cause.cells.name), cause.cells) & (causes < 0)] = index
    if (causes < 0).all():
        raise error
    bad = np.flatnonzero(causes >= 0)
    bad = bad[np.argsort(causes[bad], kind="stable")]
    refused = frame.take(pa.array(bad))
    columns = [refused.column(name) for name in refused.names]
    rejects = list(frame.rejects)
    for row, index in enumerate(causes[bad]):
        name = errors[index].cells.name
        cells = {column.name: column.value(row) for column in columns}
        value = "" if cells[name] is None else str(cells[name])
        written = json.dumps(cells, default=str, ensure_ascii=False)
        rejects.append(Reject(refused.locate(row), name, value, errors[index].problem, written))
    readable = frame.take(pa.array(np.flatnonzero(causes < 0)))
    return replace(readable, rejects=tuple(rejects))


def _holding(column: Column, cells: Column) -> np.ndarray:
    """Which rows of `column` hold one of the values of `cells`."""
    if column.is_list:
        unwanted = set(map(repr, cells.values.to_pylist()))
        return np.array([repr(cell) in unwanted for cell in column.values.to_pylist()])
    if column.values.type == cells.values.type and not column.is_text:
        return mask(pc.is_in(column.values, cells.values))
    return mask(pc.is_in(to_text(column), to_text(cells)))
