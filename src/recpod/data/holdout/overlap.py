"""Which events or rows of one data set are copies of those of another.

Two honest rows can be equal, and people do things again. So a twin is taken for a copy only where
chance does not explain it, and one old row accounts for at most one new one.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import BLOCK, LabelledRows
from recpod.io import spool
from recpod.keys.ids import keys_of, mix
from recpod.keys.index import KeyIndex

MOST_SAMPLED_ROWS = 1 << 19
_EVERY_HASH = 2**64 - 1
_RARE = 0.01
"""Honest twins are too few to move a score if less than this share of the old data has one."""
_UNLIKELY = 1e-4


def copied_events(new: EventLog, old: EventLog) -> np.ndarray:
    """A mask over `new`. With times in both, a copy has the same user, item and time.

    Without, the same user and item may be a repeat. It is a copy if people hardly ever repeat, or
    if one of the logs holds all that the other has of these users.
    """
    timed = new.times is not None and old.times is not None
    hashes = np.concatenate([_event_hashes(block, new, timed) for _, block in new.blocks()])
    is_copy = _copies(hashes, (_event_hashes(block, old, timed) for _, block in old.blocks()))
    if timed or is_copy.all() or not is_copy.any():
        return is_copy
    is_shared = np.isin(keys_of(old.user_ids), keys_of(new.user_ids))
    holds_all_old = is_copy.sum() == np.diff(old.starts)[is_shared].sum()
    return is_copy if holds_all_old or _repeat_share(old) < _RARE else np.zeros_like(is_copy)


def _event_hashes(block: EventLog, log: EventLog, timed: bool) -> np.ndarray:
    users, items = mix(keys_of(block.user_ids))[block.users], log.item_keys[block.items]
    return _with_times(mix(users ^ items.view(np.uint64)), block.times if timed else None)


def _repeat_share(log: EventLog) -> float:
    repeats = 0
    for _, block in log.blocks():
        hashes = _event_hashes(block, log, timed=False)
        targets = hashes if block.is_target is None else hashes[block.is_target]
        repeats += len(targets) - len(np.unique(targets))
    return repeats / len(log.items)


@dataclass(frozen=True)
class RowSample:
    """The hashes of all rows, or of many rows those up to `limit`, with any times.

    Equal rows have one hash, so they are in the sample together or not at all.
    """

    hashes: np.ndarray
    times: np.ndarray | None
    limit: int = _EVERY_HASH

    @staticmethod
    def of(
        rows: LabelledRows, positions: np.ndarray, earlier: "RowSample | None" = None
    ) -> "RowSample":
        no_times = None if rows.times is None else np.zeros(0, np.int64)
        sample = earlier or RowSample(np.zeros(0, np.uint64), no_times)
        for part in spool.parts(positions, BLOCK):
            hashes, limit = np.append(sample.hashes, _row_hashes(rows, part)), sample.limit
            while np.count_nonzero(hashes <= np.uint64(limit)) > MOST_SAMPLED_ROWS and limit:
                limit //= 2
            stays, times = hashes <= np.uint64(limit), None
            if sample.times is not None and rows.times is not None:
                times = np.append(sample.times, rows.times[part])[stays]
            sample = RowSample(hashes[stays], times, limit)
        return sample

    @property
    def is_whole(self) -> bool:
        return self.limit == _EVERY_HASH

    @property
    def tells_every_row(self) -> bool:
        """Whether it has all rows, and hardly any two of them are equal."""
        return self.is_whole and _twins_are_rare(_with_times(self.hashes, self.times))


def copied_rows(new: LabelledRows, old: RowSample, same_labels: int = 0) -> np.ndarray | None:
    """A mask over `new`, or None if it has copies that cannot be told from the other rows.

    `same_labels` is the number of rows of the old data, if `new` begins with all their labels.
    """
    everything = spool.where(new.scratch, len(new.labels))
    hashes = np.concatenate([_row_hashes(new, part) for part in spool.parts(everything, BLOCK)])
    sampled = np.flatnonzero(hashes <= np.uint64(old.limit))
    hashes, old_hashes = hashes[sampled], old.hashes
    if new.times is not None and old.times is not None:
        hashes = _with_times(hashes, new.times[sampled])
        old_hashes = _with_times(old_hashes, old.times)
    is_copy = np.zeros(len(new.labels), bool)
    is_copy[:same_labels] = np.isin(hashes[sampled < same_labels], old_hashes).all()
    has_twin = _copies(hashes, [old_hashes])
    if not has_twin.any():
        return is_copy
    holds_all_old = has_twin.sum() == len(old_hashes) and _unlikely_to_hold_all(hashes, old_hashes)
    if not (holds_all_old or _exceeds_chance(hashes, old_hashes)):
        return is_copy
    if old.is_whole and (holds_all_old or has_twin.all() or _twins_are_rare(old_hashes)):
        return is_copy | has_twin
    return is_copy if is_copy.any() else None


def _exceeds_chance(new: np.ndarray, old: np.ndarray) -> bool:
    """Whether too many new rows equal a row that the old data has only once.

    An honest row does so with the chance 2 * doubles / rows (Good 1953).
    """
    values, counts = np.unique(old, return_counts=True)
    expected = len(new) * 2 * np.count_nonzero(counts == 2) / len(old)
    observed = np.isin(new, values[counts == 1]).sum()
    return bool(observed > 1.5 * expected + 5 * np.sqrt(expected))


def _unlikely_to_hold_all(new: np.ndarray, old: np.ndarray) -> bool:
    """Whether so many honest rows would seldom have each old row as often as the old data does."""
    _, counts = np.unique(old, return_counts=True)
    chances = scipy.special.betainc(counts, counts, len(new) / (len(new) + len(old)))
    return bool(chances.prod() < _UNLIKELY)


def _twins_are_rare(hashes: np.ndarray) -> bool:
    return len(hashes) - len(np.unique(hashes)) < _RARE * len(hashes)


def _row_hashes(rows: LabelledRows, positions: np.ndarray) -> np.ndarray:
    """Of the label and the features. Runs store them, so they must never change."""
    features = rows.features.take(positions)
    hashes = mix(rows.labels[positions].astype(np.int64) + 1)
    for numbers in features.numbers.T:
        bits = np.where(np.isnan(numbers), np.uint32(0xFFFFFFFF), numbers.view(np.uint32))
        hashes = mix(hashes ^ bits)
    for cells in features.cells.values():
        sums = np.append(np.uint64(0), mix(~cells.keys).cumsum())
        hashes = mix(hashes ^ (sums[cells.firsts + cells.counts] - sums[cells.firsts]))
    return hashes


def _with_times(hashes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    return hashes if times is None else mix(hashes ^ times.view(np.uint64))


def _copies(new: np.ndarray, old_parts: Iterable[np.ndarray]) -> np.ndarray:
    """Of the `new` entries with one hash, as many of the first as the old parts have."""
    values, groups, sizes = np.unique(new, return_inverse=True, return_counts=True)
    index, old_counts = KeyIndex(values.view(np.int64)), np.zeros(len(values), np.int64)
    for part in old_parts:
        places = index.find(part.view(np.int64))
        np.add.at(old_counts, places[places >= 0], 1)
    earlier = np.empty(len(new), np.int64)
    group_firsts = np.repeat(sizes.cumsum() - sizes, sizes)
    earlier[np.argsort(groups, kind="stable")] = np.arange(len(new)) - group_firsts
    return earlier < old_counts[groups]
