"""What `export` lets go live."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import recpod
from recpod import RecpodError
from recpod.bundle.format import read_manifest, write_manifest
from recpod.evaluation.comparison import Comparison
from recpod.evaluation.metrics.estimate import Estimate
from recpod.fs.folder import files_in
from samples import DAY, TREND_START, cycle_log, shop_rows, trend_log


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def simple_run(shared_run):
    def train(model, days, horizon="14d"):
        return shared_run(f"{model}-{days}", trend_log(days), model=model, horizon=horizon)

    return train


def refusal(run, models, **how):
    before = files_in(models)
    with pytest.raises(RecpodError, match="(?s)was not exported.*force=True") as raised:
        recpod.export(run, models, "m", **how)
    assert files_in(models) == before
    return str(raised.value)


def with_random_weights(run, copy):
    """Its stored scores stay good, so only scoring it again can show the damage."""
    bundle, random = shutil.copytree(run, copy) / "bundle", np.random.default_rng(0)
    manifest = read_manifest(bundle)
    for file in bundle.glob("tables/*/emb_vector"):
        random.permutation(np.fromfile(file, "<f4")).tofile(file)
    weights = safetensors.numpy.load_file(bundle / "dense.safetensors")
    shuffled = {name: random.permuted(array) for name, array in weights.items()}
    safetensors.numpy.save_file(shuffled, bundle / "dense.safetensors")
    write_manifest(bundle, manifest)
    return copy


@pytest.mark.parametrize(
    "name", ["cycle_run", pytest.param("rated_run", marks=pytest.mark.slow), "rows_run"]
)
def test_a_worse_model_of_any_task_goes_live_only_by_force(name, request, models, tmp_path):
    run = request.getfixturevalue(name)
    worse = with_random_weights(run, tmp_path / "worse")
    recpod.export(run, models, "m")
    recpod.export(run, models, "m", delta=True)
    message = refusal(worse, models)
    score, old_score = map(float, re.search(r"is ([\d.]+) against ([\d.]+)", message).groups())
    assert "clearly worse than version 2" in message and score < 0.8 * old_score
    stored = recpod.evaluate(run)["test"]
    assert old_score == pytest.approx(stored.get("auc") or stored["ndcg@10"], abs=1e-3)
    assert recpod.export(worse, models, "m", force=True).name == "3"
    assert recpod.export(run, models, "m").name == "4"


def test_a_run_that_ranks_well_with_wild_probabilities_is_refused(rows_run, models, tmp_path):
    run = shutil.copytree(rows_run, tmp_path / "wild")
    metrics = json.loads((run / "metrics.json").read_text())
    metrics["test"]["logloss"], metrics["intervals"]["test"]["logloss"] = 3.25, [3.0, 3.5]
    (run / "metrics.json").write_text(json.dumps(metrics))
    assert "log loss of 3.2500 is above every baseline's" in refusal(run, models)


def test_a_run_that_learned_nothing_is_refused_by_its_baseline(rows_run, models, tmp_path):
    settings = {"train.learning_rate": 1e-7, "train.table_learning_rate": 1e-7}
    recpod.train(shop_rows(1500), tmp_path / "toy", epochs=1, settings=settings)
    assert "worse than the baseline logistic_regression: auc" in refusal(tmp_path / "toy", models)
    assert not models.exists()
    recpod.export(rows_run, models, "m", format="onnx")
    message = refusal(tmp_path / "toy", models, format="onnx")
    assert "from 1,500 rows of data, and version 1 from 4,000" in message

    metrics = json.loads((tmp_path / "toy/metrics.json").read_text())
    del metrics["lead"]  # as in release 0.1.0
    (tmp_path / "toy/metrics.json").write_text(json.dumps(metrics))
    assert "worse than the baseline logistic_regression" in refusal(tmp_path / "toy", tmp_path)


def test_a_simple_model_is_compared_only_with_the_version_that_it_replaces(
    blended_run, simple_run, models
):
    toy = simple_run("popularity", 60, "7d")
    assert recpod.evaluate(toy)["headline"]["interval"][1] < -0.1
    recpod.export(toy, models, "m")
    recpod.export(blended_run, models, "m", quantize="int8")
    assert "worse than the test score of version 2" in refusal(toy, models)
    assert "worse than version 2, on lists" in refusal(simple_run("popularity", 70), models)


def test_a_full_retrain_is_not_blamed_for_the_days_that_it_held_out(simple_run, models, capsys):
    """The hit changes on day 40, and the new run's test begins before that."""
    recpod.export(simple_run("trending", 45), models, "m")
    recpod.export(simple_run("trending", 53), models, "m")
    high, users = re.search(
        r"visit that .* ([-+.\d]+)\] on (\d+)", capsys.readouterr().err
    ).groups()
    log = trend_log(53).to_pandas()
    later = log[log["timestamp"] >= TREND_START + 45 * DAY]["user"].nunique()
    assert float(high) < -0.02 and 0.95 * later < int(users) <= later


def test_with_too_few_unseen_cases_it_goes_ahead_and_says_so(simple_run, models, capsys):
    recpod.export(simple_run("trending", 53), models, "m")
    assert recpod.export(simple_run("trending", 45), models, "m").name == "2"
    assert "too few cases that neither model can have trained on" in capsys.readouterr().err


def test_a_toy_is_refused_even_if_no_case_is_unseen(blended_run, models, tmp_path):
    recpod.export(blended_run, models, "m")
    recpod.train(trend_log()[:-1], tmp_path / "toy", model="popularity")
    assert "less than half as good as version 1" in refusal(tmp_path / "toy", models)


def test_a_sample_or_another_log_cannot_replace_a_version_without_a_scorecard(
    shop_run, cycle_run, models, tmp_path
):
    shutil.copytree(cycle_run / "bundle", models / "m/1")
    recpod.train(cycle_log()[:200], tmp_path / "sample", model="markov")
    assert "from 200 rows of data, and version 1 from 800" in refusal(tmp_path / "sample", models)
    for other in (shop_run, shop_run / "bundle"):
        assert "catalogue of version 1: 20 of its 20 ids" in refusal(other, models)


def test_a_damaged_version_does_not_hold_up_the_next(cycle_run, shop_run, models, capsys):
    (recpod.export(cycle_run, models, "m") / "dense.safetensors").write_bytes(b"")
    assert recpod.export(shop_run, models, "m").name == "2"
    assert "not compared with version 1, which cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("users", [20, 500])
def test_equal_models_are_seldom_refused_and_a_large_loss_nearly_always(users):
    random = np.random.default_rng(0)

    def refused_share(loss):
        nights = [
            Estimate.of_mean(random.normal(-loss, 0.08, users), bottom=-1) for _ in range(999)
        ]
        results = [Comparison("ndcg@10", 0.3 - loss, 0.3, night, users) for night in nights]
        return np.mean([result.is_clearly_worse for result in results])

    assert refused_share(0) < 0.006 and refused_share(0.15) > 0.98
    assert (refused_share(0.03) > 0.98) == (users == 500)
