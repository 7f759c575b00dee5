"""Every model against every feature: recpod's own, and those that a user plugs in."""

import functools
import json
import os
import signal
from pathlib import Path
from urllib.request import urlopen

import jax
import numpy as np
import onnxruntime
import optax
import pyarrow as pa
import pyarrow.parquet
import pytest
from flax import nnx

import recpod
from clients import connect, history, infer, texts
from recpod.bundle.format import Bundle
from recpod.config import gather
from recpod.distributed.devices import Devices
from recpod.evaluation.evaluate import evaluate
from recpod.evaluation.lists import QUESTIONS
from recpod.hardware.settings import HardwareConfig
from recpod.inference.exchanges import replay
from recpod.inference.tensors import Tensors
from recpod.keys.ids import keys_of
from recpod.models.registry import MODELS
from recpod.models.weights import AbstractModel
from recpod.ops.cpu import calling
from recpod.ops.target import Target, targeting
from recpod.store import Tiers
from recpod.tasks.histories.sides import SIDES
from recpod.tasks.items import MAP_NAMES
from recpod.tasks.new_items import NewItemEncoder
from recpod.training.feed import Feeder
from recpod.training.runner import run_steps
from recpod.training.step import Stepper, TrainedModel
from recpod.training.warm_start.source import SourceRun
from recpod.workflows.job import make_job
from samples import (
    BLENDED,
    LIKES,
    cycle_log,
    devices_of,
    item_file,
    rated_log,
    shop_rows,
    trend_log,
    vector_of,
    weights_of,
)

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"
PACKAGED = {
    "convolution": "next_item",
    "svd": "next_item",
    "running-mean": "actions",
    "fm": "rows",
}
TASKS = {name: spec.task for name, spec in MODELS.items()} | {"gru": "next_item"} | PACKAGED
TASKS["blended"] = "next_item"
"""The default for a log with times. `test_blended_run.py` has the features where it differs."""
EVERY = list(TASKS)
IN_NUMPY = ["markov", "most_frequent", "trending", "again", "itemknn", "ease", "als", "svd"]
LEARNING = [name for name in EVERY if name not in ("popularity", *IN_NUMPY)]
UNBLENDED = [name for name in LEARNING if name != "blended"]
ONE_STAGE = [name for name in LEARNING if name != "reranker"]
ENCODERS = [name for name in UNBLENDED if TASKS[name] == "next_item" and name in ONE_STAGE]
QUICK = ("hstu", "blended", "hstu-rank", "dlrm", "markov")
"""The README's test command has time for these."""
WITH_USERS = ("hstu", "hstu-rank", "dlrm", "reranker")
"""They also have a user file, and their events a context or their rows a history."""
USERS = {"user": list(range(300)), "country": [f"c{n % 3}" for n in range(300)]}
RETRIEVER = {}
"""The argument that names the reranker's first stage, once that is trained."""

DATA = {"next_item": cycle_log, "actions": rated_log, "rows": shop_rows}
READING = {"next_item": {}, "actions": {"data.actions": LIKES}, "rows": {"data.item_col": "device"}}
LEARNED_MAPS = (*MAP_NAMES.values(), SIDES)
PREFIXES = {"next_item": "i", "actions": "", "rows": "d"}
"""Of each task's item ids, which end in a number. The item file also has 20 to 23."""


