"""From DATA to an event log or labelled rows."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from recpod.data import prepared
from recpod.data.events.log import EventLog
from recpod.data.events.reading import read_events
from recpod.data.items import ItemFile
from recpod.data.rows.labelled import LabelledRows, read_rows
from recpod.errors import RecpodError
from recpod.io import rejects, sources
from recpod.io.cells.id_normalization import Spellings, learn_spellings
from recpod.io.filters import filtered
from recpod.io.frame import Frame, Reject
from recpod.io.roles import Kind, Roles, assign_roles, find_column
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    content: EventLog | LabelledRows
    roles: Roles
    config: DataConfig
    columns: list[dict[str, Any]]
    """The `name` of each column as read, and whether it held `lists`."""
    spellings: Spellings
    rejects: tuple[Reject, ...]
    summary: dict[str, Any]
    """What `recpod inspect` reports."""
    frame: Frame | None
    """The columns as read, until training has taken what it keeps. Prepared data has none."""
    items: ItemFile | None = None


def load_dataset(
    data: Any,
    config: DataConfig,
    kind: Kind | None = None,
    roles: Roles | None = None,
    spellings: Spellings | None = None,
) -> Dataset:
    """`roles` and `spellings` are those of an earlier run, which this data must keep."""
    kind = kind or ("events" if config.actions else None)
    if found := prepared.find(data):
        found.check_spellings(spellings)
        return _from_prepared(found, config, kind, roles)
    frame = sources.read(data, config, roles.features if roles else ())
    for name in filter(None, (*roles.features, roles.label, roles.time) if roles else ()):
        find_column(frame, name, "The earlier run's columns")
    roles = roles or assign_roles(frame, config, kind)
    content, summary, frame, spellings = read_content(frame, roles, config, spellings)
    summary["fingerprint"] = content.fingerprint()
    config = _with_hashed_names(config, frame, roles)
    return Dataset(
        content, roles, config, columns_of(frame), spellings, frame.rejects, summary, frame
    )


def columns_of(frame: Frame) -> list[dict[str, Any]]:
    return [{"name": n, "lists": pa.types.is_nested(frame.table[n].type)} for n in frame.names]


def _from_prepared(
    found: prepared.Prepared, config: DataConfig, kind: Kind | None, roles: Roles | None
) -> Dataset:
    if kind not in (None, found.summary["kind"]):
        held = "labelled rows" if found.roles.label else "an event log"
        raise RecpodError(f"{found.folder} was prepared as {held}, which this model does not read.")
    if roles and (roles.features, roles.time) != (found.roles.features, found.roles.time):
        raise RecpodError(
            f"{found.folder} has other columns than the earlier run: {roles.describe()}. Prepare "
            "it again, and name them with the column flags."
        )
    empty = pa.table({column["name"]: [] for column in found.columns})
    config = found.under(config)
    config = _with_hashed_names(config, Frame(empty, str(found.folder), str), found.roles)
    facts = found.columns, found.spellings, found.rejects(), found.summary
    return Dataset(found.content(), found.roles, config, *facts, None)


def _with_hashed_names(config: DataConfig, frame: Frame, roles: Roles) -> DataConfig:
    hashed = tuple(find_column(frame, name, "data.hashed_cols") for name in config.hashed_cols)
    if hashed and not (config.hash_buckets and {*hashed} <= {*roles.categorical, *roles.multi_hot}):
        raise RecpodError("data.hashed_cols needs data.hash_buckets, and columns that hold ids.")
    return replace(config, hashed_cols=hashed)


def read_content(
    frame: Frame, roles: Roles, config: DataConfig, spellings: Spellings | None = None
) -> tuple[Any, dict[str, Any], Frame, Spellings]:
    """The events or rows, their summary, the rows that they came from, and their spellings."""
    check_shaping(roles, config)
    check_drift(frame.lacking, roles)
    frame, dropped = filtered(frame, roles, config)
    dropped = {reason: count for reason, count in dropped.items() if count}

    def read(frame: Frame) -> Any:
        learned = learn_spellings(frame, roles, config.decimal) if spellings is None else spellings
        content, summary = (
            read_rows(frame, roles, config, learned)
            if roles.label
            else read_events(frame, roles, config)
        )
        skipped = {rejects.REASON: len(frame.rejects)} if frame.rejects else {}
        return (
            content,
            summary | {"dropped": skipped | dropped | summary["dropped"]},
            frame,
            learned,
        )

    return rejects.reading(frame, read, config.skip_bad, sum(dropped.values()))


def check_shaping(roles: Roles, config: DataConfig) -> None:
    if roles.label and config.shapes_events:
        raise RecpodError(
            "data.duplicates, data.visit_gap and the minimum numbers of events are for event logs."
        )
    if not roles.time and (config.visit_gap or config.duplicates == "same_time"):
        setting = "visit_gap" if config.visit_gap else "duplicates=same_time"
        raise RecpodError(f"data.{setting} needs a time column. Name one with --time-col.")


def check_drift(lacking: Mapping[str, str], roles: Roles) -> None:
    for name, file in lacking.items():
        if name in (roles.user, roles.item, roles.time, roles.label):
            raise RecpodError(
                f"{file} lacks the column {name!r} of the other files. Give it that name there, or "
                "name only files of one log."
            )
        log.warning(f"{file} lacks the column {name!r} of other files. It is empty there.")


def describe(summary: dict[str, Any]) -> list[str]:
    """The summary in a few lines."""
    if summary["kind"] == "events":
        what = f"events, {summary['users']:,} users, {summary['items']:,} items"
        what += f", {summary['visits']:,} visits" if "visits" in summary else ""
    else:
        what = f"labelled rows, {summary['positives'] / summary['rows']:.1%} positive"
    span = (
        f", from {summary['first_time']} to {summary['last_time']}" if summary["first_time"] else ""
    )
    lines = [f"Read {summary['rows']:,} {what}{span}."]
    for role, names in {**summary["columns"], "ignored": summary["ignored"]}.items():
        if names:
            lines.append(f"  {role}: {names if isinstance(names, str) else ', '.join(names)}")
    if not span:
        lines.append("  time: none, so file order is time order")
    return lines + [f"Dropped {count:,} rows: {why}." for why, count in summary["dropped"].items()]
