"""Cells as ids, and as bags of ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.values import mask, to_text
from recpod.io.frame import Column


def to_ids(column: Column) -> pa.Array:
    """`to_text`, refusing floats so large that they may have been rounded to another id."""
    if pa.types.is_floating(column.values.type):
        numbers = column.values.to_numpy(zero_copy_only=False)
        column.require(
            ~(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)),
            "is a float too large to be an exact id. Store ids as integers or text.",
        )
    return to_text(column)


def to_bags(column: Column, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The ids of all cells end to end, and how many each cell has."""
    lists = column.values if column.is_list else pc.split_pattern(to_ids(column), separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    ids = to_ids(
        Column(column.name, lists.flatten(), lambda index: column.locate(int(owners[index])))
    )
    return ids.drop_null(), np.bincount(owners[mask(ids.is_valid())], minlength=len(lists))
