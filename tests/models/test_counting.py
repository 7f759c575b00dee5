"""The models without gradients, against plain dense references on random logs."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from recpod.data.events.histories import Histories
from recpod.errors import RecpodError
from recpod.models.base import History, Interactions
from recpod.models.counting.itemknn import nearest_neighbours
from recpod.models.registry import MODELS
from recpod.tasks.next_item.scoring.fitted import FittedScorer
from samples import random_interactions

DAY = 86_400
TUNED = ["trending", "again", "itemknn", "ease", "als"]
seeds = pytest.mark.parametrize("seed", range(8))


def fitted(name, events, **settings):
    spec = MODELS[name]
    config = spec.config(**settings)
    return spec.model(config, spec.fit(config, events))


def dense(events):
    had = np.zeros((len(events.starts) - 1, len(events.counts)))
    had[np.repeat(np.arange(len(had)), np.diff(events.starts)), events.items] = 1
    return had


def random_case(seed):
    """A log, half-lives, a history, and how often that has each item."""
    events, random = random_interactions(seed), np.random.default_rng(seed)
    days, places = random.choice([0.0, 3.0, 40.0]), random.choice([0.0, 2.0, 9.0])
    items = random.integers(0, len(events.counts), random.integers(1, 15))
    seconds = np.sort(random.integers(0, 30 * DAY, len(items))) if seed % 4 else None
    counts = np.zeros(len(events.counts))
    for back, item in enumerate(items[::-1]):
        age = 0 if seconds is None else (seconds[-1] - seconds[-1 - back]) / DAY
        counts[item] += 0.5 ** (age / (days or np.inf)) * 0.5 ** (back / (places or np.inf))
    fading = {"half_life_days": days, "half_life_events": places}
    return events, fading, History(items, seconds, None), counts


def cosines_of(matrix):
    unit = matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-30)
    return unit.T @ unit * (1 - np.eye(matrix.shape[1]))


@seeds
def test_trending_halves_an_event_for_each_half_life_before_the_last_time(seed):
    events, _, history, _ = random_case(seed)
    wanted = np.zeros(len(events.counts))
    np.add.at(wanted, events.items, 0.5 ** ((events.seconds.max() - events.seconds) / DAY / 5))
    model = fitted("trending", events, half_life_days=5)
    np.testing.assert_allclose(model.score(history), wanted, atol=1e-8)
    unfaded = fitted("trending", events, half_life_days=0)
    np.testing.assert_array_equal(unfaded.score(history), events.counts)


@seeds
def test_again_counts_the_history_and_most_frequent_does_so_without_fading(seed):
    events, fading, history, counts = random_case(seed)
    np.testing.assert_allclose(fitted("again", events, **fading).score(history), counts, atol=1e-3)
    whole = np.floor(fitted("most_frequent", events).score(history))
    np.testing.assert_array_equal(whole, np.bincount(history.items, minlength=len(counts)))


@seeds
@pytest.mark.parametrize("count", [1, 4, 1000])
def test_nearest_neighbours_are_the_highest_cosines(seed, count):
    had = dense(random_interactions(seed))
    matrix = (had * np.random.default_rng(seed).uniform(0.1, 3, had.shape)).astype(np.float32)
    cosines = cosines_of(matrix.astype(float))
    nearest = nearest_neighbours(scipy.sparse.csr_array(matrix), count)
    assert nearest.dtype == np.float32 and nearest.data.all()
    np.testing.assert_allclose(nearest.data, cosines[nearest.nonzero()], atol=1e-5)
    highest = -np.sort(-cosines) * (np.arange(len(cosines)) < count)
    np.testing.assert_allclose(-np.sort(-nearest.toarray()), highest, atol=1e-5)


def test_of_equally_near_neighbours_the_earlier_is_kept():
    matrix = scipy.sparse.csr_array(np.float32([[0, 0, 1, 1], [0, 1, 0, 1], [1, 0, 0, 1]]))
    assert nearest_neighbours(matrix, 2)[[3]].indices.tolist() == [0, 1]


@seeds
def test_itemknn_sums_the_cosines_with_the_history(seed):
    events, fading, history, counts = random_case(seed)
    scores = fitted("itemknn", events, centered=False, **fading).score(history)
    np.testing.assert_allclose(scores, np.log2(1 + counts) @ cosines_of(dense(events)), atol=1e-4)


@seeds
def test_centered_itemknn_is_the_weighted_mean_of_the_neighbours_deviations(seed):
    events, fading, history, counts = random_case(seed)
    shares, cosines = dense(events).mean(0), cosines_of(dense(events))
    wanted = shares + cosines @ (np.log2(1 + counts) - shares) / np.maximum(cosines.sum(1), 1e-9)
    scores = fitted("itemknn", events, centered=True, **fading).score(history)
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


@seeds
@pytest.mark.parametrize("max_items", [1, 7, 4000])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(seed, max_items):
    events, fading, history, counts = random_case(seed)
    had, wanted = dense(events), np.zeros(len(counts))
    kept = np.argsort(-events.counts, kind="stable")[:max_items]
    for item in kept:
        others = kept[kept != item]
        gram = had[:, others].T @ had[:, others] + 3 * np.eye(len(others))
        effects = np.linalg.solve(gram, had[:, others].T @ had[:, item])
        wanted[item] = np.log2(1 + counts[others]) @ effects
    scores = fitted("ease", events, penalty=3, max_items=max_items, **fading).score(history)
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


def test_ease_names_a_penalty_that_is_too_small_to_solve_with():
    twins = Interactions(np.array([0, 1]), None, np.array([0, 2]), np.array([1, 1]))
    with pytest.raises(RecpodError, match="model.penalty=1e-20 is too small"):
        fitted("ease", twins, penalty=1e-20)


def least_squares(weights, fixed, penalty, confidence):
    """For each row of `weights`, its best vector against the `fixed` ones."""
    ridge = penalty * np.eye(fixed.shape[1])
    grams = [fixed.T * (1 + (confidence - 1) * row) @ fixed + ridge for row in weights]
    return np.linalg.solve(grams, (confidence * weights @ fixed)[..., None])[..., 0]


@seeds
def test_als_folds_a_history_in_by_least_squares(seed):
    events, fading, history, counts = random_case(seed)
    model = fitted("als", events, penalty=2, confidence=5, width=6, **fading)
    vectors = model.weights["vectors"].astype(float)
    (user,) = least_squares(np.log2(1 + counts)[None], vectors, 2, 5)
    np.testing.assert_allclose(model.score(history), vectors @ user, atol=2e-3)


@seeds
def test_als_converges_to_where_exact_alternating_least_squares_stays(seed):
    events = random_interactions(seed)
    model = fitted("als", events, penalty=2, confidence=5, width=6, passes=400)
    had, vectors = dense(events), model.weights["vectors"].astype(float)
    users = least_squares(had, vectors, 2, 5)
    np.testing.assert_allclose(least_squares(had.T, users, 2, 5), vectors, atol=5e-3)
    assert np.square(users @ vectors.T - had).sum() < had.sum()


@pytest.mark.parametrize("name", TUNED)
def test_a_fit_is_the_same_each_time_and_when_tuning_shares_its_work(name):
    events, spec = random_interactions(0), MODELS[name]
    fit = spec.model.fitter(spec.config(), events)
    for setting, grid in spec.model.grids(spec.config(), events).items():
        for value in grid.values[:2]:
            config = replace(spec.config(), **{setting: value})
            np.testing.assert_equal(fit(config), spec.fit(config, events))


@pytest.mark.parametrize("name", TUNED)
def test_an_empty_history_gets_what_is_trending(name):
    items, days = np.array([0, 0, 0, 1]), np.array([0, 1, 2, 100])
    events = Interactions(items, days * DAY, np.arange(5), np.array([3, 1]))
    scorer = FittedScorer(name, fitted(name, events, half_life_days=7), events.counts, "allow")
    empty = Histories.of(np.zeros(0, np.int32), None, np.array([0]), np.array([0]))
    assert scorer.top(empty, 2)[0].tolist() == [[1, 0]]


@pytest.mark.parametrize("name", TUNED)
def test_popularity_orders_the_items_that_a_history_says_nothing_about(name):
    counts = np.array([1, 3, 2, 0])
    events = Interactions(np.repeat(np.arange(4), counts), None, np.arange(7), counts)
    scores = fitted(name, events).score(History(np.array([3]), None, None))
    assert scores[1] > scores[2] > scores[0]
