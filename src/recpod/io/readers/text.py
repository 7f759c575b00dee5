"""Reading delimited text into a frame of strings."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recpod.errors import RecpodError
from recpod.io.frame import Frame, Reject, check_width, reject_line, unique_names
from recpod.io.readers.delimited import split
from recpod.io.readers.dialect import SPACES, Dialect, QuotingError, Record, records, sniff
from recpod.io.readers.lines import Lines, Text, is_regular
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

_CHUNK_ROWS = 1 << 16
_SNIFFED_BYTES = 1 << 22
_OPENING = {"\t": re.compile(rb'(^|[\t\n]) *"'), SPACES: re.compile(rb'(^|\s)"')}


def text_pieces(
    lines: Lines, source: str, config: DataConfig, expected: Iterable[str] = ()
) -> Iterator[Callable[[], Frame]]:
    """Every cell as text. A file with a line for each user gives the columns `user` and `item`."""
    dialect = sniff(lines.head(_SNIFFED_BYTES), source, config, expected)
    check_width(dialect.width, source)
    lines.skip(dialect.skip)
    dialect = replace(dialect, skip=0)
    # Such files are often written without quoting. The first value to open with a quote tells.
    doubtful = dialect.separator in ("\t", SPACES) and config.quoted is None
    while piece := lines.cut(dialect.separator if dialect.quoted else None):
        if doubtful and b'"' in piece.raw and _OPENING[dialect.separator].search(piece.raw):
            doubtful, (quoted, frame) = False, _either_way(piece, source, dialect, config.skip_bad)
            dialect = replace(dialect, quoted=quoted)
            yield functools.partial(replace, frame)
        else:
            yield functools.partial(_read_or_refuse, piece, source, dialect, config)


def _either_way(piece: Text, source: str, dialect: Dialect, skip: bool) -> tuple[bool, Frame]:
    """Whether it is quoted, and its rows."""
    try:
        frame = _read(piece, source, dialect, skip)
    except QuotingError:
        return False, _read(piece, source, replace(dialect, quoted=False), skip)
    spans_lines = (pc.any(pc.match_substring(c, "\n")).as_py() for c in frame.table.columns)
    if dialect.separator == "\t" and any(spans_lines):
        # If every line is a whole row as it stands, two stray quotes swallowed those between.
        with contextlib.suppress(RecpodError):
            return False, _read(piece, source, replace(dialect, quoted=False), False)
    return True, frame


def _read_or_refuse(piece: Text, source: str, dialect: Dialect, config: DataConfig) -> Frame:
    if dialect.quoted and dialect.separator == "\t" and config.quoted is None and b'"' in piece.raw:
        quoted, frame = _either_way(piece, source, dialect, config.skip_bad)
        if quoted:
            return frame
        raise RecpodError(
            f"{source} quotes its values, but has a stray quote after line {piece.line - 1}. Add "
            "--set data.quoted=true to have the line named, or false if quotes are plain text."
        )
    try:
        return _read(piece, source, dialect, config.skip_bad)
    except QuotingError as error:
        raise RecpodError(
            f"{source}, line {piece.line - 1 + error.args[0]}: a quote is not closed within 128 "
            'KiB, or has text after it. Inside a quoted value, write a quote as "". If quotes are '
            "plain text, add --set data.quoted=false."
        ) from None


def _read(piece: Text, source: str, dialect: Dialect, skip: bool) -> Frame:
    @functools.cache
    def lines(count: int) -> np.ndarray:
        whole = (line for line, fields in _records(piece, dialect) if _fits(fields, dialect))
        return np.fromiter(islice(whole, count), np.int64)

    def locate(row: int) -> str:
        return f"{source}, line {lines(16 ** (row.bit_length() // 4 + 1))[row]}"

    if not dialect.width:
        return _read_lists(piece, source, dialect)
    names = unique_names(list(dialect.header or (f"c{index}" for index in range(dialect.width))))
    schema = pa.schema([(name, pa.large_string()) for name in names])
    table, rejects = parse_fast(piece, dialect, schema), list[Reject]()
    if table is None:
        table = parse_plain(piece, source, dialect, schema, rejects if skip else None)
    named = dialect.header is not None
    frame = Frame(table, source, locate, named, tuple(rejects), separator=dialect.separator)
    letters = {*"".join(name.strip() for name in dialect.header or ()).encode()}
    if dialect.header and all(letter in piece.raw for letter in letters):
        return _without_repeated_headers(frame, dialect.header)
    return frame


def _records(piece: Text, dialect: Dialect) -> Iterator[Record]:
    return ((piece.line - 1 + n, fields) for n, fields in records(piece.raw.decode(), dialect))


def parse_fast(piece: Text, dialect: Dialect, schema: pa.Schema) -> pa.Table | None:
    """None for text that needs `parse_plain` to read or to refuse it."""
    raw, separator = piece.raw, dialect.separator.encode()
    quoted = dialect.quoted and len(dialect.separator) == 1 and b'"' in raw
    if len(schema) == 1 or (quoted and not is_regular(raw, dialect.separator)):
        return None  # Arrow accepts broken quoting
    if dialect.separator == SPACES:
        odd = (b"\t", b"  ", b" \n", b"\n ")
        if any(pattern in raw for pattern in odd) or raw.startswith(b" ") or raw.endswith(b" "):
            return None
    if len(separator) > 1:
        if b"\x1f" in raw:
            return None
        raw, separator = raw.replace(separator, b"\x1f"), b"\x1f"
    small = len(raw) < 1 << 25  # else Arrow's threads are quicker
    if small and not quoted and (table := split(raw, separator[0], schema)) is not None:
        return table
    reading = {"use_threads": False, "block_size": len(raw) + 1} if small else {}
    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(raw),
            pyarrow.csv.ReadOptions(column_names=schema.names, **reading),
            pyarrow.csv.ParseOptions(
                delimiter=separator.decode(), quote_char=quoted and '"', newlines_in_values=quoted
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None


def parse_plain(
    piece: Text,
    source: str,
    dialect: Dialect,
    schema: pa.Schema,
    rejects: list[Reject] | None = None,
) -> pa.Table:
    """A record at a time. One that does not fit is an error, unless it can go in `rejects`."""
    lists = " If each line is a user and their items, add --set data.layout=lists."

    def rows() -> Iterator[list[str]]:
        for line, fields in _records(piece, dialect):
            if _fits(fields, dialect):
                yield fields[: dialect.width]
                continue
            problem = (
                f"has {len(fields)} fields where {dialect.width} are expected. Mend the line, or "
                f"name the separator with --set data.separator=TEXT.{lists * (not dialect.header)}"
            )
            place, written = f"{source}, line {line}", dialect.separator.join(fields)
            reject = reject_line(place, written, problem, rejects is not None)
            if rejects is not None:
                rejects.append(reject)

    batches, remaining = [], rows()
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema)


def _fits(fields: list[str], dialect: Dialect) -> bool:
    return len(fields) >= dialect.width and not "".join(fields[dialect.width :]).strip()


def _without_repeated_headers(frame: Frame, header: tuple[str, ...]) -> Frame:
    """Files joined with `cat` keep a header each."""
    repeated = np.ones(len(frame.table), bool)
    for name, column in zip(header, frame.table.columns, strict=True):
        repeated &= pc.equal(pc.utf8_trim_whitespace(column), name.strip()).to_numpy()
        if not repeated.any():
            return frame
    log.info(f"{frame.source}: passed over {repeated.sum()} more copies of the header")
    return frame.take(pa.array(np.flatnonzero(~repeated)))


def _read_lists(piece: Text, source: str, dialect: Dialect) -> Frame:
    users: list[str] = []
    items, lines = [], []
    for line, (user, *owned) in _records(piece, dialect):
        if user.startswith("#") and not users and piece.is_first:
            log.info(f"{source}, line {line}: passed over as a comment")
            continue
        owned = [item for item in owned if item.strip()] or [""]  # no item: dropped and counted
        users += [user] * len(owned)
        lines += [line] * len(owned)
        items += owned
    table = pa.table([pa.array(c, pa.large_string()) for c in (users, items)], ["user", "item"])
    return Frame(table, source, lambda row: f"{source}, line {lines[row]}")
