"""Choosing the settings of the models without gradients."""

import math

import numpy as np
import pytest

from recpod.errors import RecpodError
from recpod.models.base import DataStats
from recpod.models.registry import MODELS
from recpod.tasks.next_item.tuning import suitable_baselines, tune
from samples import random_interactions

STATS = DataStats(True, lengths=np.array([3, 5]), items=9, seen="allow")
EVENTS = random_interactions(0)


def tuned(name, score, events=EVENTS, **settings):
    return tune(MODELS[name], MODELS[name].config(**settings), STATS, events, score)


def closeness(value, wanted):
    return -abs(math.log((value or 1e9) / wanted))


def test_baselines_suit_the_data():
    assert suitable_baselines(STATS) == ["trending", "again", "itemknn", "ease", "als"]
    untimed = DataStats(False, lengths=STATS.lengths, items=9)
    assert suitable_baselines(untimed) == ["itemknn", "ease", "als"]
    assert suitable_baselines(DataStats(True, lengths=np.ones(5, int), items=9)) == ["trending"]


@pytest.mark.parametrize("name", suitable_baselines(STATS))
@pytest.mark.parametrize("seconds", [EVENTS.seconds, EVENTS.seconds * 0, None])
def test_nothing_is_left_open_even_if_validation_says_nothing(name, seconds):
    config = tuned(name, lambda model: math.nan, EVENTS._replace(seconds=seconds))
    assert None not in vars(config).values()


@pytest.mark.parametrize("penalty", [8, 500, 8000])
def test_it_finds_the_best_value_on_either_side_and_keeps_what_was_given(penalty):
    config = tuned("ease", lambda model: closeness(model.config.penalty, penalty), half_life_days=3)
    assert (config.penalty, config.half_life_days) == (penalty, 3)


@pytest.mark.parametrize("days", [0.1, 3000])
def test_half_lives_suit_the_span_of_the_log(days):
    events = EVENTS._replace(seconds=np.linspace(0, days * 86_400, len(EVENTS.items), dtype=int))
    for wanted in (days / 5, days / 1000):
        config = tuned(
            "trending", lambda m, w=wanted: closeness(m.config.half_life_days, w), events
        )
        assert wanted / 2 < config.half_life_days < wanted * 2


def test_settings_that_only_scoring_reads_share_one_fit():
    models = []
    tuned("als", lambda model: models.append(model) or len(models), penalty=1)
    assert len(models) > 3 and all(model.weights is models[0].weights for model in models)


def test_a_model_with_nothing_to_try_is_not_fitted(monkeypatch):
    untimed = EVENTS._replace(seconds=None)
    for name in ("trending", "markov", "most_frequent", "popularity", "ease"):
        monkeypatch.setattr(MODELS[name].model, "fitter", None)
        given = {"penalty": 1, "half_life_events": 2} if name == "ease" else {}
        assert None not in vars(tuned(name, None, untimed, **given)).values()


def test_a_half_life_in_days_needs_times():
    with pytest.raises(RecpodError, match="needs a log with times"):
        tuned("again", None, EVENTS._replace(seconds=None), half_life_days=3)
