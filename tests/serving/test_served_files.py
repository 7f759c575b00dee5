"""A served version is safe from what happens to its files, and from a model of another kind."""

import shutil
import tempfile

import numpy as np
import pytest

import recpod
from clients import connect, infer, row_tensors, send, serving
from recpod import RecpodError
from recpod.bundle.cache import CachedFolder
from recpod.fs.mirror import cache_folder
from recpod.serving.control import deployment
from samples import shop_rows
from services import eventually

ROWS = row_tensors(shop_rows(40, seed=3))
LOAD = "/v2/repository/models/m/load"
EXPLICIT = {"http_port": 0, "model_control_mode": "explicit", "load_models": "*"}
POLLING = {"http_port": 0, "model_control_mode": "poll", "poll_seconds": 0.02}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def overwrite(folder):
    """In place, as `cp` of another model with the same sizes does."""
    for file in files_in(folder):
        with file.open("r+b") as opened:
            opened.write(b"\x3f" * file.stat().st_size)


def truncate(folder):
    for file in files_in(folder):
        file.write_bytes(b"")


def versions(server):
    return send(server, "/v2/models/m")[1]["versions"]


def test_no_harm_to_the_repository_changes_a_score(tmp_path, mapped_run, shop_run):
    """The server is a process of its own, since a truncated mapping would end it."""
    recpod.export(mapped_run, tmp_path, "m", force=True)
    recpod.export(mapped_run, tmp_path, "delta", force=True)
    recpod.export(mapped_run, tmp_path, "delta", delta=True, force=True)
    recpod.export(shop_run, tmp_path, "shop")
    wanted = recpod.predict(mapped_run, shop_rows(40, seed=3))
    with serving(tmp_path) as server, connect(server) as client:
        asked = "/v1/models/shop/recommend", {"history": ["sku-é1", "sku-é2"]}
        before = send(server, *asked)
        assert before[0] == 200
        for harm in (overwrite, truncate, shutil.rmtree):
            harm(tmp_path)
            for name in ("m", "delta"):
                scores = infer(client, name, ROWS).as_numpy("probability")[:, 0]
                np.testing.assert_allclose(scores, wanted, atol=1e-6)
            assert send(server, *asked) == before


def test_an_onnx_model_is_safe_from_changes_to_its_external_weights(tmp_path):
    onnx = pytest.importorskip("onnx")
    weights = np.random.default_rng(0).random((4096, 8), np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", ["weights", "rows"], ["vectors"])],
        "table",
        [onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, [2])],
        [onnx.helper.make_tensor_value_info("vectors", onnx.TensorProto.FLOAT, [2, 8])],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    (tmp_path / "m/1").mkdir(parents=True)
    onnx.save(model, tmp_path / "m/1/model.onnx", save_as_external_data=True, location="weights")
    with recpod.serve(tmp_path, http_port=0) as server, connect(server) as client:
        overwrite(tmp_path)
        vectors = infer(client, "m", {"rows": np.int64([7, 4000])}).as_numpy("vectors")
    assert (vectors == weights[[7, 4000]]).all()


def test_a_served_version_that_goes_bad_stays_until_it_is_whole_again(tmp_path, popular_run):
    for _ in range(2):
        recpod.export(popular_run, tmp_path, "m")
    (tmp_path / "m/config.pbtxt").write_text("version_policy { all {} }")
    with recpod.serve(tmp_path, **EXPLICIT) as server:
        (tmp_path / "m/1/items.parquet").write_bytes(b"torn")
        recpod.export(popular_run, tmp_path, "m")
        status, reply = send(server, LOAD, b"")
        assert status == 400 and f"The bundle {tmp_path / 'm/1'} is damaged" in reply["error"]
        assert versions(server) == ["1", "2", "3"]
        assert send(server, "/v1/models/m/versions/1/recommend", {"history": []})[0] == 200
        shutil.copyfile(tmp_path / "m/2/items.parquet", tmp_path / "m/1/items.parquet")
        assert send(server, LOAD, b"")[0] == 200


