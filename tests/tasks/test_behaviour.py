"""What holds for every model, and for one that a user plugs in."""

import functools
import os
import signal
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import optax
import pytest
from flax import nnx

import recpod
from clients import connect, history, infer, texts
from recpod.config import gather
from recpod.hardware.settings import HardwareConfig
from recpod.models.registry import MODELS, find_model
from recpod.ops.target import Target, targeting
from recpod.plugins import Encoder, register_model
from recpod.training.runner import run_steps
from recpod.training.step import Stepper
from recpod.workflows.job import prepare
from samples import LIKES, cli, cycle_log, devices_of, rated_log, shop_rows, weights_of

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"
DATA = {"events": cycle_log, "actions": rated_log, "rows": shop_rows}
SETTINGS = {"hstu-rank": {"data.actions": LIKES}, "gru": {"train.criterion": "smoothed"}}
EVERY = [*MODELS, "gru"]
LEARNING = [name for name in EVERY if name != "popularity"]
ENCODERS = [name for name in LEARNING if name == "gru" or MODELS[name].reads == "events"]


def each(names):
    """The README's test command has time for one."""
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n != "hstu")) for n in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(autouse=True)
def plugged_in(monkeypatch):
    monkeypatch.setenv("RECPOD_PLUGINS", str(EXAMPLE))


def data_of(name):
    return DATA[find_model(name).reads]()


@pytest.fixture
def run(name, shared_run):
    return shared_run(name, data_of(name), model=name, settings=SETTINGS.get(name))


@functools.cache
def task_of(name):
    return prepare(data_of(name), name, gather(None, SETTINGS.get(name, {}))).task


@each(LEARNING)
def test_it_learns_an_easy_task_on_its_defaults(name, run):
    test = recpod.evaluate(run)["test"]
    if name in ENCODERS:
        assert test["mrr"] > 0.95  # so HR@1 is above 0.9
    else:
        assert test["auc"] > {"actions": 0.9, "rows": 0.78}[find_model(name).reads]


@each(LEARNING)
def test_it_resumes_to_the_same_bytes(name, run, tmp_path, monkeypatch):
    clean, signals = Stepper.batch, [signal.SIGTERM]

    def stopping(self, step):
        if step == 9 and signals:
            os.kill(os.getpid(), signals.pop())
        return clean(self, step)

    monkeypatch.setattr(Stepper, "batch", stopping)
    arguments = {"model": name, "settings": SETTINGS.get(name)}
    with pytest.raises(recpod.TrainingStoppedError):
        recpod.train(data_of(name), tmp_path, **arguments)
    progress = recpod.train(data_of(name), tmp_path, **arguments)["train"]
    assert 0 < progress["resumed_from_step"] < progress["steps"]
    assert weights_of(tmp_path) == weights_of(run)


@pytest.mark.devices
@pytest.mark.parametrize("name", LEARNING)
def test_it_shards_to_the_same_losses(name):
    task, losses = task_of(name), {1: [], 2: []}
    for count, own in losses.items():
        spread = {"placement": ("rows",), "dense": "sharded"} if count > 1 else {}
        hardware, devices = HardwareConfig(pad_batch=True, **spread), devices_of(count)
        stepper = Stepper(task.objective, task.train, hardware, devices=devices)
        run_steps(stepper, stepper.init(), 6, lambda _, loss, __, own=own: own.append(loss))
    np.testing.assert_allclose(losses[2], losses[1], rtol=2e-4)


@each(LEARNING)
def test_its_gradient_lowers_for_a_v6e_in_bfloat16(name):
    """Lowering needs no libtpu. The next test goes on to compile."""
    objective = task_of(name).objective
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
    assert "callback" not in text
    assert ("tpu_custom_call" in text) == name.startswith("hstu")


@pytest.mark.tpu
@pytest.mark.parametrize("name", LEARNING)
def test_it_compiles_for_a_v6e(name):
    pytest.importorskip("libtpu")
    plan = recpod.plan(data_of(name), accelerator="v6e-8", model=name, settings=SETTINGS.get(name))
    assert plan["compiled"] and plan["fits"]


@each(EVERY)
def test_its_export_is_served_as_evaluated(name, run, tmp_path):
    version = recpod.export(run, tmp_path, "m")
    assert recpod.evaluate(version, data_of(name))["test"] == recpod.evaluate(run)["test"]
    with recpod.serve(tmp_path, http_port=0) as server, connect(server) as client:
        verdict = recpod.verify(run, server.url, rows=30)
        assert verdict["passed"], verdict
        model = recpod.load(run)
        longest = model.scorer.max_length if name in ENCODERS else 0
        for length in (1, longest - 1, longest, longest + 5) if longest else ():
            items = [f"i{n % 7}" for n in range(length)]
            reply, offline = infer(client, "m", history(*items)), model.recommend(items)["items"]
            served = zip(
                texts(reply.as_numpy("items"))[0], reply.as_numpy("scores")[0], strict=True
            )
            assert dict(served) == pytest.approx({i["id"]: i["score"] for i in offline}, abs=1e-4)


@each(["sasrec", "bert4rec", "mamba4rec", "popularity", "dcnv2"])
def test_onnx_runtime_gives_its_scores(name, run, tmp_path):
    """`exports/test_exports.py` has more of this, for hstu and dlrm."""
    version, model = recpod.export(run, tmp_path, "m", format="onnx"), recpod.load(run)
    session = onnxruntime.InferenceSession(version / "model.onnx")
    asked = shop_rows(9) if name == "dcnv2" else ["i3", "i4", "i5"]
    found = session.run(None, model.dense_inputs(asked))[0].ravel()
    if name == "dcnv2":
        np.testing.assert_allclose(found, model.predict(asked), atol=1e-6)
    else:
        offline = {item["id"]: item["score"] for item in model.recommend(asked)["items"]}
        by_id = dict(zip(model.catalogue.ids.to_pylist(), found, strict=True))
        assert {id_: by_id[id_] for id_ in offline} == pytest.approx(offline, abs=1e-4)


@each(ENCODERS)
def test_a_score_does_not_depend_on_the_windows_packed_beside_it(name, run):
    model, random = recpod.load(run), np.random.default_rng(0)
    bounds = np.cumsum([0, 3, 1, 9, 40, 2, 5])
    ids = model.catalogue.ids.take(random.integers(0, 20, bounds[-1]))
    histories = model.histories(ids, bounds, None, None)
    alone = [model.scorer.states(histories[at : at + 1])[0] for at in range(len(histories))]
    np.testing.assert_allclose(model.scorer.states(histories), alone, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru"])
def test_a_plug_in_is_short_and_is_never_imported_unasked(run, monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    assert "i5" in cli("recommend", run, "--history", "i3,i4", "-k", 1).stdout
    monkeypatch.delenv("RECPOD_PLUGINS")
    refused = cli("recommend", run, "--history", "i3,i4")
    assert refused.returncode == 2 and "set RECPOD_PLUGINS" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hstu", nnx.Module), "recpod's own"),
        (("a b", nnx.Module), "letters, digits"),
        (("mine", dict), "subclass of Encoder"),
        (("mine", Encoder), "lacks the method mix"),
        (("mine", MODELS["dlrm"].create), "a dataclass with a default width"),
    ],
)
def test_a_wrong_plug_in_is_refused(arguments, message):
    with pytest.raises(recpod.RecpodError, match=message):
        register_model(*arguments)
