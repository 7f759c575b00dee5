"""Warm starts, refits, comparisons and deltas."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import recpod
from clients import send
from recpod import RecpodError
from recpod.bundle.format import Bundle
from recpod.config import gather
from recpod.fs.folder import Folder
from recpod.fs.mirror import cache_folder
from recpod.hardware.settings import HardwareConfig
from recpod.training.checkpoint.parts import CheckpointFiles
from recpod.training.step import Stepper
from recpod.training.warm_start.retiring import staying
from recpod.workflows.job import make_job
from samples import SMALL_HSTU, cli, shop_log
from services import eventually

DAY = 86400


def clicks(day, shops):
    random = np.random.default_rng(day)
    shop = random.choice(shops, 1500)
    times = 1_700_000_000 + day * DAY + np.arange(1500)
    label = random.random(1500) < np.where(shop % 2, 0.8, 0.2)
    return pd.DataFrame(
        {"label": label, "shop_id": shop, "price": random.random(1500), "ts": times}
    )


DAYS = [clicks(0, range(100)), clicks(2, [0, 1, *range(100, 120)]), clicks(4, [0, 1, 120, 121])]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The second is given the first day's rows again, and the third only its own."""
    runs = [tmp_path_factory.mktemp("days") / str(day) for day in range(3)]
    recpod.train(DAYS[0], runs[0], epochs=2, refit=True)
    recpod.train(DAYS[:2], runs[1], warm_start=runs[0], epochs=4)
    recpod.train(DAYS[2], runs[2], warm_start=runs[1], settings={"train.retire": "3d"})
    return runs


def vectors(run, table):
    bundle = Bundle(run / "bundle")
    return dict(
        zip(bundle.rows(table).keys.tolist(), bundle.vectors(table)[:].tolist(), strict=True)
    )


def test_a_refit_learns_from_every_row_and_keeps_the_fair_scores(days):
    metrics, chosen = recpod.evaluate(days[0]), recpod.evaluate(days[0] / "selection")
    assert metrics["test"] == chosen["test"]
    assert metrics["refit"]["steps"] == pytest.approx(chosen["train"]["best_step"] / 0.8, abs=2)
    assert vectors(days[0], "shop_id") != vectors(days[0] / "selection", "shop_id")
    assert recpod.evaluate(days[0], DAYS[0])["test"] == chosen["test"]
    with pytest.raises(RecpodError, match="has trained on all 150 cases"):
        recpod.evaluate(days[0] / "bundle", DAYS[0])


def test_a_warm_start_grows_keeps_and_retires(days):
    first, second, third = (vectors(run, "shop_id") for run in days)
    assert list(second)[: len(first)] == list(first) and set(second) == set(range(120))
    assert [shop for shop in first if first[shop] != second[shop]] in ([0, 1], [1, 0])
    assert set(third) == {0, 1, *range(100, 122)}
    metrics = recpod.evaluate(days[1])
    assert metrics["protocol"]["test_cases"] == 150
    assert metrics["test"]["auc"] > metrics["baselines"]["previous_run"]["auc"] + 0.1


def test_before_its_first_step_it_is_the_old_model_with_the_old_optimizers(days):
    plan = make_job(DAYS[1], None, gather(None, {"train.warm_start": days[0]})).plan
    first = plan.initial
    stepper = Stepper(plan.objective, plan.train, HardwareConfig(), first.starts, None, first.dense)
    state, parts = (
        stepper.init(),
        CheckpointFiles(Folder(days[0]), recpod.evaluate(days[0])["refit"]["steps"]),
    )
    old = {kind: parts.read(name) for kind, _, name in parts.read_manifest()["parts"]}
    found = stepper.backend.dump(state["tables"], "bank0", range(len(old["bank0"]["slot0"])))
    assert found["slot0"].any() and (found["slot0"] == old["bank0"]["slot0"]).all()
    assert found["weights"][-100:].tolist() == list(vectors(days[0], "shop_id").values())
    for name, weight in Bundle(days[0] / "bundle").dense().items():
        assert (state["dense"][name] == weight).all()
        assert (state["optimizer"][0].nu[name] == old["dense"][f"optimizer-0-nu-{name}"]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"model.width": 8}}, "has model.width=16, which a warm start cannot change"),
        ({"settings": {"train.table_optimizer": "sgd"}}, "train.table_optimizer=adagrad"),
        ({"ignore_cols": ["price"]}, r"has data.ignore_cols=\[\], which a warm start cannot"),
        ({"model": "dcnv2"}, "is a dlrm model"),
        ({"data": DAYS[1].drop(columns="price")}, "lacks the earlier run's column 'price'"),
        ({"warm_start": None, "settings": {"train.retire": "3d"}}, "Give `warm_start`"),
    ],
)
def test_what_cannot_go_on_is_refused(days, tmp_path, arguments, message):
    with pytest.raises(RecpodError, match=message):
        recpod.train(**{"data": DAYS[1], "out": tmp_path, "warm_start": days[0]} | arguments)


