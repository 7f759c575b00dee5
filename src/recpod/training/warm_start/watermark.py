"""Which events or rows a run has trained on, so that a warm start never holds one of them out.

Its record is carried, and covers the runs before it too.
"""

from collections.abc import Mapping

import numpy as np
import xxhash

from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import LabelledRows
from recpod.io.spool import parts, spooled, thin, zeros
from recpod.keys.ids import keys_of, mix
from recpod.keys.index import KeyIndex
from recpod.schema import SECOND

Carried = Mapping[str, np.ndarray]
UNTIL, _ROWS = "until", "rows"
_MONTH = 30 * 86400 * SECOND
_USERS = tuple(f"users/{part}" for part in ("key", "time", "count", "digest"))
"""Of each user's last trained moment: the number of events trained at it, and a sum of their
hashes. A log without times has a single moment."""


def unchanged(before: Carried) -> dict[str, np.ndarray]:
    """The record after data of which nothing was new."""
    return {name: before[name] for name in (UNTIL, _ROWS, *_USERS) if name in before}


def record_events(log: EventLog, trained: np.ndarray, before: Carried) -> dict[str, np.ndarray]:
    """`trained` rises, and holds the start of each history."""
    found, hashes = [], mix(log.item_keys)
    for first, block in log.blocks():
        own = trained[slice(*trained.searchsorted([first, first + len(block.items)]))] - first
        keys, times, places, sums = _by_event(block, hashes)
        last = own[np.append(np.diff(keys[own]) != 0, True)[: len(own)]]
        found.append([keys[last], times[last], places[last] + 1, sums[last]])
    record = list(map(np.concatenate, zip(*found, strict=True)))
    if _USERS[0] in before:
        both = [np.append(before[name], own) for name, own in zip(_USERS, record, strict=True)]
        order = np.lexsort((both[1], both[0]))
        record = [own[order[np.append(np.diff(both[0][order]) != 0, True)]] for own in both]
    return dict(zip(_USERS, record, strict=True))


def learned_events(log: EventLog, before: Carried) -> np.ndarray:
    """Without times, a history counts only if it begins as the one that was trained on."""
    known, until, count, digest = (before[name] for name in _USERS)
    index, alike, hashes = KeyIndex(known), np.zeros(len(known), bool), mix(log.item_keys)

    def learned(block: EventLog) -> np.ndarray:
        keys, times, places, sums = _by_event(block, hashes)
        tied = ((at := index.find(keys)) >= 0) & (times == until[at])
        alike[at[tied & (places + 1 == count[at]) & (sums == digest[at])]] = True
        among_tied = np.where(alike[at], places < count[at], log.times is not None)
        return (tied & among_tied) | ((at >= 0) & (times < until[at]))

    return spooled(log.scratch, bool, (learned(block) for _, block in log.blocks()))


def absent_users(log: EventLog, before: Carried) -> int:
    return int(np.isin(before[_USERS[0]], keys_of(log.user_ids), invert=True).sum())


def record_rows(rows: LabelledRows, trained: np.ndarray, before: Carried) -> dict[str, np.ndarray]:
    if rows.times is not None:
        first, last = np.quantile(rows.times[thin(trained, 1 << 16)], [0.01, 0.99], method="lower")
        limit = min(int(last) + max(int(last) - int(first), _MONTH), 2**63 - 1)
        times = (rows.times[part] for part in parts(trained))
        # One date far in the future would make every later row old.
        latest = [own.max(where=own <= limit, initial=last) for own in times]
        return {UNTIL: np.append(latest, before.get(UNTIL, rows.times[:0])).max()[None]}
    count = int(trained.max()) + 1
    return {_ROWS: np.array([count, _digest(rows, count)], np.uint64)}


def learned_rows(rows: LabelledRows, before: Carried) -> np.ndarray:
    """Without times, the first rows, if they are those that were trained on."""
    if rows.times is not None:
        return spooled(rows.scratch, bool, (own <= before[UNTIL][0] for own in parts(rows.times)))
    count, digest = before[_ROWS].tolist()
    learned = zeros(rows.scratch, bool, len(rows.labels))
    learned[:count] = _digest(rows, count) == digest
    return learned


def _digest(rows: LabelledRows, count: int) -> int:
    return xxhash.xxh3_64_intdigest(rows.labels[:count].data)


def _by_event(log: EventLog, item_hashes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Its user's key, its time, its place among that user's at that time, and their sum so far."""
    keys = keys_of(log.user_ids)[log.users]
    times = np.zeros(len(keys), np.int64) if log.times is None else log.times
    begins = np.append(True, (np.diff(keys) != 0) | (np.diff(times) != 0))
    firsts = np.maximum.accumulate(np.arange(len(keys)) * begins)
    hashes = item_hashes[log.items]
    sums = hashes.cumsum()
    return keys, times, np.arange(len(keys)) - firsts, sums - sums[firsts] + hashes[firsts]
