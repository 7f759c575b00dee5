"""Compressed HTTP bodies."""

import re
import zlib

from recpod.errors import RecpodError, quote
from recpod.inference.limits import MAX_BODY
from recpod.inference.refusal import RefusedError

_MOST_COMPRESSED = 32 << 20
"""Triton's client refuses a compressed reply that expands beyond this."""
_WINDOWS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise RefusedError(413, f"A body may have {MAX_BODY >> 20} MiB. Send fewer rows at once.")


def decompress(body: bytes, encoding: bytes) -> bytes:
    name = encoding.decode("latin-1")
    if encoding not in _WINDOWS:
        raise RefusedError(415, f"Content-Encoding must be gzip or deflate, not {quote(name)}.")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        body = stream.decompress(body, MAX_BODY + 1)
    except zlib.error as error:
        raise RecpodError(f"The body is not valid {name}: {error}.") from None
    check_size(len(body))
    if not stream.eof or stream.unused_data:
        raise RecpodError(f"The {name} body is cut short, or has more after its end.")
    return body


def compress(body: bytes, accepted: bytes) -> tuple[bytes, bytes | None]:
    """Follow an `Accept-Encoding` header. Returns the body, and its encoding if it has one."""
    if len(body) > _MOST_COMPRESSED:
        return body, None
    for offer in accepted.lower().replace(b" ", b"").split(b",")[:16]:
        name, _, quality = offer.partition(b";")
        if name in _WINDOWS and not re.fullmatch(rb"q=[0.]+", quality):
            return zlib.compress(body, 1, _WINDOWS[name]), name
    return body, None
