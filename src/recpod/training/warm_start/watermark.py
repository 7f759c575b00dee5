"""Which events or rows a run has trained on, so that none of them is ever scored as new.

The watermark is part of a run's warm state, and covers the runs before it too.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.numpy
import xxhash

from recpod.data.events.log import EventLog
from recpod.data.holdout.overlap import RowSample
from recpod.data.rows.labelled import LabelledRows
from recpod.errors import RecpodError
from recpod.io.spool import parts, spooled, thin, zeros
from recpod.keys.ids import keys_of, mix
from recpod.keys.index import KeyIndex
from recpod.schema import SECOND
from recpod.training.warm_start.source import WARM_STATE

WarmState = Mapping[str, np.ndarray]
UNTIL, ROWS = "until", "rows"
_MONTH = 30 * 86400 * SECOND
_USERS = tuple(f"users/{part}" for part in ("key", "time", "count", "digest"))
"""Where the fields of each user's `_Marks` are stored."""
_HASHES, _TIMES, _LIMIT = (f"sample/{part}" for part in ("hashes", "times", "limit"))
_GUESTS = "guests"
"""The keys of those users who are only a guest's session."""


class _Marks(NamedTuple):
    """Places in users' histories. A log without times has a single moment."""

    users: np.ndarray  # keys
    times: np.ndarray
    counts: np.ndarray  # the user's events at that moment, up to and with this one
    digests: np.ndarray  # the sum of those events' hashes

    def take(self, positions: np.ndarray) -> "_Marks":
        return _Marks(*(column[positions] for column in self))


def stored(run: Path | None) -> WarmState:
    """It is empty for a bundle, and for a run that kept none."""
    if run is None or not (run / WARM_STATE).exists():
        return {}
    try:
        return safetensors.numpy.load_file(run / WARM_STATE)
    except safetensors.SafetensorError as error:
        raise RecpodError(f"{run / WARM_STATE} is damaged: {error}. Restore it.") from None


def unchanged(before: WarmState) -> dict[str, np.ndarray]:
    """The watermark after data of which nothing was new."""
    return {name: before[name] for name in (UNTIL, ROWS, _GUESTS, *_USERS) if name in before}


def record_events(log: EventLog, trained: np.ndarray, before: WarmState) -> dict[str, np.ndarray]:
    """Each user's last trained event. `trained` rises, and holds the start of each history."""
    pieces, item_hashes = [], mix(log.item_keys)
    for first, block in log.blocks():
        begin, end = trained.searchsorted([first, first + len(block.items)])
        marks = _mark_events(block, item_hashes).take(trained[begin:end] - first)
        pieces.append(marks.take(_last_of_each(marks.users)))
    if _USERS[0] in before:
        pieces.insert(0, _Marks(*(before[name] for name in _USERS)))
    marks = _Marks(*map(np.concatenate, zip(*pieces, strict=True)))
    if _USERS[0] in before:
        marks = marks.take(np.lexsort((marks.times, marks.users)))
        marks = marks.take(_last_of_each(marks.users))
    guests = np.append(before.get(_GUESTS, marks.users[:0]), keys_of(log.user_ids)[log.is_guest])
    return dict(zip(_USERS, marks, strict=True)) | {_GUESTS: np.unique(guests)}


def learned_events(log: EventLog, before: WarmState) -> np.ndarray:
    """Without times, a history counts only if it begins as the one that was trained on."""
    trained = _Marks(*(before[name] for name in _USERS))
    index, item_hashes = KeyIndex(trained.users), mix(log.item_keys)
    begins_alike = np.zeros(len(trained.users), bool)

    def learned(block: EventLog) -> np.ndarray:
        events = _mark_events(block, item_hashes)
        users = index.find(events.users)
        last = trained.take(users)
        is_earlier = (users >= 0) & (events.times < last.times)
        is_tied = (users >= 0) & (events.times == last.times)
        is_last = is_tied & (events.counts == last.counts) & (events.digests == last.digests)
        begins_alike[users[is_last]] = True
        if_tied = np.where(begins_alike[users], events.counts <= last.counts, log.times is not None)
        return is_earlier | (is_tied & if_tied)

    return spooled(log.scratch, bool, (learned(block) for _, block in log.blocks()))


