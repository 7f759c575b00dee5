"""What a model of next items makes of the events and the items that come after training."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.bundle.format import Bundle
from recpod.config import build, gather
from recpod.data.items import read_items
from recpod.errors import RecpodError, quote
from recpod.inference.live import Event, ItemRecord, RunUsers, Visit
from recpod.inference.routes import Id
from recpod.io.column_names import plain
from recpod.io.output import TITLE
from recpod.io.settings import ItemsConfig
from recpod.schema import SECOND
from recpod.tasks.histories.users import StoredUsers
from recpod.tasks.new_items import NewItemEncoder
from recpod.tasks.next_item.live.attributes import is_number
from recpod.tasks.next_item.live.events import EventReader, written_cell
from recpod.tasks.next_item.live.state import ItemChange, ModelState

log = logging.getLogger(__name__)

TITLE_COLUMN = "title_column"
"""In a manifest: what the item file called its titles."""
_MOST_ADDED = 100_000
"""Items that a server may be sent beyond the bundle's. Every request scores those with a vector."""
_MOST_ATTRIBUTES, _MOST_CELL_LENGTH = 200, 20_000


class LiveRecommender:
    """A `LiveModel`. `trained` gives the bundle's own state."""

    def __init__(self, bundle: Bundle, trained: Callable[[], ModelState]) -> None:
        self._bundle, self._trained = bundle, trained
        self.state: ModelState | None = None
        """None until something has changed."""

    @functools.cached_property
    def encoder(self) -> NewItemEncoder | None:
        return NewItemEncoder.of_bundle(self._bundle)

    @functools.cached_property
    def _reader(self) -> EventReader:
        return EventReader(self._bundle)

    def user_id(self, written: Id) -> str:
        return self._reader.id_of("user", written)

    def users_of(self, run: Path) -> RunUsers:
        return StoredUsers(run)

    def read_events(self, written: Sequence[dict[str, Any]], now: int) -> list[Event]:
        return self._reader.read(written, now)

    def read_items(self, written: Sequence[Mapping[str, Any]]) -> list[ItemRecord]:
        state, items = self.state or self._trained(), list[ItemRecord]()
        try:
            for fields in written:
                items.append(self._item(fields, state))
        except RecpodError as error:
            raise RecpodError(f"items[{len(items)}]: {error}") from None
        if len({name for item in items for name in item}) > _MOST_ATTRIBUTES:
            raise RecpodError(f"Items may have {_MOST_ATTRIBUTES} attributes.")
        new = 0
        for ids, cells in _changes(items):
            positions = state.catalogue.find(ids)
            new += int((positions < 0).sum())
            is_added = (positions < 0) | (positions >= state.trained_items)
            if self.encoder and is_added.any() and cells.num_columns:
                self.encoder.vectors(cells.filter(is_added))  # so that no bad value is stored
        if new and len(state.scorer.is_described) + new > _MOST_ADDED:
            raise RecpodError(
                f"A server takes {_MOST_ADDED:,} items beyond its model's. Train with --items."
            )
        return items

    def update(self, items: Sequence[ItemRecord], visits: Sequence[Visit]) -> None:
        before = state = self.state or self._trained()
        if items:
            state = state.with_items(
                _changes(items), self._stored_vectors if self.encoder else None
            )
        counted_until = (self._bundle.manifest.get("trained_until") or 0) // SECOND
        if later := [item for item, second in visits if second > counted_until]:
            state = state.after_visits(pa.array(later, pa.large_string()))
        if state is not before:
            state.scorer.prepare()
            self.state = state

    def update_from_file(self, data: Any, settings: Mapping[str, Any] | None) -> None:
        """As if the rows of an item file had been sent."""
        manifest = self._bundle.manifest
        reading = gather(None, settings or {})["items"] | {"attributes": False}  # none is fitted
        config = build(ItemsConfig, reading, "items")
        column = manifest["columns"]["item"]
        file = read_items(data, config, column, manifest.get("spellings", {}).get(column))
        state = self.state or self._trained()
        is_known = state.catalogue.index.find(file.index.keys) >= 0
        if not is_known.any() and not self.encoder:
            raise RecpodError(
                f"--items has none of the model's items. Its ids are like "
                f"{quote(file.ids[0].as_py())}, and the model's like "
                f"{quote(state.catalogue.ids[0].as_py())}. See items.item_col."
            )
        encode = self.encoder.vectors if self.encoder else None
        changes = [(file.ids, file.cells)]
        if file.titles is not None:  # an empty cell takes no title away
            has_title = file.titles.is_valid()
            changes.append((file.ids.filter(has_title), pa.table({TITLE: file.titles.drop_null()})))
        state = state.with_items(changes, encode)
        state.scorer.prepare()
        self.state = state

    def count_new(self, items: Sequence[ItemRecord]) -> tuple[int, int]:
        state = self.state or self._trained()
        positions = np.unique(state.catalogue.find(pa.array([i["id"] for i in items], pa.string())))
        added = positions[positions >= state.trained_items] - state.trained_items
        return len(added), int((~state.scorer.is_described[added]).sum())

    def _item(self, fields: Mapping[str, Any], state: ModelState) -> ItemRecord:
        if "id" not in fields:
            raise RecpodError("It has no `id`.")
        item: ItemRecord = {"id": self._reader.id_of("item", fields["id"])}
        titles = TITLE, plain(self._bundle.manifest.get(TITLE_COLUMN) or TITLE)
        for name, value in fields.items():
            if name == "id":
                continue
            cell, attribute = written_cell(value, name), state.attributes.get(name)
            if len(name) + len(cell or "") > _MOST_CELL_LENGTH:
                raise RecpodError(f"{quote(name)} may have {_MOST_CELL_LENGTH:,} characters.")
            if plain(name) in titles:
                item[TITLE] = cell
                continue
            if cell and attribute and attribute.takes_only_numbers and not is_number(cell):
                raise RecpodError(f"{quote(name)} holds numbers, and {quote(value)} is none.")
            item[state.attributes.spelled(name)] = cell
        return item

    def _stored_vectors(self, cells: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """An item that an earlier model took must not stop this one from loading."""
        assert self.encoder
        self.encoder.warm()
        try:
            return self.encoder.vectors(cells)
        except RecpodError as error:
            if len(cells) == 1:
                log.warning(f"An item that the server was sent has no vector: {error}")
                return self.encoder.vectors(pa.table({TITLE: pa.nulls(1, pa.large_string())}))
        halves = map(self._stored_vectors, (cells[: len(cells) // 2], cells[len(cells) // 2 :]))
        vectors, is_described = map(np.concatenate, zip(*halves, strict=True))
        return vectors, is_described


def _changes(items: Sequence[ItemRecord]) -> list[ItemChange]:
    """The items that give the same attributes go together."""
    alike: dict[tuple[str, ...], list[ItemRecord]] = {}
    for item in items:
        alike.setdefault(tuple(item), []).append(item)
    tables = (
        pa.Table.from_pylist(group, pa.schema((name, pa.large_string()) for name in names))
        for names, group in alike.items()
    )
    return [(table["id"].combine_chunks(), table.drop_columns("id")) for table in tables]
