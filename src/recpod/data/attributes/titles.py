"""The items' titles, where an event log has a column of them. They are no attributes."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.data.items import ItemFile, find_title_column
from recpod.io.cells.id_normalization import Spellings
from recpod.io.cells.ids import respell, to_ids
from recpod.io.cells.values import to_text
from recpod.io.evidence.counts import ENOUGH
from recpod.io.frame import Frame
from recpod.io.roles import Roles, flagged
from recpod.io.settings import DataConfig, ItemsConfig
from recpod.keys.ids import keys_of
from recpod.keys.index import KeyIndex

FILE = "titles.parquet"
_TEXT = pa.large_string()


def titles_in_log(
    frame: Frame, roles: Roles, config: DataConfig, spellings: Spellings
) -> ItemFile | None:
    title = title_column(frame, roles, config)
    if title is None:
        return None
    return commonest_titles(count_titles(frame, roles, title, spellings), roles)


def title_column(frame: Frame, roles: Roles, config: DataConfig) -> str | None:
    free = [name for name in roles.unused(frame.names) if name not in flagged(frame, config)]
    title = find_title_column(frame, free, ItemsConfig()) if frame.named and roles.item else None
    return title if title and frame.column(title).is_text else None


def column_to_count(
    sample: Frame, roles: Roles, config: DataConfig, spellings: Spellings
) -> str | None:
    """A column whose rows plainly disagree is left out, since its counts would be as long as it."""
    title = title_column(sample, roles, config)
    if title is None:
        return None
    counts = count_titles(sample, roles, title, spellings)
    items = len(counts["id"].unique())
    repeats = counts["rows"].to_numpy().sum() - items
    return None if repeats >= ENOUGH and len(counts) - items > repeats / 2 else title


def count_titles(frame: Frame, roles: Roles, title: str, spellings: Spellings) -> pa.Table:
    """Each pair of an id and a title, with its number of rows. The second column has its name."""
    ids = respell(to_ids(frame.column(str(roles.item))), spellings.get(str(roles.item)))
    cells = [ids.cast(_TEXT), to_text(frame.column(title)).cast(_TEXT), np.ones(len(ids), np.int64)]
    return summed([pa.table(cells, ["id", f"title:{title}", "rows"]).drop_null()])


def summed(counts: Iterable[pa.Table]) -> pa.Table:
    """Several results of `count_titles` as one."""
    pairs = pa.concat_tables(counts)
    sums = pairs.group_by(pairs.column_names[:2]).aggregate([("rows", "sum")])
    return sums.rename_columns(pairs.column_names)


def write_counts(counts: Iterable[pa.Table], file: pa.NativeFile) -> None:
    """Their sum, in the same bytes however it was divided. Few of them are in memory at once."""
    waiting, rows = list[pa.Table](), 0
    for part in counts:
        waiting.append(part)
        if (rows := rows + len(part)) > 2 * len(waiting[0]):
            waiting = [summed(waiting)]
            rows = len(waiting[0])
    total = summed(waiting)
    total = total.sort_by([(name, "ascending") for name in total.column_names[:2]])
    pyarrow.parquet.write_table(total.combine_chunks(), file)


def commonest_titles(counts: pa.Table, roles: Roles) -> ItemFile | None:
    """None if an item's rows seldom agree, as with a customer's name or a review's title."""
    title = counts.column_names[1]
    pairs = counts.sort_by([("rows", "descending"), (title, "ascending")])
    ids, titles, rows = (column.combine_chunks() for column in pairs.columns)
    keys, firsts = np.unique(keys_of(ids), return_index=True)
    repeats = rows.to_numpy().sum() - len(keys)
    agreeing = rows.to_numpy()[firsts].sum() - len(keys)
    if repeats < ENOUGH or agreeing < 0.9 * repeats:
        return None
    columns = {"id": roles.item, "title": title.removeprefix("title:"), "ignored": []}
    ids, titles = ids.take(firsts), titles.take(firsts)
    return ItemFile(ids, KeyIndex(keys), titles, None, None, columns, [], pa.table({}), None)
