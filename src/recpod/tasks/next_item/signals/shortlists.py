"""The items that a history makes special, and the signals of each.

They are the history's own items, the items that go with those, and the leaders of the trends.
"""

from typing import NamedTuple

import numba
import numpy as np

from recpod.kernel_cache import frozen, kernel

MOST_EVENTS = 4096
"""Of a longer history, only the end is read."""
_OWN, _RELATED, _SOURCES = 120, 40, 200
"""A shortlist's most items from the history and from their neighbours, and how many of the
history's latest items are asked for neighbours."""
_HALF_LIVES = np.array([0.5, 2.0, 6.0])
_VISIT_HALF_LIVES = np.array([2.0, 8.0])
_EVENT_HALF_LIFE = 3.0

# The columns that `_read` adds up for each item of a history, and for each neighbour of those.
_COUNT, _FADED, _BY_VISIT, _BY_EVENT = 0, 1, 4, 6
_FIRST_AGE, _LAST_AGE, _LAST_VISIT, _LAST_EVENT = 7, 8, 9, 10
_TOGETHER, _COLUMNS = 11, 14
_WAYS = _COLUMNS - _TOGETHER
PERSONAL_SIGNALS = 30


class Neighbours(NamedTuple):
    """A sparse matrix with a row for each item: the items that go with it, and how closely."""

    bounds: np.ndarray
    items: np.ndarray
    weights: np.ndarray


class Shortlists(NamedTuple):
    """History `h` has the entries from `bounds[h]` to `bounds[h + 1]`, in the order of `items`."""

    bounds: np.ndarray
    items: np.ndarray
    signals: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


def shortlists(
    items: np.ndarray,
    seconds: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    nows: np.ndarray,
    *,
    horizon: float,
    visit_gap: int,
    neighbours: Neighbours,
    leaders: np.ndarray,
    with_own: bool,
) -> Shortlists:
    """An infinite `horizon` makes the signals blind to time: each event is then a visit."""
    events = map(frozen, (items, seconds, starts, ends, nows))
    related = map(frozen, (*neighbours, leaders))
    return Shortlists(*_shortlists(*events, horizon, visit_gap, *related, with_own))


