"""HSTU for ranking: its data, its cached history, and its server."""

import json
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

import recpod
from clients import connect, infer
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.data.events.packing import shorten
from recpod.data.events.windows import Windows
from recpod.io.settings import DataConfig
from recpod.tasks.actions.batches import ActionBatches, ActionLog
from recpod.tasks.actions.scorer import CandidateQuery
from samples import LIKES, cli, rated_log, weights_of


@pytest.fixture(scope="module")
def model(rated_run):
    return recpod.load(rated_run)


def test_actions_stay_with_their_events_through_sorting_and_dropping():
    rows = [
        ("b", "x", 5, "buy", 30),
        (None, "x", 5, "buy", 1),
        ("a", "y", None, "buy", 20),
        ("a", "x", 4, "view", 10),
        ("a", "x", 1, "buy", 15),
        ("b", "y", 2, "view", 5),
    ]
    table = pa.table(list(zip(*rows, strict=True)), ["user", "item", "stars", "kind", "timestamp"])
    config = DataConfig(actions=("stars>=4", "kind=buy"), duplicates="all")
    found = load_dataset(table, config)
    assert found.content.item_ids.take(found.content.items).to_pylist() == list("yxxy")
    assert found.content.actions.tolist() == [0, 3, 1, 2]
    assert found.summary["ignored"] == []


def test_a_batch_shows_no_event_its_own_actions_or_another_users():
    starts, numbers = np.array([0, 3, 4, 15]), np.arange(15)
    windows = Windows(starts[:-1], np.diff(starts), 4, 1000, 0, None)
    acted = ActionLog(numbers + 100, numbers.astype(np.uint8), numbers)
    rows, inputs = ActionBatches(acted, starts, 4, True, windows).batch(0)
    real = inputs.weights > 0
    events = rows["events"][real] - 100
    assert sorted(events) == numbers.tolist()
    first = np.isin(events, starts)
    assert (inputs.labels[real] @ [1, 2, 4, 8] == events).all()
    assert (rows["earlier"][real] == np.where(first, 0, events + 99)).all()
    assert ((inputs.signs[real] > 0) @ [1, 2, 4, 8] == np.where(first, 0, events - 1)).all()


def test_stochastic_length_keeps_the_published_share_of_long_windows():
    lengths, firsts = np.tile([10, 64], 5000), np.zeros(10_000, int)
    starts, kept = shorten(firsts, lengths, 64, 1.5, np.random.default_rng(0))
    assert set(kept[::2]) == {10} and set(kept[1::2]) == {22, 64}
    assert np.mean(kept[1::2] == 64) == pytest.approx(64**-0.5, abs=0.02)
    assert (starts + kept <= lengths).all() and starts.max() == 42


