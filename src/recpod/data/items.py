"""A second file, about the items: their titles, and their attributes as one row of numbers each."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.fingerprint import fingerprint
from recpod.errors import RecpodError, quote
from recpod.io import column_names as names
from recpod.io import rejects, sources
from recpod.io.cells.id_normalization import respell
from recpod.io.cells.ids import to_bags, to_ids
from recpod.io.cells.values import looks_numeric, mask, matches, to_numbers, to_text
from recpod.io.filters import filtered
from recpod.io.frame import Column, Frame
from recpod.io.roles import Roles, check_lacking, feature_kind, find_column, flagged
from recpod.io.settings import ItemsConfig
from recpod.keys.ids import check_no_collision, keys_of, mix
from recpod.keys.index import KeyIndex

log = logging.getLogger(__name__)

_SLOTS, _SLOTS_A_VALUE, _BUCKETS = 256, 4, 8
"""Categories are hashed into slots, so a new one needs no new weights. So are numbers' buckets."""
_TITLES = ("title", "name", "productname", "itemname", "description")


@dataclass(frozen=True)
class ItemFile:
    ids: pa.Array
    index: KeyIndex
    titles: pa.Array | None
    kinds: dict[str, str]
    """The kind of each column that is used as an attribute."""
    numbers: np.ndarray | None
    """float16, with a last row of zeros for an item that the file lacks."""

    def titles_of(self, keys: np.ndarray) -> pa.Array | None:
        if self.titles is None:
            return None
        rows = self.index.find(keys)
        return self.titles.take(pa.array(rows, mask=rows < 0))

    def fingerprint(self) -> str:
        return fingerprint(self.index.keys, self.numbers)


def read_items(
    data: Any, config: ItemsConfig, item_column: str, spelling: str | None = None
) -> ItemFile:
    """`item_column` is the data's column of items, and `spelling` is how its ids are spelt."""
    try:
        frame = sources.read(data, config, [item_column], "items")
        check_lacking(frame.lacking, Roles())
        frame, dropped = filtered(frame, Roles(), config)
        read = partial(_read, config=config, item_column=item_column, spelling=spelling)
        _, items = rejects.read_or_skip(frame, read, config.skip_bad, sum(dropped.values()))
    except RecpodError as error:
        raise RecpodError(
            f"{error} For --items, each such setting and flag starts with items., as in "
            "--set items.item_col=sku."
        ) from None
    return items


def _read(frame: Frame, config: ItemsConfig, item_column: str, spelling: str | None) -> ItemFile:
    flags = flagged(frame, config)
    id_columns = [name for name, role in flags.items() if role == "item"]
    id_columns = id_columns or _id_columns(frame, item_column)
    if len(id_columns) != 1:
        raise RecpodError(f"Cannot tell which column of {frame.source} is the item's id.")
    [id_column] = id_columns
    others = [name for name in frame.names if name != id_column]
    title = _title_column(frame, [name for name in others if name not in flags], config)
    frame = _first_row_of_each_id(frame, respell(to_ids(frame.column(id_column)), spelling))
    ids = respell(to_ids(frame.column(id_column)), spelling)
    keys = keys_of(ids)
    check_no_collision(ids, keys, id_column)
    titles = None if title is None else to_text(frame.column(title))
    attributes = [name for name in others if name != title and flags.get(name) != "ignore"]
    slots = np.zeros((len(ids), _SLOTS), np.float32)
    blocks = [slots]
    kinds = {}
    for name in sorted(attributes) if config.attributes else ():
        kind, block = _attribute(frame.column(name), flags.get(name), config, frame.named, slots)
        if kind:
            kinds[name] = kind
        if block is not None:
            blocks.append(block)
    numbers = np.pad(np.hstack(blocks, dtype=np.float16), [(0, 1), (0, 0)]) if kinds else None
    return ItemFile(ids, KeyIndex(keys), titles, kinds, numbers)


def _first_row_of_each_id(frame: Frame, ids: pa.Array) -> Frame:
    codes = ids.dictionary_encode().indices.fill_null(-1).to_numpy()
    distinct, firsts = np.unique(codes, return_index=True)
    rows = firsts[distinct >= 0]
    left_out = len(frame.rejects) + len(codes) - len(rows)
    if left_out:
        log.warning(
            f"{frame.source}: {left_out:,} rows are left out, for having no id, the id of an "
            "earlier row, or a value that was to be skipped."
        )
    return frame.take(pa.array(rows))


