"""The columns of an event log, and how they are read from a frame.

To add a column, list it in `event_schema` and give its values in `parse_events`. All that follows,
from sorting and filtering to the files of a prepared folder, loops over the columns.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recpod.io.cells.ids import to_ids
from recpod.io.cells.times import to_times
from recpod.io.cells.values import mask
from recpod.io.filters import Dropped, actions_of
from recpod.io.frame import Column, Frame
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig
from recpod.schema import Field, Schema

USERS, ITEMS, TIMES, ACTIONS, TARGETS = "users", "items", "times", "actions", "targets"
GUEST = " guest "
"""Before a session's id, it makes the user id of a guest. No real id begins with a space."""
_DTYPES = {"id": "<i4", "number": "<f4", "time": "<i8", "outcome": "u1", "flag": "?"}


class ParsedEvents(NamedTuple):
    """Events in the order of their rows, before users and items are numbered."""

    ids: dict[str, pa.Array]
    """The text of `USERS` and of `ITEMS`."""
    values: dict[str, np.ndarray]
    """The schema's other columns."""
    dropped: Dropped


def event_schema(roles: Roles, config: DataConfig) -> Schema:
    fields = [Field(USERS, "id", of="user"), Field(ITEMS, "id", table=ITEMS)]
    if roles.time:
        fields.append(Field(TIMES, "time"))
    if config.actions:
        fields.append(Field(ACTIONS, "outcome", count=len(config.actions)))
    return tuple(fields)


def column_types(schema: Schema) -> dict[str, np.dtype]:
    """The type of each column that has an entry for every event."""
    return {field.name: np.dtype(_DTYPES[field.kind]) for field in schema if field.of == "event"}


def parse_events(frame: Frame, roles: Roles, config: DataConfig) -> ParsedEvents:
    """A row that lacks its user or its item is dropped and counted."""
    assert roles.user and roles.item
    users = to_ids(frame.column(roles.user))
    items = to_ids(frame.column(roles.item))
    dropped = {"no user": 0, "no item": 0}
    rows = None
    if users.null_count or items.null_count:
        no_user, no_item = mask(users.is_null()), mask(items.is_null())
        dropped = {"no user": int(no_user.sum()), "no item": int((no_item & ~no_user).sum())}
        rows = pa.array(np.flatnonzero(~(no_user | no_item)))
        users, items = users.take(rows), items.take(rows)

    def cells(name: str) -> Column:
        return frame.column(name) if rows is None else frame.column(name).take(rows)

    values = {}
    if roles.time:
        values[TIMES] = to_times(cells(roles.time), config)
    if config.actions:
        actions = actions_of(frame, roles, config)
        values[ACTIONS] = actions if rows is None else actions[rows.to_numpy()]
    return ParsedEvents({USERS: users, ITEMS: items}, values, dropped)
