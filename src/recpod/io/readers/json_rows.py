"""Reading JSON Lines, or one JSON array of objects, into a frame.

Every value stays the text that it was written as, so it is read just as it would be from CSV.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from recpod.errors import RecpodError, quote
from recpod.io.frame import Frame, Reject, check_width, reject_line, unique_names

_MOST_KEYS = 32
"""An inner object with more is a map: only the keys that most rows have become columns."""
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_BETWEEN = re.compile(r"[\s,]*")
_BROKEN = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def is_json(text: str) -> bool:
    return bool(re.match(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""", text))


def is_by_line(text: str) -> bool:
    return bool(re.match(r"\s*\{.*\}\s*\n\s*\{", text))


def read_json(text: str, source: str, skip_bad: bool, first_line: int | None = None) -> Frame:
    """Rows may have different keys. An inner object's become columns such as `user.id`.

    With a `first_line`, the text is some lines of a file that `is_by_line`.
    """
    lines, rows, rejects = [], [], list[Reject]()
    for line, written, row in _records(text, source, first_line):
        if isinstance(row, dict):
            lines.append(line)
            rows.append(row)
        else:
            problem = "is not a whole JSON object."
            rejects.append(reject_line(f"{source}, line {line}", written, problem, skip_bad))
    try:
        columns = list(_columns("", rows, source))
    except (UnicodeError, RecursionError) as error:
        raise RecpodError(f"{source} holds a value that cannot be read: {error}.") from None
    table = pa.table([own for _, own in columns], unique_names([name for name, _ in columns]))
    return Frame(table, source, lambda row: f"{source}, line {lines[row]}", rejects=tuple(rejects))


def _records(text: str, source: str, first_line: int | None) -> Iterator[tuple[int, str, Any]]:
    """Each one's line, its text if it is no object, and its value. One may span lines."""
    first, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if (listed := not first_line and text[first] == "[") and text[end - 1] != "]":
        raise RecpodError(f"{source} is cut short: its JSON array is not closed. Copy it again.")
    at, line, counted, end = first + listed, first_line or 1, 0, end - listed
    while (at := _BETWEEN.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        # An error counts the lines before it, so a record of one line is decoded apart.
        own, start = (_line_at(text, at), 0) if first_line else (text, at)
        try:
            row, after = _DECODER.scan_once(own, start)  # type: ignore[attr-defined]
        except (StopIteration, *_BROKEN):
            row, after = _python_dict(rest := _line_at(own, start)), start + len(rest)
            if listed and not isinstance(row, dict):  # nothing tells where the next one starts
                raise RecpodError(
                    f"{source}, line {line}: {quote(rest)} is not a whole JSON object. Mend it: "
                    "in an array, it cannot be skipped."
                ) from None
        yield line, "" if isinstance(row, dict) else own[start:after], row
        at += after - start


def _line_at(text: str, at: int) -> str:
    return text[at : text.find("\n", at) % (len(text) + 1)]


def _python_dict(text: str) -> Any:
    """Amazon's product files of 2014 are written so."""
    try:
        return ast.literal_eval(text) if text.startswith("{'") else None
    except _BROKEN:
        return None


def _columns(name: str, values: list[Any], source: str) -> Iterator[tuple[str, pa.Array]]:
    kinds = set(map(type, values)) - {type(None)}
    records = [own for own in values if isinstance(own, dict)] if dict in kinds else []
    keys = {key: None for own in records for key in own}
    if mapped := bool(name) and len(keys) > _MOST_KEYS:
        counts = Counter(key for own in records for key in own)
        keys = {key: None for key in keys if 2 * counts[key] > len(records)}
    if keys and (not name or len(keys) <= _MOST_KEYS):
        check_width(len(keys), source)
        for key in keys:
            inner = [own.get(key) if isinstance(own, dict) else None for own in values]
            yield from _columns(f"{name}.{key}" if name else str(key) or " ", inner, source)
        if mapped or kinds != {dict}:  # what is left, under a name that suggests no role
            rest = [_less(own, keys) if isinstance(own, dict) else own for own in values]
            yield from _columns(f"{name} (other)", rest, source)
    elif list in kinds:
        yield name, pa.array([list(_leaves(own)) for own in values], pa.list_(pa.large_string()))
    elif name:
        yield name, pa.array(values if kinds <= {str} else map(_text, values), pa.large_string())


def _less(record: dict[str, Any], keys: dict[str, None]) -> str | None:
    return _text({key: own for key, own in record.items() if key not in keys} or None)


def _leaves(value: Any) -> Iterator[str | None]:
    if isinstance(value, list):
        for own in value:
            yield from _leaves(own)
    elif value is not None:
        yield _text(value)


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, default=str)
