"""A second file, about the items: their titles, and their attributes as one row of numbers each.

A file about the users is read in the same way.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.data.fingerprint import fingerprint
from recpod.errors import RecpodError, quote
from recpod.io import column_names as names
from recpod.io import rejects, sources
from recpod.io.cells.bags import list_spelling, separator_of, to_bags
from recpod.io.cells.ids import check_not_rounded, respell, to_ids
from recpod.io.cells.values import looks_numeric, mask, matches, to_numbers, to_text
from recpod.io.evidence.counts import Counts
from recpod.io.evidence.features import feature_kind
from recpod.io.filters import filtered
from recpod.io.frame import Column, Frame
from recpod.io.roles import Roles, check_lacking, find_column, flagged
from recpod.io.settings import ItemsConfig
from recpod.keys.ids import check_no_collision, keys_of, mix
from recpod.keys.index import KeyIndex

log = logging.getLogger(__name__)

_SLOTS, _SLOTS_A_VALUE, _BUCKETS = 256, 4, 8
"""Categories are hashed into slots, so a new one needs no new weights. So are numbers' buckets."""
_TITLES = ("title", "name", "productname", "itemname", "description")
_VECTOR = r"^\[[-+0-9.eE,\s]+\]$"
_PREVIEW_ROWS = 5


@dataclass(frozen=True)
class ItemFile:
    ids: pa.Array
    index: KeyIndex
    titles: pa.Array | None
    kinds: dict[str, str]
    """The kind of each column that is used as an attribute."""
    numbers: np.ndarray | None
    """float16, with a last row of zeros for an item that the file lacks."""
    columns: dict[str, Any]
    """The columns of the `id` and the `title`, and those that are `ignored`."""
    preview: list[dict[str, Any]]
    """The first rows as they were understood."""
    cells: pa.Table
    """What rules can ask about: the other columns as they were read, a row for each id."""

    def titles_of(self, keys: np.ndarray) -> pa.Array | None:
        if self.titles is None:
            return None
        rows = self.index.find(keys)
        return self.titles.take(pa.array(rows, mask=rows < 0))

    def fingerprint(self) -> str:
        return fingerprint(self.index.keys, self.numbers)


def read_items(
    data: Any, config: ItemsConfig, id_column: str, spelling: str | None = None
) -> ItemFile:
    """`id_column` is the data's column with the same ids, and `spelling` is that column's."""
    role = config.role
    try:
        frame = sources.read(data, config, [id_column], "items")
        check_lacking(frame.lacking, Roles())
        frame, dropped = filtered(frame, Roles(), config)
        read = partial(_read, config=config, id_name=id_column, spelling=spelling)
        _, items = rejects.read_or_skip(frame, read, config.skip_bad, sum(dropped.values()))
    except RecpodError as error:
        raise RecpodError(
            f"{error} For --{role}s, each such setting and flag starts with {role}s., as in "
            f"--set {role}s.{role}_col=id or --set {role}s.encoding=cp1252."
        ) from None
    return items


def _read(frame: Frame, config: ItemsConfig, id_name: str, spelling: str | None) -> ItemFile:
    flags, role = flagged(frame, config), config.role
    id_columns = [name for name, flag in flags.items() if flag == role]
    id_columns = id_columns or _id_columns(frame, id_name, role)
    if len(id_columns) != 1:
        raise RecpodError(f"Cannot tell which column of {frame.source} is the {role}'s id.")
    [id_column] = id_columns
    others = [name for name in frame.names if name != id_column]
    title = _title_column(frame, [name for name in others if name not in flags], config)
    attributes = [name for name in others if name != title and flags.get(name) != "ignore"]
    attributes = attributes if config.attributes else []
    if spelling in ("whole", "id"):
        check_not_rounded(frame.column(id_column))
    _check_one_value_each(frame, id_column, attributes, role)
    frame = _first_row_of_each_id(frame, respell(to_ids(frame.column(id_column)), spelling))
    ids = respell(to_ids(frame.column(id_column)), spelling)
    keys = keys_of(ids)
    check_no_collision(ids, keys, id_column)
    titles = None if title is None else to_text(frame.column(title))
    slots = np.zeros((len(ids), _SLOTS), np.float32)
    blocks = [slots]
    kinds, shown = {}, {id_column: ids[:_PREVIEW_ROWS].to_pylist()}
    if title and titles:
        shown[title] = titles[:_PREVIEW_ROWS].to_pylist()
    for name in sorted(attributes):
        attribute = _attribute(frame.column(name), flags.get(name), config, frame.named, slots)
        if attribute:
            kinds[name], shown[name] = attribute.kind, attribute.first_values
        if attribute and attribute.numbers is not None:
            blocks.append(attribute.numbers)
    numbers = np.pad(np.hstack(blocks, dtype=np.float16), [(0, 1), (0, 0)]) if kinds else None
    columns = {"id": id_column, "title": title, "ignored": [n for n in others if n not in shown]}
    preview = [dict(zip(shown, row, strict=True)) for row in zip(*shown.values(), strict=True)]
    kept = [n for n in others if n != title and flags.get(n) != "ignore"]
    cells = pa.table({n: frame.column(n).values for n in kept if kinds.get(n) != "vector"})
    return ItemFile(ids, KeyIndex(keys), titles, kinds, numbers, columns, preview, cells)


