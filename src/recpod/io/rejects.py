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
    """Most rows unreadable is a sign of a wrong setting, and is an error even so."""
    if 2 * rejected > total:
        raise RecpodError(
            f"{rejected:,} of {total:,} rows cannot be read, which is too many to skip. "
            f"In {last.place}, {last.value!r:.80} {last.problem}"
        )


def as_table(rejects: Sequence[Reject]) -> pa.Table:
    places = [reject.place.rpartition(", ") for reject in rejects]
    files, lines = [own[0] for own in places], [int(own[2].split()[1]) for own in places]
    rest = [pa.array([own[at] for own in rejects], pa.string()) for at in range(1, 5)]
    return pa.table([pa.array(files, pa.string()), pa.array(lines, pa.int64()), *rest], COLUMNS)


def from_table(table: pa.Table) -> tuple[Reject, ...]:
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return tuple(Reject(f"{file}, line {line}", *rest) for file, line, *rest in rows)


def _without(frame: Frame, error: UnreadableError) -> Frame:
    """A row that several columns refuse is listed once, under the first of them."""
    errors, causes = [error, *error.others], np.full(len(frame.table), -1)
    for at, each in enumerate(errors):
        causes[_holding(frame.column(each.cells.name), each.cells) & (causes < 0)] = at
    if (causes < 0).all():
        raise error
    bad = np.flatnonzero(causes >= 0)
    bad = bad[np.argsort(causes[bad], kind="stable")]
    rows, listed = frame.take(pa.array(bad)), []
    columns = list(map(rows.column, rows.names))
    for at, cause in enumerate(errors[at] for at in causes[bad]):
        row, name = {column.name: column.value(at) for column in columns}, cause.cells.name
        value = "" if row[name] is None else str(row[name])
        written = json.dumps(row, default=str, ensure_ascii=False)
        listed.append(Reject(rows.locate(at), name, value, cause.problem, written))
    rest = frame.take(pa.array(np.flatnonzero(causes < 0)))
    return replace(rest, rejects=(*frame.rejects, *listed))


def _holding(column: Column, cells: Column) -> np.ndarray:
    if column.is_list:
        unwanted = set(map(repr, cells.values.to_pylist()))
        return np.array([repr(own) in unwanted for own in column.values.to_pylist()])
    if column.values.type == cells.values.type and not column.is_text:
        return mask(pc.is_in(column.values, cells.values))
    return mask(pc.is_in(to_text(column), to_text(cells)))
