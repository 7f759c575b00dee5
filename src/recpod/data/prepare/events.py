"""An event log out of core: its ids are numbered as they come, and its columns spilled."""

from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recpod.data.attributes import titles
from recpod.data.events.columns import ITEMS, USERS, column_types, event_schema, parse_events
from recpod.data.events.log import EventLog
from recpod.data.events.reading import check_ids, check_not_empty, shape_log
from recpod.data.events.stored import ends_and_text, open_ids, open_log, write_changes
from recpod.data.prepare.grouping import SpilledEvents, write_grouped
from recpod.data.prepare.head import Head
from recpod.data.prepare.writer import Workspace
from recpod.io import spool
from recpod.io.filters import Dropped
from recpod.io.frame import Frame
from recpod.keys.ids import collision
from recpod.keys.numbering import Hashed, KeyClashError, Numbering

_NUMBERED = (USERS, ITEMS)
_TITLES = "titles.spill"
_ID_FILES = [f"{name}.{suffix}" for name in _NUMBERED for suffix in ("ends", "text")]


class EventPiece(NamedTuple):
    ids: dict[str, pa.Array]
    hashed: dict[str, Hashed]
    values: dict[str, np.ndarray]
    titles: pa.Table | None


def convert_events(head: Head, frame: Frame) -> tuple[EventPiece, Dropped]:
    ids, values, dropped = parse_events(frame, head.roles, head.config, head.spellings)
    hashed = {name: Hashed.of(text) for name, text in ids.items()}
    title = head.title
    counts = titles.count_titles(frame, head.roles, title, head.spellings) if title else None
    return EventPiece(ids, hashed, values, counts), dropped


class EventWriter:
    """A `Writer`. The journal holds each column in the order of the rows, as `NAME.spill`."""

    def __init__(self, workspace: Workspace) -> None:
        self._head, self._config, self._journal, self._budget = workspace
        self._schema = event_schema(self._head.roles, self._config)
        self.growth = 3.5 if self._config.shapes_events else 2.0
        self._numberings = {name: self._resume_numbering(name) for name in _NUMBERED}

    def convert(self, frame: Frame) -> tuple[EventPiece, Dropped]:
        return convert_events(self._head, frame)

    def append(self, piece: EventPiece) -> None:
        numberings = self._numberings.values()
        self._budget.hold_ids(
            count=sum(numbering.count for numbering in numberings),
            numbering=sum(numbering.bytes_for(len(piece.ids[USERS])) for numbering in numberings),
            text=sum(self._journal.sizes[name] for name in _ID_FILES),
        )
        numbers = {
            name: self._number(name, ids, piece.hashed[name]) for name, ids in piece.ids.items()
        }
        for name, column in (numbers | piece.values).items():
            self._journal.append(_spill_file(name), column)

        if piece.titles is not None:
            self._journal.append_table(_TITLES, piece.titles)

    def append_prepared(self, log: EventLog) -> None:
        users, items = (
            np.concatenate(
                [
                    self._number(name, ids[span], Hashed.of(ids[span]))
                    for span in spool.slices(len(ids))
                ]
            )
            for name, ids in ((USERS, log.user_ids), (ITEMS, log.item_ids))
        )
        for first, block in log.blocks():
            first_user = log.starts.searchsorted(first)
            numbers = {USERS: users[first_user + block.users], ITEMS: items[block.items]}
            for name, column in {**block.columns, **numbers}.items():
                self._journal.append(_spill_file(name), column)

    def finish(self, folder: Path, dropped: Dropped) -> tuple[EventLog, dict[str, Any]]:
        head, journal = self._head, self._journal
        check_not_empty(journal.sizes.get(_spill_file(USERS), 0), head.source, head.roles)
        self._numberings.clear()
        for name in _ID_FILES:
            journal.keep(name, folder)
        columns = {
            name: spool.open_array(journal.flushed(_spill_file(name)), dtype)
            for name, dtype in column_types(self._schema).items()
        }
        users = spool.open_array(journal.flushed(_spill_file(USERS)), "<i4")
        spilled = SpilledEvents(self._known_ids(USERS), self._known_ids(ITEMS), users, columns)
        write_grouped(spilled, folder, self._config, self._budget)
        grouped = open_log(folder, self._schema, journal.folder)
        check_ids(grouped, head.roles, self._config, head.spellings)
        log, summary = shape_log(grouped, head.roles, head.ignored, dropped, self._config)
        write_changes(folder, grouped, log)
        if head.title:
            batches = journal.batches(_TITLES)
            with pa.OSFile(str(folder / titles.FILE), "wb") as file:
                titles.write_counts(
                    chain([batches.schema.empty_table()], map(pa.table, batches)), file
                )
        return log, summary

    def _resume_numbering(self, name: str) -> Numbering:
        """A numbering of the ids that the journal holds already."""
        if f"{name}.ends" not in self._journal.sizes:
            self._journal.append(f"{name}.ends", np.zeros(1, np.int64))
            self._journal.append(f"{name}.text", np.zeros(0, np.uint8))
        numbering = Numbering()
        ids = self._known_ids(name)
        for span in spool.slices(len(ids)):
            numbering.number(Hashed.of(ids[span]))
        return numbering

    def _number(self, name: str, ids: pa.Array, hashed: Hashed) -> np.ndarray:
        """Each id's number. The text of those that are new goes to the journal."""
        known = self._numberings[name].count
        try:
            numbers, new = self._numberings[name].number(hashed)
        except KeyClashError as error:
            row, number = error.args
            if number < known:
                other = self._known_ids(name)[number]
            else:
                other = ids[int(np.argmax(hashed.keys == hashed.keys[row]))]
            raise collision(name.removesuffix("s"), other.as_py(), ids[row].as_py()) from None
        ends, text = ends_and_text(ids.take(new))
        self._journal.append(f"{name}.ends", ends + self._journal.sizes[f"{name}.text"])
        self._journal.append(f"{name}.text", text)
        return numbers

    def _known_ids(self, name: str) -> pa.Array:
        for file in _ID_FILES:
            self._journal.flushed(file)
        return open_ids(self._journal.folder, name)


def _spill_file(column: str) -> str:
    return f"{column}.spill"
