"""Telling rows of data from the titles and header above them, and from a footer below."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError, quote
from recpod.io.column_names import is_known_name
from recpod.io.frame import Frame, reject_line

log = logging.getLogger(__name__)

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
    start = max(wide[len(wide) // 2], wide[0] + 1)  # surely below the titles
    body = [row for row in rows[start : start + 100] if row != rows[wide[0]]]
    columns = [set(column) - {""} for column in zip_longest(*body, fillvalue="")]
    kinds = [set(map(_kind, column)) for column in columns]
    known = {n: _count_known(rows[n], expected) for n in wide}
    verdicts = {n: _is_header(rows[n], known[n], columns, kinds) for n in wide}
    first = next((n for n in wide if known[n] > 1 and verdicts[n]), wide[0])
    named = verdicts[first]
    fewest = min(map(_count_filled, body), default=width)
    if any(verdicts[n] is False and _count_filled(rows[n]) >= fewest for n in wide if n < first):
        first, named = wide[0], None  # what looks like data stands above a header
    # A title that holds the separator can look like a header too.
    while named and verdicts.get(first + 1) and known[first + 1] >= known[first]:
        is_better = known[first + 1] > min(known[first], 1)
        first, named = first + is_better, is_better or None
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
    if titles == len(rows) or any(wordy[titles:]) or (titles and _kind(rows[0][0]) != _WORDS):
        titles = 0
    return titles + len(list(takewhile(lambda row: row[0].startswith("#"), rows[titles:])))


def without_repeated_headers(frame: Frame, header: tuple[str, ...]) -> Frame:
    """Files joined with `cat` keep a header each."""
    names, rows = [name.strip("# \t") for name in header], np.arange(len(frame.table))
    for column in frame.table.columns:
        is_name = pc.is_in(pc.utf8_trim(column.take(rows), "# \t"), pa.array(names))
        if not len(rows := rows[is_name.to_numpy()]):
            return frame
    copies = []
    for row, values in zip(rows.tolist(), frame.table.take(rows).to_pylist(), strict=True):
        if (cells := [cell.strip("# \t") for cell in values.values()]) == names:
            copies.append(row)
        elif sorted(cells) == sorted(names):
            raise RecpodError(
                f"{frame.locate(row)} is the header in another order. Name the files that were "
                "joined into this one, and their columns are matched by name."
            )
    return frame.take(pa.array(np.delete(np.arange(len(frame.table)), copies)))


def without_footer(frame: Frame, skip: bool) -> Frame:
    """A last row that starts as no other does: with a word such as `Total`, or with a phrase."""
    last = len(frame.table) - 1
    cells, above = [column[last].as_py() for column in frame.table.columns], frame.table[:last]
    index = next((index for index, cell in enumerate(cells) if cell.strip()), 0)
    word, written = cells[index].strip(" :"), (frame.separator or " ").join(cells)
    is_total = _TOTAL.fullmatch(word) and not pc.any(pc.equal(above[index], cells[index])).as_py()
    is_phrase = " " in word and _kind(word) != _NUMBER and last >= _MOST_TITLES
    if not is_total and not is_phrase:
        return frame
    among_codes = pc.all(pc.match_substring_regex(above[index], r"^ *(\S*\d\S*)? *$")).as_py()
    if is_total and among_codes:
        log.info(f"{frame.locate(last)}: passed over as a row of totals: {quote(written)}")
        return replace(frame, table=above)
    if not is_total and not among_codes:
        return frame
    problem = "may be totals or a footer. If it is data, move it up a line."
    reject = reject_line(frame.locate(last), written, problem, skip)
    return replace(frame, table=above, rejects=(*frame.rejects, reject))


def _count_known(row: Row, expected: Collection[str]) -> int:
    return sum(cell in expected or (_kind(cell) == _WORDS and is_known_name(cell)) for cell in row)


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_title(row: Row, width: int) -> bool:
    filled = _count_filled(row)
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