def each(names):
    cases = [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(autouse=True)
def plugged_in(name, monkeypatch, request):
    monkeypatch.setenv("RECPOD_PLUGINS", str(EXAMPLE))
    if name in PACKAGED:
        request.getfixturevalue("plugin_package")
    if name == "reranker":
        train = request.getfixturevalue("shared_run")
        RETRIEVER["train.retriever"] = train("first stage", data_of(name), model="markov")


def data_of(name):
    return trend_log() if name == "blended" else with_more_columns(name, DATA[TASKS[name]]())


def with_more_columns(name, data):
    """They say nothing of any target."""
    if name not in WITH_USERS:
        return data
    rows, luck = np.arange(len(data)), np.random.default_rng(0).integers(0, 100, len(data))
    if TASKS[name] == "rows":
        data = data.append_column("user", [luck])
        return data.append_column("timestamp", [1_700_000_000 + 600 * rows])
    return data.append_column("channel", [np.where(luck % 2, "app", "web")])


def next_day_of(name):
    """The same data, and then more of its kind."""
    data = DATA[TASKS[name]]()
    if TASKS[name] == "next_item":
        users, steps = np.indices((100, 6)).reshape(2, -1)
        more = pa.table({"user": users, "item": [f"i{n}" for n in (users + steps + 10) % 20]})
    elif TASKS[name] == "actions":
        more = data.set_column(3, "timestamp", pa.array(data["timestamp"].to_numpy() + 10**8))
    else:
        more = shop_rows(seed=1)
    return with_more_columns(name, pa.concat_tables([data, more]))


def item(name, number):
    return f"{PREFIXES[TASKS[name]]}{number}"


def arguments_of(name):
    if name == "blended":
        return BLENDED | {"model": "hstu"}
    settings = READING[TASKS[name]] | ({"train.criterion": "smoothed"} if name == "gru" else {})
    return {
        "model": name,
        "items": item_file(PREFIXES[TASKS[name]]),
        "users": USERS if name in WITH_USERS else None,
        "settings": settings | (RETRIEVER if name == "reranker" else {}),
    }


@pytest.fixture
def run(name, shared_run, request):
    if name == "blended":
        return request.getfixturevalue("blended_run")
    return shared_run(f"{name} with items", data_of(name), **arguments_of(name))


def plan_on(data, name, with_items):
    arguments = arguments_of(name)
    files = {role: arguments.get(role) if with_items else None for role in ("items", "users")}
    return make_job(data, arguments["model"], gather(None, arguments["settings"]), **files).plan


def scored_part(run):
    """The run that the scores are of."""
    return run / "selection" if (run / "selection").exists() else run


@functools.cache
def plan_of(name, with_items=False):
    return plan_on(data_of(name), name, with_items)


def has_learned(name, metrics):
    if TASKS[name] == "next_item":
        return metrics["test"]["mrr"] > 0.95  # so HR@1 is above 0.9
    return metrics["test"]["auc"] > {"actions": 0.9, "rows": 0.78}[TASKS[name]]


def scores_of(name, model, numbers):
    """A score for each of these items, by the model's Python call."""
    ids = [item(name, n) for n in numbers]
    if TASKS[name] == "next_item":
        listed = model.recommend(["i1", "i2"], allow=ids, k=len(ids))["items"]
        by_id = {entry["id"]: entry["score"] for entry in listed}
    elif TASKS[name] == "actions":
        listed = model.rank(ids, [1, 2, 3], [1, 2, 1])["items"]
        by_id = {entry["id"]: entry["probabilities"][0] for entry in listed}
    else:
        by_id = dict(zip(ids, model.predict(rows_with(name, ids)).tolist(), strict=True))
    return [by_id[id_] for id_ in ids]


def rows_with(name, ids):
    row = shop_rows(1).to_pylist()[0] | ({"user": 7} if name in WITH_USERS else {})
    return pa.Table.from_pylist([row | {"device": id_} for id_ in ids])


def post(url, body):
    with urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def offered(name, url, numbers):
    """Which of these items the model's plain route offers, best first."""
    ids, route = [item(name, n) for n in numbers], f"{url}/v1/models/m"
    if TASKS[name] == "next_item":
        reply = post(f"{route}/recommend", {"history": ["i1", "i2"], "allow": ids})
        return [entry["id"] for entry in reply["items"]]
    if TASKS[name] == "actions":
        body = {"history": [1, 2, 3], "actions": [1, 2, 1], "candidates": ids}
        reply = post(f"{route}/candidates", body)
    else:
        rows = rows_with(name, ids).drop_columns("clicked").to_pylist()
        reply = post(f"{route}/rank", {"rows": rows})
    return [ids[position] for position in reply["order"]]


@each(UNBLENDED)
def test_it_learns_an_easy_task_on_its_defaults(name, run):
    metrics = recpod.evaluate(run)
    assert has_learned(name, metrics), metrics["test"]
    assert json.loads((run / "bundle/manifest.json").read_text())["task"] == TASKS[name]


@each(UNBLENDED)
def test_it_resumes_to_the_same_bytes(name, run, tmp_path, monkeypatch):
    clean, signals = Feeder.feed, [signal.SIGTERM]

    def stopping(self, steps, pool):
        if 9 in steps and signals:
            os.kill(os.getpid(), signals.pop())
        return clean(self, steps, pool)

    monkeypatch.setattr(Feeder, "feed", stopping)
    with pytest.raises(recpod.TrainingStoppedError):
        recpod.train(data_of(name), tmp_path, **arguments_of(name))
    progress = recpod.train(data_of(name), tmp_path, **arguments_of(name))["train"]
    assert 0 < progress["resumed_from_step"] < progress["steps"]
    assert weights_of(tmp_path) == weights_of(run)


@each(UNBLENDED)
def test_a_warm_start_keeps_what_it_learned_and_holds_out_only_new_data(name, run, tmp_path):
    arguments = arguments_of(name)
    still = {"train.learning_rate": 1e-9, "train.table_learning_rate": 1e-9}
    arguments["settings"] |= still
    metrics = recpod.train(next_day_of(name), tmp_path, warm_start=run, epochs=1, **arguments)
    assert metrics["protocol"]["warm_start"] and "trained_on" not in metrics["protocol"]
    tolerance = 0.02 if name == "dlrm" else 1e-4
    assert metrics["test"] == pytest.approx(metrics["baselines"]["previous_run"], abs=tolerance)
    if name in ("dlrm", "reranker"):  # their histories and their choice follow the new data
        assert vector_of(tmp_path) == pytest.approx(vector_of(run), abs=1e-3)
        return
    before, after = (scores_of(name, recpod.load(path), [5, 8, 21]) for path in (run, tmp_path))
    assert after == pytest.approx(before, abs=1e-3)


@each(EVERY)
def test_a_prepared_folder_trains_and_scores_as_the_files_do(name, run, tmp_path):
    recpod.prepare(data_of(name), tmp_path, settings=READING[TASKS[name]])
    plans = plan_of(name, with_items=True), plan_on(tmp_path, name, with_items=True)
    if name in LEARNING:
        learned_from = [plan.objective.batches.batch(3) for plan in plans]
    else:
        learned_from = [plan.contents(None).dense for plan in plans]
    np.testing.assert_equal(*map(jax.tree.leaves, learned_from))
    assert recpod.evaluate(run, tmp_path)["test"] == recpod.evaluate(run)["test"]


@each(ONE_STAGE)
def test_an_item_that_comes_later_gets_the_vector_of_one_in_the_file(name, run):
    bundle, cells = Bundle(run / "bundle"), pa.table(item_file(PREFIXES[TASKS[name]]))[20:24]
    table = "device" if TASKS[name] == "rows" else "items"
    rows = bundle.index(table).find(keys_of(pa.array([item(name, n) for n in range(20, 24)])))
    vectors, is_described = NewItemEncoder.of_bundle(bundle).vectors(cells)
    assert is_described.all() and vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, bundle.vectors(table)[rows], atol=1e-6)


