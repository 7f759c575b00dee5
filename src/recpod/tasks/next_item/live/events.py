"""Events as a server is sent them, read as training would read the same rows of its log."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from recpod.bundle.format import Bundle
from recpod.bundle.restoring import reading_config, stored_roles
from recpod.errors import RecpodError, quote
from recpod.inference.live import NO_TIME, Event, Use
from recpod.inference.routes import id_text
from recpod.io.cells import feedback
from recpod.io.cells.ids import respell_one, stands_for_none
from recpod.io.cells.times import to_times
from recpod.io.column_names import plain, role_of
from recpod.io.filters import filtered, split_condition
from recpod.io.frame import Column, Frame
from recpod.io.settings import DataConfig
from recpod.schema import SECOND, SECONDS_A_DAY

MOST_ID_LENGTH, _MOST_COLUMNS_LENGTH = 512, 1024
"""In characters: of an id, and of an event's other columns as JSON."""
_FIELDS = frozenset(("user", "item", "time", "id"))
_EPOCH_SECONDS, _EPOCH_MILLISECONDS = range(10**8, 10**11), range(10**11, 10**14)
"""Other numbers, such as 20261231, are read as a file's would be."""


def written_id(value: Any, what: str) -> str:
    text = id_text(value).strip() if type(value) in (str, int, float) else ""
    if not 0 < len(text) <= MOST_ID_LENGTH:
        raise RecpodError(
            f"{what} must be a number, or text of 1 to {MOST_ID_LENGTH} characters, not "
            f"{quote(value)}."
        )
    return text


def written_cell(value: Any, name: str) -> str | None:
    """A JSON value as a file would have it."""
    if isinstance(value, list) and not any(isinstance(part, list | dict) for part in value):
        return "|".join(filter(None, (written_cell(part, name) for part in value))) or None
    if isinstance(value, list | dict):
        raise RecpodError(f"{quote(name)} must be a value or a list of them, not {quote(value)}.")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


