"""A server's histories outside the server: imported, exported, or read by a loaded model."""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa

from recpod.bundle.format import RUN
from recpod.bundle.repository import withdrawn_from
from recpod.data.dataset import load_dataset
from recpod.data.events.log import EventLog
from recpod.errors import RecpodError
from recpod.inference.live import NO_TIME, Event, Use
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.io.cells.times import to_times
from recpod.io.output import EVENTS, check_target, write_rows
from recpod.io.settings import DataConfig
from recpod.io.sources import from_memory
from recpod.messages import counted
from recpod.schema import SECOND
from recpod.serving.users.database import Position
from recpod.serving.users.store import HistoryStore, Limits, default_place, open_database
from recpod.store.settings import hide_password

if TYPE_CHECKING:
    from recpod.tasks.predictor import Predictor

log = logging.getLogger(__name__)

_EVENTS_AT_ONCE = 20_000
_MOST_COLUMNS = 200
_DISLIKED = "disliked"
"""Marks an imported return or dislike, whose own columns were not stored. Training knows it."""


@contextlib.contextmanager
def opened(place: str | None, limits: Limits | None = None) -> Iterator[HistoryStore]:
    with contextlib.closing(open_database(place)) as database:
        database.position()  # a wrong place fails before any work
        yield HistoryStore(database, limits or Limits())


def follow_server(model: "Predictor[Any]", served: Path, place: str | None) -> None:
    """Give the model what a server was sent: at `place`, or else where one of `served` keeps it.

    Items and trends are taken once. Users are looked up at each call, so that an erasure counts.
    """
    assert model.live
    if place is not None:
        _check_exists(place)
    place = place or default_place(served)
    model.open_histories = functools.partial(opened, place)
    with opened(place) as store:
        _, items, visits = store.news(Position())
    if items or visits:
        log.info(f"It uses the events and items in {hide_password(str(place))} too.")
        model.live.update(items, visits)


def follow_withdrawals(model: "Predictor[Any]", served: Path, local: Path) -> None:
    """Withdraw what a server of `served` has. `local` is that folder, or its copy on this disk."""
    if withdrawn := withdrawn_from(served, is_run=(local / RUN).exists()):
        log.info(f"Lists leave out {counted(len(withdrawn), 'withdrawn item')}.")
        model.withdraw(keys_by_spelling(withdrawn)[model.item_spelling])


def active_users(served: Path, place: str | None) -> list[str]:
    """Those who have sent events. The place is as for `follow_server`."""
    if place is not None:
        _check_exists(place)
    with opened(place or default_place(served)) as store:
        return store.users()


def import_log(data: Any, config: DataConfig, place: str, limits: Limits) -> dict[str, int]:
    with opened(place, limits) as store:
        events = cast(EventLog, load_dataset(data, config, "events").content)
        users = added = erased = 0
        for logged in _by_user(events):
            new_events, erased_users = store.fill(logged)
            users, added, erased = users + len(logged), added + new_events, erased + erased_users
    guest_events = int(np.diff(events.starts)[events.is_guest].sum())
    return {
        "users": users - erased,
        "added": added,
        "not_added": len(events.items) - guest_events - added,
        "erased_users": erased,
        "guest_events": guest_events,
    }


def export_events(place: str, target: Path, since: Any) -> int:
    """Each user's events in order. With any that has no time, the file has no times at all."""
    _check_exists(place)
    earliest = None
    if since is not None:
        moment = from_memory({"since": [since]}, "the call").column("since")
        earliest = int(to_times(moment, DataConfig())[0]) // SECOND
    with opened(place) as store:

        def events() -> Iterator[Event]:
            stored = (event for record in store.records() for event in record.events())
            return (event for event in stored if earliest is None or event.second >= earliest)

        names: dict[str, None] = {}
        count, has_times = 0, True
        for event in events():
            names |= dict.fromkeys(_other_columns(event))
            count, has_times = count + 1, has_times and event.second != NO_TIME
        if not count:
            raise RecpodError(f"{hide_password(place)} holds no {'such ' if since else ''}events.")
        if not has_times:
            log.warning("Some events are from a log without times, so the file has no times.")
        if len(names) > _MOST_COLUMNS:
            raise RecpodError(f"The events have {len(names):,} columns, over {_MOST_COLUMNS}.")
        check_target(target, _as_table([], list(names), has_times).column_names)
        remaining = events()
        parts = iter(lambda: list(itertools.islice(remaining, _EVENTS_AT_ONCE)), [])
        write_rows(target, (_as_table(part, list(names), has_times) for part in parts))
    return count


def _check_exists(place: str) -> None:
    if "://" not in place and not Path(place).expanduser().exists():
        raise RecpodError(f"{place} does not exist. Give the file that a server wrote.")


def _by_user(log: EventLog) -> Iterator[dict[str, list[Event]]]:
    """Whole users, some thousands of events at a time. Guests are left out."""
    for _, block in log.blocks():
        items, seconds = block.item_ids.to_numpy(False), block.seconds_at(slice(None))
        seconds = np.full(len(block.items), NO_TIME) if seconds is None else seconds
        is_target = np.ones(len(seconds), bool) if block.is_target is None else block.is_target
        uses = np.array([Use.HISTORY_ONLY, Use.TARGET], object)[is_target.astype(int)]
        logged: dict[str, list[Event]] = {}
        size = 0
        for number, user in enumerate(block.user_ids.to_pylist()):
            if size >= _EVENTS_AT_ONCE and user not in logged:
                yield logged
                logged, size = {}, 0
            if not block.is_guest[number]:
                span = slice(*block.starts[number : number + 2])
                columns = items[block.items[span]], seconds[span].tolist(), uses[span]
                events = [Event(user, *values) for values in zip(*columns, strict=True)]
                logged.setdefault(user, []).extend(events)
                size += len(events)
        yield logged


def _other_columns(event: Event) -> dict[str, str]:
    if event.columns:
        return dict(json.loads(event.columns))
    return {_DISLIKED: "true"} if event.use == Use.HISTORY_ONLY else {}


def _as_table(events: list[Event], names: list[str], has_times: bool) -> pa.Table:
    texts = [e.user for e in events], [e.item for e in events], [e.id or None for e in events]
    columns = {name: pa.array(text, pa.string()) for name, text in zip(EVENTS, texts, strict=True)}
    if has_times:
        columns["time"] = pa.array([event.second for event in events], pa.timestamp("s", "UTC"))
    others = list(map(_other_columns, events))
    columns |= {name: pa.array([row.get(name) for row in others], pa.string()) for name in names}
    return pa.table(columns)
