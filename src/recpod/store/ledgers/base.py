"""The last tier: what has all of a table's rows, and decides the order of its updates."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import Chunk, Mark, Update, chunk_rows
from recpod.store.ledgers.layered import Direct
from recpod.store.ledgers.source import RowSource
from recpod.store.spec import TableSpec

WRITER_PATIENCE = 600.0
"""Seconds that a writer waits for another, which may be importing or compacting."""


class MovedError(Exception):
    """A read met rows of another version than the ledger's. Trying again may succeed."""


class Ledger:
    """An interface, with the answers of a table that never changes.

    What readers see changes only in the function that `prepare` returns, which runs while nothing
    reads. A writer appends, and then catches up like any other process.
    """

    tier: str
    """Its name among the counters."""
    identity: str
    """The same in all processes that share this table, and for no other."""
    spec: TableSpec
    mark: Mark
    count: int
    positions: dict[str, int]
    origin: Mapping[str, Any] = MappingProxyType({"version": 0})
    """The `version` that the last import made, and perhaps the `checksum` of its rows."""
    needs_keeping = False
    """Whether it should be asked about compaction every second, and not only by writers."""
    refusal = "cannot be updated"

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy the rows that exist into `out`, and say which those are."""
        raise NotImplementedError

    def scan(self) -> Iterator[Chunk]:
        """Every row as it is at this call."""
        raise NotImplementedError

    def exist(self, keys: np.ndarray) -> np.ndarray:
        size = chunk_rows(self.spec.row_bytes)
        exists = np.empty(len(keys), bool)
        rows = np.empty((min(size, len(keys)), self.spec.row_bytes), np.uint8)
        for first in range(0, len(keys), size):
            batch = keys[first : first + size]
            exists[first : first + size] = self.read(batch, rows[: len(batch)])
        return exists

    def hottest(self) -> Iterator[np.ndarray]:
        """Keys, in the order of the import where that is known."""
        return (keys for keys, _ in self.scan())

    def direct(self) -> Direct | None:
        """Its arrays, if a kernel can read them."""
        return None

    def behind(self) -> bool:
        """Whether it has updates to catch up with. Every lookup asks."""
        return False

    def prepare(self) -> Callable[[], None]:
        """Read what is new, and return the quick step that puts it in force."""
        return lambda: None

    def tidy(self) -> None:
        """Clean up after the step that `prepare` returned, while lookups go on."""

    def between(self, before: int, after: int) -> Update | None:
        """What took the table from one version to another, if that is still known."""
        return None

    def since(self, mark: Mark) -> Update | None:
        """What takes a tier at `mark` to the present, if that is still known."""
        return None

    def writing(self, seconds: float = WRITER_PATIENCE) -> AbstractContextManager[None]:
        """Shut out all other writers. `append`, `replace` and `compact` need it."""
        self.refuse()

    def append(self, update: Update, count: int) -> None:
        """Make the next version, of `count` rows."""
        self.refuse()

    def replace(self, source: RowSource) -> None:
        """Make the next version from these rows alone."""
        self.refuse()

    def compact(self) -> None:
        """Fold the updates into the base."""

    def compaction_due(self) -> bool:
        return False

    def close(self) -> None:
        """Release what garbage collection would not, such as a database or a connection."""

    def refuse(self) -> NoReturn:
        raise RecpodError(f"{self.spec.name} {self.refusal}.")


class Closed:
    """Stands in for the ledger of a closed table, so that any use is an error."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __getattr__(self, name: str) -> Any:
        raise RecpodError(self.message)


class RemovedError(RecpodError):
    """Another process or `Store` removed the table."""
