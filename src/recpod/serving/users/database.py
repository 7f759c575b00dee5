"""What the histories need of a database: two tables of records, and a journal of visits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

Table = Literal["users", "items"]
WAIT_SECONDS = 5.0
JOURNAL_LENGTH = 1_000_000
"""The journal keeps so many of the latest visits."""


class Position(NamedTuple):
    """How far the database has come: the visits that it has counted, and its changes of items."""

    visits: int = 0
    items: int = 0


class Change(NamedTuple):
    records: dict[bytes, bytes]
    entry: bytes = b""
    """For the journal."""
    visits: int = 0
    """In that entry."""


Edit = Callable[[list[bytes | None]], Change]
"""From the records as they stand to a change. It is called again if they change meanwhile."""
Entries = list[tuple[int, bytes]]
"""Each with its position, in rising order."""


class Database(Protocol):
    """Any thread may call it. A failure is a `RefusedError`."""

    is_local: bool
    """Whether a read is quick enough for an event loop."""

    def prepare(self) -> None:
        """Fail now if it cannot be written, and warn if it may lose what it is given."""

    def position(self) -> Position: ...

    def read(self, table: Table, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def change(self, table: Table, keys: Sequence[bytes], edit: Edit) -> None:
        """All or nothing. Once it returns, every reader sees the change."""

    def scan_users(self) -> Iterator[dict[bytes, bytes]]:
        """Each record once, a page at a time."""

    def visits_after(self, position: int) -> Entries: ...

    def items_after(self, position: int) -> Entries: ...

    def scrub(self) -> None:
        """Leave no earlier state of a record in any file, as far as the database allows."""

    def close(self) -> None: ...
