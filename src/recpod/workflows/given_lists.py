"""`recpod evaluate --lists`: someone else's lists, scored on the test cases of a run's horizon."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.bundle.format import HISTORIES, METRICS, Bundle, find_bundle
from recpod.config import build, gather
from recpod.errors import RecpodError, quote
from recpod.evaluation import lists
from recpod.evaluation.findings import read_cases
from recpod.evaluation.metrics.ranks import MISS
from recpod.fs.folder import Folder
from recpod.io import column_names, rejects, sources
from recpod.io.cells.bags import SEPARATORS, split_cell, to_bags
from recpod.io.cells.ids import check_not_rounded, respell, to_ids
from recpod.io.cells.values import mask, to_numbers
from recpod.io.frame import SKIP_HINT, Column, Frame
from recpod.io.roles import find_column
from recpod.io.settings import DataConfig
from recpod.training.run_folder import read_json

_SETTINGS = (
    *("user_col", "item_col", "layout", "separator", "header", "quoted", "encoding", "decimal"),
    *("sheet", "multi_hot_separator", "skip_bad", "max_expansion"),
)
"""The `data.` settings that say how a file of lists is written."""
_ORDERS = {"rank": 1, "score": -1}
"""The columns that can order a list, each with the sign that puts the best first."""
_NAMES_OF_LISTS = ("recommendation", "recommendeditem", "recommended", "rec", "list")
_SAMPLED_CELLS, _SHOWN_IDS = 1000, 3


class RunIds(NamedTuple):
    """A run's users or its items."""

    column: str
    spelling: str | None
    ids: pa.Array


class Entries(NamedTuple):
    """An entry for each item of each list, with the better items of a list first."""

    users: pa.Array
    items: pa.Array
    ordered_by: str | None
    """The column, or None for the order of the file."""
    rows_left_out: int