@settings(max_examples=15)
@given(st.integers(0, 80), st.sampled_from([1, 5, 17, 300, 1100]), st.booleans())
def test_a_cached_history_gives_each_candidate_the_score_it_has_alone(model, length, count, timed):
    random = np.random.default_rng([length, count])
    rows, actions = random.integers(2, 23, length + count), random.integers(0, 4, length + 1)
    seconds = random.integers(0, 10**5, length + 1).cumsum()
    past = ActionLog(rows[:length], actions[:length], seconds[:length])
    found = model.scorer.of_candidates(CandidateQuery(past, timed, seconds[-1], rows[length:]))
    for at in {0, count // 2, count - 1}:
        log = ActionLog(np.append(past.rows, rows[length + at]), actions, seconds)
        alone = model.scorer.of_events(log, np.array([0]), np.array([length]), timed)
        np.testing.assert_allclose(found[at], alone[0], atol=2e-4)


def test_it_learns_tastes_that_the_baselines_cannot(rated_run, model):
    metrics = recpod.evaluate(rated_run)
    assert metrics["test"]["auc"] > 0.9 and metrics["test"]["auc_2"] > 0.75
    assert metrics["baselines"]["logistic_regression"]["auc"] < 0.65
    assert not metrics["protocol"]["uses_target_time"]
    assert recpod.compare(rated_run, rated_run)["runs"][1]["difference"] == dict.fromkeys(
        ("auc", "logloss", "auc_2", "logloss_2"), 0
    )
    ranked = model.rank([4, 7, "new"], [1, 2, 3, 6, 5], [1, 2, 1, 0, 1])
    assert ranked["items"][0]["id"] == "7" and ranked["unknown"] == 1
    done = cli("rank", rated_run, "--user", 1, "--candidates", "7,4", "--json")
    assert [item["id"] for item in json.loads(done.stdout)["items"]] == ["4", "7"]


@pytest.mark.slow
def test_test_actions_change_no_weight(rated_run, tmp_path):
    log = rated_log()
    last = np.append(np.diff(log["user"]) != 0, True)
    ratings = np.where(last, 6 - log["rating"].to_numpy(), log["rating"].to_numpy())
    metrics = recpod.train(log.set_column(2, "rating", pa.array(ratings)), tmp_path, actions=LIKES)
    assert weights_of(tmp_path) == weights_of(rated_run) and metrics["test"]["auc"] < 0.1


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_server_ranks_and_logs_padded_rows(rated_run, model, protocol, tmp_path):
    asked = {
        "history": np.array([["1", "2", "new"], ["", "4", ""], ["", "", ""]], object),
        "actions": np.array([[1, 2, 0], [9, 1, 9], [0, 0, 0]], np.int32),
        "candidates": np.array([["7", "8"], ["", "8"], ["3", ""]], object),
    }
    options = {"name": "m", "http_port": 0, "request_log": tmp_path}
    with recpod.serve(rated_run, **options) as s, connect(s, protocol) as client:
        found = infer(client, "m", asked).as_numpy("probabilities")
        body = {"history": [1, 2, "new"], "actions": [1, 2, 0], "candidates": [7, 8]}
        with urlopen(f"{s.url}/v1/models/m/candidates", json.dumps(body).encode()) as reply:
            plain = json.load(reply)
        np.testing.assert_allclose(plain["probabilities"], found[0], atol=1e-6)
        assert (plain["order"], plain["unknown"]) == (np.argsort(-found[0, :, 0]).tolist(), 1)
        for wrong in (asked["actions"] + 3, asked["actions"][:, :2]):
            with pytest.raises(InferenceServerException, match="actions"):
                infer(client, "m", asked | {"actions": wrong})
        infer(client, "m", asked | {"actions": asked["actions"] == 1})
        infer(client, "m", asked | {"candidates": np.array([" ", "5"], object)})
    logged = recpod.verify(rated_run, cases=tmp_path / "m")
    assert logged["passed"] and logged["cases"] == 10, logged
    for (row, column), id_ in np.ndenumerate(asked["candidates"]):
        past = list(asked["history"][row]), asked["actions"][row]
        own = model.rank([id_], *past)["items"][0]["probabilities"] if id_ else [0, 0]
        assert found[row, column] == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, out: recpod.train(rated_log(), out, model="hstu-rank"), "goes with `actions`"),
        (lambda run, out: recpod.train(rated_log(), out, actions="rating"), "`actions` takes a"),
        (lambda run, out: recpod.train(rated_log(), out, actions="rating>5"), "is 0 in all"),
        (lambda run, out: recpod.train(rated_log(), out, actions=LIKES, seen="allow"), "no `seen`"),
        (
            lambda run, out: recpod.train(rated_log(), out, actions=LIKES[::-1], warm_start=run),
            "data.actions=.* a warm start cannot change",
        ),
        (
            lambda run, out: recpod.train(rated_log(), out, actions=LIKES, model="dlrm"),
            "dlrm scores labelled rows, and takes no actions",
        ),
        (
            lambda run, out: recpod.train(rated_log(), out, actions=LIKES, model="hstu"),
            "hstu recommends items, and takes no actions",
        ),
        (
            lambda run, out: recpod.train(
                rated_log(), out, actions=LIKES, settings={"train.table_penalty": 1}
            ),
            "table_penalty does nothing",
        ),
        (
            lambda run, out: recpod.export(run, out, "m", index=True),
            "`index=True` needs a sequence",
        ),
        (lambda run, out: recpod.recommend(run, user=1), "Use `rank`"),
        (lambda run, out: recpod.rank(run, [1], history=[2]), "with its actions"),
        (lambda run, out: recpod.rank(run, [1], history=[2], actions=[4]), "from 0 to 3"),
        (lambda run, out: recpod.rank(run, [1], history=[2], actions=[1, 1]), "as many actions"),
        (lambda run, out: recpod.rank(run, "12", user=1), "not one id"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(rated_run, tmp_path, call, message):
    with pytest.raises(RecpodError, match=message):
        call(rated_run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
