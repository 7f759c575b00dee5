"""A file's bytes as lines of UTF-8, some at a time."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain

import numpy as np

from recpod.errors import RecpodError, quote

_LONGEST_LINE = 1 << 24
_MARKS = {
    (codecs.BOM_UTF8,): "utf-8",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class Lines:
    """`number` is the line that comes next. Every line ends with a line feed."""

    def __init__(self, chunks: Iterator[bytes], source: str, declared: str | None = None) -> None:
        """A byte-order mark comes before the `declared` encoding, and that before UTF-8."""
        first = next(chunks, b"")
        marked = next((name for marks, name in _MARKS.items() if first.startswith(marks)), None)
        try:
            b"\0\0\0\0".decode(encoding := marked or declared or "utf-8", "ignore")
        except LookupError:
            raise RecpodError(f"data.encoding: {quote(declared)} is no known encoding.") from None
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        self._chunks, self._encoding = chain([first], chunks, [b""]), encoding
        self.source, self.number, self._held = source, 1, bytearray()

    def start(self, size: int) -> bytes:
        """Of what is left, without taking it."""
        self._fill(size)
        return bytes(memoryview(self._held)[:size])

    def peek(self, size: int) -> bytes:
        """Likewise, the whole lines among so many bytes, or else one line."""
        self._fill(size)
        end = self._held.rfind(b"\n", 0, min(size, _LONGEST_LINE + 1)) + 1
        if end or not self._held:
            return bytes(memoryview(self._held)[:end])
        if size > _LONGEST_LINE:
            place = f"{self.source}, line {self.number}"
            raise RecpodError(f"{place} has over {_LONGEST_LINE:,} bytes. Is it a table?")
        return self.peek(2 * size)

    def ends_with(self, text: bytes) -> bool:
        """Whether `text`, which `peek` gave, is all that is left."""
        return len(self._held) == len(text)

    def drop(self, text: bytes) -> None:
        del self._held[: len(text)]
        self.number += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))

    def _fill(self, size: int) -> None:
        while len(self._held) <= size and (chunk := next(self._chunks, None)) is not None:
            self._held += self._decode(chunk)
        if len(self._held) <= size and not self._held.endswith(b"\n"):
            last = self._held.removesuffix(b"\x1a").removesuffix(b"\n")  # DOS ends files so
            self._held = last and last + b"\n"

    def _decode(self, chunk: bytes) -> bytes:
        try:
            text, nul, _ = self._decoder.decode(chunk, final=not chunk).partition("\0")
            if not nul:
                return text.replace("\ufeff", "").encode()
        except UnicodeDecodeError as error:
            text = error.object[: error.start].decode(error.encoding, "ignore")
        except UnicodeError:  # as for `utf-16` without its mark
            text = ""
        breaks = self._held.count(b"\n") + io.StringIO(text, None).read().count("\n")
        raise RecpodError(
            f"{self.source}, line {self.number + breaks} is not {self._encoding} text, or holds a "
            "NUL byte. Save it as plain UTF-8, Parquet or xlsx, or name its encoding with --set "
            "data.encoding=NAME, such as cp1252, cp1251 or utf-16-le."
        )


def first_lines(text: bytes, count: int) -> bytes:
    return text[: len(text) - len(text.split(b"\n", count)[-1])]
