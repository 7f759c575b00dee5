"""Cutting text into cells with Arrow's reader. Any quotes in the text must be standard."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recpod.io.readers.delimited.quoting import Standard, standardize

SPACES = " "
"""As a separator: any run of spaces and tabs."""

_DELIMITER = b"\x1f"
_END, _HIDDEN = b"\xff", b"\xfe"  # no UTF-8 holds these


class Records(NamedTuple):
    """Records of any widths. A blank line is a record of one empty cell."""

    cells: pa.LargeListArray
    widths: np.ndarray
    used: np.ndarray
    """Each one's width without the blank cells at its end."""
    lines: np.ndarray
    """The line on which each starts, from 0."""

    @property
    def filled(self) -> np.ndarray:
        return (self.widths > 1) | (self.used > 0)

    def fit(self, width: int) -> np.ndarray:
        return (self.widths >= width) & (self.used <= width)


def tidied(raw: bytes, separator: str, quoted: bool, width: int = 0) -> Standard:
    """The same lines, as the functions below need them."""
    if separator == SPACES:
        if b"\t" in raw or b"  " in raw:
            kept = rb'("[^"\n]*")' if quoted else rb"(?!)()"
            raw = re.sub(kept + rb"|[ \t]{2,}|\t", lambda match: match[1] or b" ", raw)
        raw = raw.replace(b" \n", b"\n").replace(b"\n ", b"\n").removeprefix(b" ")
    return standardize(raw, separator, width) if quoted else Standard(raw)


def read_table(text: bytes, separator: str, quoted: bool, names: list[str]) -> pa.Table | None:
    """None unless every line is empty or has a cell for each name."""
    delimiter = separator.encode()
    if len(delimiter) > 1 and not quoted and _DELIMITER not in text:
        text, delimiter = text.replace(delimiter, _DELIMITER), _DELIMITER
    if len(delimiter) > 1 or len(names) == 1:
        return None
    try:
        return _read_csv(text, delimiter, quoted, dict.fromkeys(names, pa.large_string()))
    except pa.ArrowInvalid:
        return None


def read_records(text: bytes, separator: str, quoted: bool) -> Records:
    """Arrow reads only one width, so it is given a cell on each line, and `_END` after a record."""
    mark, end = separator.encode(), b"\n" + _END + b"\n"
    column = text.replace(b"\n", end).replace(mark, b"\n").replace(_DELIMITER, _HIDDEN)
    cells = pa.array([], pa.large_binary())
    if column:
        cells = _read_csv(column, _DELIMITER, quoted, {"": cells.type})[0].combine_chunks()
    is_end = pc.equal(cells, _END).to_numpy(zero_copy_only=False)
    bounds = np.append(0, np.flatnonzero(is_end) - np.arange(is_end.sum()))
    cells, starts, widths = cells.filter(~is_end), bounds[:-1], np.diff(bounds)
    if b'"' in text or _HIDDEN in column:
        for stand_in, written in ((end, _END), (b"\n", mark), (_END, b"\n"), (_HIDDEN, _DELIMITER)):
            cells = pc.replace_substring(cells, stand_in, written)
    cells = cells.cast(pa.large_string())
    reach = np.maximum.accumulate(has_text(cells) * np.arange(1, len(cells) + 1))
    breaks = np.append(0, pc.count_substring(cells, "\n").to_numpy().cumsum())
    return Records(
        pa.LargeListArray.from_arrays(bounds, cells),
        widths,
        used=np.maximum(reach[bounds[1:] - 1] - starts, 0),
        lines=np.arange(len(starts)) + breaks[starts],
    )


def has_text(cells: pa.Array) -> np.ndarray:
    return pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() > 0


def _read_csv(
    text: bytes, delimiter: bytes, quoted: bool, columns: dict[str, pa.DataType]
) -> pa.Table:
    quoted = quoted and b'"' in text
    return pyarrow.csv.read_csv(
        pa.py_buffer(text),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(text) + 1, column_names=[*columns]
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter.decode(),
            quote_char=quoted and '"',
            newlines_in_values=quoted,
            ignore_empty_lines=len(columns) > 1,
        ),
        pyarrow.csv.ConvertOptions(column_types=columns, check_utf8=False),
    )
