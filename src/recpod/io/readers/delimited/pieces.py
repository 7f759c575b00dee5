"""Reading delimited text, a piece at a time, into frames of strings."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.frame import Frame, check_width, reject_line, unique_names
from recpod.io.readers.delimited.dialect import Dialect, find_dialect
from recpod.io.readers.delimited.headers import without_footer, without_repeated_headers
from recpod.io.readers.delimited.parsing import SPACES, has_text, read_records, read_table, tidied
from recpod.io.readers.delimited.quoting import LONGEST_QUOTED, Standard
from recpod.io.readers.lines import Lines, first_lines
from recpod.io.settings import DataConfig

_SAMPLE_BYTES = 1 << 22
_LISTS_HINT = " If each line is a user and their items, add --set data.layout=lists."
_OPENING = {"\t": re.compile(rb'(?:^|[\t\n]) *"'), SPACES: re.compile(rb'(?:^|\s)"')}


def text_pieces(
    lines: Lines, config: DataConfig, size: int, expected: Collection[str] = ()
) -> Iterator[Callable[[], Frame]]:
    """Every cell as text. A file with a line for each user gives the columns `user` and `item`."""
    dialect = find_dialect(sample := lines.peek(_SAMPLE_BYTES), lines.source, config, expected)
    check_width(dialect.width, lines.source)
    lines.drop(first_lines(sample, dialect.skip))
    # Such files are often written without quoting. The first piece to open a quote tells.
    opening = _OPENING.get(dialect.separator) if config.quoted is None else None
    is_last = False
    while not is_last:
        raw, standard = _whole_records(lines, dialect, size)
        if opening and b'"' in raw and (opened := len(opening.findall(raw))):
            opening, strays = None, (standard.broken, standard.swallowing) != (None, None)
            if strays and opened < max(raw.count(b"\n"), 2):  # else a whole column is quoted
                dialect = replace(dialect, quoted=False)
                continue
        _check_quotes(standard, lines, config)
        is_last = lines.ends_with(raw)
        yield functools.partial(
            _read, standard.text, lines.source, lines.number, dialect, config.skip_bad, is_last
        )
        lines.drop(raw)


def _whole_records(lines: Lines, dialect: Dialect, size: int) -> tuple[bytes, Standard]:
    """The next lines, short of a quoted value that may close after them."""
    raw = lines.peek(size)
    standard = tidied(raw, dialect.separator, dialect.quoted, dialect.width)
    if standard.broken is None or lines.ends_with(raw):
        return raw, standard
    whole = first_lines(raw, standard.broken)
    if whole and len(raw) - len(whole) <= LONGEST_QUOTED:
        return whole, tidied(whole, dialect.separator, dialect.quoted, dialect.width)
    return _whole_records(lines, dialect, 2 * size) if size <= LONGEST_QUOTED else (raw, standard)


def _check_quotes(standard: Standard, lines: Lines, config: DataConfig) -> None:
    remedy = "If quotes are plain text, add --set data.quoted=false."
    if standard.broken is not None:
        raise RecpodError(
            f"{lines.source}, line {lines.number + standard.broken}: a quote is not closed within "
            f'128 KiB, or has text after it. Inside a quoted value, write a quote as "". {remedy}'
        )
    if standard.swallowing is not None and not config.quoted:
        raise RecpodError(
            f"{lines.source}, line {lines.number + standard.swallowing}: a quote is closed only "
            "on a later line, and the lines up to there look like rows. If they are one value, "
            f"add --set data.quoted=true. {remedy}"
        )


def _read(
    text: bytes, source: str, line: int, dialect: Dialect, skip: bool, is_last: bool
) -> Frame:
    if is_last and dialect.width == 1:  # where a blank line is an empty cell, but not at the end
        text = text.rstrip() + b"\n" if text.strip() else b""
    if dialect.width:
        frame = _read_rows(text, source, line, dialect, skip)
    else:
        frame = _read_lists(text, source, line, dialect)
    letters = {*"".join(name.strip() for name in dialect.header or ()).encode()}
    if dialect.header and all(letter in text for letter in letters):
        frame = without_repeated_headers(frame, dialect.header)
    return without_footer(frame, skip) if is_last and len(frame.table) > 1 else frame


def _read_rows(text: bytes, source: str, line: int, dialect: Dialect, skip: bool) -> Frame:
    separator, width, named = dialect.separator, dialect.width, dialect.header is not None
    names = unique_names(list(dialect.header or (f"c{index}" for index in range(width))))

    @functools.cache
    def row_lines() -> np.ndarray:
        records = read_records(text, separator, dialect.quoted)
        return line + records.lines[records.fit(width)]

    rejects = []
    if (table := read_table(text, separator, dialect.quoted, names)) is None:
        records = read_records(text, separator, dialect.quoted)
        fits, lists = records.fit(width), "" if named else _LISTS_HINT
        for index in np.flatnonzero(records.filled & ~fits):
            problem = (
                f"has {records.widths[index]} fields where {width} are expected. Mend the line, "
                f"or name the separator with --set data.separator=TEXT.{lists}"
            )
            place, cells = f"{source}, line {line + records.lines[index]}", records.cells[index]
            rejects.append(reject_line(place, separator.join(cells.as_py()), problem, skip))
        starts = records.cells.offsets.to_numpy()[:-1][fits]
        table = pa.table([records.cells.values.take(starts + n) for n in range(width)], names)

    def locate(row: int) -> str:
        return f"{source}, line {row_lines()[row]}"

    return Frame(table, source, locate, named, tuple(rejects), separator=separator)


def _read_lists(text: bytes, source: str, line: int, dialect: Dialect) -> Frame:
    """A user without items has one empty one, so that the line is counted as dropped."""
    records = read_records(text, dialect.separator, dialect.quoted)
    cells, starts = records.cells.values, records.cells.offsets.to_numpy()
    owners = np.repeat(np.arange(len(records.widths)), records.widths)
    is_user = np.arange(len(cells)) == starts[owners]
    kept = np.where(is_user, (records.filled & (records.used < 2))[owners], has_text(cells))
    items = pc.if_else(is_user, "", cells).filter(kept)
    table = pa.table({"user": cells.take(starts[owners[kept]]), "item": items})
    lines, separator = line + records.lines[owners[kept]], dialect.separator
    return Frame(table, source, lambda row: f"{source}, line {lines[row]}", separator=separator)
