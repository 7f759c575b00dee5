"""The routes that tell a server of events and items, and that read or erase a user."""

import json
import time
from typing import Annotated, Any

import msgspec

from recpod.errors import RecpodError
from recpod.inference.live import MOST_EVENTS, MOST_ITEMS, NO_TIME, Event, ItemRecord
from recpod.inference.routes import about, check_lengths
from recpod.serving.protocols.http.infer import decode_json
from recpod.serving.runtime.served import Served
from recpod.serving.users.follower import Follower


class Events(msgspec.Struct, forbid_unknown_fields=True):
    events: Annotated[
        list[dict[str, Any]],
        about("Each has a `user` and an `item`, and may have a `time`, an `id` and other columns."),
    ]


class EventsStored(msgspec.Struct):
    accepted: Annotated[int, about("The number of events that were stored.")]
    duplicates: Annotated[int, about("The number of events whose `id` was already stored.")]


class NewItems(msgspec.Struct, forbid_unknown_fields=True):
    items: Annotated[
        list[dict[str, Any]], about("Each has an `id`, and may have a `title` and attributes.")
    ]


class ItemsStored(msgspec.Struct):
    accepted: Annotated[int, about("The number of items that were stored.")]
    new: Annotated[int, about("How many of them the model was not trained with.")]
    undescribed: Annotated[
        int, about("How many new items have no attribute that the model can use.")
    ]


class UserEvents(msgspec.Struct):
    user: Annotated[str, about("The user's id.")]
    events: Annotated[
        list[dict[str, Any]], about("The events, oldest first, in the form that `/events` takes.")
    ]


class Erased(msgspec.Struct):
    user: Annotated[str, about("The user's id.")]
    erased_events: Annotated[
        int, about("The number of events erased. It is 0 for an unknown user.")
    ]


def follower_of(served: Served) -> Follower:
    if served.follower is None:
        raise RecpodError(
            f"{served.name} is another kind of model. Only one that recommends items keeps users' "
            "histories and takes new items."
        )
    return served.follower


def decode_events(follower: Follower, body: bytes) -> list[Event]:
    written = _decode_list(body, Events, "events", MOST_EVENTS)
    return follower.model.read_events(written, int(time.time()))


def decode_items(follower: Follower, body: bytes) -> list[ItemRecord]:
    return follower.model.read_items(_decode_list(body, NewItems, "items", MOST_ITEMS))


async def put_items(follower: Follower, items: list[ItemRecord]) -> ItemsStored:
    await follower.service.write(follower.service.store.put_items, items)
    await follower.catch_up()
    return ItemsStored(len(items), *follower.model.count_new(items))


async def read_user(follower: Follower, written: str) -> UserEvents:
    user, events = follower.model.user_id(written), []
    for event in await follower.events(user):
        shown: dict[str, Any] = {"item": event.item}
        if event.second != NO_TIME:
            shown["time"] = event.second
        if event.id:
            shown["id"] = event.id
        events.append(shown | json.loads(event.columns or "{}"))
    return UserEvents(user, events)


async def erase_user(follower: Follower, written: str) -> Erased:
    user = follower.model.user_id(written)
    events = await follower.events(user)
    await follower.service.write(follower.service.store.erase, user)
    return Erased(user, len(events))


def _decode_list(body: bytes, kind: type, name: str, most: int) -> list[dict[str, Any]]:
    decoded: Any = decode_json(body, kind, lambda members: check_lengths(members, {name: most}))
    entries: list[dict[str, Any]] = getattr(decoded, name)
    if len(entries) > most:
        raise RecpodError(f"{name!r} may have at most {most:,} entries, not {len(entries):,}.")
    return entries
