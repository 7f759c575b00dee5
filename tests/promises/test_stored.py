"""What each release stored must open whole: runs, prepared data, a repository and a store."""

import json
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pyarrow.csv
import pytest

import recpod
from archives import TINY, TINY_DLRM, add_archive, each_release, recorded, unpack
from recpod.bundle.format import read_manifest
from recpod.models.registry import MODELS
from recpod.store import Store, write_delta
from recpod.tasks.registry import TASKS, task_of
from samples import LIKES, rated_log, shop_rows

SETTINGS = {
    "hstu": TINY | {"model.shortcut": 2},
    "hstu-rank": TINY | {"data.actions": LIKES},
    **{name: {} for name, spec in MODELS.items() if spec.fit},
    "dlrm": TINY_DLRM,
    "dcnv2": TINY_DLRM | {"model.rank": 2},
}
KEYS = np.arange(6) << 40


def answer(path):
    model, asked = recpod.load(path), {"timestamps": [100, 200, 9000], "request_time": 9100}
    if hasattr(model, "predict"):
        return dict(enumerate(model.predict(path.parents[1] / "rows.csv")[:20].tolist()))
    if hasattr(model, "rank"):
        items = model.rank([4, 7, "new"], [1, 2, 3], [1, 2, 0], **asked)["items"]
        return {item["id"]: item["probabilities"][1] for item in items}
    return {
        item["id"]: item["score"] for item in model.recommend([1, 2, 3], k=99, **asked)["items"]
    }


def write():
    pyarrow.csv.write_csv(shop_rows(400), "rows.csv")
    recpod.prepare(rated_log()[:1500], "events")
    recpod.prepare("rows.csv", "rows")
    for name, entry in MODELS.items():
        data = {"next_item": "events", "rows": "rows", "actions": rated_log()[:1500]}[entry.task]
        recpod.train(data, f"runs/{name}", model=name, epochs=1, settings=SETTINGS.get(name, TINY))
        for own in ("tensorboard", "checkpoints")[: 1 if name in ("hstu", "dlrm") else 2]:
            shutil.rmtree(f"runs/{name}/{own}", ignore_errors=True)
        Path(f"runs/{name}/report.html").unlink()
    for how in ({}, {"delta": True}, {"quantize": "int8"}):
        recpod.export("runs/hstu", "models", "m", **how)
    with recpod.serve("models", http_port=0, request_log="requests") as server:
        for route, body in (("recommend", {"history": [1, 2]}), ("withdraw", {"items": [5]})):
            urlopen(f"{server.url}/v1/models/m/{route}", json.dumps(body).encode()).close()
    with Store("store") as store:
        table = store.add("shop/items", (KEYS, np.arange(12).reshape(6, 2)))
        table.upsert([7], [[1, 2]])
        write_delta("delta.safetensors", table.name, table.version + 1, [8], [[3, 4]], deleted=[0])
    paths = [*Path("runs").iterdir(), *Path("models/m").glob("[0-9]")]
    return {str(path): answer(path.absolute()) for path in sorted(paths)}


@each_release()
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


def test_a_bundle_that_names_no_task_has_that_of_its_model(stored):
    manifests = [read_manifest(bundle) for bundle in stored.glob("runs/*/bundle")]
    assert {task_of(manifest).name for manifest in manifests} == set(TASKS)
    for manifest in manifests:
        assert task_of(manifest).name == MODELS[manifest["model"]].task
    with pytest.raises(recpod.RecpodError, match="does not know the task 'later'. Upgrade"):
        task_of(manifests[0] | {"task": "later"})


def test_a_run_of_actions_takes_the_exports_that_it_could_not(stored, tmp_path):
    run = stored / "runs/hstu-rank"
    rounded = answer(recpod.export(run, tmp_path / "models", "m", quantize="int8"))
    assert rounded == pytest.approx(answer(run), abs=0.01)
    with pytest.raises(recpod.RecpodError, match="no record of what it trained on"):
        recpod.train(rated_log(), tmp_path / "next", warm_start=run)


@pytest.mark.slow
def test_runs_and_versions_give_the_answers_that_they_gave(stored, tmp_path):
    """Release 0.1.0 recorded its answers with the item that its server had withdrawn."""
    restored = shutil.copytree(stored, tmp_path / "restored")
    (restored / "models/m/serving.json").unlink()
    for path, wanted in recorded(stored).items():
        found = {str(name): value for name, value in answer(restored / path).items()}
        assert found == pytest.approx(wanted, abs=1e-4), path
    assert recorded(stored)["models/m/1"].keys() - answer(stored / "models/m/1").keys() == {"5"}
    assert recpod.recommend(stored / "runs/hstu", user=0)["history"]
    assert recpod.compare(stored / "runs/hstu", stored / "runs/sasrec")["runs"][1]["difference"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), [("hstu", "events"), ("dlrm", "rows")])
def test_prepared_data_and_a_checkpoint_resume_to_the_same_scores(stored, tmp_path, name, data):
    run = shutil.copytree(stored / "runs" / name, tmp_path / "run")
    wanted = recpod.evaluate(run)
    (run / "metrics.json").unlink()
    found = recpod.train(stored / data, run, model=name, epochs=1, settings=SETTINGS[name])
    assert found["train"]["resumed_from_step"] == wanted["train"]["steps"]
    assert found["test"] == pytest.approx(wanted["test"], abs=1e-4)


@pytest.mark.slow
def test_a_repository_and_its_request_log_are_read(stored):
    assert recpod.verify(stored / "models/m/3", cases=stored / "requests/m")["passed"]
    with (
        recpod.serve(stored / "models", http_port=0) as server,
        urlopen(f"{server.url}/v1/models/m/withdrawn") as reply,
    ):
        assert json.load(reply)["items"] == ["5"]


def test_a_store_holds_its_rows_and_takes_its_delta(stored):
    with Store(stored / "store") as store:
        store.apply(stored / "delta.safetensors")
        rows, found = store.table("shop/items").lookup([0, KEYS[5], 7, 8], return_found=True)
    assert found.tolist() == [False, True, True, True]
    assert rows[1:].tolist() == [[10, 11], [1, 2], [3, 4]]


if __name__ == "__main__":
    add_archive(write)
