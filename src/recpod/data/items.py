"""A second file, about the items: their titles, and their attributes as one row of numbers each.

A file about the users is read in the same way.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.data.attributes.columns import Attribute, Values, holds_vectors
from recpod.data.attributes.featurizer import TITLE_NAMES, Featurizer
from recpod.data.attributes.text import NO_TEXT, TextEncoder, is_prose, joined_text, text_method
from recpod.data.fingerprint import fingerprint
from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io import rejects, sources
from recpod.io.cells.ids import check_not_rounded, respell, to_ids
from recpod.io.cells.plain_text import to_plain_text
from recpod.io.cells.values import matches, to_text
from recpod.io.evidence.counts import Counts
from recpod.io.evidence.features import feature_kind
from recpod.io.filters import filtered
from recpod.io.frame import Frame
from recpod.io.roles import Roles, check_lacking, find_column, flagged
from recpod.io.settings import ItemsConfig
from recpod.keys.ids import check_no_collision, keys_of
from recpod.keys.index import KeyIndex

log = logging.getLogger(__name__)

_PREVIEW_ROWS = 5


@dataclass(frozen=True)
class ItemFile:
    ids: pa.Array
    index: KeyIndex
    titles: pa.Array | None
    featurizer: Featurizer | None
    """None if no column is of use as an attribute."""
    numbers: np.ndarray | None
    """float16, with a last row of zeros for an item that the file lacks."""
    columns: dict[str, Any]
    """The columns of the `id` and the `title`, and those that are `ignored`."""
    preview: list[dict[str, Any]]
    """The first rows as they were understood."""
    cells: pa.Table
    """What rules can ask about: the other columns as plain text, a row for each id."""
    fingerprint: str | None
    """None for the titles of a log, which change nothing that is learned."""
    role: str = "item"

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each column that is used as an attribute."""
        return self.featurizer.kinds if self.featurizer else {}

    def titles_of(self, keys: np.ndarray) -> pa.Array | None:
        if self.titles is None:
            return None
        rows = self.index.find(keys)
        return self.titles.take(pa.array(rows, mask=rows < 0))


def read_items(
    data: Any,
    config: ItemsConfig,
    id_column: str,
    spelling: str | None = None,
    earlier: Featurizer | None = None,
) -> ItemFile:
    """`id_column` is the data's column with the same ids, and `spelling` is that column's.

    `earlier` is that of the run which a warm start goes on from.
    """
    role = config.role
    try:
        frame = sources.read(data, config, [id_column], "items")
        check_lacking(frame.lacking, Roles())
        frame, dropped = filtered(frame, Roles(), config)
        read = partial(_read, config=config, id_name=id_column, spelling=spelling, earlier=earlier)
        _, items = rejects.read_or_skip(frame, read, config.skip_bad, sum(dropped.values()))
    except RecpodError as error:
        raise RecpodError(
            f"{error} For --{role}s, each such setting and flag starts with {role}s., as in "
            f"--set {role}s.{role}_col=id or --set {role}s.encoding=cp1252."
        ) from None
    return items


def _read(
    frame: Frame,
    config: ItemsConfig,
    id_name: str,
    spelling: str | None,
    earlier: Featurizer | None,
) -> ItemFile:
    flags, role = flagged(frame, config), config.role
    id_columns = [name for name, flag in flags.items() if flag == role]
    id_columns = id_columns or _id_columns(frame, id_name, role)
    if len(id_columns) != 1:
        raise RecpodError(f"Cannot tell which column of {frame.source} is the {role}'s id.")
    [id_column] = id_columns
    others = [name for name in frame.names if name != id_column]
    title = find_title_column(frame, [name for name in others if name not in flags], config)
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
    shown = {id_column: ids[:_PREVIEW_ROWS].to_pylist()}
    prose = _text_columns(frame, title, [n for n in attributes if n not in flags], config, earlier)
    fitted, parsed = _fit(frame, sorted(set(attributes) - set(prose)), flags, config, earlier)
    texts = joined_text([frame.column(name) for name in prose]) if prose else None
    text, vectors = None, None
    if texts is not None:
        earlier_text = earlier.text if earlier else None
        text, vectors = TextEncoder.fit(prose, texts, text_method(config.text), earlier_text)
    featurizer = Featurizer(fitted, text, title) if fitted or text else None
    numbers = None
    if featurizer:
        numbers = np.pad(featurizer.rows(len(ids), parsed, vectors), [(0, 1), (0, 0)])
    for name in filter(None, [title, *(prose if text else ())]):
        shown[name] = to_text(frame.column(name))[:_PREVIEW_ROWS].to_pylist()
    shown |= {a.name: a.shown(v, _PREVIEW_ROWS) for a, v in zip(fitted, parsed, strict=True)}
    columns = {"id": id_column, "title": title, "ignored": [n for n in others if n not in shown]}
    preview = [dict(zip(shown, row, strict=True)) for row in zip(*shown.values(), strict=True)]
    unkept = [title, *(attribute.name for attribute in fitted if attribute.kind == "vector")]
    kept = [n for n in others if n not in unkept and flags.get(n) != "ignore"]
    cells = pa.table({name: to_plain_text(frame.column(name), config) for name in kept})
    digest = fingerprint(keys, numbers)
    if text and numbers is not None and vectors is not None:
        # A sentence model's last digits differ between processors, so its input stands for them.
        method = pa.array([text.source.sha256 if text.source else text.method])
        digest = fingerprint(keys, numbers[:, : -vectors.shape[1]], texts, method)
    index = KeyIndex(keys)
    return ItemFile(ids, index, titles, featurizer, numbers, columns, preview, cells, digest, role)


def _text_columns(
    frame: Frame,
    title: str | None,
    free: list[str],
    config: ItemsConfig,
    earlier: Featurizer | None,
) -> list[str]:
    """The title and the descriptions. In a warm start, a column stays what it was."""
    if config.text == NO_TEXT or not config.attributes:
        return []
    kinds = earlier.kinds if earlier else {}
    prose = [n for n in free if (kinds[n] == "text" if n in kinds else is_prose(frame.column(n)))]
    if config.text_cols:
        prose = [find_column(frame, name, "items.text_cols") for name in config.text_cols]
    return list(dict.fromkeys([title, *prose] if title else prose))


def _fit(
    frame: Frame,
    attributes: list[str],
    flags: dict[str, str],
    config: ItemsConfig,
    earlier: Featurizer | None,
) -> tuple[list[Attribute], list[Values]]:
    """Those of the columns that are of use, and their values."""
    before = {attribute.name: attribute for attribute in earlier.attributes} if earlier else {}
    fitted, parsed = [], []
    for column in map(frame.column, attributes):
        kind = flags.get(column.name)
        if kind is None:
            kind = "vector" if holds_vectors(column) else feature_kind(column, config, frame.named)
        if kind == "ignore":
            continue
        unfitted = Attribute.of(column, kind, config)
        values = unfitted.parse(column)
        if attribute := unfitted.fitted(values, before.get(column.name)):
            fitted.append(attribute)
            parsed.append(values)
    return fitted, parsed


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


def find_title_column(frame: Frame, free: list[str], config: ItemsConfig) -> str | None:
    if config.title_col is not None:
        return find_column(frame, config.title_col, "items.title_col")
    if not frame.named:
        has_spaces = free and matches(to_text(frame.column(free[0])), " ").any()
        return free[0] if has_spaces else None
    named = (name for title in TITLE_NAMES for name in free if names.plain(name) == title)
    worded = (name for name in free if names.words(name)[-1:] == ["title"])  # as `movie_title`
    return next(chain(named, worded), None)
