"""Which column says when a row happened."""

import contextlib
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recpod.errors import RecpodError
from recpod.io import column_names as names
from recpod.io.cells.times import looks_like_clocks, looks_like_times, to_times
from recpod.io.cells.values import looks_numeric, matches
from recpod.io.evidence.counts import Counts
from recpod.io.roles import cannot_tell
from recpod.io.settings import DataConfig
from recpod.schema import SECOND

_TIME_WORDS = ("timestamp", "datetime", "date", "time", "at ts dt day hour month eventdate")
_OF_AN_ENTITY = (
    "birth birthday birthdate born dob signup signed registration registered joined since release "
    "released launch launched upload uploaded publish published publication expiry expires"
)
_AFTERWARDS = "ship shipped shipping delivery delivered updated modified due exported loaded"
_OF_AN_EVENT = "event order ordered purchase invoice transaction click view visit session"
_DURATIONS = "watch play dwell stay spent elapsed total duration"
_NAMELESS = len(names.ROLE_NAMES["time"]) + len(_TIME_WORDS)
_HOUR = 3600 * SECOND


def dated_columns(counts: Counts, free: list[str]) -> list[str]:
    """Those that hold times. Plain numbers count only under a name that says so."""

    def holds_times(name: str) -> bool:
        may_be_amounts = _name_rank(name) == _NAMELESS and _holds_numbers(counts, name)
        return not may_be_amounts and looks_like_times(counts.frame.column(name))

    return [name for name in free if counts.distinct(name) and holds_times(name)]


def log_time(
    counts: Counts, free: list[str], user: str | None, item: str | None, config: DataConfig
) -> str | None:
    """The time of an event log. Before its user and item are known, they are None."""
    frame = counts.frame
    dated = dated_columns(counts, free)
    if not dated:  # a name is then enough, and reading the column will name any fault
        _refuse_split_date(counts, free, user, item)
        dated = names.candidates("time", free)
        dated = dated or [n for n in free if names.words(n)[-1:] in (["date"], ["timestamp"])]
    if not dated:
        # Without a header, large numbers in the first two places are ids.
        places = free if frame.named else free[2 * (user is None and item is None) :]
        unnamed = [name for name in places if not (frame.named and names.names_an_id(name))]
        dated = [name for name in unnamed if looks_like_times(frame.column(name))]
    return _best(counts, [name for name in dated if _is_of_event(counts, name, user, item)], config)


def _refuse_split_date(counts: Counts, free: list[str], user: str | None, item: str | None) -> None:
    fields = {names.plain(name): name for name in free}
    if {"year", "month", "day"} <= set(fields) and not counts.describes(fields["day"], user, item):
        raise RecpodError(
            f"{counts.frame.source} has its dates in three columns. Join them into one, such as "
            f"2024-01-31. If the rows are in time order, add --ignore-col {fields['day']!r}."
        )


def row_time(
    counts: Counts, free: list[str], user: str | None, item: str | None, config: DataConfig
) -> str | None:
    """The time of labelled rows. There a name is seldom enough: `time` may be a number."""
    surest = [*names.ROLE_NAMES["time"][0].split(), "date"]
    dated = dated_columns(counts, free) or [name for name in free if names.plain(name) in surest]
    of_events = [name for name in dated if _is_of_event(counts, name, user, item)]
    return _best(counts, [name for name in of_events if not _is_of_the_past(name)], config)


def clock_of(counts: Counts, free: list[str], time: str | None) -> str | None:
    """The column with the time of day, if `time` has only dates."""
    frame = counts.frame
    if time is None or _has_time_of_day(counts, time):
        return None
    if frame.named:
        named = [name for name in free if names.has_word(name, "time hour clock")]
        named = [name for name in named if not names.has_word(name, _DURATIONS)]
    else:
        named = [name for name in free if frame.names.index(name) == frame.names.index(time) + 1]
    clocks = [name for name in named if looks_like_clocks(frame.column(name))]
    if len(clocks) > 1:
        subject = set(names.words(time)) - {"date"}
        matching = [name for name in clocks if set(names.words(name)) - {"time"} == subject]
        if len(matching) != 1:
            raise RecpodError(
                f"Cannot tell which column of {frame.source} has the time of day for {time!r} "
                f"(among {', '.join(clocks)}). Leave the others out with --ignore-col."
            )
        return matching[0]
    return clocks[0] if clocks else None


def _best(counts: Counts, candidates: list[str], config: DataConfig) -> str | None:
    """The one with the surest name, unless another gives the same moments more finely."""
    candidates = [n for n in candidates if not names.has_word(n, _AFTERWARDS)] or candidates
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    rank = min(map(_name_rank, candidates))
    surest = [name for name in candidates if _name_rank(name) == rank]
    times = _readable_times(counts, candidates, config)
    finer = [
        name
        for name in times
        if all(
            other in times and _refines(times[name], times[other]) for other in {*surest} - {name}
        )
    ]
    finer = [name for name in finer if [name] != surest]
    if len(finer) == 1:
        return finer[0]
    if len(surest) > 1:
        raise cannot_tell(counts.frame, "time", surest)
    return surest[0]


def _readable_times(
    counts: Counts, candidates: list[str], config: DataConfig
) -> dict[str, np.ndarray]:
    """Of the rows in which all have a value. A column that is often empty is not compared."""
    most = max(map(counts.filled, candidates))
    full = [name for name in candidates if counts.filled(name) >= 0.99 * most]
    rows = pa.array(np.flatnonzero(np.all([counts.codes(name) >= 0 for name in full], 0)))
    times = {}
    for name in full:
        with contextlib.suppress(RecpodError):
            column = replace(counts.frame.column(name), choices=None)
            times[name] = to_times(column.take(rows), config)
    return times


def _refines(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether `coarse` has only the days or hours of `fine`, perhaps in another zone."""
    fine_step, coarse_step = np.gcd.reduce(fine), np.gcd.reduce(coarse)
    if not len(fine) or coarse_step < _HOUR or fine_step >= min(coarse_step, 24 * _HOUR):
        return False
    return bool(np.mean(np.abs(fine - coarse) < 38 * _HOUR) > 0.95)


def _is_of_event(counts: Counts, name: str, user: str | None, item: str | None) -> bool:
    if names.has_word(name, _OF_AN_ENTITY) or counts.is_constant_for(item, name, user):
        return False
    # Where people come only once, each has one time, and it is still that of their events.
    is_generic = names.candidates("time", [name]) and not names.has_word(name, "created")
    if is_generic or names.has_word(name, _OF_AN_EVENT) or not counts.frame.named:
        return True
    if user is not None and names.names_a_visit(user):
        return True
    return not counts.is_constant_for(user, name, item)


def _is_of_the_past(name: str) -> bool:
    return names.has_word(name, "last first previous prev")


def _name_rank(name: str) -> int:
    """Lower for a name that says more surely that the column is the row's time."""
    known = (names.plain(name) in group.split() for group in names.ROLE_NAMES["time"])
    worded = (names.has_word(name, words) for words in _TIME_WORDS)
    return [*known, *worded, True].index(True)


def _holds_numbers(counts: Counts, name: str) -> bool:
    return bool(looks_numeric(counts.values(name)[:200]).mean() > 0.5)


def _has_time_of_day(counts: Counts, name: str) -> bool:
    values = counts.values(name)
    with_clock = matches(values, r"[ T][0-9]{1,2}[:.][0-9]{2}") & ~matches(values, "00:00:00")
    return bool(with_clock.any() or matches(values, "^[0-9]{9}").any())
