"""A table that can say where each of its rows came from."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from recpod.errors import RecpodError, quote

MOST_COLUMNS = 10_000
SKIP_HINT = "To leave such rows out, add --skip-bad."

Choices = dict[str, str]
"""How cells were read where a whole column decides it, as in `{"order date": "dmy"}`."""


class Reject(NamedTuple):
    """A row that was left out. One that could not be cut into cells names no column."""

    place: str
    column: str
    value: str
    problem: str
    row: str


class UnreadableError(RecpodError):
    """`cells` are all those of a column that have this problem. The message names the first."""

    def __init__(self, cells: "Column", problem: str) -> None:
        super().__init__(cells.describe(0, problem))
        self.cells, self.problem = cells, problem
        self.others: list[UnreadableError] = []
        """The errors of later columns, so that skipping need not read the table again for each."""


class UndecidedError(RecpodError):
    """These cells can be read in two ways. Others of their column may tell which."""

    def __init__(self, cells: "Column", row: int, what: str, problem: str) -> None:
        super().__init__(cells.describe(row, problem))
        self.choice = f"{what} {cells.name}"


@dataclass(frozen=True)
class Frame:
    """Columns as they were read: text from text files, and typed values from anything else."""

    table: pa.Table
    source: str
    locate: Callable[[int], str]
    """A row's place for a message, such as `log.csv, line 12`."""
    named: bool = True
    """False where there was no header, and the names are `c0`, `c1` and so on."""
    rejects: tuple[Reject, ...] = ()
    lacking: Mapping[str, str] = field(default_factory=dict)
    """For a column that is not in every file: the first file without it."""
    choices: Choices | None = None
    """Those of the other pieces, if it is one piece of the data. None if it is all of the data."""
    separator: str | None = None
    """Between the cells, if it was delimited text."""
    aliases: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For a column such as `item`: what a file that was matched to it calls it, and that file."""

    def column(self, name: str) -> "Column":
        values = self.table.column(name)
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        if kind in (pa.string(), pa.string_view(), pa.null()):
            kind = pa.large_string()
        if pa.types.is_dictionary(values.type):  # Arrow cannot take from string views
            values = values.cast(pa.dictionary(pa.int64(), kind))
        values = values.cast(kind)
        whole = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        return Column(name, whole, self.locate, None, self.choices, self.separator)

    def take(self, rows: pa.Array) -> "Frame":
        """These rows only, which still know where they came from."""
        table = pa.table({name: self.column(name).values.take(rows) for name in self.names})
        return replace(self, table=table, locate=lambda row: self.locate(rows[row].as_py()))

    def describe_columns(self) -> list[dict[str, Any]]:
        """The `name` of each column, and whether it holds `lists`."""
        return [
            {"name": column.name, "lists": pa.types.is_nested(column.type)}
            for column in self.table.schema
        ]

    def has(self, name: str) -> bool:
        return name in self._name_set

    @functools.cached_property
    def names(self) -> list[str]:
        return self.table.column_names

    @functools.cached_property
    def _name_set(self) -> set[str]:
        return set(self.names)


@dataclass(frozen=True)
class Column:
    """One column of a `Frame`. Its text is always `large_string`."""

    name: str
    values: pa.Array
    locate: Callable[[int], str]
    written: pa.Array | None = None
    """The values as the user knows them, if these were made from those."""
    choices: Choices | None = None
    separator: str | None = None

    @property
    def is_text(self) -> bool:
        return self.values.type == pa.large_string()

    @property
    def is_list(self) -> bool:
        return hasattr(self.values, "value_lengths") and not pa.types.is_map(self.values.type)

    def take(self, rows: pa.Array) -> "Column":
        def locate(row: int) -> str:
            return self.locate(rows[row].as_py())

        return replace(self, values=self.values.take(rows), locate=locate, written=None)

    def chosen(self, what: str) -> str | None:
        """How earlier pieces of this column settled `what`, such as its date order."""
        return (self.choices or {}).get(f"{what} {self.name}")

    def choose(self, what: str, how: str) -> None:
        """Record how these cells were read, so that later pieces are read the same way."""
        if self.choices is not None:
            self.choices.setdefault(f"{what} {self.name}", how)

    def require(self, readable: np.ndarray, problem: str) -> None:
        """Refuse the cells that are not `readable`. A user may choose to skip their rows."""
        if not readable.all():
            shown = self if self.written is None else replace(self, values=self.written)
            raise UnreadableError(shown.take(pa.array(np.flatnonzero(~readable))), problem)

    def refuse(self, row: int, problem: str) -> NoReturn:
        """Raise an error about the column as a whole, of which this cell is an example."""
        raise RecpodError(self.describe(row, problem))

    def value(self, row: int) -> Any:
        try:
            return self.values[int(row)].as_py()
        except (OverflowError, ValueError):  # a time that Python has no datetime for
            return self.values[int(row)].value

    def describe(self, row: int, problem: str) -> str:
        value = self.value(row)
        shown = "an empty cell" if value in (None, "") else quote(value)
        return f"{self.locate(int(row))}, column {self.name!r}: {shown} {problem}"


def reject_line(place: str, text: str, problem: str, skip: bool) -> Reject:
    if not skip:
        raise RecpodError(f"{place}: {quote(text)} {problem} {SKIP_HINT}")
    return Reject(place, "", text[:80], problem, text)


def check_width(columns: int, source: str) -> None:
    if columns > MOST_COLUMNS:
        raise RecpodError(
            f"{source} has {columns:,} columns, and a table may have {MOST_COLUMNS:,}. If each "
            "line is a user and their items, add --set data.layout=lists."
        )


def unique_names(names: list[str]) -> list[str]:
    """Trimmed names, with an empty or repeated one told apart by its position."""
    result: dict[str, None] = {}
    for position, name in enumerate(name.strip() for name in names):
        name = name or f"unnamed{position}"
        while name in result:
            name = f"{name}_{position}"
        result[name] = None
    return list(result)
