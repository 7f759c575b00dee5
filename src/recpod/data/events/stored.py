"""An event log as the files of a prepared folder. docs/formats.md describes them."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from recpod.data.events.columns import ITEMS, USERS, column_types
from recpod.data.events.log import EventLog
from recpod.io import spool
from recpod.keys.numbering import bytes_and_bounds
from recpod.schema import Schema

STARTS = "starts"


def column_file(name: str) -> str:
    """A column's file has its name, except that the item numbers are in `events`."""
    return "events" if name == ITEMS else name


def open_log(folder: Path, schema: Schema, scratch: Path) -> EventLog:
    columns = {
        name: spool.open_array(folder / column_file(name), dtype)
        for name, dtype in column_types(schema).items()
    }
    starts = spool.open_array(folder / STARTS, "<i8")
    return EventLog(open_ids(folder, USERS), open_ids(folder, ITEMS), starts, columns, scratch)


def open_ids(folder: Path, name: str) -> pa.Array:
    ends = spool.open_array(folder / f"{name}.ends", "<i8")
    text = spool.open_array(folder / f"{name}.text", "u1")
    return pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(text))


def ends_and_text(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offset at which each id ends, and their UTF-8 end to end."""
    text, bounds = bytes_and_bounds(ids)
    return bounds[1:] - bounds[0], text[bounds[0] : bounds[-1]]


def write_changes(folder: Path, old: EventLog, new: EventLog) -> None:
    """Replace those files of `old`, which lies in the folder, for which `new` has another array."""
    arrays = {
        column_file(name): column
        for name, column in new.columns.items()
        if column is not old.columns[name]
    }
    if new.starts is not old.starts:
        arrays[STARTS] = new.starts
    for name, ids, old_ids in (
        (USERS, new.user_ids, old.user_ids),
        (ITEMS, new.item_ids, old.item_ids),
    ):
        if ids is not old_ids:
            ends, text = ends_and_text(ids)
            arrays[f"{name}.ends"] = np.append(0, ends)
            arrays[f"{name}.text"] = text
    for name, array in arrays.items():
        (folder / name).unlink()  # and not overwritten, since it may still be mapped
        with (folder / name).open("wb") as file:
            file.writelines(part.data for part in spool.parts(array))
