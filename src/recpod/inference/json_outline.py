"""How much a large JSON body holds, found before it is decoded.

A value of two bytes takes thirty times that as a Python object, and the decoder keeps the GIL. So
limits are checked on counts from a kernel, which makes no object and lets other threads run.
"""

import json
from dataclasses import dataclass

import numpy as np

from recpod.errors import RecpodError, quote
from recpod.inference.limits import MAX_VALUES
from recpod.inference.refusal import RefusedError
from recpod.kernel_cache import uncounted

_MOST_MEMBERS = 1 << 15
_SHORT_BYTES = 1 << 14
_QUOTE, _ESCAPE, _COMMA, _COLON, _LIST, _LIST_END, _OBJECT, _OBJECT_END, _NULL = b'"\\,:[]{}n'
_SPACE = ord(" ")
_EMPTY = {_LIST: b"[]", _OBJECT: b"{}", _QUOTE: b'""'}
_NAME, _START, _END, _LENGTH, _FILLED, _LONGEST, _EXTRA = range(7)
"""The columns of the table that `_scan` fills. `_NAME` is where a member's name starts."""


@dataclass(frozen=True)
class Outline:
    """A value, which is `text[start:end]`. If the JSON is not valid, the counts mean little."""

    text: bytes
    name: str
    start: int
    end: int
    length: int = 0
    """How many members it has, if it is a list or an object."""
    filled: int = 0
    """How many numbers and non-empty texts are in its lists, at any depth."""
    longest: int = 0
    """The length of the longest innermost list inside its members."""
    extra: int = 0
    """How many values the lists inside its members have, not counting the first of each."""

    def members(self) -> list["Outline"]:
        """The outline of each member. Those of a list have no names."""
        data = np.frombuffer(self.text, np.uint8)
        table = np.zeros((min(self.length or _MOST_MEMBERS, _MOST_MEMBERS) + 1, 7), np.int64)
        count, values = _scan(data, self.start, self.end, table, MAX_VALUES)
        if values > MAX_VALUES:
            raise RefusedError(
                413,
                f"A request's JSON may have {MAX_VALUES:,} values. Send fewer rows at once, or "
                "send binary tensors.",
            )
        if count > _MOST_MEMBERS:
            what = quote(self.name) if self.name else "A request"
            raise RecpodError(f"{what} may have {_MOST_MEMBERS:,} members.")
        return [
            Outline(self.text, self._name(name, start), start, *counts)
            for name, start, *counts in table[:count].tolist()
        ]

    def whole(self) -> bytes:
        return self.text[self.start : self.end]

    def is_short(self) -> bool:
        return self.end - self.start <= _SHORT_BYTES

    def _name(self, start: int, end: int) -> str:
        if start == end:
            return ""
        try:
            return str(json.loads(self.text[start : min(end, start + 1024)].rstrip(b": \t\r\n")))
        except (ValueError, RecursionError):
            return "?"


def outline_of(text: bytes) -> list[Outline]:
    """The members of the object that is this whole text, in UTF-8."""
    return Outline(text, "", 0, len(text)).members()


def stub_of(members: list[Outline]) -> bytes:
    """An object of these members with the long ones emptied, so that it is quick to decode."""

    def value(member: Outline) -> bytes:
        return member.whole() if member.is_short() else _EMPTY.get(member.text[member.start], b"0")

    pairs = (json.dumps(member.name).encode() + b":" + value(member) for member in members)
    return b"{" + b",".join(pairs) + b"}"


@uncounted
def _scan(data: np.ndarray, offset: int, end: int, table: np.ndarray, most: int) -> tuple[int, int]:
    """Fill a row of `table` for each member of the first list or object, until they run out.

    Returns how many rows, and how many values there are at any depth. It stops after `most`.
    """
    row, values, depth = -1, 0, 0
    run = 0  # the values so far in the innermost list
    lists = 0  # a bit for each open bracket, set for a list's
    starts_member = follows_name = False
    while offset < end and values <= most:
        byte = data[offset]
        offset += 1
        if byte <= _SPACE:
            continue
        opens = (byte == _LIST) | (byte == _OBJECT)
        closes = (byte == _LIST_END) | (byte == _OBJECT_END)
        if follows_name:
            table[row, _START] = offset - 1
            follows_name = False
        if starts_member and not closes:
            values += 1
            if depth == 1:
                if row + 1 == len(table):
                    break
                row += 1
                table[row, _NAME] = table[row, _START] = offset - 1
                table[row, _END] = end
            elif depth == 2:
                table[row, _LENGTH] += 1
            elif lists & 1:
                run += 1
                table[row, _EXTRA] += run > 1
                table[row, _LONGEST] = max(table[row, _LONGEST], run)
            if depth > 1 and lists & 1 and not opens and byte != _NULL:
                is_empty_text = byte == _QUOTE and offset < end and data[offset] == _QUOTE
                table[row, _FILLED] += not is_empty_text
        starts_member = opens or byte == _COMMA
        if byte == _QUOTE:
            while offset < end and data[offset] != _QUOTE:
                offset += 2 if data[offset] == _ESCAPE else 1
            offset += 1
        elif opens:
            depth += 1
            lists = lists << 1 | (byte == _LIST)
            run = 0
        elif byte == _COLON:
            follows_name = depth == 1 and row >= 0
        elif closes or byte == _COMMA:
            if depth == 1 and row >= 0:
                table[row, _END] = offset - 1
            if closes:
                depth -= 1
                lists >>= 1
                run = 0
            if depth <= 0:
                break
    return row + 1, values
