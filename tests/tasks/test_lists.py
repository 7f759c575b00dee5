"""Whole lists: the periods that are held out, what a list may know, and what a run reports."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod.data.dataset import load_dataset
from recpod.data.events.columns import GUEST
from recpod.data.horizon import choose_horizon, last_time
from recpod.data.split import Periods, Split, split_events
from recpod.evaluation.report.list_wording import comparison, period
from recpod.io.settings import DataConfig
from recpod.schema import SECOND
from recpod.tasks.next_item.evaluation import list_cases
from samples import BLENDED, DAY, SMALL_BLEND, TREND_START, trend_log, weights_of

COLUMNS = {"user_col": "user", "item_col": "item", "time_col": "timestamp"}


def log_of(users, items, seconds):
    table = {"user": users, "item": items, "timestamp": TREND_START + np.asarray(seconds)}
    return load_dataset(table, DataConfig(**COLUMNS, time_unit="s"), "events").content


@pytest.mark.parametrize(
    ("days", "users", "horizon"),
    [
        (365, 2000, "14d"),
        (60, 2000, "7d"),
        (7, 2000, "1d"),
        (1, 2000, "3h"),
        (3650, 10_000, "28d"),
        (0.01, 2000, None),
    ],
)
def test_the_horizon_suits_the_span_of_the_log(days, users, horizon):
    random = np.random.default_rng(0)
    seconds = random.integers(0, days * DAY, 50_000)
    log = log_of(random.integers(0, users, 50_000), random.integers(0, 50, 50_000), seconds)
    assert choose_horizon(log) == horizon


def test_a_stray_date_is_not_now():
    times = np.append(np.arange(5000), 10**6)
    assert last_time(times, horizon=1000) == 4999
    assert last_time(times, horizon=10**6) == 10**6


moments = st.builds(
    lambda day, second: day * DAY + second, st.integers(0, 5), st.sampled_from([0, 60, 7200])
)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6), moments), max_size=60))
@settings(max_examples=30)
def test_a_list_sees_nothing_of_its_targets_time(events):
    regulars = [(user, 0, day * DAY) for user in range(10, 22) for day in (1, 4)]
    log = log_of(*zip(*events, *regulars, strict=True))
    start = (TREND_START + 3 * DAY) * SECOND
    test, earlier = np.flatnonzero(log.times >= start), np.flatnonzero(log.times < start)
    by_time = Split(earlier, earlier, test, {}, periods=Periods(0, start, 3 * DAY * SECOND))
    asked = list_cases.tested_lists(log, by_time)
    asked |= list_cases.tested_lists(log, Split(earlier, earlier, test, {}))
    assert list(asked) == ["horizon", "next_visit", "next_step"]

    expected = {question: set() for question in asked}
    for target in test:
        positions = np.flatnonzero(log.users == log.users[target])
        times = log.times[positions]
        visits = times[np.append(True, np.diff(times) > 1800 * SECOND)]
        made_at = {
            "horizon": start,
            "next_visit": visits[visits <= log.times[target]].max(),
            "next_step": log.times[target],
        }
        for question, moment in made_at.items():
            if len(history := positions[times < moment]):
                is_repeat = log.items[target] in log.items[history]
                expected[question].add((history[-1] + 1, log.items[target], is_repeat))
    for question, cases in asked.items():
        listed = list(
            zip(cases.history_ends, log.items[cases.targets], cases.is_repeat(), strict=True)
        )
        assert sorted(listed) == sorted(expected[question])


def test_the_horizon_scores_are_those_of_the_lists_that_a_caller_gets(blended_run):
    metrics, model = recpod.evaluate(blended_run), recpod.load(blended_run / "selection")
    log = trend_log().to_pandas()
    start = log.timestamp.max() + 1 - round(metrics["horizon"]["days"]) * DAY
    gains, ndcg, recall = 1 / np.log2(np.arange(10) + 2), [], []
    for _, events in log.groupby("user"):
        past, chosen = events[events.timestamp < start], set(events.item[events.timestamp >= start])
        if len(past) and chosen:
            reply = model.recommend(list(past.item), timestamps=list(past.timestamp))
            hits = np.array([item["id"] in chosen for item in reply["items"]])
            ndcg.append(hits @ gains / gains[: len(chosen)].sum())
            recall.append(hits.sum() / len(chosen))
    assert metrics["horizon"]["lists"] == len(ndcg)
    assert metrics["horizon"]["test"] == pytest.approx(
        {"ndcg@10": np.mean(ndcg), "recall@10": np.mean(recall)}
    )


def test_a_run_is_compared_with_the_best_simple_method(blended_run):
    metrics = recpod.evaluate(blended_run)
    horizon, headline = metrics["horizon"], metrics["headline"]
    baselines = {name: scores["ndcg@10"] for name, scores in horizon["baselines"].items()}
    assert {"trending", "again", "itemknn", "ease", "als"} <= baselines.keys()
    assert headline["rival"] == max(baselines, key=baselines.get)
    assert headline["difference"] == pytest.approx(
        horizon["test"]["ndcg@10"] - max(baselines.values())
    )
    assert headline["difference"] > 0
    assert horizon["repeat"]["recall@10"] > horizon["new"]["recall@10"]
    page = (blended_run / "report.html").read_text()
    assert page.index("than those of the best simple method") < page.index("The next event")


def test_nothing_of_the_test_period_shapes_the_model_that_is_scored(blended_run, tmp_path):
    log, days = trend_log(), round(recpod.evaluate(blended_run)["horizon"]["days"])
    is_tested = pc.greater(log["timestamp"], pc.max(log["timestamp"]).as_py() - days * DAY)
    other = log.set_column(1, "item", pc.if_else(is_tested, "i5", log["item"]))
    options = BLENDED | {"settings": SMALL_BLEND | {"train.refit": False}}
    recpod.train(other, tmp_path, **options)
    selected = weights_of(blended_run / "selection")  # which needs no similar items
    assert weights_of(tmp_path, leaving_out="similar.safetensors") == selected
    first, second = (
        json.loads((run / "bundle/manifest.json").read_text())["blend"]
        for run in (tmp_path, blended_run)
    )
    assert first == second


def test_sessions_that_come_once_are_scored_and_served_by_their_next_step(tmp_path):
    """Each session walks up the items, and nobody comes back."""
    random, rows = np.random.default_rng(0), []
    for session in range(1500):
        began, first = TREND_START + session * 1500, random.integers(60)
        for step in range(random.integers(2, 6)):
            item = (first + step) % 60 if random.random() < 0.9 else random.integers(60)
            rows.append({"user": session, "item": f"i{item}", "timestamp": began + 30 * step})
    options = {"epochs": 8, "settings": SMALL_BLEND | {"train.refit": False}}
    metrics = recpod.train(pa.Table.from_pylist(rows), tmp_path, **options)
    assert "horizon" not in metrics
    headline = metrics["headline"]
    assert (headline["question"], headline["rival"]) == ("next_step", "markov")
    assert headline["score"] > 0.98 * headline["rival_score"]
    reply = recpod.recommend(tmp_path, history=["i6", "i7"], timestamps=[began, began + 30])
    assert reply["items"][0]["id"] == "i8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": "90d"}, "90d.` does not suit this log"),
        ({"horizon": "soon"}, "must be a time such as"),
        ({"horizon": "0d"}, "at least a second"),
        ({"horizon": "7d", "split": "last"}, "does not go with `split=.last"),
        ({"split": "last", "settings": {"train.signals": True}}, "needs a sequence model and a"),
    ],
)
def test_a_horizon_that_cannot_be_is_refused(options, message, tmp_path):
    with pytest.raises(recpod.RecpodError, match=message):
        recpod.train(trend_log(), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("difference", "interval", "words"),
    [
        (0.02, [0.01, 0.03], "10.0% better than B. That is unlikely to be chance: on 500 users"),
        (-0.01, [-0.03, 0.01], "5.0% worse than B. That may be chance"),
    ],
)
def test_the_first_sentence_says_how_much_better_and_how_sure(difference, interval, words):
    lead = {"rival_score": 0.2, "difference": difference, "interval": interval, "users": 500}
    assert words in comparison("A", "B", lead)


@pytest.mark.parametrize(
    ("days", "words"),
    [(14, "14 days"), (1, "day"), (0.125, "3 hours"), (0.0417, "hour"), (0.00139, "2 minutes")],
)
def test_a_period_is_named_in_a_fitting_unit(days, words):
    assert period(days) == words


def daily_log(users, days):
    """Each user comes on each date."""
    users, days = np.indices((users, days)).reshape(2, -1)
    return log_of(users, (users + days) % 7, days * DAY)


def test_guests_who_come_back_get_no_list_for_the_next_days():
    log = daily_log(20, 8)
    log = replace(log, user_ids=pa.array([f"{GUEST}{number}" for number in range(20)]))
    split = split_events(log, DataConfig(split="time", horizon="1d"))
    assert list(list_cases.tested_lists(log, split)) == ["next_step"]


def test_the_lists_of_a_large_period_are_drawn_from_some_users(monkeypatch):
    monkeypatch.setattr(list_cases, "_MOST_TARGETS", 40)
    log = daily_log(40, 8)
    split = split_events(log, DataConfig(split="time", horizon="2d"))
    cases = list_cases.tested_lists(log, split)["horizon"]
    assert np.bincount(cases.lists).tolist() == [2] * 20


def test_a_test_period_of_one_date_is_as_long_as_the_time_since_the_one_before():
    split = split_events(daily_log(20, 8), DataConfig(split="time"))
    assert split.periods.horizon == DAY * SECOND


def test_a_stray_date_does_not_fade_what_a_simple_model_serves(tmp_path):
    stray = {"user": 0, "item": "i5", "timestamp": TREND_START + 300 * DAY}
    log = pa.Table.from_pylist([*trend_log().to_pylist(), stray])
    recpod.train(log, tmp_path, model="trending", settings={"model.half_life_days": 5})
    assert recpod.recommend(tmp_path, history=[])["items"][0]["id"] == "i1"