class EventReader:
    def __init__(self, bundle: Bundle) -> None:
        self._roles, self._config = stored_roles(bundle), reading_config(bundle, None)
        spellings = bundle.manifest.get("spellings", {})
        self._spellings = {
            role: spellings.get(vars(self._roles)[role]) for role in ("user", "item")
        }
        self._missing = {"user": self._config.missing_users, "item": self._config.missing_items}
        self._tested = {c: plain(split_condition(c, "--where")[0]) for c in self._config.where}
        self._use_of = functools.lru_cache(4096)(self._find_use)
        names = (*self._roles.outcomes, *self._tested.values())
        self._deciding = {plain(name): name for name in reversed(names)}
        if feedback.UNNAMED_RATING in names:
            self._deciding["rating"] = feedback.UNNAMED_RATING
        self._plain = functools.lru_cache(1024)(plain)
        logged = {"user": self._roles.user, "item": self._roles.item}
        logged["time"] = None if self._roles.clock else self._roles.time
        self._logged_as = {plain(column): field for field, column in logged.items() if column}
        self._field_of = functools.lru_cache(1024)(self._find_field)

    def id_of(self, role: str, written: Any) -> str:
        return respell_one(written_id(written, f"The {role}"), self._spellings[role])

    def read(self, written: Sequence[dict[str, Any]], now: int) -> list[Event]:
        """All of them, or an error that names the first mistake."""
        renamed: list[dict[str, Any]] = []
        try:
            for fields in written:
                renamed.append(fields if fields.keys() <= _FIELDS else self._renamed(fields))
        except RecpodError as error:
            raise RecpodError(f"events[{len(renamed)}]: {error}") from None
        seconds, events = self._seconds(renamed, now), []
        try:
            for fields, second in zip(renamed, seconds, strict=True):
                events.append(self._event(fields, second, now))
        except RecpodError as error:
            raise RecpodError(f"events[{len(events)}]: {error}") from None
        return events

    def _renamed(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The log's own names for the user, the item and the time do as well as ours."""
        renamed: dict[str, Any] = {}
        for name, value in fields.items():
            field = self._field_of(name)
            if renamed.setdefault(field, value) != value:
                raise RecpodError(f"It has two values for `{field}`. Send one.")
        return renamed

    def _find_field(self, name: str) -> str:
        """A second column that looks like one of those would make an exported log ambiguous."""
        if name in _FIELDS:
            return name
        if field := self._logged_as.get(plain(name)):
            return field
        field = "id" if name == "event_id" else role_of(name)
        is_used = plain(name) in (*self._deciding, plain(self._roles.session or ""))
        if field in _FIELDS and not is_used:
            raise RecpodError(f"Send {quote(name)} as `{field}`, or leave it out.")
        return name

    def _event(self, fields: dict[str, Any], second: int, now: int) -> Event:
        user, item = self._entity("user", fields), self._entity("item", fields)
        if second > now + SECONDS_A_DAY:
            raise RecpodError(f"The time {quote(fields['time'])} is in the future.")
        if second <= NO_TIME:
            raise RecpodError(f"The time {quote(fields['time'])} must be after 1 January 1970.")
        id_ = "" if fields.get("id") is None else written_id(fields["id"], "The id")
        if fields.keys() <= _FIELDS:
            return Event(user, item, second, Use.TARGET, id_)
        cells = {name: written_cell(fields[name], name) for name in fields if name not in _FIELDS}
        filled = {name: cell for name, cell in cells.items() if cell is not None}
        columns = json.dumps(filled, ensure_ascii=False, separators=(",", ":"))
        if len(columns) > _MOST_COLUMNS_LENGTH:
            raise RecpodError(f"Its other columns may have {_MOST_COLUMNS_LENGTH:,} characters.")
        known = ((self._deciding.get(self._plain(name)), cell) for name, cell in filled.items())
        deciding = tuple((name, cell) for name, cell in known if name)
        return Event(user, item, second, self._use_of(deciding), id_, columns if filled else "")

    def _entity(self, role: str, fields: dict[str, Any]) -> str:
        """A word such as `undefined` would pool all anonymous visitors into one history."""
        if role not in fields:
            raise RecpodError(f"It has no `{role}`.")
        id_, config = self.id_of(role, fields[role]), self._config
        is_word = config.ids != "exact" and stands_for_none(id_, role)
        if (is_word and id_ not in config.real_ids) or id_ in self._missing[role]:
            remedy = " For a guest, send the id of the session." if role == "user" else ""
            raise RecpodError(f"{quote(id_)} stands for no {role}.{remedy}")
        return id_

    def _seconds(self, written: Sequence[dict[str, Any]], now: int) -> list[int]:
        seconds, others = [], {}
        for place, fields in enumerate(written):
            time = fields.get("time")
            number = int(time) if isinstance(time, int | float) else 0
            if number in _EPOCH_SECONDS:
                seconds.append(number)
            elif number in _EPOCH_MILLISECONDS:
                seconds.append(number // 1000)
            else:
                seconds.append(now)
                if time is not None:
                    others[place] = written_cell(time, "time")
        if others:
            places, texts = list(others), pa.array(others.values(), pa.large_string())
            column = Column("time", texts, lambda row: f"events[{places[row]}]")
            config = DataConfig(timezone=self._config.timezone, date_order=self._config.date_order)
            for place, time in zip(places, to_times(column, config).tolist(), strict=True):
                seconds[place] = time // SECOND
        return seconds

    def _find_use(self, cells: tuple[tuple[str, str], ...]) -> Use:
        """A condition on a column that the event lacks is met."""
        if not cells:
            return Use.TARGET
        table = pa.table({name: [cell] for name, cell in cells})
        given = {key for key, name in self._deciding.items() if name in table.column_names}
        if feedback.UNNAMED_RATING in table.column_names:
            table = table.append_column("rating", table[feedback.UNNAMED_RATING])
        frame = Frame(table, "the event", lambda _: "the event")
        outcomes = tuple(name for name in self._roles.outcomes if frame.has(name))
        where = tuple(condition for condition, name in self._tested.items() if name in given)
        config = replace(self._config, where=where, skip_bad=False)
        kept, _ = filtered(
            replace(frame, choices={}), replace(self._roles, outcomes=outcomes), config
        )
        if not len(kept.table):
            return Use.LEFT_OUT
        is_target = feedback.is_target(frame, outcomes, config.rating_scale)[0]
        return Use.TARGET if is_target else Use.HISTORY_ONLY
