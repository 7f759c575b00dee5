"""Which events or rows train, validate and test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from recpod.data.events.log import EventLog
from recpod.data.horizon import choose_horizon, horizon_seconds, last_time, latest_until
from recpod.data.rows.labelled import LabelledRows
from recpod.errors import RecpodError
from recpod.io import spool
from recpod.io.cells.times import isoformat
from recpod.io.settings import DataConfig
from recpod.schema import SECOND

_Content = TypeVar("_Content", bound=EventLog | LabelledRows)


class Periods(NamedTuple):
    """Nanoseconds since 1970. Without a test part, `test_from` is just after the last event."""

    validation_from: int
    test_from: int
    horizon: int
    """The length of the last period, unless `data.horizon` is longer."""


@dataclass(frozen=True)
class Split:
    """The positions in each part, which never overlap, and a description of the protocol."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    protocol: dict[str, Any]
    test_data: EventLog | LabelledRows | None = None
    """What the `test` positions are in, if they come from another file."""
    history_ends: np.ndarray | None = None
    """If its cases have no order: for each of its users, where the history of all of them ends."""
    periods: Periods | None = None
    """If the data was cut in time."""

    def tested(self, content: _Content) -> _Content:
        """What the `test` positions are in, given the data that was split."""
        return content if self.test_data is None else cast(_Content, self.test_data)

    def before_test(self, log: EventLog) -> np.ndarray:
        """The events that a model may know of when it is tested."""
        return log.before(self.periods.test_from) if self.periods else self.train


def by_time_if_possible(
    log: EventLog,
    config: DataConfig,
    fresh: np.ndarray | None,
    *,
    with_test: bool,
    shares_are_asked: bool = False,
) -> DataConfig:
    """`config` with its split chosen, and unless shares of the events were asked for, a horizon."""
    if config.split or config.horizon:
        return replace(config, split=config.split or "time")
    if log.times is not None:
        usual = DataConfig()
        shares = (config.validation_share, config.test_share)
        has_shares = shares_are_asked or shares != (usual.validation_share, usual.test_share)
        for horizon in (None,) if has_shares else (choose_horizon(log), None):
            by_time = replace(config, split="time", horizon=horizon)
            if can_cut_in_time(log, by_time, fresh, with_test=with_test):
                return by_time
    return replace(config, split="last")


def can_cut_in_time(
    log: EventLog, config: DataConfig, fresh: np.ndarray | None = None, *, with_test: bool = True
) -> bool:
    return log.times is not None and any(
        _split_at_moments(log, config, fresh, is_scored, with_test)
        for is_scored, _ in scored_users(log)
    )


def split_events(
    log: EventLog, config: DataConfig, fresh: np.ndarray | None = None, *, with_test: bool = True
) -> Split:
    """Each user's training events are the start of their history under either split.

    Only `fresh` events are held out, if that mask is given: a warm start has learned the others.
    Without a test part, validation takes its place at the end.
    """
    if config.horizon and log.times is None:
        raise RecpodError("--horizon needs a time column. Name one with --time-col.")
    if config.split == "time" and log.times is None:
        raise RecpodError(
            "--split time needs a time column. Name one with --time-col, or use --split last."
        )
    for is_scored, guests in scored_users(log):
        if config.split == "time":
            split = _split_at_moments(log, config, fresh, is_scored, with_test)
        else:
            split = _split_off_last(log, fresh, is_scored, with_test)
        if split:
            return replace(split, protocol=split.protocol | guests)
    if config.horizon and fresh is None:
        raise RecpodError(
            f"--horizon {config.horizon} does not suit this log: it needs events in each of its "
            "last two such periods, and before them. Give another horizon, or leave it out."
        )
    if config.split == "time":
        raise RecpodError(
            "The log has too few distinct times to cut into training, validation and test. "
            "Use --split last."
        )
    needed = "3 events that training, validation and test need"
    if not with_test:
        needed = "2 events that training and validation need"
    new = "" if fresh is None else ", two of them new"
    message = f"No user has the {needed}{new}. Check --user-col, or give more data."
    if log.is_target is not None:
        message += " Returns and dislikes count only with --set data.every_row=true."
    raise RecpodError(message)


def history_ends_of(log: EventLog, events: np.ndarray, by_user: np.ndarray | None) -> np.ndarray:
    """Where the history of each case ends: at the case itself, unless `Split.history_ends` says."""
    return events if by_user is None else by_user[log.users_at(events)]


def scored_users(log: EventLog) -> Iterator[tuple[np.ndarray, dict[str, str]]]:
    """Masks of the users to hold out, the better choice first, and what the protocol says of each.

    Scores are of the people who get lists, unless the log is mostly of guests.
    """
    everyone = np.ones(len(log.user_ids), bool)
    if not log.is_guest.any():
        yield everyone, {}
        return
    if 2 * np.diff(log.starts)[log.is_guest].sum() <= len(log.items):
        yield ~log.is_guest, {"guests": "not scored"}
    yield everyone, {"guests": "scored"}


