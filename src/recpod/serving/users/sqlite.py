"""The histories in one SQLite file, which the workers of a host share."""

import contextlib
import os
import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recpod.errors import RecpodError
from recpod.inference.refusal import RefusedError
from recpod.io.spool import slices
from recpod.serving.users.database import (
    JOURNAL_LENGTH,
    WAIT_SECONDS,
    Change,
    Edit,
    Entries,
    Position,
    Table,
)

_APPLICATION, _FORMAT = int.from_bytes(b"rpod"), 1
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {_FORMAT};
    CREATE TABLE users (key BLOB PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE items (key BLOB PRIMARY KEY, record BLOB NOT NULL, position INTEGER NOT NULL);
    CREATE INDEX items_by_position ON items (position);
    CREATE TABLE journal (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);
    PRAGMA journal_mode = WAL;
"""
_POSITION = """SELECT (SELECT ifnull(max(position), 0) FROM journal),
    (SELECT ifnull(max(position), 0) FROM items)"""
_ROWS_AT_ONCE = 256


class SqliteDatabase:
    """The file is made by the first change, so a server that is sent nothing writes nothing.

    Without a path, it stays empty.
    """

    is_local = True

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._of_thread = threading.local()
        self._connections: list[sqlite3.Connection] = []

    def prepare(self) -> None:
        self.change("users", [], lambda _: Change({}))

    def position(self) -> Position:
        rows = self._query(_POSITION)
        return Position(*rows[0]) if rows else Position()

    def read(self, table: Table, keys: Sequence[bytes]) -> list[bytes | None]:
        records: dict[bytes, bytes] = {}
        for part in slices(len(keys), _ROWS_AT_ONCE):
            marks = ",".join("?" * len(keys[part]))
            query = f"SELECT key, record FROM {table} WHERE key IN ({marks})"
            records.update(self._query(query, keys[part]))
        return list(map(records.get, keys))

    def change(self, table: Table, keys: Sequence[bytes], edit: Edit) -> None:
        try:
            connection = self._connection() or self._create()
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                position, change = self.position(), edit(self.read(table, keys))
                stamp = (position.items + 1,) if table == "items" else ()
                _put(connection, table, [(*row, *stamp) for row in change.records.items()])
                if change.visits:
                    last = position.visits + change.visits
                    connection.execute("INSERT INTO journal VALUES (?, ?)", (last, change.entry))
                    oldest = (last - JOURNAL_LENGTH,)
                    connection.execute("DELETE FROM journal WHERE position <= ?", oldest)
        except (sqlite3.Error, OSError) as error:
            raise self._failure("write", error) from None

    def scan_users(self) -> Iterator[dict[bytes, bytes]]:
        query, last = "SELECT key, record FROM users WHERE key > ? ORDER BY key LIMIT ?", b""
        while page := self._query(query, (last, _ROWS_AT_ONCE)):
            last = page[-1][0]
            yield dict(page)

    def visits_after(self, position: int) -> Entries:
        query = "SELECT position, entry FROM journal WHERE position > ? ORDER BY position"
        return self._query(query, (position,))

    def items_after(self, position: int) -> Entries:
        query = "SELECT position, record FROM items WHERE position > ? ORDER BY position"
        return self._query(query, (position,))

    def scrub(self) -> None:
        """`secure_delete` clears the file itself, but its log holds pages as they were."""
        if any(is_busy for is_busy, *_ in self._query("PRAGMA wal_checkpoint(TRUNCATE)")):
            raise RefusedError(503, f"{self._path} is busy, and its log is not cleared. Try again.")

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _query(self, query: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            connection = self._connection()
            return connection.execute(query, values).fetchall() if connection else []
        except (sqlite3.Error, OSError) as error:
            raise self._failure("read", error) from None

    def _connection(self) -> sqlite3.Connection | None:
        """This thread's, or None while there is no file."""
        connection: sqlite3.Connection | None = getattr(self._of_thread, "connection", None)
        if connection or not self._path:
            return connection
        if not (self._path.exists() and self._path.stat().st_size):
            return None
        connection = sqlite3.connect(
            self._path, WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            marks = "SELECT * FROM pragma_application_id, pragma_user_version"
            if connection.execute(marks).fetchone() != (_APPLICATION, _FORMAT):
                raise RecpodError(f"{self._path} is not a file of this recpod's histories.")
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            on_failure.pop_all()
        self._of_thread.connection = connection
        self._connections.append(connection)
        return connection

    def _create(self) -> sqlite3.Connection:
        """The file appears whole, for its owner alone, and never in place of another worker's."""
        if self._path is None:
            raise RecpodError("The server has no place for this. Start it with --histories.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".histories-") as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with contextlib.closing(sqlite3.connect(draft)) as empty:
                empty.executescript(_SCHEMA)
            if self._path.is_file() and not self._path.stat().st_size:
                self._path.unlink()
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._path)
        if connection := self._connection():
            return connection
        raise RecpodError(f"{self._path} must be a plain file.")

    def _failure(self, verb: str, error: Exception) -> RefusedError:
        cause = getattr(error, "strerror", None) or error
        remedy = "" if self._connections else " Give another file with --histories."
        return RefusedError(503, f"Cannot {verb} the histories in {self._path}: {cause}.{remedy}")


def _put(connection: sqlite3.Connection, table: Table, rows: list[tuple[Any, ...]]) -> None:
    """Many rows go in one statement, since each statement gives up the GIL and waits for it."""
    stamp = ", position = excluded.position" if table == "items" else ""
    for part in slices(len(rows), _ROWS_AT_ONCE):
        marks = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows[part]))
        connection.execute(
            f"INSERT INTO {table} VALUES {marks} "
            f"ON CONFLICT (key) DO UPDATE SET record = excluded.record{stamp}",
            [value for row in rows[part] for value in row],
        )
