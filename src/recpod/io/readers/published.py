"""Public data sets, in the forms that their publishers ship."""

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
_CRITEO = {"train.txt", "test.txt"}
"""Of the Kaggle challenge, whose test rows have no label."""
_ASIN, _REVIEWER = "^(B[0-9A-Z]{9}|[0-9]{9}[0-9X])$", "^A[0-9A-Z]{8,27}$"


def member(names: Sequence[str], part: Part, source: str) -> str | None:
    """Which file of a folder or an archive to read, if they are those of a known set."""
    plain = [re.sub(r"\.(gz|bz2|xz|zst)$", "", PurePosixPath(name).name) for name in names]
    for title, events, items in _SETS:
        logs = [name for name in plain if name == events or name.startswith("ratings")]
        if logs == [events] and plain.count(items) == 1:
            chosen = names[plain.index(events if part == "log" else items)]
            log.info(f"{source} is laid out as {title} is. Its {part}: {chosen}")
            return chosen
    if part == "log" and sorted(plain) == sorted(_CRITEO) and re.search("dac|criteo", source, re.I):
        log.info(f"{source} is laid out as Criteo's Kaggle log is. Only train.txt has labels.")
        return names[plain.index("train.txt")]
    return None


def items_come_first(frame: Frame) -> bool:
    """Amazon's ratings files have no header. Those of 2018 swap the first two columns of 2014."""
    if len(frame.names) != 4:
        return False
    first, second = (to_text(frame.column(name))[:1000] for name in frame.names[:2])
    return bool(matches(first, _ASIN).mean() > 0.9 and matches(second, _REVIEWER).mean() > 0.9)
