"""What each release's daily loop left must be usable: warm starts, refits, rollbacks and logs."""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import recpod
from archives import TINY, TINY_DLRM, add_archive, each_release, recorded, scores, unpack
from clients import connect, infer, row_tensors, send
from samples import cli, rated_log, shop_rows

pytestmark = pytest.mark.slow
HISTORY = [1, 2, 3]
EVENTS = {"items": "items.csv", "epochs": 1, "skip_bad": True}


def write_inputs():
    """Three days of events, each with a bad row; items, one without events; rows out of order."""
    log = rated_log().drop_columns("rating")[:1500]
    log = log.set_column(0, "user", pa.array(np.arange(len(log)) % 60))
    for day in (1, 2, 3):
        pyarrow.csv.write_csv(log[: 600 + 300 * day], f"day{day}.csv")
        with Path(f"day{day}.csv").open("a") as file:
            file.write("1,2,never\n")
    items = [{"item": n, "title": f"Thing {n}", "category": f"kind {n % 3}"} for n in range(21)]
    pyarrow.csv.write_csv(pa.Table.from_pylist(items), "items.csv")
    seconds = 1_700_000_000 + 60 * np.random.default_rng(0).permutation(400)
    pyarrow.csv.write_csv(shop_rows(400).append_column("timestamp", [seconds]), "rows.csv")


def write():
    write_inputs()
    recpod.train("day1.csv", "first", settings=TINY, **EVENTS)
    recpod.train("day2.csv", "second", warm_start="first", refit=True, **EVENTS)
    shutil.rmtree("first")
    recpod.prepare("day1.csv", "events", skip_bad=True)
    recpod.prepare("rows.csv", "rows")
    ranking = recpod.train("rows", "ranking", epochs=1, settings=TINY_DLRM)
    for _ in range(2):
        recpod.export("ranking", "models", "m")
    with (
        recpod.serve("models", http_port=0, request_log="requests") as server,
        connect(server) as client,
    ):
        assert send(server, "/v2/repository/models/m/rollback", {})[0] == 200
        infer(client, "m", row_tensors(shop_rows(20, seed=1)))
    home = os.environ | {"RECPOD_HOME": str(Path("home").absolute())}
    cli("pod", "run", "--local", 1, "sh", "-c", "echo hello; exit 3", env=home, cwd="/")
    for report in Path().rglob("report.html"):
        report.unlink()
    return {
        "second": scores(recpod.load("second").recommend(HISTORY, k=99)),
        "ranking": ranking["test"],
        "events": recpod.inspect("events"),
    }


@each_release("daily")
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


def test_a_refitted_warm_start_with_attributes_gives_its_scores(stored):
    reply = recpod.load(stored / "second").recommend(HISTORY, k=99)
    assert scores(reply) == pytest.approx(recorded(stored)["second"], abs=1e-4)
    assert all(item["title"] == f"Thing {item['id']}" for item in reply["items"])
    assert "20" in scores(reply), "the item that has only attributes"


def test_the_next_day_starts_from_it(stored, tmp_path):
    with contextlib.chdir(stored):
        metrics = recpod.train("day3.csv", tmp_path, warm_start="second", **EVENTS)
    before, after = (
        json.loads((run / "bundle/manifest.json").read_text())
        for run in (stored / "second", tmp_path)
    )
    assert metrics["train"]["steps"] > 0 and after["warm_start"] == before["sha256"]


def test_prepared_data_with_rejects_or_an_order_opens(stored, tmp_path):
    assert recorded(stored)["events"].items() <= recpod.inspect(stored / "events").items()
    run = shutil.copytree(stored / "ranking", tmp_path / "run")
    (run / "metrics.json").unlink()
    metrics = recpod.train(stored / "rows", run, epochs=1, settings=TINY_DLRM)
    assert metrics["train"]["resumed_from_step"] > 0
    assert metrics["test"] == pytest.approx(recorded(stored)["ranking"], abs=1e-4)


def test_a_rollback_holds_and_a_ranking_models_request_log_is_read(stored):
    with recpod.serve(stored / "models", http_port=0) as server:
        assert send(server, "/v2/models/m")[1]["versions"] == ["1"]
    result = recpod.verify(stored / "models/m/1", cases=stored / "requests/m")
    assert result["passed"] and result["cases"] == 20


def test_a_jobs_record_and_log_are_read(stored):
    (record,) = stored.glob("home/jobs/*/0.json")
    # A host shows only the records that name it.
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"machine": socket.gethostname()})
    )
    where = {"env": os.environ | {"RECPOD_HOME": str(stored / "home")}, "cwd": "/"}
    (status,) = json.loads(cli("pod", "status", "--local", 1, "--json", **where).stdout)
    assert (status["status"], status["running"]) == (3, False)
    assert "hello" in cli("pod", "logs", "--local", 1, **where).stdout


if __name__ == "__main__":
    add_archive(write, "daily")