def score_given_lists(run: Path, data: Any, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    bundle = Bundle(find_bundle(run))
    if not (run / lists.FILE).exists():
        raise RecpodError(
            f"{run} has no test cases over a horizon, which --lists is scored on. Give the folder "
            "of a run, not a bundle, that was trained on a log with times in which users come "
            "back. To make one: recpod train LOG --out RUN --horizon 14d"
        )
    metrics, cases = read_json(Folder(run), METRICS), read_cases(run, lists.FILE)
    users, items = _ids_of_run(run, bundle, cases)
    entries = _read_entries(data, _reading_config(settings), users, items)
    tested = _as_ids(cases["user"]).dictionary_encode()
    _check_some_match("user", entries.users, tested.dictionary, "its test users")
    _check_some_match("item", entries.items, items.ids, "its items")

    people = tested.indices.to_numpy()
    targets = lists.Targets(people, people, cases["repeat"].to_numpy())
    ranks, duplicates = _ranks_of_cases(entries, cases)
    listed_users, listed_items = entries.users.unique(), entries.items.unique()
    unknown_users = _count_absent(listed_users, users.ids)
    coverage = {
        "ordered_by": entries.ordered_by,
        "users_without_list": _count_absent(tested.dictionary, listed_users),
        "untested_users": _count_absent(listed_users, tested.dictionary) - unknown_users,
        "unknown_users": unknown_users,
        "unknown_items": _count_absent(listed_items, items.ids),
        "duplicates": duplicates,
        "rows_left_out": entries.rows_left_out,
    }
    return {
        "model": metrics["model"],
        "lead": lists.lead(targets, cases["rank"].to_numpy(), ranks),
        lists.GIVEN: lists.list_scores(targets, ranks, {}, {}) | coverage,
        lists.HORIZON: metrics[lists.HORIZON],
    }


def _ids_of_run(run: Path, bundle: Bundle, cases: pa.Table) -> tuple[RunIds, RunIds]:
    columns, spellings = bundle.manifest["columns"], bundle.manifest["spellings"]

    def run_ids(role: str, stored: pa.ChunkedArray) -> RunIds:
        ids = pa.concat_arrays([_as_ids(stored), _as_ids(cases[role])]).unique()
        return RunIds(columns[role], spellings.get(columns[role]), ids)

    users = read_cases(run, HISTORIES, ["user"])["user"]
    return run_ids("user", users), run_ids("item", bundle.items()["id"])


def _reading_config(settings: Mapping[str, Any] | None) -> DataConfig:
    """The run's own settings are not used, since they say how its log was written."""
    sections = gather(None, settings or {})
    config = build(DataConfig, sections["data"], "data")
    for section, values in sections.items():
        for name in values:
            if section != "data" or name not in _SETTINGS:
                raise RecpodError(
                    f"{section}.{name} means nothing for --lists. Leave it out. These data. "
                    f"settings say how the lists are written: {', '.join(_SETTINGS)}."
                )
    return config


def _read_entries(data: Any, config: DataConfig, users: RunIds, items: RunIds) -> Entries:
    read = partial(_entries_of, config=config, users=users, items=items)
    try:
        frame = sources.read(data, config, [users.column, items.column, *_ORDERS])
        return rejects.read_or_skip(frame, read, config.skip_bad)[1]
    except RecpodError as error:
        hint = SKIP_HINT.replace("--skip-bad", "--set data.skip_bad=true")
        raise RecpodError(str(error).replace(SKIP_HINT, hint)) from None


def _entries_of(frame: Frame, config: DataConfig, users: RunIds, items: RunIds) -> Entries:
    user_column = frame.column(_find_id_column(frame, "user", config.user_col, users.column))
    item_column = frame.column(_find_id_column(frame, "item", config.item_col, items.column))
    for column, known in ((user_column, users), (item_column, items)):
        if known.spelling == "whole":
            check_not_rounded(column)
    item_ids, lengths = _ids_in_cells(item_column, items, config.multi_hot_separator)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    user_ids = respell(_as_ids(to_ids(user_column)), users.spelling).take(rows)
    kept = np.flatnonzero(mask(user_ids.is_valid()))
    left_out = len(frame.rejects) + len(lengths) - len(np.unique(rows[kept]))
    orders = (
        name for order in _ORDERS for name in frame.names if column_names.plain(name) == order
    )
    ordered_by = next(orders, None)
    if ordered_by:
        values = _order_values(frame.column(ordered_by), lengths, config)
        sign = _ORDERS[column_names.plain(ordered_by)]
        kept = kept[np.argsort(sign * values[kept], kind="stable")]
    return Entries(user_ids.take(kept), item_ids.take(kept), ordered_by, left_out)


def _find_id_column(frame: Frame, role: str, given: str | None, name_in_run: str) -> str:
    if given is not None:
        return find_column(frame, given, f"data.{role}_col")
    if not frame.named and len(frame.names) == 2:
        return frame.names[("user", "item").index(role)]
    plain_names = {name: column_names.plain(name) for name in frame.names if frame.named}
    wanted = column_names.plain(name_in_run)
    groups = [[name for name, plain in plain_names.items() if plain == wanted]]
    groups.append(column_names.candidates(role, frame.names))
    if role == "item":
        singulars = {name: plain.removesuffix("s") for name, plain in plain_names.items()}
        for usual in ((wanted,), " ".join(column_names.ROLE_NAMES[role]).split(), _NAMES_OF_LISTS):
            groups.append([name for name, singular in singulars.items() if singular in usual])
    likeliest = next(filter(None, groups), [])
    if len(likeliest) != 1:
        raise RecpodError(
            f"Cannot tell which column of {frame.source} is the {role} (among "
            f"{', '.join((likeliest or frame.names)[:40])}). Name it with --set "
            f"data.{role}_col=NAME, by name or by position from 0."
        )
    return likeliest[0]


def _ids_in_cells(column: Column, items: RunIds, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The ids of all cells end to end, and how many each cell has."""
    splitter = separator if column.is_list else _separator_in_cells(column, items, separator)
    if splitter:
        ids, lengths = to_bags(column, splitter)
    else:
        cells = to_ids(column)
        ids, lengths = cells.drop_null(), mask(cells.is_valid()).astype(np.int64)
    return respell(_as_ids(ids), items.spelling), lengths


def _separator_in_cells(column: Column, items: RunIds, default: str) -> str | None:
    """The one that yields most of the run's items. None if the cells are ids as they stand."""

    def count_known(ids: Iterable[str]) -> int:
        array = respell(_as_ids(pa.array([id_.strip() for id_ in ids])), items.spelling)
        return len(array) - _count_absent(array, items.ids)

    cells = to_ids(column).drop_null()[:_SAMPLED_CELLS].to_pylist()
    known_as_written = count_known(cells)
    if 2 * known_as_written > len(cells):
        return None
    counts = {
        separator: count_known(id_ for cell in cells for id_ in split_cell(cell, separator))
        for separator in (default, *SEPARATORS.values())
    }
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > known_as_written else None


def _order_values(column: Column, lengths: np.ndarray, config: DataConfig) -> np.ndarray:
    """A number for each item. A row with a list of items may have a list of as many numbers."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    problem = "does not give each item of its row a number, to order the list by."
    first_cell = "" if column.is_list else "".join(to_ids(column).drop_null()[:1].to_pylist())
    is_bracketed = first_cell.startswith(("[", "{"))
    if column.is_list or is_bracketed or config.multi_hot_separator in first_cell:
        separator = SEPARATORS["brackets"] if is_bracketed else config.multi_hot_separator
        texts, counts = to_bags(column, separator)
        column.require(counts == lengths, problem)
        numbers = Column(column.name, texts, lambda entry: column.locate(int(rows[entry])))
        values = to_numbers(numbers, config.decimal, "f8")
    else:
        values = to_numbers(column, config.decimal, "f8")[rows]
    column.require(np.bincount(rows, np.isnan(values), len(lengths)) == 0, problem)
    return values


def _check_some_match(role: str, listed: pa.Array, known: pa.Array, known_as: str) -> None:
    def examples(ids: pa.Array) -> str:
        return ", ".join(map(quote, ids.unique()[:_SHOWN_IDS].to_pylist())) or "none"

    if _count_absent(listed, known) == len(listed):
        raise RecpodError(
            f"No {role} of the lists is among those that the run can score. The lists have "
            f"{examples(listed)}, and {known_as} have ids like {examples(known)}. Write the ids as "
            f"the log does, or name another column with --set data.{role}_col=NAME."
        )


def _ranks_of_cases(entries: Entries, cases: pa.Table) -> tuple[np.ndarray, int]:
    """Each case's place in its user's list, and how many entries repeat an earlier one."""
    users, items = entries.users.dictionary_encode(), entries.items.dictionary_encode()
    owners, width = users.indices.to_numpy().astype(np.int64), len(items.dictionary)
    pairs, firsts = np.unique(owners * width + items.indices.to_numpy(), return_index=True)
    in_list_order = np.lexsort((firsts, pairs // width))
    sorted_owners = pairs // width
    places = np.empty(len(pairs), np.int64)
    places[in_list_order] = np.arange(len(pairs)) - sorted_owners.searchsorted(sorted_owners) + 1

    case_users = _positions(_as_ids(cases["user"]), users.dictionary)
    case_items = _positions(_as_ids(cases["item"]), items.dictionary)
    wanted = np.where((case_users < 0) | (case_items < 0), -1, case_users * width + case_items)
    nearest = np.minimum(pairs.searchsorted(wanted), len(pairs) - 1)
    return np.where(pairs[nearest] == wanted, places[nearest], MISS), len(owners) - len(pairs)


def _positions(ids: pa.Array, among: pa.Array) -> np.ndarray:
    """-1 for an id that is not there."""
    return pc.index_in(ids, among).fill_null(-1).to_numpy().astype(np.int64)


def _count_absent(ids: pa.Array, among: pa.Array) -> int:
    return pc.is_in(ids, among).false_count


def _as_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    texts = ids.cast(pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
