"""Cutting a stream of text into pieces that end where a record ends."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recpod.errors import RecpodError
from recpod.io.readers.decoding import NotTextError
from recpod.kernel_cache import kernel

_LONGEST_LINE = 1 << 24
_LONGEST_QUOTED = 1 << 17
"""The limit of Python's csv module."""
_QUOTE, _NEWLINE, _SPACE = b'"\n '
_START, _PLAIN, _QUOTED, _CLOSED = range(4)


class Text(NamedTuple):
    """Whole records in UTF-8, from this line of their file on."""

    raw: bytes
    line: int = 1
    is_first: bool = True


class Lines:
    """A piece is as many records as are in `size` bytes, or one. Without a size, it is all."""

    def __init__(self, chunks: Iterator[bytes], source: str, size: int | None) -> None:
        self._chunks, self._source, self._size = chunks, source, size
        self._held, self._line, self._ended, self._is_first = b"", 1, False, True

    def start(self, size: int) -> str:
        """Of what is left, without taking it."""
        self._fill(size)
        return self._held[:size].decode(errors="ignore")

    def head(self, size: int) -> str:
        """Likewise, in whole lines."""
        self._check(end := self._end(size, None))
        return self._held[:end].decode()

    def skip(self, lines: int) -> None:
        """Of those that `head` gave."""
        end = 0
        for _ in range(lines):
            end = self._held.find(b"\n", end) + 1 or len(self._held)
        self._held, self._line = self._held[end:], self._line + lines

    def rest(self) -> str:
        self._fill(None)
        return self._held.decode()

    def cut(self, separator: str | None) -> Text | None:
        """The first piece may be empty. A `separator` says that fields may be quoted."""
        self._fill(self._size)
        end = self._end(self._size, separator) if self._size else len(self._held)
        if not (end or self._is_first):
            return None
        self._check(end)
        text = Text(self._held[:end], self._line, self._is_first)
        self._held, self._is_first = self._held[end:], False
        if self._size:
            self._line += int(np.count_nonzero(_bytes(text.raw) == _NEWLINE))
        return text

    def _end(self, size: int, separator: str | None) -> int:
        while True:
            self._fill(size + 1)
            if len(self._held) <= size:
                return len(self._held)
            end = self._held.rfind(b"\n", 0, size) + 1
            if size > _LONGEST_LINE:  # reading or checking it will name the fault
                return end or size
            if end and separator and len(separator) == 1 and self._held.find(b'"', 0, end) >= 0:
                end = _scan(_bytes(self._held)[:end], _bytes(separator.encode()))[0]
            if end:
                return end
            size *= 2

    def _fill(self, size: int | None) -> None:
        parts, count = [self._held], len(self._held)
        try:
            while not self._ended and (size is None or count < size):
                chunk = next(self._chunks, None)
                parts.append(chunk or b"")
                self._ended, count = chunk is None, count + len(parts[-1])
        except NotTextError as error:
            line = self._line + sum(part.count(b"\n") for part in (*parts, error.before))
            raise RecpodError(
                f"{self._source}, line {line} is not {error.encoding} text. If the file is text, "
                "name its encoding with --set data.encoding=NAME."
            ) from None
        self._held = b"".join(filter(None, parts))

    def _check(self, stop: int) -> None:
        start = 0
        while stop - start > _LONGEST_LINE:
            if (end := self._held.rfind(b"\n", start, start + _LONGEST_LINE + 1)) < 0:
                line = self._line + self._held.count(b"\n", 0, start)
                raise RecpodError(
                    f"{self._source}, line {line} has over {_LONGEST_LINE:,} bytes. Is it a table?"
                )
            start = end + 1


def is_regular(raw: bytes, separator: str) -> bool:
    """Whether every CSV reader agrees on its quotes: each closes, and just at its field's end."""
    return bool(_scan(_bytes(raw), _bytes(separator.encode()))[1])


def _bytes(raw: bytes) -> np.ndarray:
    return np.frombuffer(raw, np.uint8)


@kernel
def _scan(text: np.ndarray, separator: np.ndarray) -> tuple[int, bool]:
    """Where the last whole record ends, and `is_regular`."""
    state, end, opened, regular, last = _START, 0, 0, len(separator) == 1, separator[-1]
    for offset, byte in enumerate(text):
        if state == _QUOTED:
            if byte == _QUOTE:
                state, regular = _CLOSED, regular and offset - opened < _LONGEST_QUOTED
        elif byte == _NEWLINE:
            state, end = _START, offset + 1
        elif byte == last or (byte == 9 and last == _SPACE):
            state = _START
        elif byte == _QUOTE and state != _PLAIN:
            state, opened = _QUOTED, offset if state == _START else opened
        elif state == _START and byte == _SPACE:
            regular = False
        else:
            state, regular = _PLAIN, regular and state != _CLOSED
    return end, regular and state != _QUOTED
