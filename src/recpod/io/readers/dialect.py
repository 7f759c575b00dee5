"""Working out how a text file is laid out: its separator, its titles and its header."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from recpod.errors import RecpodError, quote
from recpod.io.column_names import is_known_name
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

SPACES = " "
"""As a separator: any run of spaces and tabs."""

_SEPARATORS = ("::", "\t", ";", ",", "|")  # an earlier one wins a tie
_SPELLED = {"tab": "\t", "\\t": "\t", "space": SPACES}
_SAMPLE_RECORDS = 500
_NUMBER_OR_DATE = re.compile(r"[-+]?[.,]?[0-9][-+0-9.,:/ eETZ]*")

Record = tuple[int, list[str]]
"""The line on which a record starts, from 1, and its fields."""


@dataclass(frozen=True)
class Dialect:
    """`skip` lines come before the first record of data. `width` is 0 for a user a line."""

    separator: str
    quoted: bool = True
    skip: int = 0
    width: int = 0
    header: tuple[str, ...] | None = None


class QuotingError(Exception):
    """A quote that never closes, or is followed by more text. The argument is the line."""


def records(text: str, dialect: Dialect, strict: bool = True) -> Iterator[Record]:
    """Every record after the skipped lines.

    A blank line is one only in a table of one column, where it is an empty cell.
    """
    text = text.rstrip() if dialect.width == 1 else text
    lines: Iterable[str] = (m[0] for m in islice(re.finditer(r".*\n|.+", text), dialect.skip, None))
    separator = dialect.separator
    if len(separator) > 1 or not dialect.quoted or '"' not in text:
        for number, line in enumerate(lines, dialect.skip + 1):
            fields = line.split() if separator == SPACES else line.rstrip("\n").split(separator)
            if len(fields) > 1 or line.strip() or dialect.width == 1:
                yield number, fields or [""]
        return
    # The csv module skips spaces before an opening quote, but not those after a closing one.
    after_quote = re.compile(rf'(?<=[^"{re.escape(separator)} ]") +(?={re.escape(separator)}|$)')
    if separator == SPACES:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        lines = (after_quote.sub("", line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = dialect.skip + 1
    try:
        for fields in reader:
            if len(fields) > 1 or (fields and fields[0].strip()) or dialect.width == 1:
                yield number, fields or [""]
            number = dialect.skip + reader.line_num + 1
    except csv.Error:
        if strict:
            raise QuotingError(number) from None
        yield from records(text, replace(dialect, quoted=False, skip=number - 1))


def sniff(text: str, source: str, config: DataConfig, expected: Iterable[str] = ()) -> Dialect:
    """The dialect of `text`. `expected` are column names that would mark a header."""
    hint = re.match(r'"?sep=(.)"?\n', text)
    skip, quoted = 1 if hint else 0, config.quoted is not False
    stated = config.separator or (hint[1] if hint else None)
    separators = [_SPELLED.get(stated, stated)] if stated else [*_SEPARATORS, SPACES]
    samples = {
        separator: list(
            islice(records(text, Dialect(separator, quoted, skip), False), _SAMPLE_RECORDS)
        )
        for separator in separators
    }
    # Values hold spaces far more often than they hold the other separators.
    fits = {s: _fit(sample, config.layout == "lists") for s, sample in samples.items()}
    separator = max(fits, key=lambda s: fits[s][0] * (0.4 if s == SPACES else 1))
    (share, width), sample = fits[separator], samples[separator]
    if not stated and config.layout != "table" and separator == "\t" and _holds_lists(sample):
        return Dialect(SPACES, quoted, skip)
    if not share:
        separator, width = separators[0] if stated else ",", 1
        sample = samples[separator]
    ragged = separator == SPACES and share < 0.9 and config.layout is None
    titled = any(_known_names(fields, expected) >= 2 for _, fields in sample[:5])
    if config.layout == "lists" or (ragged and not titled):
        skip = sample[0][0] if config.header and sample else skip
        return Dialect(separator, quoted, skip)
    return _find_header(Dialect(separator, quoted, skip, width), sample, source, config, expected)


def _fit(sample: list[Record], ragged: bool) -> tuple[float, int]:
    """The share of records that have the commonest number of fields above 1, and that number."""
    widths = Counter(len(fields) for _, fields in sample if len(fields) > 1)
    if not widths:
        return 0, 1
    width, count = widths.most_common(1)[0]
    return (widths.total() if ragged else count) / len(sample), width


def _holds_lists(sample: list[Record]) -> bool:
    """Whether the lines are a user, a tab, and numbered items between spaces."""
    tails = ["\t".join(fields[1:]).strip() for _, fields in sample]
    numbered = all(re.fullmatch("[0-9 ]*", items) for items in tails)
    return numbered and any(" " in items for items in tails)


def _known_names(fields: list[str], expected: Iterable[str] = ()) -> int:
    return sum(is_known_name(field) or field.strip() in expected for field in fields)


def _find_header(
    dialect: Dialect, sample: list[Record], source: str, config: DataConfig, expected: Iterable[str]
) -> Dialect:
    if not sample:
        return dialect
    titles = _count_titles([fields for _, fields in sample[:20]], dialect.width)
    (line, first), body = sample[titles], [fields for _, fields in sample[titles + 1 :]]
    header = config.header
    if header is None:
        header = _looks_like_header(first, body, expected)
    if header is None:
        raise RecpodError(
            f"{source}, line {line}: cannot tell whether {quote(dialect.separator.join(first))} "
            "is a header. Add --set data.header=true or --set data.header=false."
        )
    if not header:  # then only a comment or a phrase is surely not data
        titles = next(
            (index for index in range(titles) if not _is_remark(sample[index][1])), titles
        )
    for number, fields in sample[:titles]:
        if title := " ".join(fields).strip():
            log.info(f"{source}, line {number}: passed over as a title: {quote(title)}")
    if not header:
        return replace(dialect, skip=sample[titles][0] - 1)
    names = [first[0].removeprefix("#"), *first[1:]]
    if len(names) == dialect.width - 1 and not any(fields[-1].strip() for fields in body):
        names.append("")  # the rows end in a separator
    skip = line + sum(field.count("\n") for field in first)
    return replace(dialect, skip=skip, width=len(names), header=tuple(names))


def _count_titles(first: list[list[str]], width: int) -> int:
    """The records above the table: short ones, and words above a header of known names."""
    for index, fields in enumerate(first):
        if len(fields) >= width - 1 and _known_names(fields) >= 2:
            return index
        if not _is_title(fields, width) and all(fields):
            break
    return next((index for index, fields in enumerate(first) if not _is_title(fields, width)), 0)


def _is_title(fields: list[str], width: int) -> bool:
    filled = sum(bool(field.strip()) for field in fields)
    if fields[0].startswith("#") and len(fields) != width:
        return True
    if width > 2 and filled == 2 and fields[0].rstrip().endswith(":"):
        return True
    return width > 1 and (filled < 2 or len(fields) < width - 1)


def _is_remark(fields: list[str]) -> bool:
    return fields[0].startswith("#") or (" " in fields[0].strip() and not any(fields[1:]))


def _looks_like_header(
    first: list[str], body: list[list[str]], expected: Iterable[str]
) -> bool | None:
    """Whether the first record is unlike the others, or None if nothing tells."""
    first, known = [field.strip() for field in first], _known_names(first, expected)
    if known >= 2:  # one alone may be a value, such as the item `book`
        return True
    columns = [
        [fields[index].strip() for fields in body if index < len(fields) and fields[index].strip()]
        for index in range(len(first))
    ]
    numbers = [bool(_NUMBER_OR_DATE.fullmatch(field)) for field in first]
    for field, is_number, column in zip(first, numbers, columns, strict=True):
        numeric_column = column and all(map(_NUMBER_OR_DATE.fullmatch, column))
        if numeric_column and field and not is_number and not any(map(str.isdigit, field[:1])):
            if not any(numbers) or _known_names([field], expected):
                return True
            return None if sum(numbers) * 2 < len(first) else False
    for field, is_number, column in zip(first, numbers, columns, strict=True):
        patterned = any(map(str.isdigit, field)) and _pattern(field) in map(_pattern, column)
        if is_number or patterned or field in column:
            return False
    digits_below = any(c and all(re.search("[0-9]", value) for value in c) for c in columns)
    if digits_below and not known:
        return not re.search("[0-9]", "".join(first))
    return True if known else None


def _pattern(field: str) -> str:
    return re.sub("[0-9]+", "0", field)
