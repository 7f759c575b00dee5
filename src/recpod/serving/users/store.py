"""Every user's events and every item's attributes, as a server was sent them."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from recpod.bundle.format import RUN
from recpod.errors import RecpodError, quote
from recpod.fs.objects import Url
from recpod.inference.live import HISTORY_LENGTH, Event, History, ItemRecord, RunUsers, Visit
from recpod.serving.users import records
from recpod.serving.users.database import Change, Database, Position
from recpod.serving.users.records import Record, key_of
from recpod.serving.users.sqlite import SqliteDatabase
from recpod.store.settings import hide_password, is_redis

FILE = "histories.sqlite"


class Limits(NamedTuple):
    length: int = HISTORY_LENGTH
    age: int | None = None
    """In seconds, by the wall clock."""

    @property
    def earliest(self) -> int | None:
        return None if self.age is None else int(time.time()) - self.age


class News(NamedTuple):
    position: Position
    items: list[ItemRecord]
    visits: list[Visit]


def default_place(served: Path) -> str | None:
    """In a run. Beside anything else, because repositories and bundles get copied to others."""
    if Url.of(served):
        return None
    folder = Path(os.path.normpath(served.absolute()))  # a link may be switched to another bundle
    return str(folder / FILE) if (folder / RUN).exists() else f"{folder}.{FILE}"


def open_database(place: str | None) -> Database:
    if place is None:
        return SqliteDatabase(None)
    if is_redis(place):
        from recpod.serving.users.redis import RedisDatabase

        return RedisDatabase(place)
    if "://" in place or not place:
        raise RecpodError(
            f"Histories go in a local file or at redis://HOST:PORT/0, not "
            f"{quote(hide_password(place))}."
        )
    return SqliteDatabase(Path(place).expanduser().absolute())


class HistoryStore:
    def __init__(self, database: Database, limits: Limits) -> None:
        self.database, self._limits = database, limits

    def record(self, user: str) -> Record:
        """Within the limits."""
        record = records.decode(self.database.read("users", [key_of(user)])[0])
        record.trim(self._limits.length, self._limits.earliest)
        return record

    def history(self, user: str, run: RunUsers | None) -> History:
        """What a model is given: the user's events in the run, and those stored here."""
        record = self.record(user)
        if run is None or record.was_erased:
            return record.history()
        return self._within_limits(records.merged(run.history(user), record.history()))

    def events(self, user: str, run: RunUsers | None) -> list[Event]:
        """All that is known of the user, including what a model leaves out."""
        record = self.record(user)
        if run is None or record.was_erased:
            return record.events()
        trained = run.history(user)
        places = records.not_among(trained, History(record.items, record.seconds))
        events = [Event(user, trained.items[place], trained.seconds[place]) for place in places]
        events = sorted(events + record.events(), key=lambda event: event.second)
        return events[self._first_kept([event.second for event in events]) :]

    def add(self, events: Sequence[Event]) -> list[bool]:
        """Returns whether each is new. One whose `id` its user already has is not."""
        is_new: list[bool] = []

        def edit(users: dict[str, Record]) -> list[Visit]:
            is_new.clear()
            visits, known_ids = [], {}
            for event in events:
                record = users[event.user]
                if event.id and event.user not in known_ids:
                    known_ids[event.user] = set(record.ids)
                is_new.append(not event.id or event.id not in known_ids[event.user])
                if event.id:
                    known_ids[event.user].add(event.id)
                if is_new[-1] and record.add(event):
                    visits.append((event.item, event.second))
            return visits

        self._edit_users([event.user for event in events], edit)
        return is_new

    def fill(self, logged: Mapping[str, Sequence[Event]]) -> tuple[int, int]:
        """Add each user's events from a log, unless they are here already. They set no trend.

        Nothing is deleted, because the server's limits may be wider than these.
        Returns how many events were added, and how many users were passed over as erased.
        """
        added: dict[str, int] = {}

        def edit(users: dict[str, Record]) -> list[Visit]:
            added.clear()
            for user, record in users.items():
                if not record.was_erased:
                    events = logged[user][-self._limits.length :]
                    history = History([e.item for e in events], [e.second for e in events])
                    places = records.not_among(history, History(record.items, record.seconds))
                    for place in places:
                        record.insert(events[place])
                    added[user] = len(places)
            return []

        self._edit_users(list(logged), edit, trim=False)
        return sum(added.values()), len(logged) - len(added)

    def erase(self, user: str) -> None:
        """A mark stays under the hash of the id, so that no run or log brings the events back."""
        key, mark = key_of(user), records.encode(Record(was_erased=True))
        self.database.change("users", [key], lambda _: Change({key: mark}))
        self.database.scrub()

    def were_erased(self, users: Sequence[str]) -> list[bool]:
        stored = self.database.read("users", list(map(key_of, users)))
        return [records.decode(record).was_erased for record in stored]

    def users(self) -> list[str]:
        return [record.user for record in self.records() if record.items]

    def records(self) -> Iterator[Record]:
        for page in self.database.scan_users():
            yield from map(records.decode, page.values())

    def expire(self, page: Mapping[bytes, bytes]) -> None:
        """Delete the events past the limits, from one page of `Database.scan_users`."""
        length, earliest = self._limits.length, self._limits.earliest
        scanned = ((record.user, record) for record in map(records.decode, page.values()))
        if users := [user for user, record in scanned if record.trim(length, earliest)]:
            self._edit_users(users, lambda _: [])

    def put_items(self, items: Sequence[ItemRecord]) -> None:
        """An attribute that a record leaves out stays as it was."""
        keys = {item["id"]: key_of(str(item["id"])) for item in items}

        def edit(stored: list[bytes | None]) -> Change:
            whole = dict(zip(keys, map(_item_record, stored), strict=True))
            for item in items:
                whole[item["id"]] |= item
            return Change({keys[id_]: records.encode(item) for id_, item in whole.items()})

        self.database.change("items", list(keys.values()), edit)

    def news(self, after: Position) -> News:
        """Visits first, so that every item that was sent before a visit comes with it."""
        if any(now < then for now, then in zip(self.database.position(), after, strict=True)):
            after = Position()  # the database was emptied
        visits = self.database.visits_after(after.visits)
        items = self.database.items_after(after.items)
        return News(
            Position(
                visits[-1][0] if visits else after.visits, items[-1][0] if items else after.items
            ),
            [_item_record(record) for _, record in items],
            [visit for _, entry in visits for visit in _visits.decode(entry)],
        )

    def _edit_users(
        self,
        users: Sequence[str],
        edit: Callable[[dict[str, Record]], list[Visit]],
        trim: bool = True,
    ) -> None:
        keys = {user: key_of(user) for user in users}

        def change(stored: list[bytes | None]) -> Change:
            edited = dict(zip(keys, map(records.decode, stored), strict=True))
            visits, changed, earliest = edit(edited), {}, self._limits.earliest
            for (user, record), before in zip(edited.items(), stored, strict=True):
                if trim:
                    record.trim(self._limits.length, earliest)
                if (after := records.encode(record)) != before:
                    changed[keys[user]] = after
            return Change(changed, records.encode(visits), len(visits))

        self.database.change("users", list(keys.values()), change)

    def _within_limits(self, history: History) -> History:
        first = self._first_kept(history.seconds)
        return History(history.items[first:], history.seconds[first:]) if first else history

    def _first_kept(self, seconds: list[int]) -> int:
        return records.first_kept(seconds, self._limits.length, self._limits.earliest)


_visits = msgspec.msgpack.Decoder(list[Visit])


def _item_record(stored: bytes | None) -> ItemRecord:
    return {} if stored is None else msgspec.msgpack.decode(stored, type=ItemRecord)