def _check_one_value_each(frame: Frame, id_column: str, attributes: list[str], role: str) -> None:
    """Where most ids have several rows that disagree, the first of them stands for nothing."""
    counts = Counts(frame)
    if counts.filled(id_column) < 1.2 * counts.distinct(id_column):
        return
    varying = [n for n in attributes if counts.determines(id_column, n, tolerance=0.2) is False]
    if varying:
        raise RecpodError(
            f"In {frame.source}, each {id_column!r} has several rows, which differ in "
            f"{', '.join(varying)}. Give one row for each {role}, with | between several values, "
            f"or leave those columns out with --set {role}s.ignore_cols=."
        )


def _first_row_of_each_id(frame: Frame, ids: pa.Array) -> Frame:
    codes = ids.dictionary_encode().indices.fill_null(-1).to_numpy()
    distinct, firsts = np.unique(codes, return_index=True)
    rows = firsts[distinct >= 0]
    left_out = len(frame.rejects) + len(codes) - len(rows)
    if left_out:
        log.info(
            f"{frame.source}: {left_out:,} rows are left out, for having no id, the id of an "
            "earlier row, or a value that was to be skipped."
        )
    return frame.take(pa.array(rows))


def _id_columns(frame: Frame, id_name: str, role: str) -> list[str]:
    if not frame.named:
        return frame.names[:1]
    for wanted in (names.plain(id_name), "id"):
        if matching := [name for name in frame.names if names.plain(name) == wanted]:
            return matching
    return names.candidates(role, frame.names)


def _title_column(frame: Frame, free: list[str], config: ItemsConfig) -> str | None:
    if config.title_col is not None:
        return find_column(frame, config.title_col, "items.title_col")
    if not frame.named:
        has_spaces = free and matches(to_text(frame.column(free[0])), " ").any()
        return free[0] if has_spaces else None
    named = (name for title in _TITLES for name in free if names.plain(name) == title)
    worded = (name for name in free if names.words(name)[-1:] == ["title"])  # as `movie_title`
    return next(chain(named, worded), None)


class _Attribute(NamedTuple):
    kind: str
    numbers: np.ndarray | None
    """What it adds to each item's row, besides its categories."""
    first_values: list[Any]


def _attribute(
    column: Column, kind: str | None, config: ItemsConfig, named: bool, slots: np.ndarray
) -> _Attribute | None:
    """None for a column of no use. Its categories are added to `slots`."""
    vectors = _vectors(column) if kind is None else None
    if vectors is not None:
        sizes = [
            f"{vectors.shape[1]} numbers" if v.any() else None for v in vectors[:_PREVIEW_ROWS]
        ]
        return _Attribute("vector", vectors, sizes)
    kind = kind or feature_kind(column, config, named)
    block = None
    if kind == "ignore":
        return None
    if kind == "numeric":
        values = to_numbers(column, config.decimal)
        first_values: list[Any] = shown_numbers(values[:_PREVIEW_ROWS])
        logs = np.sign(values) * np.log1p(np.abs(values))
        present = ~np.isnan(values)
        if not present.any():
            return None
        block = np.nan_to_num((logs - np.nanmean(logs)) / (np.nanstd(logs) or 1))
        block = block.clip(-4, 4)[:, None] / 2
        edges = np.quantile(logs[present], np.arange(1, _BUCKETS) / _BUCKETS)
        keys, counts = edges.searchsorted(logs[present]), present.astype(np.int64)
    elif kind == "multi_hot":
        default = config.multi_hot_separator
        spelling = list_spelling(column, default, is_bag=True) if column.is_text else None
        ids, counts = to_bags(column, separator_of(spelling, default))
        keys, bounds = keys_of(ids), np.append(0, counts[:_PREVIEW_ROWS].cumsum())
        first_values = pa.LargeListArray.from_arrays(bounds, ids).to_pylist()
    else:
        ids = respell(to_ids(column), "whole")
        first_values = ids[:_PREVIEW_ROWS].to_pylist()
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
    return _Attribute(kind, block, first_values) if shared.any() or block is not None else None


def shown_numbers(numbers: np.ndarray) -> list[float | None]:
    """Float32s with the digits that they were written with, and None for a missing one."""
    return [None if np.isnan(number) else float(str(number)) for number in numbers]


def _vectors(column: Column) -> np.ndarray | None:
    """Lists of fractions, or such lists as text. They are centred, and given length 1."""
    lists = column.values
    is_declared = names.declared_type(column.name) == "float_seq"
    if column.is_text and (is_declared or matches(to_text(column).drop_null(), _VECTOR).all()):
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