@each(LEARNING)
def test_hosts_that_share_its_tables_evaluate_it_as_its_bundle_does(name, run):
    """`pod/test_training.py` runs each task on several hosts."""
    run = scored_part(run)
    plan, source = plan_on(data_of(name), name, with_items=True), SourceRun(str(run))
    maps = {n: w for n, w in source.warm_state.items() if n.partition(".")[0] in LEARNED_MAPS}
    maps.pop(f"{SIDES}.values", None)
    model = AbstractModel(plan.objective.create_model).fill(source.bundle.dense() | maps)
    initial = source.initial_weights(plan.keys)
    for joined in plan._attribute_maps.values():
        initial = joined.continued(initial, maps[joined.map_name])
    starts, tables = initial.starts, {}
    for shape in plan.objective.tables:
        tables[shape.name] = np.zeros((shape.rows, shape.width), np.float32)
        tables[shape.name][starts[shape.name].rows] = starts[shape.name].vectors(slice(None))

    def read(wanted):
        return {table: tables[table][rows] for table, rows in wanted.items()}

    trained = TrainedModel(model, read, Devices(), large=True)
    plan.complete(trained)
    evaluator = plan.evaluator(trained)
    scores = evaluate(evaluator, plan.split, validation=plan.validation_scores(evaluator)).scores
    stored = recpod.evaluate(run)
    assert scores["protocol"] == stored["protocol"]
    for part in ("validation", "test"):
        assert scores[part] == pytest.approx(stored[part], abs=1e-5)
    for question in stored.keys() & QUESTIONS:
        assert scores[question]["test"] == pytest.approx(stored[question]["test"], abs=1e-5)


@pytest.mark.devices
@pytest.mark.parametrize("name", [name for name in UNBLENDED if name not in PACKAGED])
def test_it_shards_to_the_same_losses(name):
    plan, losses = plan_of(name, with_items=name in WITH_USERS), {1: [], 2: []}
    for count, record in losses.items():
        spread = {"placement": ("rows",), "dense": "sharded"} if count > 1 else {}
        hardware, devices = HardwareConfig(pad_batch=True, **spread), devices_of(count)
        stepper = Stepper(plan.objective, plan.train, hardware, devices=devices)
        run_steps(stepper, stepper.init(), 6, lambda _, loss, __, to=record: to.append(loss))
    np.testing.assert_allclose(losses[2], losses[1], rtol=2e-4)


