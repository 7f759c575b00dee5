"""Checking quotes and spelling them as standard CSV does, since Arrow accepts any broken quote."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

LONGEST_QUOTED = 1 << 17
"""Of a record whose quoted values span lines."""


class Standard(NamedTuple):
    """Lines are counted from 0."""

    text: bytes
    """With the same lines as before. The quotes of a broken line have become plain text."""
    broken: int | None = None
    """The first line with a quote that does not close, or has text after it."""
    swallowing: int | None = None
    """The first line of a quoted value whose lines look like rows."""


def standardize(raw: bytes, separator: str, width: int = 0) -> Standard:
    """Spaces around quoted values go, and `\\"` inside them becomes `""`."""
    if b'"' not in raw:
        return Standard(raw)
    mark, pad = re.escape(separator), "" if separator == " " else " *"
    plain = rf'[^"{mark}\n]*'
    unquoted = plain if b'\\"' in raw else rf'{pad}(?:[^ "{mark}\n][^{mark}\n]*)?'
    one_line = _record(rf'"[^"\n]*(?:""[^"\n]*)*"|{unquoted}', mark)
    if pc.match_substring_regex(pa.scalar(raw, pa.large_string()), f"^(?:{one_line})*$").as_py():
        return Standard(raw)
    doubled, escaped = r'"(?:[^"]++|"")*+"', r'"(?:[^"\\]++|\\[\s\S])*+"'
    value = re.compile(rf"(?<![^{mark}\n]){pad}(?:({escaped})|({doubled})){pad}(?=[{mark}\n])")
    standard = _record(f"{doubled}|{plain}+", mark)
    loose = _record(rf'(?>{value.pattern})|(?!{pad}")[^{mark}\n]*+', mark)
    parts, spanning, broken, line = [], {}, [], 0
    for match in re.finditer(rf"{standard}|(?P<loose>{loose})|(?P<broken>.*\n)", raw.decode()):
        record, count = match[0], match[0].count("\n")
        if count > 1:
            spanning[line] = _count_rows(record, separator, width)
        if match["broken"] or (count > 1 and len(record) > LONGEST_QUOTED):
            broken.append(line)
        if match["broken"]:
            cells = record[:-1].replace('"', '""').split(separator)
            record = separator.join(f'"{cell}"' for cell in cells) + "\n"
        parts.append(value.sub(_respelled, record) if match["loose"] else record)
        line += count
    # Among many values that span lines, a short one may look like rows by chance.
    least = 2 if all(spanning.values()) else 5
    swallowing = [line for line, rows in spanning.items() if rows >= least]
    return Standard("".join(parts).encode(), *(min(s, default=None) for s in (broken, swallowing)))


def _record(cell: str, separator: str) -> str:
    return rf"(?:(?:{cell}){separator})*(?:{cell})\n"


def _respelled(value: re.Match[str]) -> str:
    return value[2] or re.sub(r"\\.", lambda pair: pair[0].replace('\\"', '""'), value[1])


def _count_rows(record: str, separator: str, width: int) -> int:
    """Its lines that would be rows if quotes were plain text, provided that nearly all would."""
    lines = [line.split(separator) for line in record.split("\n") if line.strip()]
    whole = [cells for cells in lines if len(cells) == width or not width]
    rows = sum(sum(bool(cell.strip('" ')) for cell in cells) > 1 for cells in whole)
    return rows if rows > 0.8 * len(lines) else 0
