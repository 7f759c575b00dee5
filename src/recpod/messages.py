"""Where progress and notes go: standard error, unless the program has set up logging itself."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, so that a progress bar can keep these lines above itself.
        print(printable(self.format(record)), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """`text` without the control characters by which an id could drive a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


@contextlib.contextmanager
def showing_logs(quiet: bool = False) -> Iterator[None]:
    """Show the `recpod` logger's notes, or with `quiet` only its warnings.

    A logger that already has a handler or a level is left as it is.
    """
    logger = logging.getLogger("recpod")
    if logger.handlers or logger.level:
        yield
        return
    handler = _ToStandardError()
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextlib.contextmanager
def only_warnings() -> Iterator[None]:
    logger = logging.getLogger("recpod")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def counted(count: int, noun: str) -> str:
    """As in `1 row` and `1,200 rows`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def size_text(count: float) -> str:
    """A number of bytes to three digits, as in `1.25 GB`."""
    units = ("B", "kB", "MB", "GB", "TB")
    power = min((len(str(int(count))) - 1) // 3, len(units) - 1)
    digits = f"{count / 1000**power:.3g}".replace("1e+03", "1000")
    return f"{digits} {units[power]}"