def _id_columns(frame: Frame, item_column: str) -> list[str]:
    if not frame.named:
        return frame.names[:1]
    for wanted in (names.plain(item_column), "id"):
        if matching := [name for name in frame.names if names.plain(name) == wanted]:
            return matching
    return names.candidates("item", frame.names)


def _title_column(frame: Frame, free: list[str], config: ItemsConfig) -> str | None:
    if config.title_col is not None:
        return find_column(frame, config.title_col, "items.title_col")
    if not frame.named:
        has_spaces = free and matches(to_text(frame.column(free[0])), " ").any()
        return free[0] if has_spaces else None
    return next((name for title in _TITLES for name in free if names.plain(name) == title), None)


def _attribute(
    column: Column, kind: str | None, config: ItemsConfig, named: bool, slots: np.ndarray
) -> tuple[str | None, np.ndarray | None]:
    """The column's kind, or None if it is of no use, and any numbers that it adds to each item.

    Its categories are added to `slots`.
    """
    vectors = _vectors(column) if kind is None else None
    if vectors is not None:
        return "vector", vectors
    kind = kind or feature_kind(column, config, named)
    block = None
    if kind == "ignore":
        return None, None
    if kind == "numeric":
        values = to_numbers(column, config.decimal)
        logs = np.sign(values) * np.log1p(np.abs(values))
        present = ~np.isnan(values)
        if not present.any():
            return None, None
        block = np.nan_to_num((logs - np.nanmean(logs)) / (np.nanstd(logs) or 1))
        block = block.clip(-4, 4)[:, None] / 2
        edges = np.quantile(logs[present], np.arange(1, _BUCKETS) / _BUCKETS)
        keys, counts = edges.searchsorted(logs[present]), present.astype(np.int64)
    elif kind == "multi_hot":
        ids, counts = to_bags(column, config.multi_hot_separator)
        keys = keys_of(ids)
    else:
        ids = to_ids(column)
        keys, counts = keys_of(ids.drop_null()), mask(ids.is_valid()).astype(np.int64)
    owners = np.repeat(np.arange(len(counts)), counts)
    _, places, uses = np.unique(keys, return_inverse=True, return_counts=True)
    shared = uses[places] > 1  # what one item alone has says nothing about another
    owners = owners[shared]
    hashes = keys[shared] ^ keys_of(pa.array([column.name]))[0]
    for _ in range(_SLOTS_A_VALUE):
        hashes = mix(hashes + 1).view(np.int64)
        sizes = np.where(hashes < 0, -1, 1) / np.sqrt(_SLOTS_A_VALUE * counts[owners])
        np.add.at(slots, (owners, hashes % _SLOTS), sizes)
    return (kind if shared.any() or block is not None else None), block


def _vectors(column: Column) -> np.ndarray | None:
    """Lists of fractions, or such lists as text. They are centred, and given length 1."""
    lists = column.values
    if column.is_text and matches(to_text(column).drop_null(), r"^\[[-+0-9.eE,\s]+\]$").all():
        inside = pc.utf8_trim(to_text(column), "[], \n")
        lists = pc.split_pattern_regex(inside, r"[,\s]+")
    elif not column.is_list:
        return None
    flat = Column(column.name, lists.flatten(), lambda _: column.locate(0))
    if flat.is_list or not len(flat.values):
        return None
    sample = to_text(flat.take(pa.array(range(min(len(flat.values), 10_000)))))
    if not (looks_numeric(sample).all() and matches(sample, r"\.").any()):
        return None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = int(np.bincount(lengths[lengths > 0]).argmax())
    column.require(np.isin(lengths, (0, width)), f"is not a vector of {width}, as the others are.")
    try:
        numbers = flat.values.cast(pa.float32()).to_numpy(False).reshape(-1, width)
    except pa.ArrowInvalid as error:
        raise RecpodError(f"Column {column.name!r} holds vectors, but {quote(error)}.") from None
    finite = np.ones(len(lengths), bool)
    finite[lengths > 0] = np.isfinite(numbers).all(1)
    column.require(finite, "has a number that is missing or not finite.")
    centred = numbers - numbers.mean(0)
    vectors = np.zeros((len(lengths), width), np.float32)
    vectors[lengths > 0] = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12)
    return vectors
