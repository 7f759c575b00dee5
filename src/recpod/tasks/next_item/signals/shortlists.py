"""The items that a history makes special, and the signals of each.

They are the history's own items, the items that go with those, and the leaders of the trends.
"""

from typing import NamedTuple

import numba
import numpy as np

from recpod.kernel_cache import frozen, kernel, uncounted
from recpod.tasks.next_item.signals.together import Together

MOST_EVENTS = 4096
"""Of a longer history, only the end is read."""
_OWN, _RELATED = 120, 25
"""A shortlist's most items from the history, and for each way in which others go with those."""
_NEIGHBOUR_SOURCES, _EASE_SOURCES = 150, 500
"""How many of a history's latest distinct items are asked what goes with them."""
_HALF_LIVES = np.array([0.5, 2.0, 6.0])
_VISIT_HALF_LIVES = np.array([1.5, 8.0])

# The columns that `_read` adds up for each item of a history, and for each neighbour of those.
_COUNT, _FADED, _BY_VISIT, _FIRST_AGE, _LAST_AGE, _LAST_VISIT = 0, 1, 4, 6, 7, 8
_TOGETHER, _EASE, _COLUMNS = 9, 12, 14
_WAYS = _COLUMNS - _TOGETHER
_PROBE_STEP = 0x9E3779B1
"""The frequent items fill the start of a hash table, so a search leaps on from there."""

NAMES = (
    *("is_listed", "events", "visits", "events_per_item", "idle", "tenure", "activity"),
    *("together", "together_lately", "together_last", "ease", "ease_lately"),
    *("closest", "closest_lately", "closest_last", "best_ease", "best_ease_lately"),
    *("is_own", "count", "count_short", "count_medium", "count_long"),
    *("share_of_last_visits", "share_of_recent_visits", "share_of_visits"),
    *("last_age", "first_age", "usual_gap", "overdue", "visits_since"),
    *("share_of_favourite", "in_last_visit"),
)
"""The personal signals, most of them on a log scale. The first are of the user, the next ten of
how the item goes with the history, and the rest of the user's own events with the item."""
_FIRST_TOGETHER, _FIRST_OWN = NAMES.index("together"), NAMES.index("is_own")
PERSONAL_SIGNALS = len(NAMES)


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
    *,
    now: int,
    horizon: float,
    visit_gap: int,
    together: Together,
    leaders: np.ndarray,
    with_own: bool,
) -> Shortlists:
    """An infinite `horizon` makes the signals blind to time: each event is then a visit."""
    events = map(frozen, (items, seconds, starts, ends))
    related = map(frozen, (*together, leaders))
    return Shortlists(*_shortlists(*events, now, horizon, visit_gap, *related, with_own))


