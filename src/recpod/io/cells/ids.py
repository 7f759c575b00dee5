"""Cells as ids. One rule holds for files, frames, flags and requests: see docs/data.md."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.values import matches, to_text
from recpod.io.frame import Column
from recpod.kernel_cache import kernel
from recpod.keys.numbering import bytes_and_bounds

NO_ID = (
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "None", "\\N"),
    *("null", "Null", "NULL", "(null)", "nil", "undefined", "(not set)"),
)
"""How databases and data tools write a missing value."""
_NOBODY = ("guest", "anonymous", "anon", "unknown", "none", "-", "?")
"""What else a log has in place of a user, in any case."""
_NOTHING = ("-", "?")
_LONGEST_WORD = max(map(len, NO_ID + _NOBODY))

WHOLE_NUMBER = r"^(0|-?[1-9][0-9]*)(\.0+)?$"
_SCIENTIFIC = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]{2}$"


def to_ids(column: Column) -> pa.Array:
    """`to_text`, refusing floats so large that they may have been rounded to another id."""
    if pa.types.is_floating(column.values.type):
        numbers = column.values.to_numpy(zero_copy_only=False)
        column.require(
            ~(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)),
            "is a float too large to be an exact id. Store ids as integers or text.",
        )
    return to_text(column)


def respell(ids: pa.Array, spelling: str | None) -> pa.Array:
    """The ids in the one form that a column with this spelling gives each."""
    if spelling == "boolean":
        return pc.utf8_lower(ids)
    if spelling in ("whole", "id") and pc.any(pc.match_substring(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, WHOLE_NUMBER, r"\1")
    return without(ids, NO_ID) if spelling == "id" else ids


def without(ids: pa.Array, missing: Collection[str]) -> pa.Array:
    """With null for each of the `missing` ones."""
    is_missing = pc.is_in(ids, pa.array(list(missing), pa.large_string()))
    return pc.if_else(is_missing, None, ids) if is_missing.true_count else ids


def check_not_rounded(column: Column) -> None:
    if column.is_text and pc.any(pc.match_substring(column.values, "+")).as_py():
        for row in np.flatnonzero(matches(to_text(column), _SCIENTIFIC))[:1]:
            column.refuse(
                row,
                "is an id in scientific notation. A spreadsheet writes long numbers so, and rounds "
                "different ids to one. Export the column again as text. If the ids really are "
                "written so, add --set data.ids=exact.",
            )


def stands_for_none(id_: str, role: str) -> bool:
    """Whether it is a word that logs have in place of a user, an item or a session."""
    return id_ in NO_ID or id_.lower() in (_NOTHING if role == "item" else _NOBODY)


def respell_one(id_: str, spelling: str | None) -> str:
    """As `respell` does for a user or an item, without the cost of an array."""
    whole = ".0" in id_ and spelling == "whole" and re.fullmatch(WHOLE_NUMBER, id_)
    return whole[1] if whole else id_


def to_entities(column: Column, role: str, spelling: str | None, real: Collection[str]) -> pa.Array:
    """The users, items or sessions of a log, with null for a word that stands for none.

    The `real` ids are kept, whatever they look like.
    """
    ids = to_ids(column).cast(pa.large_string())
    is_unusual = _unusual(*bytes_and_bounds(ids))
    if not is_unusual.any():
        return ids
    rows = pa.array(np.flatnonzero(is_unusual))
    unusual = ids.take(rows)
    check_not_rounded(column.take(rows))
    written = unusual.drop_null().unique().to_pylist()
    missing = [id_ for id_ in written if stands_for_none(id_, role) and id_ not in real]
    read = without(respell(unusual, spelling), missing)
    return ids if read is unusual else pc.replace_with_mask(ids, is_unusual, read)


@kernel
def _unusual(text: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Which cells may be a word for no id, or a number with a point or an exponent."""
    marks = np.zeros(len(bounds) - 1, np.bool_)
    for cell in range(len(marks)):
        first, end = bounds[cell], bounds[cell + 1]
        if end == first:
            continue
        if not 48 <= text[end - 1] <= 57:
            marks[cell] = end - first <= _LONGEST_WORD and not 48 <= text[first] <= 57
        elif end - first >= 3:
            last = end - 1
            while last > first and text[last] == 48:  # 0
                last -= 1
            marks[cell] = text[last] == 46 or text[end - 3] == 43  # a point, or a plus
    return marks
