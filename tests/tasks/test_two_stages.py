"""A reranker over another run's candidates. `test_behaviour.py` has what it shares with others."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import recpod
from clients import send
from recpod import RecpodError
from recpod.config import gather
from recpod.tasks.next_item.reranking.choice import FEATURES, Examples, fit_weights
from recpod.workflows.job import make_job
from samples import cli, cycle_log, trend_log, weights_of

GOALS = ["rating>=4", "shared"]
ITEMS = {"id": list(range(40)), "shelf": [f"s{n % 4}" for n in range(40)]}


def ratings():
    """Each user keeps to one ten of the items. Even items are liked, and odd ones are shared."""
    random, users = np.random.default_rng(0), np.repeat(np.arange(400), 6)
    items = 10 * (users % 4) + np.hstack([random.permutation(10)[:6] for _ in range(400)])
    is_usual = random.random(len(users)) < 0.95
    is_even = (items % 2 == 0) == is_usual
    rating = np.where(random.random(len(users)) < 0.05, 1, np.where(is_even, 5, 3))
    return pa.table({"user": users, "item": items, "rating": rating, "shared": ~is_even})


def ids(result):
    return [int(item["id"]) for item in result["items"]]


@pytest.fixture(scope="module")
def retriever(shared_run):
    return shared_run("popular items", ratings(), model="popularity", items=ITEMS)


@pytest.fixture(scope="module")
def run(shared_run, retriever):
    options = {"actions": GOALS, "settings": {"model.candidates": 30}}
    return shared_run("two stages", ratings(), retriever=retriever, **options)


def test_it_beats_its_retriever_on_the_first_goal_and_says_so(run):
    metrics = recpod.evaluate(run)
    stages, lists = metrics["two_stages"], metrics["next_step"]
    assert stages["score"] == lists["test"]["ndcg@10"] > 2 * stages["rival_score"]
    assert stages["rival_score"] == lists["baselines"]["retriever"]["ndcg@10"]
    assert 0.7 < stages["candidate_recall"] < 1 and metrics["protocol"]["goal"] == GOALS[0]
    assert 150 < metrics["protocol"]["test_cases"] < 250
    assert "candidates hold" in (run / "report.html").read_text()
    assert recpod.evaluate(run, ratings())["two_stages"] == stages


def test_a_request_weighs_the_goals_and_the_rules_choose_the_candidates(run):
    model, history = recpod.load(run), [10, 11, 12, 13]
    allow = list(range(10, 30))
    assert set(ids(model.recommend(history, k=3, allow=allow))) == {14, 16, 18}
    for weights in ({"shared": 1}, {"rating >= 4": -1, "shared": 0.5}):
        assert set(ids(model.recommend(history, k=3, allow=allow, weights=weights))) == {15, 17, 19}
    assert set(ids(model.recommend(history, k=40))) == set(range(40)) - set(history)
    assert {n % 4 for n in ids(model.recommend(history, where=["shelf=s1"]))} == {1}
    capped = ids(model.recommend(history, k=8, cap={"shelf": 2}))
    assert np.bincount(np.array(capped) % 4).tolist() == [2] * 4
    whole = {item["id"]: item["score"] for item in model.recommend(history, k=40)["items"]}
    (alone,) = model.recommend(history, allow=[35])["items"]
    assert alone["score"] == pytest.approx(whole["35"], abs=1e-5)
    assert all(n % 2 == 0 for n in ids(model.recommend([], k=5)))


def test_it_takes_its_retrievers_place_in_a_server(run, retriever, tmp_path):
    for path in (retriever, run):
        recpod.export(path, tmp_path, "m", delta=True)
    route, body = "/v1/models/m/recommend", {"history": [10, 11], "weights": {"shared": 2}}
    offline = recpod.load(run).recommend(**body)["items"]
    with recpod.serve(tmp_path, http_port=0) as server:
        assert send(server, route, body)[1]["items"] == offline
        events = [{"user": "new", "item": item} for item in body["history"]]
        assert send(server, "/v1/models/m/events", {"events": events})[0] == 200
        assert send(server, "/v1/models/m/items", {"items": [{"id": "fresh"}]})[0] == 200
        _, reply = send(server, route, {"user": "new", "allow": ["fresh", 12, 32]})
        assert {item["id"] for item in reply["items"]} == {"fresh", "12", "32"}
        for weights, message in (({"liked": 1}, "no goal 'liked'"), ({"shared": 0}, "weight is 0")):
            status, reply = send(server, route, body | {"weights": weights})
            assert status == 400 and message in reply["error"]
        assert recpod.verify(run, server.url, rows=20)["passed"]


def test_ratings_are_its_goal_by_default(retriever):
    sections = gather(None, {"train.retriever": retriever})
    assert make_job(ratings(), None, sections).plan.data.goals == ("rating>=4",)


def test_what_cannot_be_chained_is_named(run, retriever, rated_run, cycle_run, tmp_path):
    for options, message in (
        ({"retriever": run}, "has two stages already"),
        ({"retriever": rated_run}, "needs a run that recommends items"),
        ({"retriever": retriever / "bundle"}, "is only a bundle"),
        ({"retriever": retriever, "model": "hstu"}, "Leave `model` out"),
        ({"model": "reranker"}, "Name that with `retriever`"),
        ({"retriever": retriever, "actions": ["rating=1"]}, "No validation case meets"),
        ({"retriever": retriever, "seen": "allow"}, "`seen` is part of the retriever"),
    ):
        with pytest.raises(RecpodError, match=message):
            recpod.train(ratings(), tmp_path, **options)
    earlier = cycle_log().filter(np.arange(1000) % 10 < 8)
    with pytest.raises(RecpodError, match="`retriever` has trained on the events"):
        recpod.train(earlier, tmp_path, retriever=cycle_run)


def test_the_candidates_for_fitting_know_nothing_of_their_period(blended_run):
    plan = make_job(trend_log(), None, gather(None, {"train.retriever": blended_run})).plan
    tested = plan._first.predictor.evaluator(plan._log, plan.data)
    earlier = plan._first.before_validation(tested, plan.split)
    moments = [stage.scorer.blend.signals.snapshot.now * 10**9 for stage in (earlier, tested)]
    assert plan._knows_validation and moments == list(plan.split.periods[:2])


def test_the_choice_finds_the_features_that_matter_and_keeps_the_order_otherwise():
    random = np.random.default_rng(0)
    features = random.normal(size=(600, 20, len(FEATURES)))
    features[..., 1:3] = 0
    unfitted = np.eye(len(FEATURES))[0]

    def fitted(weights, lists=600):
        chosen = (features @ weights + random.gumbel(size=(600, 20))).argmax(1)
        examples = Examples(features, np.ones((600, 20), bool), np.arange(20) == chosen[:, None])
        return fit_weights(examples.take(slice(lists)), unfitted)

    truth = np.array([1, 0, 0, 2, 0, -1, 0, 0, 0])
    assert fitted(truth) == pytest.approx(truth, abs=0.25)
    assert fitted(truth, lists=10).tolist() == unfitted.tolist()
    assert fitted(-unfitted)[0] >= 0


@pytest.mark.slow
def test_a_log_of_only_positives_is_refitted_with_the_served_retriever(blended_run, tmp_path):
    pa.parquet.write_table(trend_log(), tmp_path / "log.parquet")
    run = tmp_path / "run"
    done = cli("train", tmp_path / "log.parquet", "--retriever", blended_run, "--out", run)
    assert "than those of its retriever alone" in done.stdout, done.stderr
    metrics, alone = recpod.evaluate(run), recpod.evaluate(blended_run)
    assert metrics["two_stages"]["rival_score"] == pytest.approx(alone["headline"]["score"])
    assert metrics["two_stages"]["score"] > 0.95 * alone["headline"]["score"]
    for ours, theirs in ((run, blended_run), (run / "selection", blended_run / "selection")):
        assert set(weights_of(theirs)) < set(weights_of(ours))
    assert recpod.similar(run, "i5") == recpod.similar(blended_run, "i5")
