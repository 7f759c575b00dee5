"""One model of rows for several labels, amounts among them, and rows with weights."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import recpod
from clients import send
from recpod import RecpodError
from recpod.config import gather
from recpod.evaluation.metrics.clicks import click_metrics, user_auc
from recpod.models.tabular.dlrm import DLRM, DLRMConfig
from recpod.workflows.job import make_job
from samples import cli

LABELS = ["clicked", "liked", "watch_ms"]
OUTPUTS = ["probability", "probability_liked", "expected_watch_ms"]
SETTINGS = {"data.label_col": LABELS[0], "data.other_label_cols": LABELS[1:]}
VIDEOS = [{"user_id": "u1", "video_id": f"v{n}"} for n in range(6)]


def truth(videos):
    """The chances of a click and of a like, and the mean watch time."""
    return np.stack([expit(2 * (videos % 2) - 1), expit(1 - videos % 3), 1e3 * (videos + 1)], 1)


def impressions(count=6000, seed=0):
    random = np.random.default_rng(seed)
    users, videos = random.integers(0, 20, count), random.integers(0, 6, count)
    means = truth(videos)
    return pa.table(
        {
            "user_id": [f"u{n}" for n in users],
            "video_id": [f"v{n}" for n in videos],
            "clicked": (random.random(count) < means[:, 0]).astype(int),
            "liked": np.where(random.random(count) < means[:, 1], "yes", "no"),
            "watch_ms": random.exponential(means[:, 2]).round(),
        }
    )


def with_column(table, name, values):
    return pa.table({**table.to_pydict(), name: values})


@pytest.fixture(scope="module")
def run(shared_run):
    return shared_run("goals", impressions(), label_col=LABELS, epochs=4)


def test_each_label_is_learned_in_its_own_units_and_scored(run, tmp_path):
    predicted = recpod.predict(run, pa.Table.from_pylist(VIDEOS), out=tmp_path / "out.csv")
    expected = truth(np.arange(6))
    assert predicted[:, :2] == pytest.approx(expected[:, :2], abs=0.1)
    assert predicted[:, 2] == pytest.approx(expected[:, 2], rel=0.25)
    assert pyarrow.csv.read_csv(tmp_path / "out.csv").column_names == OUTPUTS
    metrics = recpod.evaluate(run)
    test, baselines = metrics["test"], metrics["baselines"]
    assert min(test["auc"], test["auc_2"], test["user_auc_2"]) > 0.65 and test["r2_3"] > 0.08
    assert baselines["logistic_regression"]["auc_2"] == pytest.approx(test["auc_2"], abs=0.03)
    assert baselines["base_rate"]["r2_3"] == pytest.approx(0, abs=0.02)
    assert recpod.evaluate(run, impressions())["test"] == pytest.approx(test, abs=1e-6)
    assert all(f"Calibration of {name}" in (run / "report.html").read_text() for name in LABELS)


def test_a_request_chooses_the_sum_that_orders_its_rows(run):
    offline = recpod.load(run).predict(pa.Table.from_pylist(VIDEOS))
    with recpod.serve(run, name="m", http_port=0) as server:
        status, plain = send(server, "/v1/models/m/rank", {"rows": VIDEOS})
        assert status == 200 and plain["order"] == np.argsort(-offline[:, 0]).tolist()
        assert pytest.approx(offline) == np.array([plain["labels"][name] for name in LABELS]).T
        weights = {"watch_ms": 1e-4, "liked": -2}
        _, reply = send(server, "/v1/models/m/rank", {"rows": VIDEOS, "weights": weights})
        sums = offline @ [0, -2, 1e-4]
        assert reply["scores"] == pytest.approx(sums, abs=1e-5)
        assert reply["order"] == np.argsort(-sums).tolist() != plain["order"]
        status, reply = send(server, "/v1/models/m/rank", {"rows": VIDEOS, "weights": {"like": 1}})
        assert status == 400 and "Did you mean 'liked'" in reply["error"]
        assert recpod.verify(run, server.url, rows=20)["passed"]


def test_callers_of_one_label_are_not_given_several_by_accident(run, rows_run, tmp_path):
    recpod.export(rows_run, tmp_path, "m")
    with pytest.raises(RecpodError, match="predicts 'clicked', 'liked', 'watch_ms', but"):
        recpod.export(run, tmp_path, "m")


def test_weights_reach_their_rows_from_a_prepared_folder_too(tmp_path):
    rows = impressions(400)
    rows = with_column(rows, "w", np.where(rows["clicked"], 1.0, 3.0))
    settings = SETTINGS | {"data.weight_col": "w"}
    recpod.prepare(rows, tmp_path, label_col=LABELS, weight_col="w")
    batches = [
        make_job(data, None, gather(None, settings)).plan.objective.batches.batch(1)
        for data in (rows, tmp_path)
    ]
    np.testing.assert_equal(*batches)
    _, inputs = batches[0]
    mean = rows["w"].to_numpy()[:320].mean()
    assert inputs.weights == pytest.approx(np.where(inputs.labels[:, 0], 1, 3) / mean)


@pytest.mark.parametrize(
    ("column", "value", "flags", "message"),
    [
        ("watch_ms", -5, {}, "row 8, column 'watch_ms'.*a number of 0 or more"),
        ("watch_ms", None, {}, "row 8, column 'watch_ms'.*a number of 0 or more"),
        ("liked", "maybe", {}, "row 8, column 'liked'.*is not a label"),
        ("liked", "no", {"label_col": ["clicked", "clicked"]}, "given twice"),
        ("liked", "no", {"label_col": ["watch_ms", "clicked"]}, "is not a label"),
        ("liked", "no", {"weight_col": "watch_ms"}, "both `weight_col` and `label_col`"),
    ],
)
def test_a_bad_label_is_named(column, value, flags, message):
    rows = impressions(100)
    values = rows[column].to_pylist()
    values[7] = value
    with pytest.raises(RecpodError, match=message):
        recpod.inspect(with_column(rows, column, values), **{"label_col": LABELS} | flags)


def test_a_feature_that_gives_away_any_label_is_refused():
    rows = impressions(400)
    with pytest.raises(RecpodError, match="'colour' gives the label 'liked' away"):
        recpod.inspect(with_column(rows, "colour", rows["liked"]), label_col=LABELS)


def test_a_plugin_for_one_label_says_so(tmp_path):
    class OneLabel(DLRM):
        config_class = DLRMConfig

        def __init__(self, config, numbers, tables, rngs):
            super().__init__(config, numbers, tables, rngs)

    with pytest.raises(RecpodError, match="onelabel learns one label"):
        recpod.train(impressions(400), tmp_path, model=OneLabel, label_col=LABELS)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1), st.integers(0, 4)), min_size=1))
def test_auc_by_user_is_the_mean_of_each_users_own(rows):
    logits, labels, users = np.array(rows).T
    masks = [users == user for user in set(users) if len(set(labels[users == user])) == 2]
    aucs = [click_metrics(logits[mask], labels[mask])["auc"].value for mask in masks]
    estimate = user_auc(logits, labels, users)
    if not masks:
        assert estimate is None
        return
    assert estimate.value == pytest.approx(np.average(aucs, weights=list(map(sum, masks))))


@pytest.mark.slow
def test_a_warm_start_keeps_its_labels_and_their_units(run, tmp_path):
    day = impressions(1000, seed=1)
    still = {"train.learning_rate": 1e-9, "train.table_learning_rate": 1e-9}
    day = with_column(day, "watch_ms", day["watch_ms"].to_numpy() * 3)
    recpod.train(day, tmp_path / "next", warm_start=run, epochs=1, settings=still)
    before, after = (recpod.predict(path, day) for path in (run, tmp_path / "next"))
    assert after == pytest.approx(before, rel=1e-3)
    with pytest.raises(RecpodError, match="a warm start cannot change"):
        recpod.train(day, tmp_path / "fewer", warm_start=run, label_col=LABELS[:2])


@pytest.mark.slow
def test_weights_move_the_probabilities_of_dcnv2_and_its_onnx_form(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = impressions()
    weights = np.where(rows["clicked"], 1, 4) * (np.arange(len(rows)) % 20 == 0)
    pyarrow.csv.write_csv(with_column(rows, "w", weights), tmp_path / "rows.csv")
    flags = *(f"--label-col={name}" for name in LABELS), "--weight-col=w", "--model=dcnv2"
    done = cli("train", tmp_path / "rows.csv", "--out", tmp_path / "run", *flags, "--epochs=3")
    assert done.returncode == 0 and "_3 is for watch_ms" in done.stdout, done.stderr
    model = recpod.load(tmp_path / "run")
    predicted = model.predict(rows)
    assert 0.1 < predicted[:, 0].mean() < 0.38
    version = recpod.export(tmp_path / "run", tmp_path / "models", "m", format="onnx", force=True)
    (served,) = onnxruntime.InferenceSession(version / "model.onnx").run(
        None, model.dense_inputs(rows[:50])
    )
    assert served == pytest.approx(predicted[:50], rel=1e-4)
