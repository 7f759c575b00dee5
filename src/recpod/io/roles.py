"""Which column plays which part: from flags first, then names, then values."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from recpod.config import build
from recpod.errors import RecpodError, quote, suggest
from recpod.io import column_names as names
from recpod.io.cells.times import looks_like_times
from recpod.io.cells.values import blank, label_codes, looks_numeric, matches, number_text, to_text
from recpod.io.frame import Column, Frame
from recpod.io.readers import published
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

MOST_MULTI_HOT = 500
"""Columns. Each has its own part in the compiled step, and its own file in prepared data."""
Kind = Literal["events", "rows"]
_SINGLE = ("user", "item", "time", "label")
_LISTED = ("categorical", "numeric", "multi_hot", "ignore")


@dataclass(frozen=True)
class Roles:
    """An event log has a user and an item; labelled rows have a label and features."""

    user: str | None = None
    item: str | None = None
    time: str | None = None
    label: str | None = None
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    multi_hot: tuple[str, ...] = ()

    @property
    def features(self) -> tuple[str, ...]:
        return self.numeric + self.categorical + self.multi_hot

    def unused(self, names: list[str]) -> list[str]:
        used = {self.user, self.item, self.time, self.label, *self.features}
        return [name for name in names if name not in used]

    def describe(self) -> dict[str, Any]:
        """Each role that is filled, with its column or its list of columns."""
        return {
            role: list(columns) if isinstance(columns, tuple) else columns
            for role, columns in vars(self).items()
            if columns
        }

    @staticmethod
    def from_description(columns: Mapping[str, Any]) -> "Roles":
        """The roles in a summary's `columns`. Its actions are conditions, and are no role."""
        roles = {role: name for role, name in columns.items() if role != "actions"}
        return build(Roles, roles, "columns")


def check_lacking(lacking: Mapping[str, str], roles: Roles) -> None:
    """Refuse a file that lacks a column which every row needs, and warn of any other column."""
    for name, file in lacking.items():
        if name in (roles.user, roles.item, roles.time, roles.label):
            raise RecpodError(
                f"{file} lacks the column {name!r} of the other files. Give it that name there, or "
                "name only files of one log."
            )
        log.warning(f"{file} lacks the column {name!r} of other files. It is empty there.")


def find_column(frame: Frame, wanted: str, flag: str) -> str:
    """The column with this name, or else at this position from 0."""
    if frame.has(wanted):
        return wanted
    if wanted.isdecimal() and int(wanted) < len(frame.names):
        return frame.names[int(wanted)]
    raise RecpodError(
        f"{flag}: {frame.source} has no column {quote(wanted)}. {suggest(wanted, frame.names)} "
        f"A position from 0 to {len(frame.names) - 1} works too."
    )


def assign_roles(frame: Frame, config: DataConfig, kind: Kind | None = None) -> Roles:
    """`kind` is what the model needs. Without it, actions make an event log, and a label rows."""
    if kind is None and config.actions:
        kind = "events"
    flags = flagged(frame, config)
    single = {role: name for name, role in flags.items() if role in _SINGLE}
    free = [name for name in frame.names if name not in flags]
    wants_events = kind == "events" or (kind is None and "user" in single and "item" in single)
    label = single.get("label")
    if label is None and not wants_events:
        label = _guess_label(frame, free)
    if kind == "events" or (kind is None and label is None):
        for name, role in flags.items():
            if role not in ("user", "item", "time", "ignore"):
                raise RecpodError(
                    f"{_flag(role)} {name} is for labelled rows, and this is read as an event log. "
                    "Leave the flag out, or give --label-col and --model dlrm."
                )
        return _event_roles(frame, single, free)
    if label is None:
        raise _cannot_tell(frame, "label")
    free = [name for name in free if name != label]
    time = single.get("time") or _guess_time(frame, free, by_values=False)
    return _row_roles(frame, config, flags, label, time)


def flagged(frame: Frame, config: DataConfig) -> dict[str, str]:
    """The role of each column that the user named."""
    wanted = [(role, getattr(config, f"{role}_col")) for role in _SINGLE]
    wanted += [(role, name) for role in _LISTED for name in getattr(config, f"{role}_cols")]
    flags: dict[str, str] = {}
    for role, name in wanted:
        if name is not None:
            column = find_column(frame, name, _flag(role))
            if flags.setdefault(column, role) != role:
                raise RecpodError(
                    f"Column {column!r} is given to both {_flag(flags[column])} and {_flag(role)}."
                )
    return flags


def _flag(role: str) -> str:
    return f"--{role.replace('_', '-')}-col"


def _row_roles(
    frame: Frame, config: DataConfig, flags: dict[str, str], label: str, time: str | None
) -> Roles:
    features: dict[str, list[str]] = {role: [] for role in _LISTED}
    for name in frame.names:
        if name not in (label, time):
            role = flags.get(name) or feature_kind(frame.column(name), config, frame.named)
            features["categorical" if role in _SINGLE else role].append(name)
        if len(features["multi_hot"]) > MOST_MULTI_HOT:
            raise RecpodError(
                f"{frame.source} has more than the {MOST_MULTI_HOT} multi-hot columns that a table "
                "may have. Join some of them into one column, or leave some out with --ignore-col."
            )
    del features["ignore"]
    if time is None:
        for name in features["categorical"]:
            is_guess = name not in flags and not names.names_an_id(name)
            if is_guess and looks_like_times(frame.column(name)):
                log.warning(f"Column {name!r} holds times. If rows happened then, give --time-col.")
    if not any(features.values()):
        raise RecpodError(f"{frame.source} has a label but no column to predict it from.")
    return Roles(
        time=time,
        label=label,
        numeric=tuple(features["numeric"]),
        categorical=tuple(features["categorical"]),
        multi_hot=tuple(features["multi_hot"]),
    )


