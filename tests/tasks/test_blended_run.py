"""The default for a log with times, through the features that `test_behaviour.py` leaves out."""

import json
import os
import signal

import numpy as np
import onnxruntime
import pytest

import recpod
from archives import scores
from clients import send
from recpod import RecpodError
from recpod.config import gather
from recpod.evaluation.lists import NDCG
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.signals.new_items import NewItemOdds
from recpod.training.feed import Feeder
from recpod.training.step import Stepper
from recpod.workflows.job import make_job
from samples import (
    BLENDED,
    DAY,
    SMALL_BLEND,
    SMALL_HSTU,
    TREND_START,
    histories_of,
    item_file,
    trend_log,
    weights_of,
)


def manifest(run):
    return json.loads((run / "bundle/manifest.json").read_text())


def days_between(first, stop):
    log = trend_log(stop).to_pandas()
    return log[log["timestamp"] >= TREND_START + first * DAY]


def most_popular(run):
    return recpod.load(run).recommend([], k=1)["items"][0]["id"]


def known_items(run):
    return set(recpod.load(run).catalogue.ids.to_pylist())


def requests():
    """Without times, with them, in the middle of a visit, days later, and with limits."""
    items, times = histories_of(trend_log())[3]
    timed = {"history": items, "timestamps": times}
    return [
        {"history": items},
        timed,
        timed | {"request_time": times[-1] + 60},
        timed | {"request_time": times[-1] + 3 * DAY},
        timed | {"allow": ["i1", "i5", "i21", "i71"], "block": ["i5"]},
        timed | {"block": items},
    ]


@pytest.fixture(scope="module")
def next_days(blended_run, shared_run):
    """A warm start with three more days, which is less than the horizon."""
    return shared_run("blended next", trend_log(63), warm_start=blended_run, items=item_file())


def test_it_is_split_by_time_blended_and_served_with_all_events(blended_run):
    metrics, selection = recpod.evaluate(blended_run), blended_run / "selection"
    assert (
        metrics["protocol"]["split"] == "time" and manifest(blended_run)["data"]["horizon"] == "7d"
    )
    assert metrics["horizon"] == recpod.evaluate(selection)["horizon"]
    assert metrics["horizon"]["test"][NDCG] > 0.9 * metrics["headline"]["rival_score"]
    next_event, _ = manifest(blended_run)["blend"]
    assert min(next_event) > 0.1, "each term counts in the scores that the other tests compare"
    assert known_items(blended_run) - known_items(selection) == {"i71"}
    assert "i70" in known_items(selection), "it is first sold in the validation period"
    assert manifest(blended_run)["trained_until"] >= 10**9 * (TREND_START + 59 * DAY)
    for file in ("report.html", "cases.parquet", "horizon.parquet"):
        assert (blended_run / file).read_bytes() == (selection / file).read_bytes()


def test_an_empty_history_gets_what_is_popular_now(blended_run):
    model = recpod.load(blended_run)
    assert model.catalogue.ids[int(model.catalogue.counts.argmax())].as_py() == "i0"
    for history in ([], ["never sold"]):
        reply = model.recommend(history, k=1)
        assert reply["popular"] and list(scores(reply)) == ["i1"]
    assert list(scores(model.recommend([], k=1, block=["i1"]))) != ["i1"]


def test_attributes_tell_new_items_apart_in_each_form_of_request(blended_run):
    model, new = recpod.load(blended_run), ["i20", "i21", "i22", "i23"]
    for request in requests()[:4]:
        assert len(set(scores(model.recommend(**request, allow=new)).values())) == len(new)


