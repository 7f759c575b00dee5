"""What a sample shows about its columns: how often values repeat, and what they depend on."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError
from recpod.io.cells.ids import NO_ID
from recpod.io.cells.values import mask, to_text
from recpod.io.frame import Column, Frame

ENOUGH = 20
"""Fewer rows than this show nothing, and leave a choice to names and positions."""


class Counts:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._encoded = functools.cache(lambda name: _encode(frame.column(name)))

    def values(self, name: str) -> pa.Array:
        """The distinct ones, as text."""
        return self._encoded(name).dictionary

    def codes(self, name: str) -> np.ndarray:
        """Each row's place in `values`, or -1 for a missing value."""
        return self._encoded(name).indices.fill_null(-1).to_numpy().astype(np.int64)

    def distinct(self, name: str) -> int:
        return len(self.values(name))

    def filled(self, name: str) -> int:
        return len(self.frame.table) - self._encoded(name).null_count

    def share(self, name: str, is_marked: np.ndarray) -> float:
        """Of the cells with a value, the share whose entry in `values` is marked."""
        codes = self.codes(name)
        return float(is_marked[codes[codes >= 0]].sum() / max(self.filled(name), 1))

    def never_repeats(self, name: str) -> bool:
        return self.distinct(name) == self.filled(name) >= ENOUGH

    def determines(self, owner: str, name: str, tolerance: float = 0.01) -> bool | None:
        """Whether each id of `owner` has one value of `name`. None if too few ids repeat."""
        return _determines(self.codes(owner), self.codes(name), tolerance)

    def is_constant_for(self, owner: str | None, name: str, other: str | None) -> bool:
        """Whether `name` describes each id of `owner`, whichever id of `other` it is met with."""
        if owner is None or self.distinct(name) < 2:
            return False
        owners, values = self.codes(owner), self.codes(name)
        if other is not None:
            triples = (owners + 1) << 42 | (self.codes(other) + 1) << 21 | (values + 1)
            _, firsts = np.unique(triples, return_index=True)
            owners, values = owners[firsts], values[firsts]
        # A flag that is seldom set is constant for most ids, so those that have it decide.
        commonest = np.bincount(values[values >= 0]).argmax()
        telling = np.isin(owners, owners[(values >= 0) & (values != commonest)])
        return bool(_determines(owners[telling], values[telling], 0.01))

    def describes(self, name: str, user: str | None, item: str | None) -> bool:
        """Whether it is an attribute of the user or of the item, and so none of an event."""
        return self.is_constant_for(item, name, user) or self.is_constant_for(user, name, item)


def _determines(owners: np.ndarray, values: np.ndarray, tolerance: float) -> bool | None:
    both = (owners >= 0) & (values >= 0)
    owners, values = owners[both], values[both]
    ids = len(np.unique(owners))
    repeats = len(owners) - ids
    if repeats < ENOUGH:
        return None
    changes = len(np.unique(owners << 32 | values)) - ids
    return changes <= tolerance * min(repeats, ids)


def _encode(column: Column) -> pa.DictionaryArray:
    """A column that has no text, such as one of lists, counts as empty."""
    try:
        text = to_text(column).cast(pa.large_string())
    except RecpodError:
        text = pa.nulls(len(column.values), pa.large_string())
    return pc.if_else(mask(pc.is_in(text, pa.array(NO_ID))), None, text).dictionary_encode()
