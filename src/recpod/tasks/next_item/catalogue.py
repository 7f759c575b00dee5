"""The items that a run knows: from its training events, the run before it, and an item file."""

import numpy as np
import pyarrow as pa

from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.data.items import ItemFile
from recpod.errors import RecpodError, quote
from recpod.io.spool import parts, thin
from recpod.keys.ids import check_no_collision, keys_of
from recpod.keys.index import KeyIndex
from recpod.tasks.next_item.recommender import ITEMS
from recpod.training.warm_start.source import NEVER, SourceRun, last_seen, staying


def trained_catalogue(
    log: EventLog, events: np.ndarray, previous: SourceRun | None, retire: str | None
) -> tuple[Catalogue, np.ndarray | None]:
    """With each item's latest time. `events` are those that no earlier run has counted."""
    catalogue = Catalogue.of(log, events)
    if previous:
        old = previous.bundle.items().select(["id", "count"])
        own = pa.table({"id": catalogue.ids, "count": catalogue.counts}).cast(old.schema)
        sums = pa.concat_tables([old, own]).group_by("id").aggregate([("count", "sum")])
        catalogue = _ordered(sums["id"].combine_chunks(), sums["count_sum"].to_numpy())
    if log.times is None:
        staying(None, None, retire)
        return catalogue, None
    latest = np.full(len(log.item_ids), NEVER)
    for part in parts(events):
        np.maximum.at(latest, log.items[part], log.times[part])
    seen, times = last_seen(catalogue.index, log.item_keys, latest), log.times[thin(events)]
    if not previous:
        return catalogue, seen
    seen = np.maximum(seen, previous.seen(ITEMS, catalogue.index))
    kept = _ordered(catalogue.ids, catalogue.counts * staying(seen, times, retire))
    return kept, seen[catalogue.index.find(kept.index.keys)]


def with_new_items(catalogue: Catalogue, items: ItemFile) -> Catalogue:
    """At its end, with a count of 0, the file's other items."""
    known = catalogue.index.find(items.index.keys) >= 0
    if not known.any():
        raise RecpodError(
            f"--items has none of the log's items. Its ids are like {quote(items.ids[0].as_py())}, "
            f"and the log's like {quote(catalogue.ids[0].as_py())}. See items.item_col."
        )
    if items.numbers is None:
        return catalogue
    new = np.flatnonzero(~known)
    ids = pa.concat_arrays([catalogue.ids, items.ids.take(new)])
    keys = np.append(catalogue.index.keys, items.index.keys[new])
    return Catalogue(ids, KeyIndex(keys), np.pad(catalogue.counts, (0, len(new))))


def _ordered(ids: pa.Array, counts: np.ndarray) -> Catalogue:
    check_no_collision(ids, keys := keys_of(ids), "item")
    return Catalogue.counted(ids, keys, counts)
