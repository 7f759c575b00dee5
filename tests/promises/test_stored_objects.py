"""What each release left on object storage must open, resume and be served from there."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow.csv
import pyarrow.fs
import pytest

import recpod
from archives import TINY_DLRM, add_archive, each_release, recorded, unpack
from clients import connect, infer, row_tensors, send
from recpod.tasks.rows.batches import RowBatches
from samples import shop_rows
from services import object_storage

pytestmark = pytest.mark.slow
TRAINING = {"epochs": 3, "settings": TINY_DLRM}


def s3():
    return pyarrow.fs.S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1"
    )


def failing_after(steps):
    batch = RowBatches.batch

    def fail_late(self, step, share):
        if step > steps:
            raise InterruptedError
        return batch(self, step, share)

    return mock.patch.object(RowBatches, "batch", fail_late)


def write():
    pyarrow.csv.write_csv(shop_rows(400), "rows.csv")
    with (
        tempfile.TemporaryDirectory() as folder,
        object_storage("s3", Path(folder)) as bucket,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{folder}/cache"),
    ):
        data, finished = bucket / "rows.csv", str(bucket / "runs/finished")
        data.upload(Path("rows.csv"))
        metrics = recpod.train(str(data), finished, **TRAINING)
        with contextlib.suppress(InterruptedError), failing_after(metrics["train"]["steps"] - 2):
            recpod.train(str(data), str(bucket / "runs/unfinished"), **TRAINING)
        for _ in range(2):
            recpod.export(finished, str(bucket / "models"), "m")
        Path("bucket").mkdir()
        pyarrow.fs.copy_files(bucket.path, str(Path("bucket").absolute()), source_filesystem=s3())
        predicted = recpod.predict(finished, "rows.csv").tolist()
    steps = max(int(path.name) for path in Path("bucket/runs/unfinished/checkpoints").iterdir())
    return {"test": metrics["test"], "predicted": predicted, "saved_step": steps}


@each_release("objects")
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def bucket(stored, tmp_path_factory):
    with object_storage("s3", tmp_path_factory.mktemp("s3")) as empty:
        pyarrow.fs.copy_files(str(stored / "bucket"), empty.path, destination_filesystem=s3())
        yield empty


def test_a_finished_run_opens(stored, bucket):
    run, answers = str(bucket / "runs/finished"), recorded(stored)
    assert recpod.evaluate(run)["test"] == answers["test"]
    assert recpod.predict(run, stored / "rows.csv") == pytest.approx(answers["predicted"], abs=1e-4)


def test_an_unfinished_run_resumes_to_the_scores_of_the_finished_one(stored, bucket):
    run, answers = bucket / "runs/unfinished", recorded(stored)
    assert (run / "writer").is_file() and not (run / "metrics.json").is_file()
    metrics = recpod.train(str(bucket / "rows.csv"), str(run), **TRAINING)
    assert metrics["train"]["resumed_from_step"] == answers["saved_step"] > 0
    predicted = recpod.predict(str(run), stored / "rows.csv")
    assert predicted == pytest.approx(answers["predicted"], abs=1e-3)


def test_a_repository_is_served_and_takes_its_next_version(stored, bucket):
    models, rows = str(bucket / "models"), pyarrow.csv.read_csv(stored / "rows.csv")[:20]
    with recpod.serve(models, http_port=0) as server, connect(server) as client:
        assert send(server, "/v2/models/m")[1]["versions"] == ["2"]
        served = infer(client, "m", row_tensors(rows)).as_numpy("probability")[:, 0]
    assert served == pytest.approx(recorded(stored)["predicted"][:20], abs=1e-4)
    assert recpod.export(str(bucket / "runs/finished"), models, "m") == f"{models}/m/3"


if __name__ == "__main__":
    add_archive(write, "objects")
