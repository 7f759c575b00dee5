"""Telling rows of data from the titles and header above them, and from totals below."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import takewhile, zip_longest

from recpod.io.column_names import is_known_name

Row = list[str]
_MOST_TITLES = 30
_NUMBER, _CODE, _PHRASE, _WORDS = range(4)
"""Kinds of cell, from the least like a name. A code and a phrase have digits among their text."""
_NUMBER_OR_DATE = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,:/ eETZ]*")
_TOTAL = re.compile(r"(grand )?totals?( general| général)?|sum|summe|gesamt|totaal|totale", re.I)


def find_header(
    rows: list[Row], width: int, stated: bool | None, expected: Collection[str]
) -> tuple[int, bool | None]:
    """How many rows are titles, and whether the next is a header, or None if nothing tells."""
    rows = [[cell.strip() for cell in row] for row in rows]
    wide = [n for n, row in enumerate(rows[:_MOST_TITLES]) if not _is_title(row, width)] or [0]
    body = [
        row for row in rows[max(wide[len(wide) // 2], wide[0] + 1) :][:100] if row != rows[wide[0]]
    ]
    columns = [set(column) - {""} for column in zip_longest(*body, fillvalue="")]
    kinds = [set(map(_kind, column)) for column in columns]
    known = {n: _count_known(rows[n], expected) for n in wide}
    verdicts = {n: _is_header(rows[n], known[n], columns, kinds) for n in wide}
    first = next((n for n in wide if known[n] > 1 and verdicts[n]), wide[0])
    named = verdicts[first]
    if any(verdicts[n] is False for n in wide if n < first):  # data above a header
        first, named = wide[0], None
    # A title that holds the separator can look like a header too.
    while named and verdicts.get(first + 1) and known[first + 1] >= known[first]:
        first, named = (
            (first + 1, True) if known[first + 1] > min(known[first], 1) else (first, None)
        )
    named = named if stated is None else stated
    if named is False:  # then only a comment or a phrase is surely not data
        first = len(list(takewhile(_is_remark, rows[:first])))
    return first, named


def names_of(header: Row, body: list[Row], width: int) -> tuple[str, ...]:
    """A separator may end the header alone, or the rows alone."""
    names = [header[0].removeprefix("#"), *header[1:]]
    if len(names) == width - 1 and not any(row[-1].strip() for row in body):
        names.append("")
    return tuple(names if "".join(names[width:]).strip() else names[:width])


def are_lists(rows: list[Row], expected: Collection[str]) -> bool:
    """Whether lines of words differ in length, and have no header."""
    widths = Counter(map(len, rows[count_titles_of_lists(rows) :]))
    ragged = max(widths.values(), default=0) < 0.9 * widths.total()
    return ragged and not any(_count_known(row, expected) > 1 for row in rows[:5])


def count_titles_of_lists(rows: list[Row]) -> int:
    """The comments at the top, and the lines of words above items that all have digits."""
    wordy = [not all(re.search("[0-9]|^ *$", cell) for cell in row[1:]) for row in rows]
    titles = len(list(takewhile(bool, wordy)))
    if titles == len(rows) or titles > _MOST_TITLES or any(wordy[titles:]):
        titles = 0
    return titles + len(list(takewhile(lambda row: row[0].startswith("#"), rows[titles:])))


def total_column(row: Row) -> int | None:
    """Where the word stands, if the row is a word such as `Total` and then only numbers."""
    filled = [(index, cell.strip(" :")) for index, cell in enumerate(row) if cell.strip()]
    if filled and _TOTAL.fullmatch(filled[0][1]) and all(_kind(c) < _WORDS for _, c in filled[1:]):
        return filled[0][0]
    return None


def _count_known(row: Row, expected: Collection[str]) -> int:
    return sum(is_known_name(cell) or cell in expected for cell in row)


def _is_title(row: Row, width: int) -> bool:
    filled = sum(map(bool, row))
    is_comment = row[0].startswith("#") and len(row) != width
    is_remark = width > 2 and filled == 2 and row[0].endswith(":")
    return is_comment or is_remark or (width > 1 and (filled < 2 or len(row) < width - 1))


def _is_remark(row: Row) -> bool:
    return row[0].startswith("#") or (" " in row[0] and not any(row[1:]))


def _kind(cell: str) -> int:
    if _NUMBER_OR_DATE.fullmatch(cell):
        return _NUMBER
    return _WORDS if not re.search("[0-9]", cell) else _PHRASE if " " in cell else _CODE


def _is_header(row: Row, known: int, columns: list[set[str]], kinds: list[set[int]]) -> bool | None:
    """Whether it is more like names than the `columns` below are, or None if nothing tells."""
    numbers = sum(_kind(cell) == _NUMBER for cell in row)
    if known > 1 and not numbers:  # one alone may be a value, such as the item `book`
        return True
    alike = False
    for cell, column, below in zip(row, columns, kinds, strict=False):
        if cell and below and _kind(cell) > max(below) and not cell[0].isdigit():
            if known or not numbers:
                return True
            return None if 2 * numbers < len(row) else False
        alike = alike or cell in column or _kind(cell) in below - {_WORDS}
    return False if alike or numbers else True if known else None
