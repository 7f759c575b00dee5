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


def stored_histories(run: Path) -> pa.Table:
    try:
        return pyarrow.parquet.ParquetFile(run / HISTORIES, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read the users in {run / HISTORIES}: {error}") from None