@each(UNBLENDED)
def test_its_gradient_lowers_for_a_v6e_in_bfloat16(name):
    """Lowering needs no libtpu. The next test goes on to compile."""
    objective = plan_of(name, with_items=True).objective
    (rows, inputs), width = objective.batches.batch(0), objective.tables[0].width
    shapes = {f.name: rows[f.name].shape[: -1 if f.pooling else None] for f in objective.features}
    vectors = {feature: np.zeros((*shape, width), np.float32) for feature, shape in shapes.items()}

    def loss(*floats):
        return objective.loss(*optax.tree.cast(floats, "bfloat16"), inputs)

    model = nnx.eval_shape(lambda: objective.create_model(nnx.Rngs(0)))
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))
    with mesh, targeting(Target("tpu", "kernel")):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(model, vectors)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "callback" not in text and calling.TARGET not in text
    assert ("tpu_custom_call" in text) == name.startswith("hstu")


@pytest.mark.tpu
@pytest.mark.parametrize("name", UNBLENDED)
def test_it_compiles_for_a_v6e(name):
    pytest.importorskip("libtpu")
    settings = arguments_of(name)["settings"]
    plan = recpod.plan(data_of(name), accelerator="v6e-8", model=name, settings=settings)
    assert plan["compiled"] and plan["fits"]


@each(EVERY)
def test_it_names_items_by_their_titles(name, run, tmp_path):
    if TASKS[name] == "next_item":
        (entry,) = recpod.load(run).recommend(["i1"], allow=["i7"])["items"]
    elif TASKS[name] == "actions":
        (entry,) = recpod.rank(run, [7], user=1)["items"]
    else:
        recpod.predict(run, rows_with(name, ["d7", None, "other"]), out=tmp_path / "out.parquet")
        entry, *untitled = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
        assert [row["title"] for row in untitled] == [None, None]
    assert entry["title"] == "Thing 7"


@each(ONE_STAGE)
def test_a_new_item_is_scored_by_its_attributes(name, run):
    """Items 20 to 23 have no event. In labelled rows, nor do those from 12 on."""
    new = scores_of(name, recpod.load(run), [20, 21, 22, 23])
    assert len(set(new)) == 4
    if TASKS[name] == "rows":
        assert scores_of(name, recpod.load(run), [14, 15]) == pytest.approx(new[:2], abs=1e-6)


@each(EVERY)
def test_it_is_served_through_tiers_logged_and_verified(name, run, tmp_path):
    version = recpod.export(run, tmp_path / "models", "m")
    scored = (
        recpod.export(scored_part(run), tmp_path / "scored", "m") if name == "blended" else version
    )
    assert recpod.evaluate(scored, data_of(name))["test"] == recpod.evaluate(run)["test"]
    options = {"tiers": Tiers(cache="50%", ram="private"), "request_log": tmp_path / "log"}
    with recpod.serve(tmp_path / "models", http_port=0, **options) as server:
        verdict = recpod.verify(run, server.url, rows=30)
        assert verdict["passed"] and verdict["cases"] == 30, verdict
        ranked = offered(name, server.url, [5, 8, 11])
        scores = scores_of(name, recpod.load(run), [int(i.lstrip("id")) for i in ranked])
        assert len(ranked) == 3 and (np.diff(scores) <= 1e-6).all()
        with urlopen(f"{server.url}/metrics") as reply:
            metrics = reply.read().decode().splitlines()
    cache_hits = [line for line in metrics if 'tier="cache"' in line and 'outcome="hit"' in line]
    assert any(float(line.split()[-1]) for line in cache_hits) == (name not in IN_NUMPY)
    logged = recpod.verify(run, cases=tmp_path / "log/m")
    assert logged["passed"] and logged["cases"] > 30, logged