def last_trained(user_ids: pa.Array, before: WarmState) -> tuple[np.ndarray, np.ndarray]:
    """For each user: how many events trained if there are no times, and else the last's second."""
    marks = _Marks(*(before[name] for name in _USERS))
    users = KeyIndex(marks.users).find(keys_of(user_ids))
    seconds = np.where(users < 0, np.iinfo(np.int64).min, marks.times[users] // SECOND)
    return np.where(users < 0, 0, marks.counts[users]), seconds


def absent_users(log: EventLog, before: WarmState) -> int:
    """How many earlier users the log lacks. Guests are not expected back."""
    users = before[_USERS[0]]
    accounted_for = np.append(keys_of(log.user_ids), before.get(_GUESTS, users[:0]))
    return int(np.isin(users, accounted_for, invert=True).sum())


def record_rows(
    rows: LabelledRows, trained: np.ndarray, before: WarmState
) -> dict[str, np.ndarray]:
    if rows.times is None:
        count = int(trained.max()) + 1
        return {ROWS: np.array([count, _digest(rows, count)], np.uint64)}
    first, last = np.quantile(rows.times[thin(trained, 1 << 16)], [0.01, 0.99], method="lower")
    # One date far in the future would make every later row old.
    limit = min(int(last) + max(int(last) - int(first), _MONTH), 2**63 - 1)
    blocks = (rows.times[part] for part in parts(trained))
    latest = [times.max(where=times <= limit, initial=last) for times in blocks]
    return {UNTIL: np.append(latest, before.get(UNTIL, rows.times[:0])).max()[None]}


def learned_rows(rows: LabelledRows, before: WarmState) -> np.ndarray:
    """Without times, the first rows, if they are those that were trained on."""
    if rows.times is not None:
        until = before[UNTIL][0]
        return spooled(rows.scratch, bool, (times <= until for times in parts(rows.times)))
    learned = zeros(rows.scratch, bool, len(rows.labels))
    learned[: same_labels(rows, *before[ROWS].tolist())] = True
    return learned


def same_labels(rows: LabelledRows, count: int, digest: int) -> int:
    """`count` if the rows begin with the labels that `ROWS` records, and else 0."""
    return count if _digest(rows, count) == digest else 0


def record_sample(
    rows: LabelledRows, trained: np.ndarray, before: WarmState | None
) -> dict[str, np.ndarray]:
    """Hashes of the trained rows. `before` is None for a run that starts afresh."""
    earlier = None if before is None else sampled_rows(before)
    if before is not None and earlier is None:  # it would lack the earlier runs' rows
        return {}
    sample = RowSample.of(rows, trained, earlier)
    record = {_HASHES: sample.hashes, _LIMIT: np.array([sample.limit], np.uint64)}
    return record if sample.times is None else record | {_TIMES: sample.times}


def sampled_rows(before: WarmState) -> RowSample | None:
    if _HASHES not in before:
        return None
    return RowSample(before[_HASHES], before.get(_TIMES), int(before[_LIMIT][0]))


def _digest(rows: LabelledRows, count: int) -> int:
    return xxhash.xxh3_64_intdigest(rows.labels[:count].data)


def _mark_events(log: EventLog, item_hashes: np.ndarray) -> _Marks:
    users = keys_of(log.user_ids)[log.users]
    times = np.zeros(len(users), np.int64) if log.times is None else log.times
    events = np.arange(len(users))
    begins_moment = np.append(True, (np.diff(users) != 0) | (np.diff(times) != 0))
    firsts = np.maximum.accumulate(events * begins_moment)
    hashes = item_hashes[log.items]
    sums = hashes.cumsum()
    return _Marks(users, times, events - firsts + 1, sums - sums[firsts] + hashes[firsts])


def _last_of_each(users: np.ndarray) -> np.ndarray:
    return np.append(np.diff(users) != 0, True)[: len(users)]
