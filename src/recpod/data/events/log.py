"""An event log: each user's items in the order they happened."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.fingerprint import fingerprint
from recpod.io import spool
from recpod.keys.ids import keys_of
from recpod.keys.mapped import release
from recpod.schema import SECOND


@dataclass(frozen=True)
class EventLog:
    """User `u` has the events from `starts[u]` to `starts[u + 1]`, oldest first.

    In a log that was cut into visits, each visit is a user, and `user_ids` repeat. A log that has
    a `scratch` folder lies on disk, and so must any array that is as long as it.
    """

    user_ids: pa.Array
    item_ids: pa.Array
    starts: np.ndarray
    items: np.ndarray  # positions in `item_ids`
    times: np.ndarray | None  # nanoseconds
    scratch: spool.Scratch = None
    actions: np.ndarray | None = None  # uint8, with a bit for each of `data.actions`

    @property
    def users(self) -> np.ndarray:
        """Each event's user, for a block."""
        return np.repeat(np.arange(len(self.user_ids)), np.diff(self.starts))

    def users_at(self, events: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, events, "right") - 1

    def seconds_at(self, events: np.ndarray | slice) -> np.ndarray | None:
        return None if self.times is None else self.times[events] // SECOND

    def tied(self, events: np.ndarray) -> np.ndarray:
        """Whether each has the time of its user's event before."""
        if self.times is None:
            return np.zeros(len(events), bool)
        later = events > self.starts[self.users_at(events)]
        return later & (self.times[events] == self.times[events - 1])

    @functools.cached_property
    def people(self) -> np.ndarray:
        """For each user, a number that the visits of one person share."""
        changes = pc.not_equal(self.user_ids[1:], self.user_ids[:-1]).to_numpy(False)
        return np.append(0, changes.cumsum()).astype(np.int32)

    @functools.cached_property
    def item_keys(self) -> np.ndarray:
        return keys_of(self.item_ids)

    def blocks(self) -> Iterator[tuple[int, "EventLog"]]:
        """The log as smaller ones of whole people, each with the position of its first event."""
        first, ids = 0, self.user_ids
        while first < len(ids):
            stop = max(int(self.users_at(self.starts[first] + spool.PART)), first + 1)
            while stop < len(ids) and ids[stop] == ids[stop - 1]:
                stop += 1
            own = slice(begin := int(self.starts[first]), int(self.starts[stop]))
            items, times = self.items[own], None if self.times is None else self.times[own]
            starts = self.starts[first : stop + 1] - begin
            actions = None if self.actions is None else self.actions[own]
            yield (
                begin,
                EventLog(ids[first:stop], self.item_ids, starts, items, times, None, actions),
            )
            release(items, times)
            first = stop

    def in_visits(self, gap: int) -> "EventLog":
        """Cut wherever over `gap` nanoseconds pass."""
        found = []
        for first, block in self.blocks():
            assert block.times is not None
            late = np.flatnonzero(np.diff(block.times) > gap) + 1
            found.append(first + np.union1d(block.starts[:-1], late))
        starts = np.concatenate([*found, [len(self.items)]])
        return replace(self, user_ids=self.user_ids.take(self.users_at(starts[:-1])), starts=starts)

    def fingerprint(self) -> str:
        columns = self.user_ids, self.item_ids, self.starts, self.items, self.times
        return fingerprint(*columns, *(() if self.actions is None else [self.actions]))