def _split_off_last(
    log: EventLog, fresh: np.ndarray | None, is_scored: np.ndarray, with_test: bool
) -> Split | None:
    is_case, held = log.is_target, 2 if with_test else 1
    cases = None if is_case is None else spool.where(log.scratch, len(is_case), is_case.__getitem__)
    bounds = log.starts if cases is None else cases.searchsorted(log.starts)
    is_long = np.diff(bounds) > held
    users = np.flatnonzero(is_long & is_scored)
    validation, last = bounds[users + 1] - held, bounds[users + 1] - 1
    if cases is not None:
        validation, last = cases[validation], cases[last]
    if fresh is not None:
        is_new = fresh[validation]
        users, validation, last = users[is_new], validation[is_new], last[is_new]
    if not len(users):
        return None
    training_ends = log.starts[1:].copy()
    training_ends[users] = validation

    def trains(span: slice) -> np.ndarray:
        events = np.arange(span.start, span.stop)
        return events < training_ends[log.users_at(events)]

    train = spool.where(log.scratch, len(log.items), trains)
    protocol = {"split": "last", "users_too_short_to_hold_out": int((is_scored & ~is_long).sum())}
    return Split(train, validation, last if with_test else last[:0], protocol)


def _split_at_moments(
    log: EventLog,
    config: DataConfig,
    fresh: np.ndarray | None,
    is_scored: np.ndarray,
    with_test: bool,
) -> Split | None:
    """Nothing from the first cut on trains, not even an event that is not scored."""
    times = log.times
    assert times is not None
    masks = [mask for mask in (fresh, log.is_target) if mask is not None]

    def can_be_held_out(span: slice) -> np.ndarray:
        users = log.users_at(np.arange(span.start, span.stop))
        return np.all([is_scored[users], *(mask[span] for mask in masks)], 0)

    cases = spool.where(log.scratch, len(times), can_be_held_out)
    if not len(cases):
        return None
    case_times = spool.spooled(log.scratch, np.int64, (times[part] for part in spool.parts(cases)))
    if config.horizon:
        horizon = horizon_seconds(config.horizon) * SECOND
        end = last_time(times, horizon) + 1
        moments = _horizons_back(end, horizon, 2 if with_test else 1)
        if fresh is not None:  # the new data may be short, and each part needs some of it
            shares = np.arange(1, len(moments) + 1) / (len(moments) + 1)
            moments = np.maximum(moments, _quantiles(case_times, (shares * len(cases)).astype(int)))
    else:
        moments = _quantiles(case_times, _cuts(len(cases), config, with_test))
        start = int(moments[-1])
        length = last_time(times, start - int(case_times.min())) - start
        # A single date stands for all the time since the one before it.
        horizon = max(length + 1 if length else start - latest_until(times, start - 1), SECOND)
    del case_times

    def cases_after(cuts_passed: int) -> np.ndarray:
        return spool.among(
            log.scratch,
            cases,
            lambda events: moments.searchsorted(times[events], "right") == cuts_passed,
        )

    validation, test = cases_after(1), cases_after(2)
    if config.horizon and fresh is not None and with_test and not len(validation):
        moments[0] = moments[1]  # as with one new day of a log of dates, so users take turns
        validation, test = _by_turns(log, test, 0), _by_turns(log, test, 1)
    train = log.before(moments[0])
    if not (len(train) and len(validation) and (len(test) or not with_test)):
        return None
    protocol = {"split": "time", "validation_from": isoformat(moments[0])}
    if with_test:
        protocol["test_from"] = isoformat(moments[1])
    test_from = int(moments[1]) if with_test else int(max(map(np.max, spool.parts(times)))) + 1
    periods = Periods(int(moments[0]), test_from, horizon)
    return Split(train, validation, test, protocol, periods=periods)


def _by_turns(log: EventLog, events: np.ndarray, turn: int) -> np.ndarray:
    """The events of every other person."""
    return spool.among(log.scratch, events, lambda part: log.people[log.users_at(part)] % 2 == turn)


def _horizons_back(end: int, horizon: int, count: int) -> np.ndarray:
    """Whole seconds, as a model is given them, and none before the earliest that an int64 holds."""
    end = -(-end // SECOND) * SECOND
    return np.array([max(end - back * horizon, -(2**63)) for back in range(count, 0, -1)], np.int64)


def _quantiles(times: np.ndarray, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """It reorders `times`."""
    times.partition(places)
    return times[places]


def split_rows(
    rows: LabelledRows,
    config: DataConfig,
    fresh: np.ndarray | None = None,
    *,
    with_test: bool = True,
) -> Split:
    """Labelled rows, in time order or else in file order. With `fresh`, only those."""
    if config.split == "last":
        raise RecpodError("--split last is for event logs. Labelled rows split in time order.")
    if config.horizon:
        raise RecpodError("--horizon is for lists of items. Labelled rows split by shares.")
    order = rows.order
    if order is None and rows.times is not None and not rows.scratch:
        order = np.argsort(rows.times, kind="stable")
    elif order is None:
        order = spool.where(rows.scratch, len(rows.labels))
    if fresh is not None:
        order = spool.among(rows.scratch, order, lambda positions: fresh[positions])
    cuts = _cuts(len(order), config, with_test)
    train, validation, test = np.split(order, cuts if with_test else [*cuts, len(order)])
    return Split(train, validation, test, {"split": "file order" if rows.times is None else "time"})


def _cuts(count: int, config: DataConfig, with_test: bool) -> list[int]:
    """Where validation and any test begin, among so many in order."""
    shares = [1 - config.validation_share]
    if with_test:
        shares = [1 - config.validation_share - config.test_share, 1 - config.test_share]
    return [min(int(count * share + 1e-6), count - 1) for share in shares]
