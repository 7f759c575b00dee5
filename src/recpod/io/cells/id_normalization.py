"""How a feature column was written in training, so that later rows are read the same way.

A CSV from pandas has `True` and `3.0` where the table it came from has a boolean and a number. If
training shows that a column holds nothing but booleans or whole numbers, each in one spelling,
then any spelling of them is the same id. Likewise a column keeps the decimal mark it had.
"""

import logging
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.ids import to_ids
from recpod.io.cells.values import decimal_mark, mask, matches, number_text
from recpod.io.frame import Column, Frame
from recpod.io.roles import Roles
from recpod.keys.ids import keys_of

log = logging.getLogger(__name__)

Spellings = dict[str, str]
"""Column to `point`, `comma`, `boolean` or `whole`, where training shows one."""

_GROUPED = r"^-?([0-9]{1,3}|[1-9][0-9]{0,2}\.[0-9]{3})$"
_MAY_BE_THOUSANDS = "is read as a fraction. If its point marks thousands, set data.decimal=comma."
_PATTERNS = {"boolean": r"^(?i)(true|false)$", "whole": r"^(0|-?[1-9][0-9]*)(\.0)?$"}


def learn_spellings(frame: Frame, roles: Roles, decimal: str | None) -> Spellings:
    """`decimal` is the setting `data.decimal`."""
    spellings = {}
    for column in map(frame.column, roles.numeric):
        if not column.is_text:
            continue
        if mark := decimal_mark(number_text(column)):
            spellings[column.name] = mark
        elif not decimal:
            warn_of_ambiguous_points(column)
    for name in roles.categorical:
        ids = to_ids(frame.column(name)).drop_null().unique()
        for spelling, pattern in _PATTERNS.items():
            if matches(ids, pattern).all() and len(respell(ids, spelling).unique()) == len(ids):
                spellings[name] = spelling
    return spellings


def warn_of_ambiguous_points(column: Column) -> None:
    """Warn if every point in this text could as well mark thousands."""
    rows = np.flatnonzero(mask(pc.match_substring(column.values, ".")))
    if len(rows) and matches(number_text(column).drop_null(), _GROUPED).all():
        log.warning(column.describe(rows[0], _MAY_BE_THOUSANDS))


KeysBySpelling = Mapping[str | None, np.ndarray]


def keys_by_spelling(ids: Collection[str]) -> KeysBySpelling:
    """The keys of these ids under each spelling of a column, for a caller that knows no column."""
    array = pa.array(list(ids), pa.large_string())
    return {spelling: keys_of(respell(array, spelling)) for spelling in (None, *_PATTERNS)}


def respell(ids: pa.Array, spelling: str | None) -> pa.Array:
    if spelling == "boolean":
        return pc.utf8_lower(ids)
    if spelling == "whole":
        return pc.replace_substring_regex(ids, _PATTERNS["whole"], r"\1")
    return ids
