"""From DATA to an event log or labelled rows."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from recpod.data import prepared
from recpod.data.expected import Expected
from recpod.data.items import ItemFile
from recpod.data.kinds import Content, Summary, kind_of
from recpod.data.prepare import joining
from recpod.data.preview import Preview
from recpod.errors import RecpodError
from recpod.io import rejects, sources
from recpod.io.cells.id_normalization import (
    Spellings,
    decimal_spellings,
    entity_spellings,
    feature_spellings,
)
from recpod.io.evidence.assign import with_rating_scale
from recpod.io.evidence.sample import sample_of
from recpod.io.filters import filtered
from recpod.io.frame import Frame, Reject
from recpod.io.roles import Kind, Roles, check_lacking, find_column
from recpod.io.settings import DataConfig
from recpod.messages import counted
from recpod.schema import Schema

_ROLE_WORDS = {"other_labels": "other labels", "numeric_context": "numeric context"}


@dataclass(frozen=True)
class Dataset:
    content: Content
    roles: Roles
    config: DataConfig
    columns: list[dict[str, Any]]
    """The `name` of each column as read, and whether it held `lists`."""
    spellings: Spellings
    rejects: tuple[Reject, ...]
    summary: Summary
    frame: Frame | None
    """The columns as read, until training has taken what it keeps. Prepared data has none."""
    items: ItemFile | None = None
    users: ItemFile | None = None

    @property
    def schema(self) -> Schema:
        """A field for each column that the content holds."""
        return kind_of(self.roles).schema(self.roles, self.config)

    def preview(self, count: int) -> Preview:
        reading = self.frame, self.roles, self.config, self.spellings
        return kind_of(self.roles).preview(self.content, reading, count)


@dataclass(frozen=True)
class PreparedOnDemand:
    """DATA that becomes a prepared folder once it is known how to read it."""

    prepare: Callable[[DataConfig, Expected], AbstractContextManager[prepared.Prepared]]


def load_dataset(
    data: Any,
    config: DataConfig,
    kind: Kind | None = None,
    roles: Roles | None = None,
    spellings: Spellings | None = None,
) -> Dataset:
    """`roles` and `spellings` are those of an earlier run, which this data must keep."""
    expected = Expected(kind, roles, spellings)
    if isinstance(data, PreparedOnDemand):
        with data.prepare(config, expected) as folder:
            return _from_prepared([folder], folder.config, None, None)
    if folders := prepared.find(data):
        for folder in folders:
            folder.check_spellings(spellings)
        return _from_prepared(folders, config, kind, roles)
    frame = sources.read(data, config, expected.names)
    sample = sample_of(frame)
    roles = expected.roles_in(sample, config)
    config = with_rating_scale(config, sample, roles)
    content, summary, frame, spellings = read_content(frame, roles, config, spellings)
    summary["fingerprint"] = content.fingerprint()
    config = _with_hashed_names(config, frame, roles)
    columns = frame.describe_columns()
    return Dataset(content, roles, config, columns, spellings, frame.rejects, summary, frame)


def _from_prepared(
    folders: list[prepared.Prepared], config: DataConfig, kind: Kind | None, roles: Roles | None
) -> Dataset:
    stored = folders[0]
    if kind not in (None, stored.kind.name):
        raise RecpodError(
            f"{stored.folder} was prepared as {stored.kind.noun}, which this model does not read."
        )
    kept = operator.attrgetter("features", "time", "other_labels", "amounts")
    if roles and kept(roles) != kept(stored.roles):
        raise RecpodError(
            f"{stored.folder} has other columns than the earlier run: {roles.describe()}. Prepare "
            "it again, and name them with the column flags."
        )
    no_rows = pa.table({column["name"]: [] for column in stored.columns})
    header = Frame(no_rows, str(stored.folder), str)
    if len(folders) == 1:
        config = stored.merge_settings(config)
        content, summary = stored.content(), stored.summary
    else:
        config = joining.merge_settings(folders, config)
        content, summary = joining.join(folders, header, config)
    return Dataset(
        config=_with_hashed_names(config, header, stored.roles),
        content=content,
        roles=stored.roles,
        columns=stored.columns,
        spellings=stored.spellings,
        rejects=tuple(reject for folder in folders for reject in folder.rejects()),
        summary=summary,
        frame=None,
        items=prepared.titles_in(folders),
    )


def _with_hashed_names(config: DataConfig, frame: Frame, roles: Roles) -> DataConfig:
    """The settings, with a name for each of `data.hashed_cols` that was given by position."""
    hashed = tuple(find_column(frame, name, "data.hashed_cols") for name in config.hashed_cols)
    if hashed and not (config.hash_buckets and {*hashed} <= {*roles.categorical, *roles.multi_hot}):
        raise RecpodError("data.hashed_cols needs data.hash_buckets, and columns that hold ids.")
    return replace(config, hashed_cols=hashed)


def read_content(
    frame: Frame, roles: Roles, config: DataConfig, spellings: Spellings | None = None
) -> tuple[Content, Summary, Frame, Spellings]:
    """The events or rows, their summary, the rows that they came from, and their spellings."""
    kind = kind_of(roles)
    kind.check_settings(roles, config)
    check_lacking(frame.lacking, roles)
    sample = sample_of(frame)
    of_ids = entity_spellings(sample, roles, config)
    of_ids |= feature_spellings(sample, roles, config) if spellings is None else spellings
    frame, dropped = filtered(frame, roles, config)

    def read(frame: Frame) -> tuple[Content, Summary, Spellings]:
        learned = decimal_spellings(frame, roles) | of_ids if spellings is None else of_ids
        content, summary = kind.read(frame, roles, config, learned)
        return content, summary, learned

    frame, (content, summary, learned) = rejects.read_or_skip(
        frame, read, config.skip_bad, sum(dropped.values())
    )
    dropped = {rejects.REASON: len(frame.rejects)} | dropped | summary["dropped"]
    summary["dropped"] = {reason: count for reason, count in dropped.items() if count}
    return content, summary, frame, learned


def describe(summary: Summary) -> list[str]:
    """The summary in a few lines."""
    kind = kind_of(Roles.from_description(summary["columns"]))
    first, last = summary["first_time"], summary["last_time"]
    span = f", from {first} to {last}" if first else ""
    lines = [f"Read {summary['rows']:,} {kind.describe(summary)}{span}."]
    for role, names in {**summary["columns"], "ignored": summary["ignored"]}.items():
        if names:
            listed = names if isinstance(names, str) else ", ".join(names)
            lines.append(f"  {_ROLE_WORDS.get(role, role)}: {listed}")
    if not span:
        lines.append("  time: none, so file order is time order")
    lines += [f"Dropped {counted(rows, 'row')}: {why}." for why, rows in summary["dropped"].items()]
    return lines + kind.remarks(summary)
