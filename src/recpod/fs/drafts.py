"""Folders for work that takes long. What a killed process leaves of one is swept by the next."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from recpod.fs.atomic import DRAFTS, draft_in, remove
from recpod.fs.locks import try_lock

ABANDONED_SECONDS = 24 * 3600
"""Where no lock shows that its writer lives, unfinished work is kept this long after a change."""
_LOCK = "lock"


@contextlib.contextmanager
def held_draft(parent: Path) -> Iterator[Path]:
    """A free path inside a new hidden folder of `parent`, which is deleted at the end.

    The lock is on a file that is open for writing, because NFS shares no other kind between hosts.
    """
    sweep_drafts(parent)
    draft = draft_in(parent)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(remove, draft)
        draft.mkdir(parents=True)
        lock = cleanup.enter_context((draft / "unlocked").open("wb"))
        with contextlib.suppress(OSError):  # without locks, the draft's age decides
            if try_lock(lock.fileno()):
                (draft / "unlocked").rename(draft / _LOCK)
        cleanup.callback(remove, draft / "work")  # first, so that a kill never leaves it lockless
        yield draft / "work"


def sweep_drafts(parent: Path) -> None:
    """Delete the drafts whose writers have ended."""
    for draft in parent.glob(DRAFTS):
        with contextlib.suppress(OSError):  # its writer has just finished
            if not draft.is_symlink() and _is_abandoned(draft):
                remove(draft / "work")
                remove(draft)


def _is_abandoned(draft: Path) -> bool:
    if not (draft / _LOCK).is_file():
        changed = max(os.lstat(path).st_mtime for path in (draft, *draft.rglob("*")))
        return time.time() - changed > ABANDONED_SECONDS
    with (draft / _LOCK).open("r+b") as lock:
        return try_lock(lock.fileno())
