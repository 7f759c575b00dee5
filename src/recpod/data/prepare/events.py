"""An event log out of core: its ids are numbered as they come, and its events spilled."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.events.log import EventLog
from recpod.data.events.reading import check_some, events_of, shaped
from recpod.data.prepare.budget import Budget
from recpod.data.prepare.grouping import group
from recpod.data.prepare.journal import Journal
from recpod.data.prepare.reader import Reader
from recpod.data.prepared import open_array, open_content, open_ids
from recpod.io import spool
from recpod.io.filters import Dropped
from recpod.io.frame import Frame
from recpod.io.settings import DataConfig
from recpod.keys.ids import collision
from recpod.keys.numbering import Hashed, KeyClashError, Numbering, bytes_and_bounds

_SIDES = ("users", "items")
_SPILLED = {"users": "<i4", "items": "<i4", "times": "<i8"}
_IDS = [f"{side}.{part}" for side in _SIDES for part in ("ends", "text")]


class Piece(NamedTuple):
    ids: tuple[pa.Array, pa.Array]
    hashed: tuple[Hashed, Hashed]
    times: np.ndarray | None
    dropped: Dropped


class EventWriter:
    """See `Writer`."""

    def __init__(
        self, reader: Reader, config: DataConfig, journal: Journal, budget: Budget
    ) -> None:
        self._reader, self._config, self._journal, self._budget = reader, config, journal, budget
        self._numberings = {side: Numbering() for side in _SIDES}
        self.growth = 3.5 if config.shapes_events else 2.0
        for side in _SIDES:
            if f"{side}.ends" not in journal.sizes:
                journal.append(f"{side}.ends", np.zeros(1, np.int64))
                journal.append(f"{side}.text", np.zeros(0, np.uint8))
            for at in spool.slices(len(ids := self._ids(side))):
                self._numberings[side].number(Hashed.of(ids[at]))

    def convert(self, frame: Frame) -> Piece:
        users, items, times, dropped, _ = events_of(frame, self._reader.roles, self._config)
        return Piece((users, items), (Hashed.of(users), Hashed.of(items)), times, dropped)

    def append(self, piece: Piece) -> None:
        journal, numberings, count = self._journal, self._numberings.values(), len(piece.ids[0])
        self._budget.hold_ids(
            sum(own.count for own in numberings),
            sum(own.bytes_for(count) for own in numberings),
            sum(journal.sizes[name] for name in _IDS),
        )
        for side, ids, hashed in zip(_SIDES, piece.ids, piece.hashed, strict=True):
            known = self._numberings[side].count
            try:
                numbers, new = self._numberings[side].number(hashed)
            except KeyClashError as error:
                at, number = error.args
                first = ids[int(np.argmax(hashed.keys == hashed.keys[at]))]
                other = self._ids(side)[number] if number < known else first
                raise collision(side[:-1], other.as_py(), ids[at].as_py()) from None
            ends, text = _ends_and_text(ids.take(new))
            journal.append(f"{side}.ends", ends + journal.sizes[f"{side}.text"])
            journal.append(f"{side}.text", text)
            journal.append(side, numbers)
        if piece.times is not None:
            journal.append("times", piece.times)

    def finish(self, folder: Path, dropped: Dropped) -> tuple[EventLog, dict[str, Any]]:
        reader, journal = self._reader, self._journal
        check_some(journal.sizes.get("users", 0), reader.source, reader.roles)
        self._numberings.clear()
        for name in _IDS:
            journal.keep(name, folder)
        names = [name for name in _SPILLED if name in journal.sizes]
        spilled = [open_array(journal.flushed(name), _SPILLED[name]) for name in names]
        ids = [self._ids(side) for side in _SIDES]
        group(spilled, ids, folder, self._config, self._budget)
        grouped = open_content(folder, reader.roles, journal.folder)
        assert isinstance(grouped, EventLog)
        log, summary = shaped(grouped, reader.roles, reader.ignored, dropped, self._config)
        _rewrite(folder, grouped, log)
        return log, summary

    def _ids(self, side: str) -> pa.Array:
        for name in _IDS:
            self._journal.flushed(name)
        return open_ids(self._journal.folder, side)


def _ends_and_text(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    text, bounds = bytes_and_bounds(ids)
    return bounds[1:] - bounds[0], text[bounds[0] : bounds[-1]]


def _rewrite(folder: Path, stored: EventLog, log: EventLog) -> None:
    """What shaping changed. The old files are unlinked first, since they may still be mapped."""
    arrays = {} if log.starts is stored.starts else {"starts": log.starts}
    if log.items is not stored.items:
        arrays |= {"events": log.items} | ({} if log.times is None else {"times": log.times})
    for side, ids, old in zip(
        _SIDES, (log.user_ids, log.item_ids), (stored.user_ids, stored.item_ids), strict=True
    ):
        if ids is not old:
            ends, arrays[f"{side}.text"] = _ends_and_text(ids)
            arrays[f"{side}.ends"] = np.append(0, ends)
    for name, array in arrays.items():
        (folder / name).unlink()
        with (folder / name).open("wb") as file:
            file.writelines(part.data for part in spool.parts(array))
