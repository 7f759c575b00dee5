import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet
import pytest

import recpod
from clients import connect, infer
from recpod import RecpodError
from recpod.bundle import heldout
from recpod.store import Tiers
from recpod.tasks.next_item.scoring.selection import ItemFilter
from samples import SMALL_BLEND, cycle_log, histories_of, shop_log, shop_rows


def manifest(version):
    return json.loads((version / "manifest.json").read_text())


def test_int8_is_smaller_and_says_what_it_changed(rows_run, shop_run, tmp_path, capsys):
    version, rows = (
        recpod.export(rows_run, tmp_path, "rows", quantize="int8"),
        shop_rows(300, seed=1),
    )
    assert 0 < np.abs(recpod.predict(version, rows) - recpod.predict(rows_run, rows)).max() < 0.02
    measured, said = manifest(version)["quantized"], capsys.readouterr().err
    assert measured["bytes"][1] < measured["bytes"][0] and not list(version.rglob("emb_vector"))
    assert measured["auc"][0] == pytest.approx(recpod.evaluate(rows_run)["validation"]["auc"])
    assert all(word in said for word in ("MB", "ms for one case", f"{measured['auc'][1]:.5f}"))
    before, after = manifest(recpod.export(shop_run, tmp_path, "shop", quantize="int8"))[
        "quantized"
    ]["ndcg@10"]
    assert before == pytest.approx(recpod.evaluate(shop_run)["validation"]["ndcg@10"])
    assert after == pytest.approx(before, abs=0.02)


def session_of(version):
    return onnxruntime.InferenceSession(version / "model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("ignored", [[], ["price"]])
def test_onnx_runtime_gives_a_ranking_models_scores(rows_run, rows_file, tmp_path, ignored):
    run = rows_run
    if ignored:
        recpod.train(rows_file, run := tmp_path / "run", epochs=1, ignore_cols=ignored)
    session, loaded = (
        session_of(recpod.export(run, tmp_path / "models", "m", format="onnx", force=True)),
        recpod.load(run),
    )
    for rows in (shop_rows(1), shop_rows(70)):
        (found,) = session.run(None, loaded.dense_inputs(rows))
        np.testing.assert_allclose(found, loaded.predict(rows)[:, None], atol=1e-6)
    with recpod.serve(tmp_path / "models", http_port=0) as server, connect(server) as client:
        served = infer(client, "m", loaded.dense_inputs(rows)).as_numpy("probability")
        np.testing.assert_allclose(served, found, atol=1e-6)


@pytest.mark.parametrize(("run", "log"), [("shop_run", shop_log), ("cycle_run", cycle_log)])
def test_onnx_runtime_gives_a_sequence_models_scores(request, tmp_path, run, log):
    run = request.getfixturevalue(run)
    session, model = session_of(recpod.export(run, tmp_path, "m", format="onnx")), recpod.load(run)
    ids = pyarrow.parquet.read_table(run / "bundle/items.parquet")["id"].to_pylist()
    items, times = max(histories_of(log()).values(), key=lambda pair: len(pair[0]))
    asked = [{"history": items[:1]}, {"history": items}]
    asked += [{"history": items[:9], "timestamps": times[:9], "request_time": times[9]}] * bool(
        times[0]
    )
    each = [model.dense_inputs(**one) for one in asked]
    batch = {name: np.concatenate([one[name] for one in each]) for name in each[0]}
    for one, scores in zip(
        asked, session.run(None, batch | {"candidates": each[0]["candidates"]})[0], strict=True
    ):
        offline = {item["id"]: item["score"] for item in model.recommend(**one, k=999)["items"]}
        eligible = {
            id_: score for id_, score in zip(ids, scores.tolist(), strict=True) if score > -1e38
        }
        assert eligible == pytest.approx(offline, abs=1e-4)


def test_a_history_longer_than_any_request_is_measured_and_verified_by_its_end(tmp_path):
    items = [f"i{n % 20}" for n in range(66_000)]
    log = pa.concat_tables([cycle_log(), pa.table({"user": [100] * len(items), "item": items})])
    recpod.train(log, tmp_path / "run", model="markov")
    version = recpod.export(tmp_path / "run", tmp_path / "models", "m", quantize="int8")
    assert manifest(version)["quantized"]["ndcg@10"] == [1, 1]
    with recpod.serve(tmp_path / "models", http_port=0) as server:
        assert recpod.verify(tmp_path / "run", server.url)["passed"]
    assert len(recpod.recommend(tmp_path / "run", user=100, k=np.int8(100))["items"]) == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "split"), [("exclude", "last"), ("allow", "last"), ("allow", None)]
)
def test_an_index_finds_the_best_items_with_their_exact_scores(tmp_path, seen, split):
    data, run = "synthetic:events,users=400,items=6000,length=60", tmp_path / "run"
    recpod.train(data, run, epochs=1, seen=seen, split=split, settings=SMALL_BLEND)
    version = recpod.export(run, tmp_path / "models", "m", index=True, force=True)
    facts, exact, indexed = manifest(version)["index"], recpod.load(run), recpod.load(version)
    assert (indexed.scorer.blend is None) == (split == "last")
    assert 0.95 <= facts["recall"] <= 1 and facts["compared"] < len(exact.catalogue.ids) / 2
    histories, count = (
        exact.histories_of(heldout.read(run))[np.arange(60)],
        len(exact.catalogue.ids),
    )
    most = np.random.default_rng(0).random(count) < 0.97
    blocked = [ItemFilter(None, row) for row in exact.scorer.top(histories, 300)[0]]
    for filters in (None, [ItemFilter(barred=~most)] * len(histories), blocked):
        (wanted, scores), (found, own) = (
            m.scorer.top(histories, n, filters) for m, n in ((exact, count), (indexed, 10))
        )
        assert np.mean([np.isin(a[:10], b) for a, b in zip(wanted, found, strict=True)]) > 0.93
        places = (wanted[:, None] == found[:, :, None]).argmax(2)
        np.testing.assert_allclose(own, np.take_along_axis(scores, places, 1), atol=1e-4)
    assert indexed.scorer.index.widened and indexed.recommend([]) == exact.recommend([])
    with recpod.serve(tmp_path / "models", http_port=0, tiers=Tiers(cache="10%")) as server:
        assert recpod.verify(run, server.url, rows=50, min_recall=0.9)["passed"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"index": True}, "`index=True` needs a sequence model"),
        ({"format": "onnx", "quantize": "int8"}, "holds no tables"),
        ({"format": "triton"}, "has the back end 'recpod'"),
        ({"format": "onxx"}, "Did you mean 'onnx'"),
    ],
)
def test_a_wrong_export_changes_nothing(rows_run, tmp_path, how, message):
    recpod.export(rows_run, tmp_path, "m")
    with pytest.raises(RecpodError, match=message):
        recpod.export(rows_run, tmp_path, "m", **how)
    assert sorted(path.name for path in (tmp_path / "m").iterdir()) == ["1", "config.pbtxt"]
