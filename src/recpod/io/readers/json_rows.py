"""Reading JSON Lines, or one JSON array of objects, into a frame.

Every value stays the text that it was written as, so it is read just as it would be from CSV.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.errors import RecpodError, quote
from recpod.io.frame import Frame, Reject, check_width, reject_line, unique_names
from recpod.io.readers.object_lists import ObjectList, Unnesting

_MOST_KEYS = 32
"""An inner object with more is a map: only the keys that most rows have become columns."""
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_BETWEEN = re.compile(r"[\s,]*")
_COMMENTS = re.compile(r"(?:\s*+(?:(?://|#|```)[^\n]*+|/\*.*?\*/))++", re.DOTALL)
_NO_RECORDS = (
    r'\s*\[\s*\[\s*["\d-]',  # a list for each row
    r'\s*\{\s*"columns"\s*:\s*\[[^\]]*\],\s*"(index|data)"\s*:\s*\[\s*[^{\s]',  # the same, named
    r'\s*\{\s*"[^"\n]*"\s*:\s*\{\s*"\d+"\s*:',  # an object for each column
)
_BROKEN = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def is_json(text: str) -> bool:
    return bool(re.match(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""", text))


def refuse_other_json(text: str, source: str) -> None:
    """Refuse the JSON that would pass for delimited text or for one row, by how it begins."""
    comments = _COMMENTS.match(text)
    if comments and is_json(text[comments.end() :]):
        raise RecpodError(
            f"{source} is JSON, and JSON has no comments. Delete what stands before its first "
            "bracket or brace."
        )
    if any(re.match(shape, text) for shape in _NO_RECORDS) and not is_by_line(text):
        raise RecpodError(
            f"{source} is JSON, but has no object for each row. Write it as JSON Lines or as an "
            "array of objects, as pandas does with to_json(orient='records')."
        )


def is_by_line(text: str) -> bool:
    return bool(re.match(r"\s*\{.*\}\s*\n\s*\{", text))


def read_json(
    text: str,
    source: str,
    skip_bad: bool,
    unnesting: Unnesting | None,
    first_line: int | None = None,
) -> Frame:
    """Rows may have different keys. An inner object's become columns such as `user.id`.

    With a `first_line`, the text is some lines of a file that `is_by_line`.
    """
    lines, rows = [], []
    rejects: list[Reject] = []
    for line, written, row in _records(text, source, first_line):
        if isinstance(row, dict):
            lines.append(line)
            rows.append(row)
        else:
            problem = "is not a whole JSON object."
            rejects.append(reject_line(f"{source}, line {line}", written, problem, skip_bad))
    lists: dict[str, list[Any]] = {}
    table = _table(rows, source, lists)
    frame = Frame(table, source, lambda row: f"{source}, line {lines[row]}", rejects=tuple(rejects))
    return unnesting.apply(frame, _object_lists(lists, source)) if unnesting else frame


def _table(rows: list[dict[str, Any]], source: str, lists: dict[str, list[Any]]) -> pa.Table:
    """`lists` gains the values of each column that holds lists."""
    try:
        columns = list(_columns("", rows, source, lists))
    except (UnicodeError, RecursionError) as error:
        raise RecpodError(f"{source} holds a value that cannot be read: {error}.") from None
    return pa.table([values for _, values in columns], unique_names([name for name, _ in columns]))


def _object_lists(lists: dict[str, list[Any]], source: str) -> Iterator[ObjectList]:
    """What is no object, in a list of them, counts as one without any field."""
    for name, values in lists.items():
        cells = [value if isinstance(value, list) else [] for value in values]
        objects = [inner if isinstance(inner, dict) else {} for cell in cells for inner in cell]
        if any(objects):
            counts = np.array([len(cell) for cell in cells])
            yield ObjectList(name.strip(), counts, _table(objects, source, {}))


def _records(text: str, source: str, first_line: int | None) -> Iterator[tuple[int, str, Any]]:
    """Each record's line, its text if it is no object, and its value. A record may span lines."""
    offset, end = len(text) - len(text.lstrip()), len(text.rstrip())
    is_array = not first_line and text[offset] == "["
    if is_array:
        if text[end - 1] != "]":
            raise RecpodError(
                f"{source} is cut short: its JSON array is not closed. Copy it again."
            )
        offset, end = offset + 1, end - 1
    line = first_line or 1
    counted_to = 0
    while True:
        offset = _BETWEEN.match(text, offset).end()  # type: ignore[union-attr]
        if offset >= end:
            return
        line += text.count("\n", counted_to, offset)
        counted_to = offset
        # An error counts the lines before it, so a record of one line is decoded apart.
        scanned, start = (_line_from(text, offset), 0) if first_line else (text, offset)
        try:
            row, after = _DECODER.scan_once(scanned, start)  # type: ignore[attr-defined]
        except (StopIteration, *_BROKEN):
            written = _line_from(scanned, start)
            row = _python_dict(written)
            after = start + len(written)
            if is_array and not isinstance(row, dict):  # nothing tells where the next one starts
                raise RecpodError(
                    f"{source}, line {line}: {quote(written)} is not a whole JSON object. Mend it: "
                    "in an array, it cannot be skipped."
                ) from None
        yield line, "" if isinstance(row, dict) else scanned[start:after], row
        offset += after - start


def _line_from(text: str, offset: int) -> str:
    end = text.find("\n", offset)
    return text[offset:] if end < 0 else text[offset:end]


def _python_dict(text: str) -> Any:
    """Amazon's product files of 2014 are written so."""
    try:
        return ast.literal_eval(text) if text.startswith("{'") else None
    except _BROKEN:
        return None


def _columns(
    name: str, values: list[Any], source: str, lists: dict[str, list[Any]]
) -> Iterator[tuple[str, pa.Array]]:
    kinds = set(map(type, values)) - {type(None)}
    records = [value for value in values if isinstance(value, dict)] if dict in kinds else []
    keys = {key: None for record in records for key in record}
    is_map = bool(name) and len(keys) > _MOST_KEYS
    if is_map:
        counts = Counter(key for record in records for key in record)
        keys = {key: None for key in keys if 2 * counts[key] > len(records)}
    if keys and (not name or len(keys) <= _MOST_KEYS):
        check_width(len(keys), source)
        for key in keys:
            inner = [value.get(key) if isinstance(value, dict) else None for value in values]
            yield from _columns(f"{name}.{key}" if name else str(key) or " ", inner, source, lists)
        if is_map or kinds != {dict}:  # what is left, under a name that suggests no role
            others = [
                _other_keys(value, keys) if isinstance(value, dict) else value for value in values
            ]
            yield from _columns(f"{name} (other)", others, source, lists)
    elif list in kinds:
        lists[name] = values
        yield (
            name,
            pa.array([list(_leaves(value)) for value in values], pa.list_(pa.large_string())),
        )
    elif name:
        yield name, pa.array(values if kinds <= {str} else map(_text, values), pa.large_string())


def _other_keys(record: dict[str, Any], keys: dict[str, None]) -> str | None:
    return _text({key: value for key, value in record.items() if key not in keys} or None)


def _leaves(value: Any) -> Iterator[str | None]:
    if isinstance(value, list):
        for element in value:
            yield from _leaves(element)
    elif value is not None:
        yield _text(value)


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, default=str)
