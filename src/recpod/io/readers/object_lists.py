"""Rows that hold a list of objects, such as a session and its events, as a row for each object."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.column_names import role_of
from recpod.io.frame import Frame, unique_names


class ObjectList(NamedTuple):
    column: str
    counts: np.ndarray
    """Of the objects in each row."""
    objects: pa.Table


class Unnesting(NamedTuple):
    """`named` are the columns that the user or a model names, which stay as they are."""

    item_column: str | None
    named: Collection[str]

    def apply(self, frame: Frame, lists: Iterable[ObjectList] | None = None) -> Frame:
        """Only where the objects name an item, and the row has neither an item nor a label."""
        if self._names_an_item(frame.names) or "label" in map(role_of, frame.names):
            return frame
        events = [
            listed
            for listed in (_lists_of_structs(frame) if lists is None else lists)
            if listed.column not in self.named and self._names_an_item(listed.objects.column_names)
        ]
        if len(events) > 1:
            raise RecpodError(
                f"{frame.source} lists items under {' and '.join(e.column for e in events)}. "
                "Keep one as the events, and leave out each other with --ignore-col."
            )
        return _row_for_each(frame, events[0]) if events else frame

    def _names_an_item(self, names: list[str]) -> bool:
        return self.item_column in names or "item" in map(role_of, names)


def _lists_of_structs(frame: Frame) -> Iterator[ObjectList]:
    for name, kind in zip(frame.names, frame.table.schema.types, strict=True):
        if pa.types.is_struct(getattr(kind, "value_type", pa.null())):
            values = frame.column(name).values
            objects = pa.Table.from_struct_array(values.flatten()).flatten()
            yield ObjectList(name, pc.list_value_length(values).fill_null(0).to_numpy(), objects)


def _row_for_each(frame: Frame, listed: ObjectList) -> Frame:
    """An empty list leaves a row without an item. A name that both have stays the objects'."""
    rows = np.repeat(np.arange(len(frame.table)), np.maximum(listed.counts, 1))
    has_object = listed.counts[rows] > 0
    inner = listed.objects.take(pa.array(has_object.cumsum() - 1, mask=~has_object))
    outer = frame.take(pa.array(rows))
    shared = outer.table.drop_columns(listed.column)
    names = [f"row.{name}" if name in inner.column_names else name for name in shared.column_names]
    table = pa.table(shared.columns + inner.columns, unique_names(names + inner.column_names))
    return replace(outer, table=table)
