"""Cells that hold several ids: lists, and text that spells one."""

import ast
import contextlib
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.ids import NO_ID, to_ids
from recpod.io.cells.values import mask, matches, to_text
from recpod.io.column_names import declared_type
from recpod.io.frame import Column

BRACKETS = "brackets"
"""In place of a separator: a list as JSON, Python, NumPy or PostgreSQL prints it."""
SEPARATORS = {"commas": ",", "semicolons": ";", "spaces": " ", BRACKETS: BRACKETS}
"""By the name under which a column's spelling is recorded."""
_BRACKETED = r"^(?s)(\[.*\]|\{[^:]*\})$"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_GROUPED_NUMBER = r"^-?[1-9][0-9]{0,2}(,[0-9]{3})*$|^-?[0-9]+(,[0-9]+)?$"
_INDIAN_NUMBER = r"^-?[1-9][0-9]?(,[0-9]{2})*,[0-9]{3}$"


def separator_of(spelling: str | None, default: str) -> str:
    return SEPARATORS.get(spelling or "", default)


def to_bags(column: Column, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The ids of all cells end to end, and how many each cell has."""
    lists = column.values if column.is_list else _split(to_ids(column), separator)
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    ids = to_ids(
        Column(column.name, lists.flatten(), lambda index: column.locate(int(owners[index])))
    )
    return ids.drop_null(), np.bincount(owners[mask(ids.is_valid())], minlength=len(lists))


def split_cell(cell: str, separator: str) -> list[str]:
    if separator != BRACKETS:
        return cell.split(separator)
    cell = cell.strip()
    if not re.match(r"(?s)(\[.*\]|\{.*\})$", cell):
        return [] if cell in NO_ID else [cell]
    is_spaced = re.fullmatch(r"\[[-+0-9.e\s]*\]", cell)  # NumPy prints no commas
    bare = r"\S+" if is_spaced else r"[^,\s][^,]*"
    return [_unquoted(part.strip()) for part in re.findall(f"{_QUOTED}|{bare}", cell[1:-1])]


def _unquoted(part: str) -> str:
    if not re.fullmatch(_QUOTED, part):
        return "" if part in NO_ID else part
    if "\\" in part:
        with contextlib.suppress(ValueError, SyntaxError):
            text = json.loads(part) if part[0] == '"' else ast.literal_eval(part)
            return str(text.encode().decode())  # which refuses half of a surrogate pair
    return part[1:-1]


def _split(text: pa.Array, separator: str) -> pa.Array:
    if separator != BRACKETS:
        return pc.split_pattern(text, separator)
    encoded = text.dictionary_encode()
    lists = [split_cell(cell, BRACKETS) for cell in encoded.dictionary.to_pylist()]
    return pa.array(lists, pa.large_list(pa.large_string())).take(encoded.indices)


def list_spelling(column: Column, default: str, is_bag: bool = False) -> str | None:
    """How a column of text spells lists, if not with the `default` separator.

    With `is_bag` it is known to hold lists, so any separator that occurs will do.
    """
    if declared_type(column.name) in ("token_seq", "float_seq"):
        return "spaces"
    cells = to_text(column).drop_null().unique()
    cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(NO_ID))))
    if len(cells) and matches(cells, _BRACKETED).mean() > 0.95:
        return BRACKETS
    if mask(pc.match_substring(cells, default)).any():
        return None
    for spelling in ("commas", "semicolons"):
        has_separator = mask(pc.match_substring(cells, SEPARATORS[spelling]))
        if has_separator.any() and (is_bag or _are_lists(cells, SEPARATORS[spelling])):
            return spelling
    return None


def _are_lists(cells: pa.Array, separator: str) -> bool:
    """Whether the later parts of these distinct cells are ids that also come first in some.

    That tells `128,134` from a number, and `Drama, War` from `Paris, France`.
    """
    lists = pc.split_pattern(cells, separator)
    firsts = pc.utf8_trim_whitespace(pc.list_element(lists, 0))
    later = pc.utf8_trim_whitespace(pc.list_slice(lists, 1).flatten())
    known = mask(pc.is_in(later, firsts)).mean()
    if not matches(cells, r"^[-+]?[0-9.,; ]+$").mean() > 0.9:
        return bool(known >= 0.5 and len(later) >= 0.05 * len(cells))
    if not matches(cells, r"^[0-9]+([,;] ?[0-9]+)*$").all():
        return False
    is_number = matches(cells, _GROUPED_NUMBER) | matches(cells, _INDIAN_NUMBER)
    if (~is_number).sum() >= max(2, 0.01 * len(cells)):
        return True
    # The digits after a number's comma may begin with 0, and decimals that never do never end so.
    are_ids = not matches(later, "^0[0-9]").any() and matches(later, "0$").any()
    has_three_parts = len(later) > mask(pc.match_substring(cells, separator)).sum()
    return bool(known >= 0.9 and (are_ids or has_three_parts) and len(later.unique()) >= 10)
