"""How `next_days.py` scores lists, and its simple baselines. Nothing here comes from recpod.

At a cut-off, each known user gets one list of 10 items. It is scored on all that they chose in the
14 days that follow.
"""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.linalg import lapack

SECONDS_A_DAY, HORIZON_DAYS, LIST_LENGTH = 86_400, 14, 10
FOREVER = math.inf
"""The half-life of counts that do not fade. Half-lives are in days."""
EASE_ITEMS = 4000
LEAST_REPEAT_SHARE = 0.01
"""In a log with fewer repeats than this, no list holds an item that its user has had."""

Lists = Mapping[str, Sequence[str]]


class CutOff:
    """The events before a moment, and what each of their users chose in the horizon after it.

    `log` has `user`, `item` and `time` in seconds, and the horizon ends `days_back` before it does.
    Scores have a row for each of `users`, who are those that came back, and a column for each of
    `items`.
    """

    def __init__(self, log: pd.DataFrame, days_back: int) -> None:
        end = int(log["time"].max()) + 1 - days_back * SECONDS_A_DAY
        start = end - HORIZON_DAYS * SECONDS_A_DAY
        self.past = log[log["time"] < start]
        self._event_users, known_users = pd.factorize(self.past["user"])
        self._event_items, self.items = pd.factorize(self.past["item"])
        self._event_ages = (start - self.past["time"].to_numpy()) / SECONDS_A_DAY
        horizon = log[log["time"].between(start, end - 1) & log["user"].isin(known_users)]
        self.chosen: dict[str, set[str]] = {}
        for user, item in zip(horizon["user"], horizon["item"], strict=True):
            self.chosen.setdefault(user, set()).add(item)
        if not self.chosen:
            raise SystemExit(f"At {days_back} days back, no earlier user comes again. Give fewer.")
        self.users = sorted(self.chosen)
        self.rows = known_users.get_indexer(self.users)
        repeat_share = self.past.duplicated(["user", "item"]).mean()
        self.allows_repeats = bool(repeat_share >= LEAST_REPEAT_SHARE)
        self.faded_counts = functools.cache(self._count)
        self._has_had = (self.faded_counts(FOREVER) > 0).astype(np.float32)
        self._ease_weights = functools.cache(self._fit_ease)
        self.ease_seconds = 0.0
        """Spent so far on fits of EASE, which are kept."""

    def user_counts(self, half_life: float) -> np.ndarray:
        """How often each user chose each item."""
        return self.faded_counts(half_life)[self.rows].toarray()

    def trend(self, half_life: float) -> np.ndarray:
        """How often anybody chose each item, as one row for all users."""
        return np.asarray(self.faded_counts(half_life).sum(axis=0))

    def again(self, half_life: float) -> np.ndarray:
        """The user's counts, with ties going to the trend."""
        return self.user_counts(half_life) + 0.001 * to_unit_peak(self.trend(14))

    def ease(self, penalty: float, half_life: float) -> np.ndarray:
        """EASE (Steck 2019, arXiv:1905.03375) among the items that most users have had."""
        inputs = self._has_had if half_life == FOREVER else self.faded_counts(half_life).log1p()
        scores = np.zeros((len(self.users), len(self.items)), np.float32)
        common = self._common_items
        scores[:, common] = inputs[self.rows][:, common] @ self._ease_weights(penalty)
        return scores

    def weighted_sum(self, again_weight: float, trend_weight: float) -> np.ndarray:
        scores = again_weight * to_unit_peak(self.again(90)) + to_unit_peak(self.ease(500, 60))
        return scores + trend_weight * to_unit_peak(self.trend(5))

    def eligible(self, scores: np.ndarray) -> np.ndarray:
        """A row for each user, with -inf for what may not be listed."""
        if self.allows_repeats:
            return np.broadcast_to(scores, (len(self.users), len(self.items)))
        return np.where(self._has_had[self.rows].toarray() > 0, -np.inf, scores)

    def best_lists(self, scores: np.ndarray) -> Lists:
        best = np.argsort(-self.eligible(scores), axis=1)[:, :LIST_LENGTH]
        return dict(zip(self.users, self.items.to_numpy()[best].tolist(), strict=True))

    def ndcg(self, lists: Lists) -> float:
        """The mean over `users`, with 0 for one who has no list."""
        discounts = [1 / math.log2(place + 1) for place in range(1, LIST_LENGTH + 1)]
        total = 0.0
        for user, chosen in self.chosen.items():
            listed = lists.get(user, ())[:LIST_LENGTH]
            gain = sum(discounts[place] for place, item in enumerate(listed) if item in chosen)
            total += gain / sum(discounts[: len(chosen)])
        return total / len(self.chosen)

    def _count(self, half_life: float) -> scipy.sparse.csr_matrix:
        weights = np.power(0.5, self._event_ages / half_life)
        cells = self._event_users, self._event_items
        return scipy.sparse.csr_matrix((weights, cells), dtype=np.float32)

    @functools.cached_property
    def _common_items(self) -> np.ndarray:
        users_of_items = np.asarray(self._has_had.sum(axis=0))[0]
        return np.argsort(-users_of_items)[:EASE_ITEMS]

    def _fit_ease(self, penalty: float) -> np.ndarray:
        started = time.perf_counter()
        has_had = self._has_had[:, self._common_items]
        gram = (has_had.T @ has_had).toarray(order="F").astype(np.float64)
        gram[np.diag_indices_from(gram)] += penalty
        factor, _ = lapack.dpotrf(gram, lower=True, overwrite_a=True)
        triangle = lapack.dpotri(factor, lower=True, overwrite_c=True)[0].astype(np.float32)
        weights = np.ascontiguousarray(triangle + triangle.T) / -triangle.diagonal()
        np.fill_diagonal(weights, 0)
        self.ease_seconds += time.perf_counter() - started
        return weights


def to_unit_peak(scores: np.ndarray) -> np.ndarray:
    """Each row divided by its largest magnitude."""
    return scores / (np.abs(scores).max(axis=1, keepdims=True) + 1e-9)


Method = Callable[..., np.ndarray]
Grid = list[tuple[float, ...]]


def baseline_grids(allows_repeats: bool) -> dict[str, tuple[Method, Grid]]:
    """Each baseline that suits a log, with the settings to try."""
    baselines: dict[str, tuple[Method, Grid]] = {}
    baselines["trending"] = CutOff.trend, [(1,), (3,), (7,), (30,), (FOREVER,)]
    if allows_repeats:
        baselines["again"] = CutOff.again, [(30,), (90,), (FOREVER,)]
    baselines["ease"] = CutOff.ease, [(100, FOREVER), (100, 30), (500, FOREVER), (500, 30)]
    again_weights = (1, 3) if allows_repeats else (0,)
    weights: Grid = [(again, trend) for again in again_weights for trend in (0.3, 1, 3)]
    baselines["weighted_sum"] = CutOff.weighted_sum, weights
    return baselines


def tuned_lists(method: Method, grid: Grid, test: CutOff, validation: CutOff) -> Lists:
    """The lists at `test`, with the settings that did best at `validation`."""
    scores = [validation.ndcg(validation.best_lists(method(validation, *point))) for point in grid]
    return test.best_lists(method(test, *grid[int(np.argmax(scores))]))
