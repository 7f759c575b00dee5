"""From a file's bytes, in any encoding, to UTF-8 with `\\n` line ends."""

import codecs
import logging
from collections.abc import Iterator
from itertools import chain

from recpod.errors import RecpodError, quote

log = logging.getLogger(__name__)

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class NotTextError(Exception):
    """`before` is the text up to the fault, past what was given out. `Lines` knows its line."""

    def __init__(self, before: bytes, encoding: str) -> None:
        self.before, self.encoding = before, encoding


def decoded(chunks: Iterator[bytes], source: str, encoding: str | None) -> Iterator[bytes]:
    held = b""  # what means something else at the very end, or before a line feed
    for text in _as_utf8(chunks, source, encoding):
        if b"\0" in text:
            raise RecpodError(
                f"{source} is neither text, Parquet nor xlsx. Save it as one of those."
            )
        text = held + text
        held = text[-1:] if text.endswith((b"\r", b"\x1a")) else b""
        text = text.removesuffix(held)
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
    yield b"\n" * (held == b"\r")


def _as_utf8(chunks: Iterator[bytes], source: str, encoding: str | None) -> Iterator[bytes]:
    head = (first := next(chunks, b""))[:400]
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not marked and head.count(0) > len(head) // 3:
        marked = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        b"\0\0\0\0".decode(name := encoding or marked or "utf-8", "ignore")
    except LookupError:
        raise RecpodError(f"data.encoding: {quote(encoding)} is not a known encoding.") from None
    decoder, guessed = codecs.getincrementaldecoder(name)(), False
    known, chunks = bool(encoding or marked or 0 in head), chain([first], chunks, [b""])
    del first
    for chunk in chunks:
        if name == "utf-8" and chunk.isascii() and not decoder.getstate()[0]:
            yield chunk
            continue
        if guessed and _has_utf8(chunk):
            raise NotTextError(chunk[: len(chunk) - len(chunk.lstrip(bytes(range(128))))], "cp1252")
        try:
            text = decoder.decode(chunk, not chunk)
        except UnicodeDecodeError as error:
            # A file with any valid multi-byte character is damaged UTF-8, not another encoding.
            if known or _has_utf8(error.object):
                raise NotTextError(error.object[: error.start], error.encoding) from None
            log.warning(f"{source} is not UTF-8: read as Windows-1252. data.encoding sets another.")
            decoder, guessed = codecs.getincrementaldecoder("cp1252")(), True
            try:
                text = decoder.decode(error.object)
            except UnicodeDecodeError as second:
                raise NotTextError(second.object[: second.start], "cp1252") from None
        except UnicodeError:  # as for UTF-16 without its mark
            raise NotTextError(b"", name) from None
        known = known or not text.isascii()
        yield text.replace("\ufeff", "").encode()


def _has_utf8(raw: bytes) -> bool:
    return not raw.decode("utf-8", "ignore").isascii()