def test_copies_last_as_long_as_their_versions(tmp_path, popular_run, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (cache := cache_folder("versions")).mkdir(parents=True)
    (cache / "notes").mkdir()
    (cache / ("0" * 64)).mkdir()  # as a killed server leaves it
    recpod.export(popular_run, tmp_path / "models", "m")
    with recpod.serve(tmp_path / "models", **EXPLICIT) as server:
        (first,) = cache.glob("*/whole")
        recpod.export(popular_run, tmp_path / "models", "m")
        assert send(server, LOAD, b"")[0] == 200
        (second,) = cache.glob("*/whole")
        assert second != first
    assert sorted(path.name for path in cache.iterdir()) == [".lock", "notes"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "models/m/config.pbtxt"))
    with pytest.raises(RecpodError, match="Set XDG_CACHE_HOME"):
        recpod.serve(tmp_path / "models", http_port=0)


def test_a_server_whose_account_has_no_home_copies_to_a_temporary_folder(
    tmp_path, popular_run, monkeypatch
):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "nonexistent"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with recpod.serve(popular_run, http_port=0):
        (folder,) = tmp_path.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700 and list(folder.glob("versions/*/whole"))


def test_a_cached_folder_is_filled_once_and_goes_with_its_last_holder():
    first = CachedFolder("a" * 64, lambda draft: (draft / "file").write_text("first"))
    second = CachedFolder("a" * 64, lambda draft: (draft / "file").write_text("second"))
    first.release()
    assert (second.path / "file").read_text() == "first"
    second.release()
    assert not second.path.parent.exists()


def test_a_swap_refuses_another_signature_unless_it_was_forced(tmp_path, popular_run, rows_run):
    recpod.export(popular_run, tmp_path, "m")
    with recpod.serve(tmp_path, **POLLING) as server, recpod.serve(tmp_path, **POLLING) as other:

        def reasons():
            return str(send(server, "/v2/repository/index", b"")[1])

        shutil.copytree(rows_run / "bundle", tmp_path / "m/2")
        eventually(lambda: "but the old one recommends items" in reasons())
        assert send(server, "/v1/models/m/recommend", {"history": []})[1]["version"] == "1"
        shutil.rmtree(tmp_path / "m/2")
        recpod.export(rows_run, tmp_path, "m", force=True)
        eventually(lambda: versions(server) == versions(other) == ["2"])
        assert send(server, "/v2/repository/models/m/rollback", b"")[1]["versions"] == ["1"]
        eventually(lambda: versions(other) == ["1"])
        recpod.export(rows_run, tmp_path, "m", force=True)
        eventually(lambda: versions(server) == ["3"])
        shutil.rmtree(tmp_path / "m/3")  # going back needs no force
        eventually(lambda: versions(server) == ["1"])


def test_a_version_is_tried_again_when_the_cache_has_room(tmp_path, popular_run, monkeypatch):
    monkeypatch.setattr(deployment, "RETRY_SECONDS", 0.1)
    recpod.export(popular_run, tmp_path, "m")
    with recpod.serve(tmp_path, **POLLING) as server:
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(tmp_path / "m/config.pbtxt"))
            recpod.export(popular_run, tmp_path, "m")
            eventually(lambda: "XDG_CACHE_HOME" in str(send(server, "/v2/repository/index", b"")))
        eventually(lambda: versions(server) == ["2"])


def test_withdrawn_items_stay_away_when_a_served_link_is_switched(tmp_path, popular_run):
    def withdrawn():
        with recpod.serve(tmp_path / "current", name="m", http_port=0) as server:
            before = send(server, "/v1/models/m/withdrawn")[1]["items"]
            assert send(server, "/v1/models/m/withdraw", {"items": ["sku-é1"]})[0] == 200
        return before

    for name, wanted in (("monday", []), ("tuesday", ["sku-é1"])):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(shutil.copytree(popular_run / "bundle", tmp_path / name))
        assert withdrawn() == wanted
