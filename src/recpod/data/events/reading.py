"""From a frame to an event log."""

import logging
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.config import seconds_of
from recpod.data.events.columns import ITEMS, USERS, parse_events
from recpod.data.events.k_core import drop_duplicates_and_rare
from recpod.data.events.log import EventLog
from recpod.data.events.sorting import EventSorter
from recpod.errors import RecpodError, quote
from recpod.io.cells.times import time_span
from recpod.io.filters import Dropped, ignored_columns
from recpod.io.frame import Frame
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig
from recpod.schema import SECOND


def read_events(frame: Frame, roles: Roles, config: DataConfig) -> tuple[EventLog, dict[str, Any]]:
    """The log, and what `recpod inspect` says of it."""
    ids, values, dropped = parse_events(frame, roles, config)
    check_not_empty(len(ids[USERS]), frame.source, roles)
    users, items = ids.pop(USERS).dictionary_encode(), ids.pop(ITEMS).dictionary_encode()
    user_numbers = users.indices.to_numpy()
    starts = np.append(0, np.bincount(user_numbers).cumsum())
    sorter = EventSorter(users.dictionary, items.dictionary, config)
    columns = sorter.sort(starts, user_numbers, {ITEMS: items.indices.to_numpy(), **values})
    log = EventLog(users.dictionary, items.dictionary, starts, columns)
    return shape_log(log, roles, ignored_columns(frame, roles, config), dropped, config)


def check_not_empty(events: int, source: str, roles: Roles) -> None:
    if not events:
        raise RecpodError(
            f"No row of {source} has both a user ({roles.user!r}) and an item "
            f"({roles.item!r}). Check --user-col and --item-col."
        )


def shape_log(
    log: EventLog, roles: Roles, ignored: list[str], dropped: Dropped, config: DataConfig
) -> tuple[EventLog, dict[str, Any]]:
    """The log without duplicates and rare ids and cut into visits, as set, and its summary."""
    _warn_of_float_ids(log.user_ids, roles.user)
    _warn_of_float_ids(log.item_ids, roles.item)
    log, counts = drop_duplicates_and_rare(log, config)
    summary: dict[str, Any] = {
        "kind": "events",
        "rows": len(log.items),
        "columns": roles.describe(),
        "ignored": ignored,
        "dropped": {reason: count for reason, count in (dropped | counts).items() if count},
        "users": len(log.user_ids),
        "items": len(log.item_ids),
        **time_span(log.times),
    }
    if config.actions:
        summary["columns"]["actions"] = list(config.actions)
    if config.visit_gap is not None:
        log = log.in_visits(seconds_of(config.visit_gap, "data.visit_gap") * SECOND)
        summary["visits"] = len(log.user_ids)
    return log, summary


def _warn_of_float_ids(ids: pa.Array, column: str | None) -> None:
    """pandas writes 7 as `7.0` on the days that one id is missing."""
    floats = pc.indices_nonzero(pc.ends_with(ids, ".0"))[:1000]
    if not len(floats):
        return
    twins = ids.filter(pc.is_in(ids, pc.utf8_slice_codeunits(ids.take(floats), 0, -2)))
    if len(twins):
        twin = twins[0].as_py()
        logging.getLogger(__name__).warning(
            f"Column {column!r} has both {quote(twin)} and {quote(twin + '.0')}, which are two "
            "ids. If they are one, save the column as integers in every file."
        )
