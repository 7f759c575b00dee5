"""Public data sets, in the forms that their publishers ship."""

import codecs
import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from recpod.io.cells.values import matches, to_text
from recpod.io.frame import Frame

log = logging.getLogger(__name__)

Part = Literal["log", "items"]
_SETS = (
    ("MovieLens", "ratings.csv", "movies.csv"),
    ("MovieLens", "ratings.dat", "movies.dat"),
    ("MovieLens", "u.data", "u.item"),
)
_COMPANIONS = re.compile(
    r"(movies|tags|links|users|genome-scores|genome-tags)\.(csv|dat)|checksums\.txt"
    r"|u\.(item|user|genre|info|occupation)|u[1-5ab]\.(base|test)|r[1-5ab]\.(train|test)|.*\.(sh|pl)"
)
"""What MovieLens ships beside its log. Any other file may be more of the user's own log."""
_BOOK_CROSSING = re.compile(rb'"?(User-ID"?;"?(ISBN"?;"?Book-Rating|Location)|ISBN"?;"?Book-Title)')
_FILMS = {"movies.dat": rb"[1-9][0-9]*::", "u.item": rb"[0-9]+\|"}
"""How MovieLens' files of titles begin. The ids of MovieTweetings' begin with 0."""
_CRITEO = {"train.txt", "test.txt"}
"""Of the Kaggle challenge, whose test rows have no label."""
_ASIN, _REVIEWER = "^(B[0-9A-Z]{9}|[0-9]{9}[0-9X])$", "^A[0-9A-Z]{8,27}$"


def member(names: Sequence[str], part: Part, source: str) -> str | None:
    """Which file of a folder or an archive to read, if they are those of a known set."""
    plain = list(map(_plain, names))
    for title, events, items in _SETS:
        logs = [name for name in plain if not _COMPANIONS.fullmatch(name)]
        if (logs == [events] or (part == "items" and events in logs)) and plain.count(items) == 1:
            chosen = names[plain.index(events if part == "log" else items)]
            log.info(f"{source} is laid out as {title} is. Its {part}: {chosen}")
            return chosen
    if part == "log" and sorted(plain) == sorted(_CRITEO) and re.search("dac|criteo", source, re.I):
        log.info(f"{source} is laid out as Criteo's Kaggle log is. Only train.txt has labels.")
        return names[plain.index("train.txt")]
    return None


def encoding_of(name: str, start: bytes) -> str | None:
    """Latin-1 for the sets that were published so, unless this is one of their copies in UTF-8."""
    films = _FILMS.get(_plain(name))
    if not _BOOK_CROSSING.match(start) and not (films and re.match(films, start)):
        return None
    try:
        is_copy = not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        is_copy = False
    is_another_alphabet = films and re.search(rb"[\xc0-\xff]{4}", start)
    return None if is_copy or is_another_alphabet else "latin-1"


def _plain(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", PurePosixPath(name).name)


def items_come_first(frame: Frame) -> bool:
    """Amazon's ratings files have no header. Those of 2018 swap the first two columns of 2014."""
    if len(frame.names) != 4:
        return False
    first, second = (to_text(frame.column(name))[:1000] for name in frame.names[:2])
    return bool(matches(first, _ASIN).mean() > 0.9 and matches(second, _REVIEWER).mean() > 0.9)
