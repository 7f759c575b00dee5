"""The events that train, as `SequenceBatches` takes them."""

from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Catalogue
from recpod.data.events.log import EventLog
from recpod.io.spool import Spool, parts
from recpod.schema import SECOND


class TrainingEvents(NamedTuple):
    """Only events of the catalogue's items, and only users who have one."""

    items: np.ndarray  # catalogue positions
    seconds: np.ndarray | None
    starts: np.ndarray
    new: np.ndarray | None  # how many of each user's events no earlier run has learned
    until: int | None  # the latest time

    @staticmethod
    def of(
        log: EventLog, events: np.ndarray, new: np.ndarray | None, catalogue: Catalogue
    ) -> "TrainingEvents":
        """`events` rise, and so do the `new` ones among them."""
        places, latest = catalogue.index.find(log.item_keys), []
        items, seconds = Spool(log.scratch, np.int32), Spool(log.scratch, np.int64)
        lengths, new_lengths = np.zeros((2, len(log.user_ids)), np.int64)

        def known(part: np.ndarray, counts: np.ndarray) -> np.ndarray:
            first, last = log.users_at(part[[0, -1]])
            part = part[places[log.items[part]] >= 0]
            counts[first : last + 1] += np.diff(part.searchsorted(log.starts[first : last + 2]))
            return part

        for part in parts(events):
            items.append(places[log.items[own := known(part, lengths)]])
            if log.times is not None and len(own):
                seconds.append((times := log.times[own]) // SECOND)
                latest.append(int(times.max()))
        for part in () if new is None else parts(new):
            known(part, new_lengths)
        timed = seconds.finish()
        return TrainingEvents(
            items.finish(),
            None if log.times is None else timed,
            np.append(0, lengths[lengths > 0].cumsum()),
            None if new is None else new_lengths[lengths > 0],
            max(latest, default=None),
        )
