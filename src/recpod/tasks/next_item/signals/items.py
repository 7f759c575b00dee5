"""What is known of each item at one moment: how much it is wanted, and how often wanted again."""

from typing import NamedTuple

import numpy as np

from recpod.kernel_cache import kernel

HALF_LIVES = np.array([1 / 40, 1 / 14, 0.2, 0.5, 1.0, 2.0, 6.0, np.inf])
"""In horizons, as are all the times that the signals hold."""
_LATELY, _PACE = 2, 4
_FIRST_TIMES = np.array([2, 5])
"""The half-lives under which the users who are new to an item are counted too."""
_STEADYING = 10
"""A short trend needs about so many visits to outweigh the next longer one."""

SHARE_NOW, USUAL_SHARE, USERS = range(3)
"""The first signals: the logs of two shares of all visits, and of 1 more than the item's users."""


_FEWEST_VISITS = 100
"""A trend outlasts so many live visits, however quiet the end of the log was."""


class ItemCounts(NamedTuple):
    """Each array has a row for each item. Times are in horizons."""

    faded: np.ndarray
    """Its visits, under each of `HALF_LIVES`."""
    first_times: np.ndarray
    users: np.ndarray
    repeaters: np.ndarray
    gaps: np.ndarray
    """The sum of the times between a user's visits with it."""
    youngest: np.ndarray
    oldest: np.ndarray

    @staticmethod
    def of(
        items: np.ndarray,
        ages: np.ndarray,
        starts: np.ndarray,
        is_target: np.ndarray,
        size: int,
        visit_gap: float,
    ) -> "ItemCounts":
        """`ages` are how long ago each event was."""
        return ItemCounts(*_count(items, ages, starts, is_target, size, visit_gap))

    @property
    def trend(self) -> np.ndarray:
        return self.faded[:, _LATELY].astype(np.float32)

    @property
    def time_a_visit(self) -> float:
        """How much time passed from one visit to the next, lately."""
        visits = max(self.faded[:, _PACE].sum(), _FEWEST_VISITS / HALF_LIVES[_LATELY])
        return float(HALF_LIVES[_PACE] / np.log(2) / visits)

    def with_more_items(self, count: int) -> "ItemCounts":
        padded = (np.pad(array, [(0, count)] + [(0, 0)] * (array.ndim - 1)) for array in self)
        never = np.full(count, self.youngest.max())
        return ItemCounts(*padded)._replace(youngest=np.append(self.youngest, never))

    def after(self, items: np.ndarray, time_a_visit: float) -> "ItemCounts":
        """With these visits, each of which moves the clock on. Their users are not known, so they
        are taken to be new to an item as often as its earlier ones were."""
        size, passed = len(self.users), time_a_visit * len(items)
        ages = time_a_visit * np.arange(len(items))[::-1]
        fresh = np.stack([np.bincount(items, 2 ** (-ages / h), size) for h in HALF_LIVES], 1)
        kept, visits = 2 ** (-passed / HALF_LIVES), self.faded[:, -1]
        new_share = np.where(visits > 0, self.users / visits.clip(min=1), 1)
        youngest, oldest = self.youngest + passed, (self.oldest + passed) * (visits > 0)
        np.minimum.at(youngest, items, ages)
        np.maximum.at(oldest, items, ages)
        first_times = self.first_times * kept[_FIRST_TIMES]
        first_times += fresh[:, _FIRST_TIMES] * new_share[:, None]
        repeats = fresh[:, -1] * (1 - new_share)
        growth = 1 + repeats / (visits - self.users).clip(min=1)
        users = self.users + fresh[:, -1] - repeats
        faded = self.faded * kept + fresh
        repeaters, gaps = self.repeaters * growth, self.gaps * growth
        return ItemCounts(faded, first_times, users, repeaters, gaps, youngest, oldest)


def item_signals(counts: ItemCounts) -> np.ndarray:
    faded, first_times, users, repeaters, gaps, youngest, oldest = counts
    visits, shares = faded[:, -1], _log_shares(faded)
    columns = [
        _share_now(faded),
        shares[:, -3],
        np.log1p(users),
        np.log1p(faded[:, _LATELY]),
        *np.diff(shares).T,
        *(_log_shares(first_times) - shares[:, _FIRST_TIMES]).T,
        np.log((repeaters + 0.5) / (users + 5)),
        np.log((visits + 2) / (users + 2)),
        np.log((gaps + 2) / (visits - users + 1)),
        np.log(youngest + 0.02),
        np.log(oldest + 0.02),
    ]
    return np.stack(columns, 1).astype(np.float32)


def _share_now(faded: np.ndarray) -> np.ndarray:
    """A busy item is judged by its last hours, and a rare one by its last months."""
    shares = (faded[:, -1] + 0.3) / (faded[:, -1].sum() + 1)
    for counts in faded.T[-2:0:-1]:
        shares = (counts + _STEADYING) / (counts.sum() + _STEADYING / shares)
    return np.log(shares)


def _log_shares(counts: np.ndarray) -> np.ndarray:
    """Shares, unlike counts, mean the same in a quiet week as in a busy one."""
    smoothed = counts + 0.05
    return np.log(smoothed / (counts.sum(0) + 1))


@kernel
def _count(
    items: np.ndarray,
    ages: np.ndarray,
    starts: np.ndarray,
    is_target: np.ndarray,
    size: int,
    visit_gap: float,
) -> tuple[np.ndarray, ...]:
    """An item counts once in a visit, however many lines it has there."""
    faded = np.zeros((size, len(HALF_LIVES)))
    first_times = np.zeros((size, len(_FIRST_TIMES)))
    users, repeaters, gaps = np.zeros(size), np.zeros(size), np.zeros(size)
    youngest, oldest = np.full(size, ages.max()), np.zeros(size)
    last_user, last_repeater, last_age = np.full(size, -1), np.full(size, -1), np.zeros(size)
    weights, weighed_age = np.empty(len(HALF_LIVES)), -1.0
    for user in range(len(starts) - 1):
        for event in range(starts[user], starts[user + 1]):
            item, age = items[event], ages[event]
            is_repeat = last_user[item] == user
            if not is_target[event] or (is_repeat and last_age[item] - age <= visit_gap):
                continue
            if age != weighed_age:
                weighed_age = age
                for column, half_life in enumerate(HALF_LIVES):
                    weights[column] = 2.0 ** (-age / half_life)
            for column, weight in enumerate(weights):
                faded[item, column] += weight
            if is_repeat:
                repeaters[item] += last_repeater[item] != user
                last_repeater[item] = user
                gaps[item] += last_age[item] - age
            else:
                users[item] += 1
                for column, fading in enumerate(_FIRST_TIMES):
                    first_times[item, column] += weights[fading]
            last_user[item], last_age[item] = user, age
            youngest[item], oldest[item] = min(youngest[item], age), max(oldest[item], age)
    return faded, first_times, users, repeaters, gaps, youngest, oldest
