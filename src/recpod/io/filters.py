"""Conditions on rows: which of them count, with what is dropped, and which are actions."""

import contextlib
import logging
import operator
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError, quote
from recpod.io.cells.id_normalization import doubt_points
from recpod.io.cells.times import to_times
from recpod.io.cells.values import blank, mask, to_ids, to_numbers
from recpod.io.frame import Column, Frame
from recpod.io.rejects import reading
from recpod.io.roles import Roles, find_column
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)

Dropped = dict[str, int]
_ORDERS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*(.+?)\s*(>=|<=|!=|==?|>|<)\s*(.*?)\s*")


def filtered(frame: Frame, roles: Roles, config: DataConfig) -> tuple[Frame, Dropped]:
    """The rows that meet `data.where`, from `data.since` up to but without `data.until`."""
    tests = {f"not {own}": partial(_meeting, roles, config, own) for own in config.where}
    for name, reason in (("since", "before"), ("until", "not before")):
        if (written := getattr(config, name)) is not None:
            tests[f"{reason} {written}"] = partial(_within, roles, config, name)
    dropped = dict.fromkeys(tests, 0)
    for reason, test in tests.items():  # a row that one drops need not be readable for the next
        if len(frame.table):
            tested = partial(_tested, test)
            frame, wanted = reading(frame, tested, config.skip_bad, sum(dropped.values()))
            dropped[reason] = int((~wanted).sum())
            frame = frame.take(pa.array(np.flatnonzero(wanted))) if dropped[reason] else frame
    if frame.choices is None:
        check_filters(dropped, len(frame.table), frame.source, config)
    return frame, dropped


def _tested(test: Callable[[Frame], np.ndarray], frame: Frame) -> tuple[Frame, np.ndarray]:
    return frame, test(frame)


def check_filters(dropped: Dropped, left: int, source: str, config: DataConfig) -> None:
    """Of all the data, and not of a piece."""
    if not left and (reasons := [reason for reason, count in dropped.items() if count]):
        raise RecpodError(f"Every row of {source} that is left is {reasons[-1]}.")
    for condition in config.where:
        if "!=" in condition and not dropped[f"not {condition}"]:
            log.warning(f"--where {quote(condition)} drops nothing: no row has such a value.")


def _within(roles: Roles, config: DataConfig, name: str, frame: Frame) -> np.ndarray:
    if not roles.time:
        raise RecpodError(f"data.{name} needs a time column. Name one with --time-col.")
    written, limit = getattr(config, name), None
    moment = Column(name, pa.array([written], pa.large_string()), str)
    with contextlib.suppress(RecpodError):
        limit = to_times(moment, DataConfig(timezone=config.timezone))[0]
    if limit is None or re.fullmatch(r"(19|20)\d\d(\.?\d\d)?", written):  # not epoch seconds
        raise RecpodError(
            f"data.{name} must be a date such as 2024-01-31, or a time, not {quote(written)}."
        )
    wanted = blank(column := frame.column(roles.time))  # to be dropped or refused later
    if len(timed := np.flatnonzero(~wanted)):
        times = to_times(column.take(pa.array(timed)), config)
        wanted[timed] = times >= limit if name == "since" else times < limit
    return wanted


def actions_of(frame: Frame, roles: Roles, config: DataConfig) -> tuple[np.ndarray, set[str]]:
    """For each row, a bit for each of `data.actions` that it meets; and the columns they read."""
    actions, flag = np.zeros(len(frame.table), np.uint8), "--action"
    for bit, condition in enumerate(config.actions):
        actions |= _meeting(roles, config, condition, frame, flag).astype(np.uint8) << bit
    return actions, {_parsed(roles, own, frame, flag)[0].name for own in config.actions}


def _parsed(roles: Roles, condition: str, frame: Frame, flag: str) -> tuple[Column, str, str]:
    if not (found := _CONDITION.fullmatch(condition)):
        raise RecpodError(
            f"{flag} takes a condition such as 'rating>=4' or 'event=buy|cart', not "
            f"{quote(condition)}. Quote it, or the shell takes > for a file to write."
        )
    name, relation, wanted = found.groups()
    spare = roles.unused(frame.names)
    if name == "rating" and not frame.named and len(spare) == 1:
        name = spare[0]
    column = frame.column(find_column(frame, name, flag))
    if column.name in frame.lacking:
        raise RecpodError(f"{flag} needs {name!r}, which {frame.lacking[column.name]} lacks.")
    return column, relation, wanted


def _meeting(
    roles: Roles, config: DataConfig, condition: str, frame: Frame, flag: str = "--where"
) -> np.ndarray:
    column, relation, wanted = _parsed(roles, condition, frame, flag)
    if relation not in _ORDERS:
        choices = pa.array([own.strip() for own in wanted.split("|")], pa.large_string())
        sides = to_ids(column).fill_null(""), choices
        if {*pc.utf8_lower(choices).to_pylist()} <= {"true", "false"}:
            sides = pc.utf8_lower(sides[0]), pc.utf8_lower(choices)
        among = mask(pc.is_in(*(pc.replace_substring_regex(s, r"\.0+$", "") for s in sides)))
        return among != (relation == "!=")
    try:
        limit = float(wanted)
    except ValueError:
        raise RecpodError(
            f"{flag} {quote(condition)} must compare with a number. Dates go in data.since and "
            "data.until."
        ) from None
    if column.is_text and not config.decimal and frame.choices is None:
        doubt_points(column)
    single = column.values.type == pa.float32()  # or its 0.1 would be above 0.1
    return _ORDERS[relation](to_numbers(column, config.decimal, "f4" if single else "f8"), limit)