@kernel
def _shortlists(
    items: np.ndarray,
    seconds: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    now: int,
    horizon: float,
    visit_gap: int,
    bounds: np.ndarray,
    neighbours: np.ndarray,
    closeness: np.ndarray,
    common: np.ndarray,
    places: np.ndarray,
    effects: np.ndarray,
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
        most = len(had) + len(leaders) + len(common)
        for item in had:
            most += bounds[item + 1] - bounds[item]
        most = min(most, len(bounds) - 1)
        slots = np.full(1 << int(np.log2(min(2 * most, len(bounds))) + 1), -1, np.int32)
        met, sums = np.empty(most, np.int32), np.empty((most, _COLUMNS), np.float32)
        ages = _ages(seconds[events], now, horizon)
        is_visit = np.diff(seconds[events]) > (visit_gap if horizon < np.inf else -np.inf)
        distinct, visits = _read(had, ages, is_visit, slots, met, sums)
        count = _add_neighbours(distinct, bounds, neighbours, closeness, slots, met, sums)
        totals = _ease_totals(distinct, places, effects, met, sums)
        count = _add_ease(count, common, totals, slots, met, sums)
        for item in leaders:
            count = max(count, _slot(item, count, slots, met, sums) + 1)
        is_chosen = np.zeros(count, np.bool_)
        if with_own:
            habit = sums[:distinct, _FADED + 2] + sums[:distinct, _BY_VISIT + 1]
            _choose(habit, _OWN, is_chosen[:distinct])
        for way in range(_WAYS):
            _choose(sums[distinct:count, _TOGETHER + way], _RELATED, is_chosen[distinct:])
        for item in leaders:
            slot = _slot(item, count, slots, met, sums)
            is_chosen[slot] |= with_own or slot >= distinct
        chosen = np.flatnonzero(is_chosen)
        chosen = chosen[np.argsort(met[chosen])]
        stop = list_bounds[history + 1] = first + len(chosen)
        listed[first:stop] = met[chosen]
        _describe(sums[:count], chosen, distinct, visits, ages, signals[first:stop])
    return list_bounds, listed[: list_bounds[-1]], signals[: list_bounds[-1]]


@numba.njit
def _ages(seconds: np.ndarray, now: int, horizon: float) -> np.ndarray:
    """A history that goes on past `now` is seen from its own last event. At most one horizon
    passes, or one event today would put all of an old log's out of mind."""
    ages, passed = np.empty(len(seconds)), max(seconds[-1] - now, 0)
    for event, second in enumerate(seconds):
        since_now = min(now + passed - max(second, now), horizon)
        ages[event] = (since_now + max(now - second, 0)) / horizon
    return ages


@numba.njit(inline="always")
def _slot(item: int, count: int, slots: np.ndarray, met: np.ndarray, sums: np.ndarray) -> int:
    """The item's row of `sums`, by the hash table `slots`. A new item gets the row `count`."""
    place = item & (len(slots) - 1)  # in a small catalogue, no two items have the same
    while slots[place] >= 0 and met[slots[place]] != item:
        place = (place + _PROBE_STEP) & (len(slots) - 1)
    if slots[place] < 0:
        slots[place], met[count] = count, item
        for column in range(_COLUMNS):
            sums[count, column] = 0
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
    fading = np.empty(_FIRST_AGE - _FADED)
    for back in range(len(had)):
        event = len(had) - 1 - back
        visit += back > 0 and is_visit[event]
        slot = _slot(had[event], count, slots, met, sums)
        row = sums[slot]
        if slot == count:
            count += 1
            row[_LAST_AGE], row[_LAST_VISIT] = ages[event], visit
        row[_FIRST_AGE] = ages[event]
        row[_COUNT] += 1
        if not back or ages[event] != ages[event + 1]:  # a basket's lines fade alike
            for column, half_life in enumerate(_HALF_LIVES):
                fading[column] = 2.0 ** (-ages[event] / half_life)
        if not back or is_visit[event]:
            for column, half_life in enumerate(_VISIT_HALF_LIVES):
                fading[_BY_VISIT - _FADED + column] = 2.0 ** (-visit / half_life)
        for column, weight in enumerate(fading):
            row[_FADED + column] += weight
    return count, visit + 1


@uncounted
def _add_neighbours(
    distinct: int,
    bounds: np.ndarray,
    neighbours: np.ndarray,
    closeness: np.ndarray,
    slots: np.ndarray,
    met: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Three ways: from all of the history's items, the recent ones and the last visits."""
    count = distinct
    for source in range(min(distinct, _NEIGHBOUR_SOURCES)):
        recent, last = np.log1p(sums[source, _FADED + 1]), sums[source, _BY_VISIT]
        for entry in range(bounds[met[source]], bounds[met[source] + 1]):
            slot = _slot(neighbours[entry], count, slots, met, sums)
            count = max(count, slot + 1)
            sums[slot, _TOGETHER] += closeness[entry]
            sums[slot, _TOGETHER + 1] += closeness[entry] * recent
            sums[slot, _TOGETHER + 2] += closeness[entry] * last
    return count


@numba.njit
def _ease_totals(
    distinct: int, places: np.ndarray, effects: np.ndarray, met: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Two ways: from all of the history's items, and from the recent ones."""
    totals = np.zeros((2, len(effects)), np.float32)
    overall, lately = totals[0], totals[1]
    for source in range(min(distinct, _EASE_SOURCES)):
        if places[met[source]] >= 0:
            row, weight = effects[places[met[source]]], np.log1p(sums[source, _FADED + 1])
            for place in range(len(row)):
                overall[place] += row[place]
                lately[place] += weight * row[place]
    return totals


@uncounted
def _add_ease(
    count: int,
    common: np.ndarray,
    totals: np.ndarray,
    slots: np.ndarray,
    met: np.ndarray,
    sums: np.ndarray,
) -> int:
    for place, item in enumerate(common):
        slot = _slot(item, count, slots, met, sums)
        count = max(count, slot + 1)
        sums[slot, _EASE], sums[slot, _EASE + 1] = totals[0, place], totals[1, place]
    return count


@numba.njit
def _choose(scores: np.ndarray, count: int, is_chosen: np.ndarray) -> None:
    """Mark the `count` highest scores, the earlier on a tie, as far as they are above zero."""
    best, filled = np.empty(count, np.int64), 0
    for slot, score in enumerate(scores):
        if score > (scores[best[-1]] if filled == count else 0):
            filled = min(filled + 1, count)
            place = filled - 1
            while place and scores[best[place - 1]] < score:
                best[place] = best[place - 1]
                place -= 1
            best[place] = slot
    for slot in best[:filled]:
        is_chosen[slot] = True


@numba.njit
def _describe(
    sums: np.ndarray,
    chosen: np.ndarray,
    distinct: int,
    visits: int,
    ages: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill a row of `out` for each chosen item, in the order of `NAMES`."""
    out[:] = 0
    out[:, 0] = 1
    out[:, 1] = np.log(len(ages))
    out[:, 2] = np.log(visits)
    out[:, 3] = np.log(len(ages) / distinct)
    out[:, 4] = np.log1p(10 * ages[-1])
    out[:, 5] = np.log1p(10 * ages[0])
    out[:, 6] = np.log1p(sums[:distinct, _FADED + 1].sum())
    all_visits = (1 - 2.0 ** (-visits / _VISIT_HALF_LIVES)) / (1 - 2.0 ** (-1 / _VISIT_HALF_LIVES))
    closest = np.array([max(sums[:, _TOGETHER + way].max(), 0) + 1e-3 for way in range(_WAYS)])
    most_had = sums[:distinct, _FADED + 2].max() + 1e-9
    for entry, slot in enumerate(chosen):
        row, signals = sums[slot], out[entry]
        for way in range(_WAYS):
            signals[_FIRST_TOGETHER + way] = np.arcsinh(20 * row[_TOGETHER + way])
            signals[_FIRST_TOGETHER + _WAYS + way] = max(row[_TOGETHER + way] / closest[way], -1)
        if slot < distinct:
            _describe_own(row, visits, all_visits, most_had, signals[_FIRST_OWN:])


@numba.njit(inline="always")
def _describe_own(
    row: np.ndarray, visits: int, all_visits: np.ndarray, most_had: float, signals: np.ndarray
) -> None:
    usual_gap = (row[_FIRST_AGE] - row[_LAST_AGE]) / max(row[_COUNT] - 1, 1)
    values = (
        1.0,
        np.log(1.0 * row[_COUNT]),
        np.log1p(3.0 * row[_FADED]),
        np.log1p(3.0 * row[_FADED + 1]),
        np.log1p(3.0 * row[_FADED + 2]),
        np.log1p(20 * row[_BY_VISIT] / all_visits[0]),
        np.log1p(20 * row[_BY_VISIT + 1] / all_visits[1]),
        np.log1p(20.0 * row[_COUNT] / visits),
        np.log1p(10.0 * row[_LAST_AGE]),
        np.log1p(10.0 * row[_FIRST_AGE]),
        np.log1p(10.0 * usual_gap),
        np.log1p(row[_LAST_AGE] / (usual_gap + 0.05)) * (usual_gap > 0),
        np.log(1.0 + row[_LAST_VISIT]),
        row[_FADED + 2] / most_had,
        1.0 * (row[_LAST_VISIT] == 0),
    )
    for column, value in enumerate(values):
        signals[column] = value
