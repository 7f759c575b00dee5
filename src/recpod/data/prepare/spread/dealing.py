"""What a segment of events stores: its events dealt by user, and its distinct items dealt too."""

from typing import Any

import numpy as np
import pyarrow as pa

from recpod.data.attributes import titles
from recpod.data.events.columns import ITEMS, TIMES, USERS
from recpod.data.prepare.events import EventPiece
from recpod.data.prepare.spread.exchange import dealt, joined
from recpod.data.prepare.spread.histories import ITEM_KEYS
from recpod.data.prepare.spread.segments import Plan, Store, Write
from recpod.kernel_cache import frozen, kernel
from recpod.keys.buckets import AHEAD, hashed
from recpod.keys.ids import collision, keys_of
from recpod.keys.machine import address_of, prefetch, scale
from recpod.keys.numbering import KeyClashError, Numbering

_REMEMBERED_USERS = 1 << 23


def make_store(plan: Plan) -> Store:
    """Only a user's first event needs the id's text. So a task remembers the users that it has met,
    as far as a table of fixed size can, and stores their text no more."""
    remembered = np.zeros(_REMEMBERED_USERS, np.int64)

    def store(write: Write, pieces: list[EventPiece]) -> dict[str, Any]:
        may_be_new = [_may_be_new(remembered, *map(frozen, p.hashed[USERS])) for p in pieces]
        texts = (p.ids[USERS].filter(mask) for p, mask in zip(pieces, may_be_new, strict=True))
        write("user_ids", ({"id": text.cast(pa.large_string())} for text in texts))
        if plan.head.title:
            counts = titles.summed(piece.titles for piece in pieces)
            write("titles", [{name: counts[name].combine_chunks() for name in counts.column_names}])
        item_places, item_count = _store_items(plan, write, pieces)
        is_shuffled = plan.head.config.ties == "shuffle" and TIMES in pieces[0].values
        parts = [
            {"key": piece.hashed[USERS].keys, "check": piece.hashed[USERS].checks, **piece.values}
            | ({ITEM_KEYS: piece.hashed[ITEMS].keys} if is_shuffled else {})
            for piece in pieces
        ]
        pieces.clear()
        events, _ = joined(parts)
        events["place"] = np.concatenate(may_be_new).cumsum(dtype=np.int32) - 1
        events[ITEMS] = item_places
        sections = [dict(section) for section in dealt(events, events["key"], plan.partitions)]
        write("item_places", [{"place": section.pop(ITEMS)} for section in sections])
        write("events", sections)
        return {"user": [int(mask.sum()) for mask in may_be_new], "item": [item_count]}

    return store


def _store_items(plan: Plan, write: Write, pieces: list[EventPiece]) -> tuple[np.ndarray, int]:
    """Each event's item as a place among the segment's distinct ones, and how many those are."""
    numbering, places, parts = Numbering(), [], list[dict[str, Any]]()
    for piece in pieces:
        ids, hashes = piece.ids[ITEMS].cast(pa.large_string()), piece.hashed[ITEMS]
        try:
            numbers, new = numbering.number(hashes)
        except KeyClashError as error:
            later = error.args[0]
            seen = pa.concat_arrays([*(part["id"] for part in parts), ids])
            earlier = seen[int(np.argmax(keys_of(seen) == hashes.keys[later]))]
            raise collision("item", earlier.as_py(), ids[later].as_py()) from None
        places.append(numbers)
        parts.append({"id": ids.take(new), "key": hashes.keys[new], "check": hashes.checks[new]})
    (items, _), event_places = joined(parts), np.concatenate(places)
    write("item_ids", [{"id": items.pop("id")}])
    items["place"] = np.arange(numbering.count, dtype=np.int32)
    items["events"] = np.bincount(event_places).astype(np.int32)
    sections = dealt(items, items["key"], plan.partitions)
    write("items", sections)
    return event_places, numbering.count


@kernel
def _may_be_new(remembered: np.ndarray, keys: np.ndarray, checks: np.ndarray) -> np.ndarray:
    """The check chooses the slot, so that two ids of one key both keep their text for the error."""
    marks = np.empty(len(keys), np.bool_)
    address, size = address_of(remembered), len(remembered)
    for row, key in enumerate(keys):
        ahead = min(row + AHEAD, len(keys) - 1)
        prefetch(address + 8 * scale(hashed(np.int64(checks[ahead])), size))
        slot = scale(hashed(np.int64(checks[row])), size)
        marks[row] = remembered[slot] != key or key == 0
        remembered[slot] = key
    return marks
