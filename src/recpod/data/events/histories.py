"""Histories over a catalogue, as a sequence model trains on them and is asked about them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from recpod.data.events.log import EventLog
from recpod.data.events.repeats import NO_LONG_HISTORIES, LongHistories
from recpod.io import spool
from recpod.kernel_cache import frozen, kernel
from recpod.keys.ids import check_no_collision, keys_of
from recpod.keys.index import KeyIndex
from recpod.schema import SECOND


@dataclass(frozen=True)
class Catalogue:
    """The items of the training events, most frequent first. An item file's others have count 0."""

    ids: pa.Array
    index: KeyIndex
    counts: np.ndarray

    @staticmethod
    def of(log: EventLog, train: np.ndarray) -> "Catalogue":
        check_no_collision(log.item_ids, keys := log.item_keys, "item")
        counts = np.zeros(len(keys), np.int64)
        for part in spool.parts(train):
            np.add.at(counts, log.items[part], 1)
        return Catalogue.counted(log.item_ids, keys, counts)

    @staticmethod
    def counted(ids: pa.Array, keys: np.ndarray, counts: np.ndarray) -> "Catalogue":
        order = np.lexsort((keys, -counts))[: np.count_nonzero(counts)]
        return Catalogue(ids.take(order), KeyIndex(keys[order]), counts[order])

    def find(self, ids: pa.Array) -> np.ndarray:
        """Each id's position, or -1."""
        return self.index.find(keys_of(ids))


@dataclass(frozen=True)
class Histories:
    """History `h` is the events from `starts[h]` to `ends[h]`. Histories may overlap.

    `items` are catalogue positions. Times are seconds, and mean nothing where the history's flag
    is false.
    """

    items: np.ndarray
    times: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    request_times: np.ndarray
    has_times: np.ndarray
    has_request_time: np.ndarray
    long: LongHistories = NO_LONG_HISTORIES
    """See `indexed`."""

    @staticmethod
    def of(
        items: np.ndarray,
        times: np.ndarray | None,
        starts: np.ndarray,
        ends: np.ndarray,
        request_times: np.ndarray | None = None,
    ) -> "Histories":
        """Unknown items, marked -1, are left out: the model has no vector for them."""
        known = items >= 0
        known_before = np.concatenate([[0], np.cumsum(known)])
        return Histories(
            items[known].astype(np.int32),
            np.zeros(known_before[-1], np.int64) if times is None else times[known],
            known_before[starts],
            known_before[ends],
            np.zeros(len(starts), np.int64) if request_times is None else request_times,
            np.full(len(starts), times is not None),
            np.full(len(starts), times is not None and request_times is not None),
        )

    @staticmethod
    def before(log: EventLog, events: np.ndarray, places: np.ndarray, timed: bool) -> "Histories":
        """For each of `events`, which rise: all that its user did earlier, asked for at its time.

        `places` has each of the log's items in the catalogue, or -1 to leave it out.
        """
        firsts = log.starts[log.users_at(events)]
        size = int((events - firsts)[np.append(np.diff(firsts) != 0, True)[: len(events)]].sum())
        items, times = (spool.zeros(log.scratch, kind, size) for kind in (np.int32, np.int64))
        asked = log.seconds_at(events) if timed else None
        given = np.zeros(0, np.int64) if asked is None or log.times is None else log.times
        starts, ends = _gather(
            *map(frozen, (log.items, given, firsts, events, places)), items, times
        )
        flags = np.full(len(events), asked is not None)
        return Histories(
            items, times, starts, ends, 0 * events if asked is None else asked, flags, flags
        ).indexed(log.scratch)

    @staticmethod
    def join(parts: Sequence["Histories"]) -> "Histories":
        if len(parts) == 1:
            return parts[0]
        names = [field.name for field in fields(Histories) if field.name != "long"]
        arrays = {name: np.concatenate([getattr(p, name) for p in parts]) for name in names}
        joined = Histories(**arrays, long=NO_LONG_HISTORIES)
        sizes = np.array([len(part.items) for part in parts])
        shift = np.repeat(sizes.cumsum() - sizes, list(map(len, parts)))
        return replace(joined, starts=joined.starts + shift, ends=joined.ends + shift)

    def indexed(self, scratch: spool.Scratch = None) -> "Histories":
        """The same, for a caller that will ask many times what a long history holds."""
        if self.long is not NO_LONG_HISTORIES:
            return self
        long = LongHistories.of(self.items, self.starts, self.ends, scratch)
        return self if long is self.long else replace(self, long=long)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | np.ndarray) -> "Histories":
        own = ("starts", "ends", "request_times", "has_times", "has_request_time")
        return replace(self, **{name: getattr(self, name)[which] for name in own})

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts


@kernel
def _gather(
    given_items: np.ndarray,
    given_times: np.ndarray,
    firsts: np.ndarray,
    events: np.ndarray,
    places: np.ndarray,
    items: np.ndarray,
    times: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    starts, ends = np.empty(len(events), np.int64), np.empty(len(events), np.int64)
    start = filled = done = 0
    for case, event in enumerate(events):
        if case and event < events[case - 1]:
            raise ValueError("the events do not rise")
        if not case or firsts[case] != firsts[case - 1]:
            start, done = filled, firsts[case]
        for at in range(done, event):
            if places[given_items[at]] >= 0:
                items[filled] = places[given_items[at]]
                times[filled] = given_times[at] // SECOND if len(given_times) else 0
                filled += 1
        starts[case], ends[case], done = start, filled, event
    return starts, ends
