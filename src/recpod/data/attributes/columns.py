"""One column of attributes: what is learned from a file, and how that turns cells into numbers."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.attributes.hashing import add_hashed
from recpod.errors import RecpodError, quote
from recpod.io import column_names as names
from recpod.io.cells.bags import list_spelling, separator_of, split_cell, to_bags
from recpod.io.cells.ids import respell, to_ids
from recpod.io.cells.values import (
    decimal_mark,
    looks_numeric,
    mask,
    matches,
    number_text,
    rewritten,
    to_numbers,
    to_text,
)
from recpod.io.frame import Column
from recpod.io.settings import ItemsConfig
from recpod.keys.ids import keys_of

_BUCKETS = 8
_VECTOR = r"^\[[-+0-9.eE,\s]+\]$"
_POINT_THAT_GROUPS_NOTHING = r"^([-+]?\d+)\.(\d\d?|\d{4,})$|^([-+]?0)\.(\d+)$"


class Values(NamedTuple):
    """A column's cells, parsed."""

    counts: np.ndarray
    """How many values each cell has."""
    values: Any
    """Those of all cells end to end: ids, numbers or vectors."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    spelling: str | None
    """The decimal mark of numbers, or what separates the values of a cell."""
    arrays: dict[str, np.ndarray]
    """A `mean`, and for numbers a `scale` and the `edges` of buckets. `shared` has the keys of the
    values that several items have: what one item alone has says nothing about another."""

    @staticmethod
    def of(column: Column, kind: str, config: ItemsConfig) -> "Attribute":
        """Not yet fitted."""
        spelling, separator = None, config.multi_hot_separator
        if kind == "numeric" and column.is_text:
            spelling = config.decimal or decimal_mark(number_text(column))
        elif kind == "multi_hot":
            listed = list_spelling(column, separator, is_bag=True) if column.is_text else None
            spelling = separator_of(listed, separator)
        return Attribute(column.name, kind, spelling, {})

    @property
    def width(self) -> int:
        """How many numbers it has besides the hashed slots, which all columns share."""
        return self.arrays["mean"].size if "mean" in self.arrays else 0

    def parse(self, column: Column) -> Values:
        if self.kind == "vector":
            return _vectors(column, self.width)
        if self.kind == "numeric":
            numbers = to_numbers(column, self.spelling)
            return Values((~np.isnan(numbers)).astype(np.int64), numbers[~np.isnan(numbers)])
        if self.kind == "multi_hot":
            ids, counts = to_bags(column, self.spelling or "|")
            return Values(counts, ids)
        ids = respell(to_ids(column), "whole")
        return Values(mask(ids.is_valid()).astype(np.int64), ids.drop_null())

    def parse_sent(self, column: Column) -> Values:
        """A new item's cells are spelled as the file's, or with decimal points and `|`."""
        if column.is_text and self.kind == "multi_hot":
            separator = self.spelling or "|"
            lists = [
                [value for part in cell.split("|") for value in split_cell(part, separator)]
                for cell in column.values.fill_null("").to_pylist()
            ]
            column = replace(column, values=pa.array(lists, pa.large_list(pa.large_string())))
        elif self.kind == "numeric" and self.spelling is None:
            return replace(self, spelling="point").parse(column)
        elif column.is_text and self.kind == "numeric" and self.spelling == "comma":
            commas = rewritten(to_text(column), (_POINT_THAT_GROUPS_NOTHING, r"\1\3,\2\4"))
            column = replace(column, values=commas, written=column.values)
        return self.parse(column)

    def fitted(self, parsed: Values, earlier: "Attribute | None") -> "Attribute | None":
        """None for a column of no use. An `earlier` run's statistics stay, as its map does."""
        if not len(parsed.values):
            return None
        arrays = {}
        if self.kind == "vector":
            arrays = {"mean": parsed.values.mean(0)}
        elif self.kind == "numeric":
            logs = _logs(parsed.values)
            cells = np.full(len(parsed.counts), np.nan, logs.dtype)
            cells[parsed.counts > 0] = logs
            mean, scale = np.array([[np.nanmean(cells)], [np.nanstd(cells) or 1]], logs.dtype)
            edges = np.quantile(logs, np.arange(1, _BUCKETS) / _BUCKETS)
            arrays = {"mean": mean, "scale": scale, "edges": edges}
        attribute = replace(self, arrays=arrays)
        if earlier and (earlier.kind, earlier.width) == (self.kind, attribute.width):
            attribute = replace(self, arrays=earlier.arrays)
        if self.kind == "vector":
            return attribute
        keys, uses = np.unique(attribute._keys(parsed), return_counts=True)
        attribute = replace(self, arrays=attribute.arrays | {"shared": keys[uses > 1]})
        return attribute if attribute.width or (uses > 1).any() else None

    def encode(self, parsed: Values, slots: np.ndarray) -> np.ndarray:
        """Its `width` numbers for each item. Its categories and buckets are added to `slots`."""
        counts, values = parsed
        block = np.zeros((len(counts), self.width), np.float32)
        if self.kind == "vector":
            block[counts > 0] = unit_rows(values - self.arrays["mean"])
            return block
        if self.kind == "numeric":
            standard = (_logs(values) - self.arrays["mean"]) / self.arrays["scale"]
            block[counts > 0, 0] = standard.clip(-4, 4) / 2
        keys = self._keys(parsed)
        is_shared = np.isin(keys, self.arrays["shared"])
        owners = np.repeat(np.arange(len(counts)), counts)[is_shared]
        salted = keys[is_shared] ^ keys_of(pa.array([self.name]))[0]
        add_hashed(slots, owners, salted, 1 / np.sqrt(counts[owners]))
        return block

    def shown(self, parsed: Values, rows: int) -> list[Any]:
        """The first cells, as they were understood."""
        counts = parsed.counts[:rows]
        values = parsed.values[: counts.sum()]
        if self.kind == "vector":
            return [f"{self.width} numbers" if count else None for count in counts]
        each = iter(shown_numbers(values) if self.kind == "numeric" else values.to_pylist())
        if self.kind == "multi_hot":
            return [[next(each) for _ in range(count)] for count in counts]
        return [next(each) if count else None for count in counts]

    def _keys(self, parsed: Values) -> np.ndarray:
        if self.kind == "numeric":
            return self.arrays["edges"].searchsorted(_logs(parsed.values))
        return keys_of(parsed.values)


