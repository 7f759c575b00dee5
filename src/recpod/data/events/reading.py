"""From a frame to an event log."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.config import seconds_of
from recpod.data.events.k_core import thinned
from recpod.data.events.log import EventLog
from recpod.data.events.sorting import in_order, tie_order
from recpod.errors import RecpodError, quote
from recpod.io.cells.times import time_span, to_times
from recpod.io.cells.values import mask, to_ids
from recpod.io.filters import Dropped, actions_of
from recpod.io.frame import Frame
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig
from recpod.keys.ids import keys_of
from recpod.schema import SECOND


class Events(NamedTuple):
    """In the order of their rows."""

    users: pa.Array
    items: pa.Array
    times: np.ndarray | None
    dropped: Dropped
    kept: np.ndarray | slice  # of the frame's rows


def read_events(frame: Frame, roles: Roles, config: DataConfig) -> tuple[EventLog, dict[str, Any]]:
    """The log, and what `recpod inspect` says of it."""
    users, items, times, dropped, kept = events_of(frame, roles, config)
    check_some(len(users), frame.source, roles)
    users, items = users.dictionary_encode(), items.dictionary_encode()
    codes, ties = (users.indices.to_numpy(), items.indices.to_numpy()), None
    if times is not None and config.ties == "shuffle":
        keys = keys_of(users.dictionary)[codes[0]], keys_of(items.dictionary)[codes[1]]
        ties = tie_order(*keys, times, config.seed)
    starts = np.append(0, np.bincount(codes[0]).cumsum())
    ids, ignored = (users.dictionary, items.dictionary), roles.unused(frame.names)
    if not config.actions:
        log = EventLog(*ids, starts, *in_order(starts, *codes, times, ties))
        return shaped(log, roles, ignored, dropped, config)
    order, times = in_order(starts, codes[0], np.arange(len(users), dtype=np.int32), times, ties)
    actions, columns = actions_of(frame, roles, config)
    log = EventLog(*ids, starts, codes[1][order], times, actions=actions[kept][order])
    log, summary = shaped(log, roles, [n for n in ignored if n not in columns], dropped, config)
    return log, summary | {"columns": summary["columns"] | {"actions": list(config.actions)}}


def events_of(frame: Frame, roles: Roles, config: DataConfig) -> Events:
    assert roles.user and roles.item
    users, items = to_ids(frame.column(roles.user)), to_ids(frame.column(roles.item))
    times, dropped = roles.time and frame.column(roles.time), {"no user": 0, "no item": 0}
    kept: np.ndarray | slice = slice(None)
    if users.null_count or items.null_count:
        no_user, no_item = mask(users.is_null()), mask(items.is_null())
        dropped = {"no user": int(no_user.sum()), "no item": int((no_item & ~no_user).sum())}
        at = pa.array(kept := np.flatnonzero(~(no_user | no_item)))
        users, items, times = users.take(at), items.take(at), times and times.take(at)
    return Events(users, items, to_times(times, config) if times else None, dropped, kept)


def check_some(events: int, source: str, roles: Roles) -> None:
    if not events:
        raise RecpodError(
            f"No row of {source} has both a user ({roles.user!r}) and an item "
            f"({roles.item!r}). Check --user-col and --item-col."
        )


def shaped(
    log: EventLog, roles: Roles, ignored: list[str], dropped: Dropped, config: DataConfig
) -> tuple[EventLog, dict[str, Any]]:
    """Thinned and cut into visits, with its summary."""
    _warn_of_twins(log.user_ids, roles.user)
    _warn_of_twins(log.item_ids, roles.item)
    log, counts = thinned(log, config)
    summary = {
        "kind": "events",
        "rows": len(log.items),
        "columns": roles.describe(),
        "ignored": ignored,
        "dropped": {reason: count for reason, count in (dropped | counts).items() if count},
        "users": len(log.user_ids),
        "items": len(log.item_ids),
        **time_span(log.times),
    }
    if config.visit_gap is None:
        return log, summary
    log = log.in_visits(seconds_of(config.visit_gap, "data.visit_gap") * SECOND)
    return log, summary | {"visits": len(log.user_ids)}


def _warn_of_twins(ids: pa.Array, column: str | None) -> None:
    """pandas writes 7 as `7.0` on the days that one id is missing."""
    pointed = pc.indices_nonzero(pc.ends_with(ids, ".0"))[:1000]
    if len(pointed):
        twins = ids.filter(pc.is_in(ids, pc.utf8_slice_codeunits(ids.take(pointed), 0, -2)))
        for twin in twins[:1].to_pylist():
            logging.getLogger(__name__).warning(
                f"Column {column!r} has both {quote(twin)} and {quote(twin + '.0')}, which are two "
                "ids. If they are one, save the column as integers in every file."
            )
