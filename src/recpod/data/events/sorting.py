"""Putting events in order: by user, and then by time."""

import numpy as np

from recpod.kernel_cache import frozen, kernel
from recpod.keys.buckets import AHEAD
from recpod.keys.ids import mix
from recpod.keys.machine import address_of, prefetch

_SHORT = 48
"""Up to so many events, insertion is the quickest sort."""


def tie_order(users: np.ndarray, items: np.ndarray, times: np.ndarray, seed: int) -> np.ndarray:
    """A hash of each event's keys and time, so that rows added to a log reorder none it had."""
    return mix(mix(mix(times ^ seed) ^ users.view(np.uint64)) ^ items.view(np.uint64))


def in_order(
    starts: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    times: np.ndarray | None,
    ties: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Items and times by user, then by time, then by `ties`, and then as they came."""
    if ties is not None and times is not None:
        order = np.argsort(ties, kind="stable")
        users, items, times = users[order], items[order], times[order]
    given = np.zeros(0, np.int64) if times is None else times
    ordered = np.empty(len(users), np.int32), np.empty(len(given), np.int64)  # in huge pages
    _group(starts, frozen(users), frozen(items), frozen(given), *ordered)
    return ordered[0], None if times is None else ordered[1]


@kernel
def _group(
    starts: np.ndarray,
    users: np.ndarray,
    given_items: np.ndarray,
    given_times: np.ndarray,
    items: np.ndarray,
    times: np.ndarray,
) -> None:
    ends, items_at, times_at = starts[:-1].copy(), address_of(items), address_of(times)
    for at, user in enumerate(users):
        soon = ends[users[min(at + AHEAD, len(users) - 1)]]
        prefetch(items_at + 4 * soon)
        prefetch(times_at + 8 * soon * (len(times) > 0))
        items[ends[user]] = given_items[at]
        if len(times):
            times[ends[user]] = given_times[at]
        ends[user] += 1
    for user in range(len(ends) if len(times) else 0):
        first, stop = starts[user], ends[user]
        for at in range(first + 1, stop):
            if times[at] >= times[at - 1]:
                continue
            if stop - first > _SHORT:
                order = first + np.argsort(times[first:stop], kind="mergesort")
                for place, (item, time) in enumerate(zip(items[order], times[order]), first):  # noqa: B905
                    items[place], times[place] = item, time
                break
            item, time, place = items[at], times[at], at
            while place > first and times[place - 1] > time:
                items[place], times[place] = items[place - 1], times[place - 1]
                place -= 1
            items[place], times[place] = item, time