def shown_numbers(numbers: np.ndarray) -> list[float | None]:
    """Float32s with the digits that they were written with, and None for a missing one."""
    return [None if np.isnan(number) else float(str(number)) for number in numbers]


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def holds_vectors(column: Column) -> bool:
    """Lists of fractions, or such lists as text."""
    is_declared = names.declared_type(column.name) == "float_seq"
    if column.is_text:
        if not (is_declared or matches(to_text(column).drop_null(), _VECTOR).all()):
            return False
    elif not column.is_list:
        return False
    flat = Column(column.name, _lists(column).flatten()[:10_000], lambda _: column.locate(0))
    if flat.is_list or not len(flat.values):
        return False
    sample = to_text(flat)
    return bool(looks_numeric(sample).all() and matches(sample, r"\.").any())


def _logs(numbers: np.ndarray) -> np.ndarray:
    return np.sign(numbers) * np.log1p(np.abs(numbers))


def _lists(column: Column) -> pa.Array:
    if column.is_list:
        return column.values
    return pc.split_pattern_regex(pc.utf8_trim(to_text(column), "[], \n"), r"[,|\s]+")


def _vectors(column: Column, width: int) -> Values:
    """Without a `width`, the commonest length is taken."""
    lists = _lists(column)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = width or int(np.bincount(lengths[lengths > 0]).argmax())
    column.require(np.isin(lengths, (0, width)), f"is not a vector of {width}, as the others are.")
    try:
        numbers = lists.flatten().cast(pa.float32()).to_numpy(False).reshape(-1, width)
    except pa.ArrowException as error:
        raise RecpodError(f"Column {column.name!r} holds vectors, but {quote(error)}.") from None
    finite = np.ones(len(lengths), bool)
    finite[lengths > 0] = np.isfinite(numbers).all(1)
    column.require(finite, "has a number that is missing or not finite.")
    return Values((lengths > 0).astype(np.int64), numbers)