def test_new_items_share_the_choices_that_earlier_new_items_got():
    """In each period of 100 seconds, 1,000 choices go to item 0 and 50 to each of two new ones."""
    items = np.concatenate([np.repeat([0, 2 * n + 1, 2 * n + 2], [1000, 50, 50]) for n in range(6)])
    events = TrainingEvents(items, np.arange(len(items)) // 11, np.array([0, len(items)]), None)
    odds = NewItemOdds.of(events, 600, 100, 13, personal_scores=np.full((3, 4), np.log(5)))
    shares = [np.exp(odds.priors(np.log([[0.25, 0.75]]), count)).item() * 5 for count in (1, 2, 20)]
    assert shares == pytest.approx([50 / 1100, 50 / 1100, 5 / 1100], rel=0.03)


def test_each_form_of_request_is_served_as_offline(blended_run):
    model = recpod.load(blended_run)
    offline = [scores(model.recommend(**request)) for request in requests()]
    with recpod.serve(blended_run, name="m", http_port=0) as server:
        for request, wanted in zip(requests(), offline, strict=True):
            status, reply = send(server, "/v1/models/m/recommend", request)
            assert status == 200 and scores(reply) == pytest.approx(wanted, abs=1e-4)
    _, timed, in_visit, _, allowed, blocked = offline
    assert timed != in_visit
    every = scores(model.recommend(**requests()[1], k=999))
    assert allowed == pytest.approx({i: every[i] for i in ("i1", "i21", "i71")}, abs=1e-4)
    assert list(blocked) == [item for item in every if item not in requests()[0]["history"]][:10]


def test_onnx_runtime_scores_each_form_of_request_in_one_batch(blended_run, tmp_path):
    model, asked = recpod.load(blended_run), requests()[:4]
    version = recpod.export(blended_run, tmp_path, "m", format="onnx")
    each = [model.dense_inputs(**request) for request in asked]
    batch = {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    session = onnxruntime.InferenceSession(version / "model.onnx")
    (rows,) = session.run(None, batch | {"candidates": each[0]["candidates"]})
    for request, row in zip(asked, rows, strict=True):
        by_id = dict(zip(model.catalogue.ids.to_pylist(), row.tolist(), strict=True))
        assert by_id == pytest.approx(scores(model.recommend(**request, k=999)), abs=1e-4)


def test_the_reported_score_is_that_of_the_lists_for_the_horizon(blended_run):
    metrics, model = recpod.evaluate(blended_run), recpod.load(blended_run / "selection")
    start = np.datetime64(metrics["horizon"]["from"].rstrip("Z"), "s").astype(int)
    discounts, gains = 1 / np.log2(np.arange(10) + 2), []
    for items, times in histories_of(trend_log()).values():
        known = np.searchsorted(times, start)
        if chosen := set(items[known:]):
            listed = scores(model.recommend(items[:known], timestamps=times[:known]))
            hits = [item in chosen for item in listed]
            gains.append(discounts @ hits / discounts[: len(chosen)].sum())
    assert np.mean(gains) == pytest.approx(metrics["horizon"]["test"][NDCG])


def test_the_lists_for_all_users_are_those_for_each(blended_run):
    model = recpod.load(blended_run)
    lists = model.recommend_all().to_pandas().query("user == '3'")
    listed = dict(zip(lists["item"], lists["score"], strict=True))
    assert listed == pytest.approx(scores(model.recommend(**requests()[1])), abs=1e-4)


@pytest.mark.slow
def test_stopped_in_the_selection_and_in_the_catch_up_it_resumes_to_the_same_bytes(
    blended_run, tmp_path, monkeypatch
):
    clean, stops = Feeder.feed, {"selection", "catch-up"}

    def stopping(self, steps, pool):
        stage = "catch-up" if (tmp_path / "selection/metrics.json").exists() else "selection"
        if 2 in steps and stage in stops:
            stops.remove(stage)
            os.kill(os.getpid(), signal.SIGTERM)
        return clean(self, steps, pool)

    monkeypatch.setattr(Feeder, "feed", stopping)
    for _ in range(2):
        with pytest.raises(recpod.TrainingStoppedError):
            recpod.train(trend_log(), tmp_path, **BLENDED)
        with pytest.raises(RecpodError, match="has not finished"):
            recpod.load(tmp_path)
    metrics = recpod.train(trend_log(), tmp_path, **BLENDED)
    for progress in (metrics["train"], metrics["refit"]):
        assert 0 < progress["resumed_from_step"] < progress["steps"]
    assert weights_of(tmp_path) == weights_of(blended_run)
    assert manifest(tmp_path)["blend"] == manifest(blended_run)["blend"]
    assert metrics["horizon"] == recpod.evaluate(blended_run)["horizon"]


@pytest.mark.slow
def test_a_run_that_was_begun_before_there_were_signals_resumes_without(tmp_path, monkeypatch):
    """Release 0.1.0 had no such settings, and refitted from the start."""
    options = {"split": "time", "refit": True, "epochs": 3, "settings": SMALL_BLEND}
    monkeypatch.setattr(Stepper, "init", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(recpod.TrainingStoppedError):
        recpod.train(trend_log(), tmp_path, **options)
    monkeypatch.undo()
    for file in tmp_path.rglob("run.json"):
        record = json.loads(file.read_text())
        del record["settings"]["train"]["signals"], record["settings"]["data"]["horizon"]
        file.write_text(json.dumps(record))
    metrics = recpod.train(trend_log(), tmp_path, **options)
    assert "blend" not in manifest(tmp_path) | manifest(tmp_path / "selection")
    assert metrics["refit"]["steps"] >= metrics["train"]["best_step"]


def test_a_warm_start_with_less_than_a_horizon_holds_out_only_new_events(blended_run, next_days):
    metrics = recpod.evaluate(next_days)
    start = np.datetime64(metrics["protocol"]["validation_from"].rstrip("Z"), "s").astype(int)
    assert start > TREND_START + 60 * DAY and "trained_on" not in metrics["protocol"]
    before = metrics["horizon"]["baselines"]["previous_run"][NDCG]
    assert metrics["horizon"]["test"][NDCG] > 0.9 * before
    assert manifest(next_days)["warm_start"] == manifest(blended_run)["sha256"]
    assert manifest(next_days)["trained_until"] >= 10**9 * (TREND_START + 62 * DAY)
    assert known_items(next_days) - known_items(blended_run) == {"i72"}
    assert "i72" in scores(recpod.load(next_days).recommend([]))


@pytest.mark.slow
def test_a_warm_start_takes_one_new_date(blended_run, tmp_path):
    log = days_between(0, 63)
    is_new = log["timestamp"] >= TREND_START + 60 * DAY
    log.loc[is_new, "timestamp"] = TREND_START + 63 * DAY
    metrics = recpod.train(log, tmp_path, warm_start=blended_run, items=item_file())
    protocol = metrics["protocol"]
    assert protocol["validation_cases"] + protocol["test_cases"] == is_new.sum()
    assert metrics["horizon"]["days"] >= 1 and "trained_on" not in protocol
    assert known_items(tmp_path / "selection") == known_items(blended_run)
    assert manifest(tmp_path)["trained_until"] >= 10**9 * (TREND_START + 63 * DAY)
    assert recpod.load(tmp_path).catalogue.counts.sum() == len(log) and manifest(tmp_path)["blend"]


@pytest.mark.slow
def test_a_warm_start_without_the_earlier_events_says_that_it_has_no_signals(
    blended_run, tmp_path, capsys
):
    recpod.train(days_between(60, 62), tmp_path, warm_start=blended_run, items=item_file())
    assert "too few earlier events to fit the signals" in capsys.readouterr().err
    assert "blend" not in manifest(tmp_path)


def test_a_delta_holds_the_new_signals(blended_run, next_days, tmp_path):
    recpod.export(blended_run, tmp_path, "m")
    version = recpod.export(next_days, tmp_path, "m", delta=True)
    assert (version / "delta.json").exists()
    exported, trained = recpod.load(version), recpod.load(next_days)
    for request in [{"history": []}, *requests()]:
        assert exported.recommend(**request) == trained.recommend(**request)


def test_its_own_data_is_scored_by_the_selection_and_by_nothing_that_trained_on_it(blended_run):
    stored, again = recpod.evaluate(blended_run), recpod.evaluate(blended_run, trend_log())
    for part in ("headline", "horizon", "next_visit", "test", "baselines"):
        assert again[part] == stored[part]
    for model, log in ((blended_run / "bundle", trend_log()), (blended_run, trend_log(55))):
        with pytest.raises(RecpodError, match="has trained on all"):
            recpod.evaluate(model, log)


@pytest.mark.parametrize("first_day", [0, 60])
def test_only_the_new_events_of_later_data_are_scored(blended_run, first_day):
    metrics = recpod.evaluate(blended_run, days_between(first_day, 63))
    assert 0 < metrics["protocol"]["test_cases"] <= len(days_between(60, 63))
    assert metrics["test"][NDCG] > metrics["baselines"]["popularity"][NDCG]
    assert metrics["headline"]["score"] > 0.2


@pytest.mark.parametrize("model", ["trending", "ease"])
def test_a_simple_model_is_tuned_refitted_and_compared(model, blended_run, tmp_path):
    metrics, blended = (
        recpod.train(trend_log(), tmp_path, model=model),
        recpod.evaluate(blended_run),
    )
    assert metrics["horizon"]["test"] == blended["horizon"]["baselines"][model]
    assert manifest(tmp_path)["config"] == manifest(tmp_path / "selection")["config"]
    assert None not in manifest(tmp_path)["config"].values()
    assert known_items(tmp_path) - known_items(tmp_path / "selection") == {"i71"}
    assert recpod.train(trend_log(), tmp_path, model=model) == recpod.evaluate(tmp_path)
    compared = recpod.compare(tmp_path, blended_run)["runs"][1]
    lead = blended["horizon"]["test"][NDCG] - metrics["horizon"]["test"][NDCG]
    assert compared["horizon"]["difference"] == pytest.approx(lead)
    gain = compared["difference"][NDCG]
    assert gain == pytest.approx(blended["test"][NDCG] - metrics["test"][NDCG]) and gain > 0


def test_the_trending_model_gives_an_empty_history_what_is_popular_now(tmp_path):
    recpod.train(trend_log(), tmp_path, model="trending")
    assert most_popular(tmp_path) == "i1"


@pytest.mark.slow
def test_a_test_file_is_scored_over_its_period_and_never_counted(tmp_path):
    later = days_between(60, 67)
    metrics = recpod.train(trend_log(), tmp_path, test=later, **BLENDED)
    assert metrics["protocol"]["test_cases"] == len(later)
    assert metrics["horizon"]["lists"] == later["user"].nunique()
    assert metrics["horizon"]["test"][NDCG] > 0.9 * metrics["headline"]["rival_score"]
    for run in (tmp_path, tmp_path / "selection"):
        assert "i71" in known_items(run) and "i72" not in known_items(run)
        assert manifest(run)["trained_until"] < 10**9 * later["timestamp"].min()


def planned_split(settings):
    data = make_job(trend_log(), "hstu", gather(None, settings)).plan.data
    return data.split, data.horizon


def test_a_share_that_is_given_is_used_even_if_it_is_the_default():
    assert planned_split(SMALL_BLEND | {"data.test_share": 0.1}) == ("time", None)
    assert planned_split(SMALL_BLEND)[1] is not None


def test_a_warm_start_takes_a_horizon_after_a_run_that_had_none(tmp_path):
    recpod.train(days_between(0, 30), tmp_path, split="last", epochs=1, settings=SMALL_HSTU)
    warm = {"train.warm_start": str(tmp_path), "data.horizon": "7d"}
    assert planned_split(warm) == ("time", "7d")
