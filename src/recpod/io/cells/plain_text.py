"""Cells of any kind as text in one form, so that a file's and a request's can be compared."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.cells.bags import list_spelling, separator_of, to_bags
from recpod.io.cells.values import looks_numeric, matches, number_text, to_numbers, to_text
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

SEPARATOR = "|"
"""Between the values of a cell that has several."""
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"


def to_plain_text(column: Column, config: DataConfig) -> pa.Array:
    """A list has `SEPARATOR` between its values, and a number such as `1.200,50 €` is `1200.5`.

    What cannot be read so stays as it was written. Nested values that have no text are null.
    """
    with contextlib.suppress(RecpodError):
        column = _with_plain_numbers(_with_plain_lists(column, config), config)
    try:
        return to_text(column).cast(pa.large_string())
    except RecpodError:
        return pa.nulls(len(column.values), pa.large_string())


def _with_plain_lists(column: Column, config: DataConfig) -> Column:
    separator = config.multi_hot_separator
    if column.is_text:
        separator = separator_of(list_spelling(column, separator), separator)
    if not (column.is_list or (column.is_text and separator != SEPARATOR)):
        return column
    values, counts = to_bags(column, separator)
    lists = pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), values)
    joined = pc.binary_join(lists, pa.scalar(SEPARATOR, pa.large_string()))
    return Column(column.name, joined, column.locate)


def _with_plain_numbers(column: Column, config: DataConfig) -> Column:
    if not column.is_text:
        return column
    numbers = number_text(column).drop_null()
    is_plain = config.decimal != "comma" and matches(to_text(column), NUMBER).sum() == len(numbers)
    if is_plain or not looks_numeric(numbers).all():
        return column
    values = pa.array(to_numbers(column, config.decimal, "f8"), from_pandas=True)
    return Column(column.name, values, column.locate)
