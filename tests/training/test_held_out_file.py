"""`train --test`, and `evaluate` on data that holds some of the training data."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import recpod
from archives import TINY, TINY_DLRM
from recpod import RecpodError
from recpod.cli import output
from recpod.evaluation.findings import read_cases
from recpod.evaluation.metrics.ranks import MISS, set_metrics
from recpod.tasks.histories.users import read_users
from samples import LIKES, rated_log, shop_rows


def pairs():
    """80 users with distinct items out of 60: some to train on, and up to 25 to test."""
    random, train, test = np.random.default_rng(0), [], []
    for user in range(80):
        items = [f"i{n}" for n in np.argsort(np.arange(60) + 40 * random.random(60))]
        items = random.permutation(items[: random.integers(12, 36)])
        train += [(f"u{user}", item) for item in items[:10]]
        test += [(f"u{user}", item) for item in items[10:]]
    test += [("u0", "unknown"), ("stranger", "i1")]
    return (pd.DataFrame(part, columns=["user", "item"]) for part in (train, test))


TRAIN, TEST = pairs()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    recpod.train(TRAIN, folder, test=TEST, model="popularity")
    return folder


def published_metrics(model):
    """From the list that each user would be served. A target comes after what it ties with."""
    by_user = []
    for user, targets in TEST.groupby("user")["item"].agg(set).items():
        history = list(TRAIN["item"][TRAIN["user"] == user]) or ["none"]
        items = model.recommend(history, k=60)["items"]
        items.sort(key=lambda item: (-item["score"], item["id"] in targets))
        metrics = {}
        for k in (10, 20):
            hits = [place for place, item in enumerate(items[:k]) if item["id"] in targets]
            best = sum(1 / np.log2(place + 2) for place in range(min(k, len(targets))))
            metrics[f"recall@{k}"] = len(hits) / len(targets)
            metrics[f"ndcg@{k}"] = sum(1 / np.log2(place + 2) for place in hits) / best
        by_user.append(metrics)
    return pd.DataFrame(by_user).mean().to_dict()


def test_a_file_without_times_is_scored_as_each_users_set(run, tmp_path):
    metrics = recpod.evaluate(run)
    assert metrics["test"] == pytest.approx(published_metrics(recpod.load(run)))
    assert (metrics["protocol"]["test_cases"], metrics["protocol"]["test_users"]) == (len(TEST), 81)
    assert "against each user's set of targets" in "\n".join(output.scores(metrics))
    markov = recpod.train(TRAIN, tmp_path, test=TEST, model="markov")
    assert markov["test"] == pytest.approx(published_metrics(recpod.load(tmp_path)))
    assert markov["test"] == metrics["baselines"]["markov"]
    difference = recpod.compare(run, tmp_path)["runs"][1]["difference"]
    assert difference == pytest.approx(
        {m: v - metrics["test"][m] for m, v in markov["test"].items()}
    )


def test_targets_that_tie_fill_the_places_up_to_their_rank():
    metrics = set_metrics(np.array([2, 2, MISS, 11, 11]), np.array([0, 0, 1, 2, 2]))
    assert metrics["recall@10"].value == pytest.approx((1 + 0 + 0.5) / 3)


def test_the_file_is_part_of_the_run_and_never_trains(run, tmp_path):
    for other in (TEST[1:], None):
        with pytest.raises(RecpodError, match="another `test` file, or with none"):
            recpod.train(TRAIN, run, test=other, model="popularity")
    with pytest.raises(RecpodError, match="does not go with `warm_start`"):
        recpod.train(TRAIN, tmp_path, test=TEST, warm_start=run)
    recpod.train(TRAIN, tmp_path, test=TEST[1:], model="popularity", refit=True)
    with pytest.raises(RecpodError, match="not scored on the same `test` file"):
        recpod.compare(run, tmp_path)
    counts = recpod.load(tmp_path).bundle.items().to_pandas().set_index("id")["count"]
    assert counts.to_dict() == TRAIN["item"].value_counts().to_dict()
    assert len(read_users(tmp_path)["items"].combine_chunks().flatten()) == len(TRAIN)


def test_actions_without_times_are_predicted_from_the_training_data_alone(tmp_path):
    log = rated_log()[:1200].drop_columns("timestamp").to_pandas()
    data, test = log[log["item"] < 16], log[log["item"] >= 16]
    recpod.train(data, tmp_path, test=test, actions=LIKES[:1], epochs=1, settings=TINY)
    history, candidates = data[data["user"] == 0], test["item"][test["user"] == 0].tolist()
    liked = (history["rating"] >= 4).astype(int).tolist()
    served = recpod.rank(tmp_path, candidates, history=history["item"].tolist(), actions=liked)
    logits = read_cases(tmp_path)["logit"].to_numpy()
    assert len(logits) == len(test) and len(candidates) > 1
    wanted = [item["probabilities"][0] for item in served["items"]]
    assert 1 / (1 + np.exp(-logits[: len(candidates)])) == pytest.approx(wanted, abs=1e-5)


def test_every_row_of_the_file_is_a_case(tmp_path):
    data, test = shop_rows(400), shop_rows(300, seed=1)
    backwards = test.select(test.column_names[::-1])
    metrics = recpod.train(data, tmp_path, test=backwards, epochs=1, settings=TINY_DLRM)
    auc = roc_auc_score(test["clicked"], recpod.predict(tmp_path, test))
    assert metrics["test"]["auc"] == pytest.approx(auc, abs=1e-5)
    assert (metrics["protocol"]["test_cases"], metrics["protocol"]["validation_cases"]) == (300, 40)


def test_evaluate_leaves_out_the_rows_that_trained(rows_run):
    data = pa.concat_tables([shop_rows(), shop_rows(1, seed=1)])
    wanted = recpod.evaluate(rows_run, data[3200:])
    assert wanted["protocol"]["test_cases"] == 801
    backwards = data.take(np.arange(4001)[::-1])
    for model, rows in ((rows_run, data), (rows_run / "bundle", data), (rows_run, backwards)):
        scores = recpod.evaluate(model, rows)
        assert scores["protocol"]["left_out_as_trained_on"] == 3200
        assert scores["test"] == pytest.approx(wanted["test"], abs=1e-4)
    assert recpod.evaluate(rows_run / "bundle", backwards)["protocol"]["overlap_unchecked"]


@pytest.mark.parametrize("timed", [False, True])
def test_evaluate_leaves_out_the_events_that_trained(timed, tmp_path):
    log = pd.concat([TRAIN, TEST[TEST["user"].isin(["u1", "u2"])]], ignore_index=True)
    log = log.assign(timestamp=1_700_000_000 + log.index) if timed else log
    recpod.train(log[: len(TRAIN)], tmp_path, model="popularity", split="last", refit=True)
    protocol = recpod.evaluate(tmp_path, log)["protocol"]
    assert (protocol["test_cases"], protocol["left_out_as_trained_on"]) == (2, 78)
    assert recpod.evaluate(tmp_path, log[: len(TRAIN)])["test"] == recpod.evaluate(tmp_path)["test"]
    for old in (log[: len(TRAIN) - 1], log[:95], TRAIN[::-1]):
        with pytest.raises(RecpodError, match="has trained on all"):
            recpod.evaluate(tmp_path, old)
    with pytest.raises(RecpodError, match="Give newer data"):
        recpod.evaluate(tmp_path / "bundle", log[: len(TRAIN)])
