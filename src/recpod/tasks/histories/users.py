"""Every user's whole history, kept in a run beside its bundle and never exported.

Guests get no list of their own, and so are not in it.
"""

from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.bundle.format import HISTORIES
from recpod.data.events.log import EventLog
from recpod.errors import RecpodError
from recpod.fs.atomic import publishing
from recpod.inference.live import NO_TIME, History
from recpod.keys.ids import keys_of
from recpod.keys.scheme import key_of


def write_users(run: Path, log: EventLog) -> None:
    """`user`, `items` oldest first and any `seconds` and `actions`. Of visits, the latest."""
    tables = (_latest(block) for _, block in log.blocks())
    first = next(tables)
    with (
        publishing(run / HISTORIES) as draft,
        pyarrow.parquet.ParquetWriter(draft, first.schema, write_page_checksum=True) as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)


def _latest(block: EventLog) -> pa.Table:
    columns = {"items": block.item_ids.take(block.items), "seconds": block.seconds_at(slice(None))}
    columns["actions"] = block.actions
    lists = {
        name: pa.LargeListArray.from_arrays(block.starts, column)
        for name, column in columns.items()
        if column is not None
    }
    latest = np.append(np.diff(block.people) != 0, True)
    return pa.table({"user": block.user_ids, **lists}).filter(latest & ~block.is_guest)


def read_users(run: Path | None) -> pa.Table:
    if run is None:
        raise RecpodError("A bundle holds no users. Give the run's folder, or give a history.")
    users = stored_histories(run)
    if not len(users):
        raise RecpodError(f"{run} was trained only on guests, who get no lists. Give a history.")
    return users


class StoredUsers:
    """A run's histories, for a server that looks up one user at a time."""

    def __init__(self, run: Path) -> None:
        users = stored_histories(run, ["items.list.element"]).unify_dictionaries()
        self._ids, items = users["user"].combine_chunks(), users["items"].combine_chunks()
        self._bounds, self._items = items.offsets.to_numpy(), items.values.indices.to_numpy()
        self._item_ids = items.values.dictionary.to_numpy(False)
        self._seconds = None
        if "seconds" in users.column_names:
            self._seconds = users["seconds"].combine_chunks().values.to_numpy()
        keys = keys_of(self._ids)
        self._rows = np.argsort(keys)
        self._keys = keys[self._rows]

    def history(self, user: str) -> History:
        key = key_of(user)
        for place in range(self._keys.searchsorted(key), len(self._keys)):
            if self._keys[place] != key:
                break
            row = self._rows[place]
            if self._ids[row].as_py() == user:  # two ids may share a key
                events = slice(self._bounds[row], self._bounds[row + 1])
                items = self._item_ids[self._items[events]].tolist()
                if self._seconds is None:
                    return History(items, [NO_TIME] * len(items))
                return History(items, self._seconds[events].tolist())
        return History([], [])


def stored_histories(run: Path, as_dictionaries: list[str] | None = None) -> pa.Table:
    try:
        return pyarrow.parquet.ParquetFile(
            run / HISTORIES, read_dictionary=as_dictionaries, page_checksum_verification=True
        ).read()
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read the users in {run / HISTORIES}: {error}") from None