@each(EVERY)
def test_a_withdrawn_item_is_not_offered(name, run, tmp_path):
    recpod.export(run, tmp_path / "models", "m")
    with recpod.serve(tmp_path / "models", http_port=0, request_log=tmp_path / "log") as server:
        before = offered(name, server.url, [5, 8, 11])
        reply = post(f"{server.url}/v1/models/m/withdraw", {"items": [before[0], "no such"]})
        assert (reply["withdrawn"], reply["unknown"]) == (2, 1)
        assert offered(name, server.url, [5, 8, 11]) == before[1:]
        verdict = recpod.verify(run, server.url, rows=100)
        assert verdict["passed"], verdict
        post(f"{server.url}/v1/models/m/restore", {"items": [before[0]]})
        assert offered(name, server.url, [5, 8, 11]) == before
    # A list that lacks a withdrawn item is short of the best, and nothing in it is wrong.
    logged = recpod.verify(run, cases=tmp_path / "log/m", min_recall=0.5)
    assert logged["passed"], logged


@each(EVERY)
def test_verify_tells_another_reply_from_its_own(name, run):
    model = recpod.load(run)
    case = model.requests_of(pyarrow.parquet.read_table(run / "heldout.parquet"))[:1]

    def answer(arrays, rows, error):
        outputs = model.run([model.parse(Tensors.of(arrays))])[0].outputs
        return {n: a if a.dtype == object else a + np.float32(error) for n, a in outputs.items()}

    for error in (0, 0.01):
        respond = functools.partial(answer, error=error)
        (verdict,) = model.check_replies(
            replay(model.inputs, model.outputs, case, respond, [1]), 1e-4
        )
        assert verdict.difference == pytest.approx(error, abs=1e-4)


@each(EVERY)
def test_int8_rows_change_its_scores_little_and_the_change_is_measured(name, run, tmp_path):
    version = recpod.export(run, tmp_path, "m", quantize="int8")
    manifest = json.loads((version / "manifest.json").read_text())
    assert (manifest["tables"][-1]["dtype"] == "int8") == (name in LEARNING)
    before, after = manifest["quantized"]["ndcg@10" if TASKS[name] == "next_item" else "auc"]
    assert after == pytest.approx(before, abs=0.01)
    exact, rounded = (scores_of(name, recpod.load(path), [5, 8]) for path in (run, version))
    assert rounded == pytest.approx(exact, abs=0.1)


@each(EVERY)
def test_onnx_runtime_gives_its_scores(name, run, tmp_path):
    if name in (*IN_NUMPY, "reranker"):
        with pytest.raises(recpod.RecpodError, match="has no ONNX form"):
            recpod.export(run, tmp_path / "models", "m", format="onnx")
        assert not (tmp_path / "models").exists()
        return
    version, model = recpod.export(run, tmp_path, "m", format="onnx"), recpod.load(run)
    session = onnxruntime.InferenceSession(version / "model.onnx")
    ids = [item(name, n) for n in (5, 8, 11)]
    if TASKS[name] == "next_item":
        (scores,) = session.run(None, model.dense_inputs(["i1", "i2"]))[0]
        scores = scores[[model.catalogue.ids.to_pylist().index(id_) for id_ in ids]]
    elif TASKS[name] == "actions":
        scores = session.run(None, model.dense_inputs(ids, [1, 2, 3], [1, 2, 1]))[0][0, :, 0]
    else:
        scores = session.run(None, model.dense_inputs(rows_with(name, ids)))[0][:, 0]
    assert scores == pytest.approx(scores_of(name, model, [5, 8, 11]), abs=1e-4)


@each(ENCODERS)
def test_a_score_does_not_depend_on_the_windows_packed_beside_it(name, run):
    model, random = recpod.load(run), np.random.default_rng(0)
    lists = [[f"i{n}" for n in random.integers(0, 20, size)] for size in (3, 1, 9, 40, 2, 5)]
    histories = model.histories(pa.array(lists))
    alone = [model.scorer.states(histories[row : row + 1])[0] for row in range(len(histories))]
    np.testing.assert_allclose(model.scorer.states(histories), alone, atol=1e-5)


@each(["hstu", "bert4rec"])
def test_a_history_about_as_long_as_the_window_is_served_as_offline(name, run):
    model = recpod.load(run)
    longest = model.scorer.max_length
    with recpod.serve(run, name="m", http_port=0) as server, connect(server) as client:
        for length in (1, longest - 1, longest, longest + 5):
            items = [f"i{n % 7}" for n in range(length)]
            reply, offline = infer(client, "m", history(*items)), model.recommend(items)["items"]
            ids, scores = texts(reply.as_numpy("items"))[0], reply.as_numpy("scores")[0]
            wanted = {entry["id"]: entry["score"] for entry in offline}
            assert dict(zip(ids, scores, strict=True)) == pytest.approx(wanted, abs=1e-4)
