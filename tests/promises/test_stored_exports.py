"""Each release's exports for Triton, as ONNX and with an index must give the scores they gave."""

import os
import shutil
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pyarrow.csv
import pyarrow.parquet
import pytest

import recpod
from archives import TINY, TINY_DLRM, add_archive, each_release, recorded, scores, unpack
from clients import connect, history, infer, row_tensors, running, texts
from real_triton import triton_command
from samples import rated_log, shop_rows
from services import free_port

pytestmark = pytest.mark.slow
HISTORY = ["1", "2", "3"]


def write():
    pyarrow.csv.write_csv(shop_rows(20, seed=1), "rows.csv")
    recpod.train(rated_log()[:1500], "runs/shop", epochs=1, settings=TINY)
    recpod.train(shop_rows(400), "runs/rows", epochs=1, settings=TINY_DLRM)
    for name in ("shop", "rows"):
        with mock.patch.object(sys, "executable", "/opt/venv/bin/python"):  # config.pbtxt names it
            recpod.export(f"runs/{name}", "triton", name, format="triton")
        recpod.export(f"runs/{name}", "onnx", name, format="onnx")
    large = "synthetic:events,users=300,items=2600,length=60"
    recpod.train(large, "runs/large", epochs=1, settings=TINY)
    recpod.export("runs/large", "indexed", "shop", index=True)
    answers = {
        "shop": scores(recpod.load("runs/shop").recommend(HISTORY)),
        "rows": recpod.predict("runs/rows", "rows.csv").tolist(),
        "indexed": scores(recpod.load("indexed/shop/1").recommend(HISTORY)),
    }
    shutil.rmtree("runs")
    return answers


@each_release("exports")
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


def assert_serves_the_bundles(server, stored):
    with connect(server) as client:
        shop = infer(client, "shop", history(*HISTORY))
        rows = infer(client, "rows", row_tensors(pyarrow.csv.read_csv(stored / "rows.csv")))
    served = zip(texts(shop.as_numpy("items"))[0], shop.as_numpy("scores")[0], strict=True)
    assert dict(served) == pytest.approx(recorded(stored)["shop"], abs=1e-4)
    assert rows.as_numpy("probability")[:, 0] == pytest.approx(recorded(stored)["rows"], abs=1e-4)


def test_triton_runs_its_exports_with_this_release(stored):
    if not (environment := os.environ.get("TRITON_VENV")):
        pytest.skip("`make test-slow` installs Triton")
    ports = free_port(), free_port()
    command, variables = triton_command(environment, stored / "triton", *ports)
    with running(command, *ports, env=variables | {"RECPOD_PYTHON": sys.executable}) as server:
        assert_serves_the_bundles(server, stored)


def test_the_server_runs_the_exports_for_triton(stored):
    with recpod.serve(stored / "triton", http_port=0) as server:
        assert_serves_the_bundles(server, stored)


def test_a_new_version_goes_under_its_config_for_triton(stored, tmp_path):
    models = shutil.copytree(stored / "triton", tmp_path / "triton")
    config = (models / "shop/config.pbtxt").read_text()
    recpod.export(stored / "triton/shop/1", models, "shop", format="triton", force=True)
    assert (models / "shop/config.pbtxt").read_text() == config
    with recpod.serve(models, http_port=0) as server:
        assert (models / "shop/2").is_dir()
        assert_serves_the_bundles(server, stored)


def test_onnx_exports_take_this_releases_inputs(stored):
    shop, rows = (recpod.load(stored / "triton" / name / "1") for name in ("shop", "rows"))
    with recpod.serve(stored / "onnx", http_port=0) as server, connect(server) as client:
        reply = infer(client, "rows", rows.dense_inputs(stored / "rows.csv"))
    assert reply.as_numpy("probability")[:, 0] == pytest.approx(recorded(stored)["rows"], abs=1e-4)

    session = onnxruntime.InferenceSession(
        stored / "onnx/shop/1/model.onnx", providers=["CPUExecutionProvider"]
    )
    ((all_scores,),) = session.run(None, shop.dense_inputs(HISTORY))
    ids = pyarrow.parquet.read_table(stored / "triton/shop/1/items.parquet")["id"].to_pylist()
    best = {ids[row]: all_scores[row] for row in np.argsort(-all_scores)[:10]}
    assert best == pytest.approx(recorded(stored)["shop"], abs=1e-4)


def test_an_index_is_read(stored):
    model = recpod.load(stored / "indexed/shop/1")
    assert model.scorer.index is not None
    assert scores(model.recommend(HISTORY)) == pytest.approx(recorded(stored)["indexed"], abs=1e-4)


if __name__ == "__main__":
    add_archive(write, "exports")