@kernel
def _shortlists(
    items: np.ndarray,
    seconds: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    nows: np.ndarray,
    horizon: float,
    visit_gap: int,
    bounds: np.ndarray,
    neighbours: np.ndarray,
    closeness: np.ndarray,
    leaders: np.ndarray,
    with_own: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = len(starts) * (_OWN + _WAYS * _RELATED + len(leaders))
    listed, signals = np.empty(room, np.int32), np.empty((room, PERSONAL_SIGNALS), np.float32)
    list_bounds = np.zeros(len(starts) + 1, np.int64)
    for history in range(len(starts)):
        events = slice(max(starts[history], ends[history] - MOST_EVENTS), ends[history])
        first = list_bounds[history + 1] = list_bounds[history]
        had = items[events]
        if not len(had):
            continue
        most = len(had) + len(leaders)
        for item in had:
            most += bounds[item + 1] - bounds[item]
        most = min(most, len(bounds) - 1)
        slots = np.full(1 << int(np.log2(most) + 2), -1, np.int32)
        met, sums = np.empty(most, np.int32), np.empty((most, _COLUMNS), np.float32)
        ages = (nows[history] - seconds[events]) / horizon
        is_visit = np.diff(seconds[events]) > (visit_gap if horizon < np.inf else -np.inf)
        own, visits = _read(had, ages, is_visit, slots, met, sums)
        count = _add_neighbours(own, bounds, neighbours, closeness, slots, met, sums)
        for item in leaders:
            count = max(count, _slot(item, count, slots, met, sums) + 1)
        is_chosen = np.zeros(count, np.bool_)
        if with_own:
            habit = sums[:own, _FADED + 2] + sums[:own, _BY_VISIT + 1]
            _choose(habit, _OWN, is_chosen[:own])
        for way in range(_WAYS):
            _choose(sums[own:count, _TOGETHER + way], _RELATED, is_chosen[own:])
        for item in leaders:
            slot = _slot(item, count, slots, met, sums)
            is_chosen[slot] |= with_own or slot >= own
        chosen = np.flatnonzero(is_chosen)
        chosen = chosen[np.argsort(met[chosen])]
        stop = list_bounds[history + 1] = first + len(chosen)
        listed[first:stop] = met[chosen]
        _describe(sums[:count], chosen, own, visits, ages, signals[first:stop])
    return list_bounds, listed[: list_bounds[-1]], signals[: list_bounds[-1]]


@numba.njit(inline="always")
def _slot(item: int, count: int, slots: np.ndarray, met: np.ndarray, sums: np.ndarray) -> int:
    """The item's row of `sums`, by the hash table `slots`. A new item gets the row `count`."""
    place = (np.int64(item) * 0x9E3779B1 >> 8) & (len(slots) - 1)
    while slots[place] >= 0 and met[slots[place]] != item:
        place = (place + 1) & (len(slots) - 1)
    if slots[place] < 0:
        slots[place], met[count], sums[count] = count, item, 0
    return int(slots[place])


@numba.njit
def _read(
    had: np.ndarray,
    ages: np.ndarray,
    is_visit: np.ndarray,
    slots: np.ndarray,
    met: np.ndarray,
    sums: np.ndarray,
) -> tuple[int, int]:
    """From the latest event back. Returns the numbers of distinct items and of visits."""
    count = visit = 0
    for back in range(len(had)):
        event = len(had) - 1 - back
        visit += back > 0 and is_visit[event]
        slot = _slot(had[event], count, slots, met, sums)
        row = sums[slot]
        if slot == count:
            count += 1
            row[_LAST_AGE], row[_LAST_VISIT], row[_LAST_EVENT] = ages[event], visit, back
        row[_FIRST_AGE] = ages[event]
        row[_COUNT] += 1
        row[_BY_EVENT] += 2.0 ** (-back / _EVENT_HALF_LIFE)
        for column, half_life in enumerate(_HALF_LIVES):
            row[_FADED + column] += 2.0 ** (-ages[event] / half_life)
        for column, half_life in enumerate(_VISIT_HALF_LIVES):
            row[_BY_VISIT + column] += 2.0 ** (-visit / half_life)
    return count, visit + 1


@numba.njit
def _add_neighbours(
    own: int,
    bounds: np.ndarray,
    neighbours: np.ndarray,
    closeness: np.ndarray,
    slots: np.ndarray,
    met: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Three ways: from all of the history's items, from the recent ones and from the last few."""
    count = own
    for source in range(min(own, _SOURCES)):
        recent, last = np.log1p(sums[source, _FADED + 1]), sums[source, _BY_EVENT]
        for entry in range(bounds[met[source]], bounds[met[source] + 1]):
            slot = _slot(neighbours[entry], count, slots, met, sums)
            count = max(count, slot + 1)
            sums[slot, _TOGETHER] += closeness[entry]
            sums[slot, _TOGETHER + 1] += closeness[entry] * recent
            sums[slot, _TOGETHER + 2] += closeness[entry] * last
    return count


@numba.njit
def _choose(scores: np.ndarray, count: int, is_chosen: np.ndarray) -> None:
    """Mark the `count` highest scores, the earlier on a tie, as far as they are above zero."""
    lowest = np.partition(scores, len(scores) - count)[-count] if len(scores) > count else 0
    ties = count - np.count_nonzero(scores > lowest)
    for slot, score in enumerate(scores):
        if score > lowest or (score == lowest and score > 0 and ties > 0):
            is_chosen[slot] = True
            ties -= score == lowest


@numba.njit
def _describe(
    sums: np.ndarray, chosen: np.ndarray, own: int, visits: int, ages: np.ndarray, out: np.ndarray
) -> None:
    """Fill a row of `out` for each chosen item. No item off a shortlist has anything but zeros."""
    out[:] = 0
    out[:, 0] = 1
    out[:, 1] = np.log(len(ages))
    out[:, 2] = np.log(visits)
    out[:, 3] = np.log(len(ages) / own)
    out[:, 4] = np.log1p(10 * ages[-1])
    out[:, 5] = np.log1p(10 * ages[0])
    out[:, 6] = np.log1p(sums[:own, _FADED + 1].sum())
    all_visits = (1 - 2.0 ** (-visits / _VISIT_HALF_LIVES)) / (1 - 2.0 ** (-1 / _VISIT_HALF_LIVES))
    closest = np.array([sums[:, _TOGETHER + way].max() + 1e-9 for way in range(_WAYS)])
    most_had = sums[:own, _FADED + 2].max() + 1e-9
    for entry, slot in enumerate(chosen):
        row, signals = sums[slot], out[entry]
        for way in range(_WAYS):
            signals[7 + way] = np.log1p(10 * row[_TOGETHER + way])
            signals[10 + way] = row[_TOGETHER + way] / closest[way]
        if slot >= own:
            continue
        usual_gap = (row[_FIRST_AGE] - row[_LAST_AGE]) / max(row[_COUNT] - 1, 1)
        signals[13] = 1
        signals[14] = np.log(row[_COUNT])
        for column in range(len(_HALF_LIVES)):
            signals[15 + column] = np.log1p(3 * row[_FADED + column])
        for column in range(len(_VISIT_HALF_LIVES)):
            signals[18 + column] = np.log1p(20 * row[_BY_VISIT + column] / all_visits[column])
        signals[20] = np.log1p(20 * row[_COUNT] / visits)
        signals[21] = np.log1p(10 * row[_LAST_AGE])
        signals[22] = np.log1p(10 * row[_FIRST_AGE])
        signals[23] = np.log1p(10 * usual_gap)
        signals[24] = np.log1p(row[_LAST_AGE] / (usual_gap + 0.05)) * (usual_gap > 0)
        signals[25] = np.log1p(row[_LAST_VISIT])
        signals[26] = np.log1p(row[_LAST_EVENT])
        signals[27] = row[_BY_EVENT]
        signals[28] = row[_FADED + 2] / most_had
        signals[29] = row[_LAST_VISIT] == 0