def _event_roles(frame: Frame, single: dict[str, str], free: list[str]) -> Roles:
    chosen = dict(single)
    # Without a header, only the usual `user item [rating] [time]` is taken on trust.
    usual = not frame.named and len(frame.names) <= 4
    if usual and not {"user", "item"} & set(chosen) and published.items_come_first(frame):
        chosen |= {"item": frame.names[0], "user": frame.names[1]}
    if "time" not in chosen:
        free = [name for name in free if name not in chosen.values()]
        later = [name for name in free if not usual or len(chosen) or name not in frame.names[:2]]
        if not frame.named and "user" not in chosen and "item" not in chosen and len(free) > 2:
            later += [n for n in free[:2] if re.search(r"\d[-/:]\d", str(frame.table[n][0]))]
        if time := _guess_time(frame, later, by_values=True):
            chosen["time"] = time
    for role in ("user", "item"):
        if role not in chosen:
            left = [name for name in free if name not in chosen.values()]
            candidates = left[:1] if usual else names.candidates(role, left)
            if len(candidates) != 1:
                raise _cannot_tell(frame, role, candidates)
            chosen[role] = candidates[0]
    if usual and not ("user" in single and "item" in single):
        for name in set(free) - set(chosen.values()):
            text = to_text(frame.column(name))
            if len(text.unique()) > 21 and "time" not in chosen:  # too varied for a rating
                raise RecpodError(
                    f"Cannot tell what column {frame.names.index(name)} of {frame.source} is. Name "
                    "it with --time-col, --item-col or --ignore-col. If each line is a user and "
                    "their items, add --set data.layout=lists."
                )
    return Roles(chosen["user"], chosen["item"], chosen.get("time"))


def _guess_time(frame: Frame, free: list[str], by_values: bool) -> str | None:
    """Among features, a name alone is not enough: `time_on_page` is a number."""
    named = names.candidates("time", free)
    candidates = [name for name in named if looks_like_times(frame.column(name))]
    if not candidates:
        candidates = [name for name in named if names.surely_a_time(name, not by_values)]
    if not candidates:
        unnamed = [n for n in free if by_values and not (frame.named and names.names_an_id(n))]
        typed = [n for n in free if pa.types.is_timestamp(frame.table[n].type)]
        candidates = typed or [name for name in unnamed if looks_like_times(frame.column(name))]
    if len(candidates) > 1:
        raise _cannot_tell(frame, "time", candidates)
    return candidates[0] if candidates else None


def _guess_label(frame: Frame, free: list[str]) -> str | None:
    if frame.named:
        candidates = names.candidates("label", free)
    else:
        candidates = [name for name in frame.names[:1] if name in free and len(frame.names) > 4]
    candidates = [
        name for name in candidates if (label_codes(frame.column(name)) >= 0).mean() > 0.9
    ]
    if len(candidates) > 1:
        raise _cannot_tell(frame, "label", candidates)
    return candidates[0] if candidates else None


def feature_kind(column: Column, config: DataConfig, named: bool) -> str:
    kind = column.values.type
    if column.is_list:
        return "multi_hot"
    if pa.types.is_temporal(kind) or re.fullmatch(r"unnamed\d+|Unnamed: \d+", column.name):
        return "ignore"  # a second time, or the row numbers that pandas and R write
    if blank(column).all():
        return "ignore"
    if kind == pa.bool_() or (named and names.names_an_id(column.name)):
        return "categorical"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "numeric"
    counted = number_text(column).drop_null().value_counts()
    values, counts = counted.field("values"), counted.field("counts").to_numpy()
    numeric = looks_numeric(values)
    # A few bad cells do not make numbers categories: they are reported when the column is read.
    hexadecimal = matches(values, "^[0-9a-f]{8,}$").all() and not matches(values, "^[0-9]+$").all()
    mostly = counts[numeric].sum() >= 0.95 * counts.sum() and numeric.sum() >= (~numeric).sum()
    if len(values) and mostly and not hexadecimal and not matches(values, "^0[0-9]+$").any():
        return "numeric"
    with_separator = pc.match_substring(values, config.multi_hot_separator).to_numpy(False)
    return "multi_hot" if counts[with_separator].sum() > 0.05 * counts.sum() else "categorical"


def _cannot_tell(frame: Frame, role: str, candidates: list[str] | None = None) -> RecpodError:
    among = ", ".join((candidates or frame.names)[:40])
    other = " For labelled rows, name the label with --label-col." if role == "user" else ""
    if role == "user" and not frame.named:
        other += " If each line is a user and their items, add --set data.layout=lists."
    return RecpodError(
        f"Cannot tell which column of {frame.source} is the {role} (among {among}). "
        f"Name it with {_flag(role)}, by name or by position from 0.{other}"
    )
