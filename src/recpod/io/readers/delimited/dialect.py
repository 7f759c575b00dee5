"""How a text file is laid out: the separator with which Arrow reads its first lines best."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from recpod.errors import RecpodError, quote
from recpod.io.readers.delimited import headers
from recpod.io.readers.delimited.parsing import SPACES, Records, read_records, tidied
from recpod.io.readers.lines import first_lines
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

_SEPARATORS = ("::", "\t", ";", ",", "|", SPACES)  # an earlier one wins a tie
_SPELLED = {"tab": "\t", "\\t": "\t", "space": SPACES}
_SAMPLE_LINES = 500
_HINT = re.compile(rb'"?sep=(.)"?\n')
_RECBOLE = re.compile(rb"\w+:(?:token|float)(?:_seq)?([\t ,;|])")


@dataclass(frozen=True)
class Dialect:
    """`skip` lines come before the first record of data. `width` is 0 for a user a line."""

    separator: str
    quoted: bool
    skip: int
    width: int = 0
    header: tuple[str, ...] | None = None


def find_dialect(
    text: bytes, source: str, config: DataConfig, expected: Collection[str]
) -> Dialect:
    """`expected` are column names that would mark a header."""
    text = first_lines(text, _SAMPLE_LINES)
    shown = _HINT.match(text) or _RECBOLE.match(text)
    stated = config.separator or (shown[1].decode() if shown else None)
    if _HINT.match(text):
        text = text[text.index(b"\n") :]
    present = [s for s in _SEPARATORS if s.encode() in text or s == ","]
    separators = [_SPELLED.get(stated, stated)] if stated else present
    trials = {separator: _try(text, separator, config) for separator in separators}
    separator = max(trials, key=lambda separator: trials[separator][0])
    fit, width, records = trials[separator]
    if not fit and not stated:
        separator, (_, width, records) = ",", trials[","]
    rows, lines = records.cells.filter(records.filled).to_pylist(), records.lines[records.filled]
    lists = config.layout == "lists"
    if config.layout != "table" and not stated and separator == "\t" and _holds_lists(rows):
        separator, lists = SPACES, True
    elif config.layout is None and separator == SPACES:
        lists = headers.are_lists(rows, expected)
    if rows and not lists:
        titles, named = headers.find_header(rows, width, config.header, expected)
    else:
        titles, named = max(headers.count_titles_of_lists(rows), bool(config.header)), False
    if named is None:
        raise RecpodError(
            f"{source}, line {lines[titles] + 1}: cannot tell whether "
            f"{quote(separator.join(rows[titles]))} is a header. Add --set data.header=true or "
            "--set data.header=false. If it is a title, delete the lines above the table."
        )
    for line, cells in zip(lines, rows[:titles], strict=False):
        if title := " ".join(cells).strip():
            log.info(f"{source}, line {line + 1}: passed over as a title: {quote(title)}")
    quoted = _may_quote(separator, config)
    skip = int(lines[titles]) if titles < len(rows) else text.count(b"\n")
    if not named:
        return Dialect(separator, quoted, skip, 0 if lists else width)
    names = headers.names_of(rows[titles], rows[titles + 1 :], width)
    return Dialect(separator, quoted, skip + 1 + "".join(names).count("\n"), len(names), names)


def _may_quote(separator: str, config: DataConfig) -> bool:
    return len(separator) == 1 and config.quoted is not False


def _try(text: bytes, separator: str, config: DataConfig) -> tuple[float, int, Records]:
    """How well the separator fits, the commonest width above 1 that it gives, and the records."""
    quoted = _may_quote(separator, config)
    standard = tidied(text, separator, quoted)
    records = read_records(standard.text, separator, quoted)
    counts = np.bincount(records.widths, minlength=2)
    counts[:2] = 0
    fitting = counts.sum() if config.layout == "lists" else counts.max()
    # Values hold spaces far more often than they hold the other separators.
    fit = fitting / max(records.filled.sum(), 1) * (0.4 if separator == SPACES else 1)
    width = int(np.flatnonzero(counts == counts.max())[-1])
    return fit * (1 if standard.broken is None else 0.99), width, records


def _holds_lists(rows: list[list[str]]) -> bool:
    """Whether the lines are a user, a tab, and numbered items between spaces."""
    tails = ["\t".join(cells[1:]).strip() for cells in rows]
    numbered = all(re.fullmatch("[0-9 ]*", items) for items in tails)
    return numbered and any(" " in items for items in tails)