def test_a_wrong_date_retires_nothing_more():
    times = np.append(np.arange(200), 10**18)
    assert staying(np.array([-(10**17), 0]), times, "30d").tolist() == [False, True]


def test_predicting_and_scoring_say_what_is_amiss(days):
    with pytest.raises(RecpodError, match="lacks the model's column 'price'"):
        recpod.predict(days[0], [DAYS[1], DAYS[1].drop(columns="price")])
    only_new = recpod.evaluate(days[0], DAYS[1])["test"]
    for model in (days[0], days[0] / "bundle"):
        scores = recpod.evaluate(model, DAYS[:2])
        assert (scores["protocol"]["left_out_as_trained_on"], scores["test"]) == (1500, only_new)
    chained = recpod.evaluate(days[1], pd.concat(DAYS).sample(frac=1, random_state=0))["protocol"]
    assert (chained["left_out_as_trained_on"], chained["test_cases"]) == (1500 + 1200, 300 + 1500)


@pytest.fixture
def repository(days, tmp_path):
    for run in days:
        recpod.export(run, tmp_path / "models", "ctr", delta=True, force=True)
    return tmp_path / "models"


def test_a_base_and_its_deltas_are_the_full_export(days, repository):
    sizes = [
        (repository / f"ctr/{n}/tables/1/{name}").stat().st_size // 8
        for n, name in enumerate(["key", "changed_keys", "changed_keys"], 1)
    ]
    assert sizes == [100, 22, 4]
    for version, run in enumerate(days, 1):
        found = recpod.load(repository / f"ctr/{version}").predict(DAYS[1])
        assert (found == recpod.predict(run, DAYS[1])).all()
    assert recpod.prune(repository, keep=1) == []
    recpod.export(days[2], repository, "ctr")
    assert [path.name for path in recpod.prune(repository, keep=1)] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda model: shutil.rmtree(model / "1"),
            "ctr/1 is not the version that it was made from",
        ),
        (lambda model: (model / "2/tables/1/changed_rows").write_bytes(bytes(22 * 64)), "checksum"),
        (lambda model: (model / "2/tables/1/sources.parquet").write_text("x"), "is damaged"),
        (lambda model: (model / "3/dense.safetensors").unlink(), "is damaged"),
        (lambda model: (model / "3/delta.json").write_text('{"format": 2}'), "Upgrade recpod"),
    ],
)
def test_a_delta_that_would_be_wrong_does_not_open(
    repository, tmp_path, monkeypatch, harm, message
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    harm(repository / "ctr")
    with pytest.raises(RecpodError, match=message):
        recpod.load(repository / "ctr/3")
    assert not list(cache_folder("versions").glob("[0-9a-f]*"))


def test_a_cache_that_cannot_be_written_prunes_nothing(repository, days, tmp_path, monkeypatch):
    recpod.export(days[2], repository, "ctr")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(RecpodError, match="Set XDG_CACHE_HOME"):
        recpod.prune(repository, keep=2)
    assert len(list(repository.glob("ctr/[0-9]"))) == 4


def test_a_day_with_nothing_new_is_not_compared_and_forgets_nothing(tmp_path):
    rows = pd.concat(DAYS[:2]).drop(columns="ts")
    recpod.train(rows[:1500], tmp_path / "a", epochs=1, refit=True)
    recpod.train(rows[:1500], tmp_path / "b", epochs=1, warm_start=tmp_path / "a")
    with pytest.raises(RecpodError, match="b cannot be compared.* had trained on its test cases"):
        recpod.compare(tmp_path / "a", tmp_path / "b")
    plan = make_job(rows, None, gather(None, {"train.warm_start": tmp_path / "b"})).plan
    assert "1,500 rows are not new, and are left out." in plan.notes


def test_a_running_server_takes_a_delta_and_rolls_back(days, tmp_path):
    def answers_as(run):
        reply = send(server, "/v1/models/ctr/rank", {"rows": [row]})[1]
        return reply["probabilities"] == pytest.approx(
            recpod.predict(run, pd.DataFrame([row])), abs=1e-6
        )

    row = {"shop_id": 101, "price": 0.5}
    recpod.export(days[0], tmp_path, "ctr")
    with recpod.serve(tmp_path, http_port=0, model_control_mode="poll", poll_seconds=0.1) as server:
        assert answers_as(days[0]) and not answers_as(days[1])
        recpod.export(days[1], tmp_path, "ctr", delta=True, force=True)
        eventually(lambda: answers_as(days[1]), 60)
        assert send(server, "/v2/repository/models/ctr/rollback", {})[0] == 200
        assert answers_as(days[0])
    third = recpod.export(days[2], tmp_path, "ctr", delta=True, force=True)
    assert json.loads((third / "delta.json").read_text())["base"] == 1


def test_runs_are_compared_case_by_case_and_only_under_one_protocol(shop_run, days, tmp_path):
    for name, seen in (("counts", None), ("unseen", "exclude")):
        recpod.train(shop_log(), tmp_path / name, model="popularity", split="last", seen=seen)
    counts, hstu, itself = recpod.compare(tmp_path / "counts", shop_run, tmp_path / "counts")[
        "runs"
    ]
    gain, (low, high) = hstu["difference"]["ndcg@10"], hstu["intervals"]["ndcg@10"]
    assert gain == pytest.approx(hstu["test"]["ndcg@10"] - counts["test"]["ndcg@10"])
    assert 0 < low < gain < high and itself["intervals"]["mrr"] == [0, 0]
    assert recpod.compare(days[0], days[0] / "selection")["runs"][1]["intervals"]["auc"] == [0, 0]
    with pytest.raises(RecpodError, match="their seen is allow and exclude"):
        recpod.compare(shop_run, tmp_path / "unseen")
    with pytest.raises(RecpodError, match="they read other data"):
        recpod.compare(days[1], days[2])


@pytest.mark.slow
def test_a_day_of_an_event_log_from_the_command_line(tmp_path):
    log = shop_log().to_pandas()
    cut = log["timestamp"].quantile(0.7)
    late = (log["timestamp"] > cut) & (log.index % 3 == 0)
    log.assign(item=log["item"].mask(late, "sku-é150")).to_csv(tmp_path / "log.csv", index=False)
    old, new, data = tmp_path / "old", tmp_path / "new", tmp_path / "log.csv"
    recpod.train(data, old, split="time", epochs=4, settings=SMALL_HSTU | {"data.until": int(cut)})
    with data.open("a") as file:
        file.write("a,broken,row\n")
    done = cli("train", data, "--out", new, "--warm-start", old, "--refit", "--skip-bad", "--json")
    assert done.returncode == 0, done.stderr
    metrics = json.loads(done.stdout)
    assert metrics["test"]["ndcg@10"] > metrics["baselines"]["previous_run"]["ndcg@10"] + 0.05
    assert metrics["protocol"]["validation_from"] > recpod.evaluate(old)["protocol"]["test_from"]
    assert "broken" in (new / "rejects.csv").read_text()
    assert set(vectors(new, "items")) > set(vectors(old, "items"))
    assert "+0.0000 [+0.0000, +0.0000]" in cli("compare", new, new / "selection").stdout
