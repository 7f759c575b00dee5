"""How a user's model is found, checked and refused. `test_behaviour.py` runs the sound ones."""

import json
import os
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pyarrow.csv
import pytest
from flax import nnx

import recpod
from recpod import RecpodError
from recpod.config import gather
from recpod.models.registry import MODELS, find_model
from recpod.plugins import (
    ActionEncoder,
    Encoder,
    EncoderConfig,
    FittedModel,
    RankingModel,
    register_model,
)
from recpod.tasks.actions import evaluator as actions
from recpod.tasks.next_item.evaluation import evaluator as next_item
from recpod.workflows.job import make_job
from samples import LIKES, SMALL_HSTU, cli, cycle_log, histories_of, rated_log, shop_log


def within_window(x, layout):
    return jnp.where(layout.positions[..., None] > 0, jnp.roll(x, 1, 1), 0)


MIXES = {
    "the next event": (lambda x, layout: jnp.roll(x, -1, 1), "reads later events"),
    "a mean over the row": (lambda x, layout: x.mean(1, keepdims=True), "reads later events"),
    "the next event's time": (
        lambda x, layout: jnp.roll(layout.times[..., :1], -1, 1) % 7.0,
        "reads later events",
    ),
    "the window before": (lambda x, layout: jnp.cumsum(x, 1), "mixes users"),
    "the next row": (lambda x, layout: jnp.concatenate([x[1:], x[-1:]]), "mixes users"),
    "the next event, without times": (
        lambda x, layout: jnp.where(layout.timed[..., None], 0, jnp.roll(x, -1, 1)),
        "reads later events",
    ),
    "its slot": (lambda x, layout: jnp.arange(x.shape[1])[:, None] / 9, "not from its slot"),
    "nothing finite": (lambda x, layout: x * jnp.nan, "not finite"),
}


@pytest.mark.parametrize("base", [Encoder, ActionEncoder])
@pytest.mark.parametrize("leak", MIXES)
def test_a_model_that_reads_what_it_must_not_is_refused_before_it_trains(base, leak, tmp_path):
    read, message = MIXES[leak]

    class Leaky(base):
        def __init__(self, config, *arguments):
            super().__init__(config, *arguments)
            self.opening = nnx.Param(jnp.zeros(config.width))  # closed until training opens it
            self.variance = nnx.Param(jnp.full(config.width, 0.01))  # noise would make it negative

        def mix(self, x, layout, drop):
            return x + self.opening[...] * read(x, layout) * jnp.sqrt(self.variance[...])

    settings = {"data.actions": LIKES} if base is ActionEncoder else {}
    with pytest.raises(RecpodError, match=message):
        recpod.train(rated_log(), tmp_path / "run", model=Leaky, settings=settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "hstu" else [pytest.mark.slow])
        for name in ("hstu", "sasrec", "bert4rec", "mamba4rec", "hstu-rank")
    ],
)
def test_recpods_own_models_pass_the_same_probe(name):
    settings = {"model.width": 8, "model.max_length": 12, "model.blocks": 2}
    settings |= {"data.actions": LIKES} if name == "hstu-rank" else {"model.repeat_term": False}
    plan = make_job(rated_log(), name, gather(None, settings)).plan
    model = plan.objective.create_model(nnx.Rngs(0))
    if name == "hstu-rank":
        probe = actions.probe_of(model)
    else:
        probe = next_item.probe_of(model, plan.model.table_width)
    assert probe.reads_later_events() == (name == "bert4rec")
    assert not probe.reads_other_windows() and not probe.reads_its_slot()
    assert probe.reads_time() == model.reads_time == (name == "hstu")


@dataclass(frozen=True)
class PreviousConfig(EncoderConfig):
    shortcut: int | None = None
    time_bias: bool | None = None


class Previous(Encoder):
    config_class = PreviousConfig

    def mix(self, x, layout, drop):
        return x + within_window(x, layout)


def test_a_class_trains_as_it_is_and_gets_none_of_hstus_defaults(tmp_path, capsys):
    settings = SMALL_HSTU | {"model.repeat_term": False}
    metrics = recpod.train(shop_log(), tmp_path, model=Previous, epochs=1, settings=settings)
    assert metrics["model"] == "previous" and not metrics["protocol"]["uses_target_time"]
    assert "To open its run in another process" in capsys.readouterr().err
    config = json.loads((tmp_path / "bundle/manifest.json").read_text())["config"]
    assert config["shortcut"] is config["time_bias"] is None and config["temperature"]
    assert len(recpod.recommend(tmp_path, user="u1")["items"]) == 10
    assert find_model(MODELS["dlrm"].model) is MODELS["dlrm"]


class Latest(FittedModel):
    """It keeps what it was shown."""

    reads_time = True
    histories = []  # noqa: RUF012

    @classmethod
    def fit(cls, config, events):
        cls.events = events
        return {"counts": events.counts}

    def score(self, history):
        self.histories.append(history)
        return np.arange(len(self.weights["counts"])) == history.items[-1]


def test_a_model_without_gradients_is_shown_no_held_out_event(tmp_path):
    metrics = recpod.train(shop_log(), tmp_path, model=Latest, split="last")
    assert len(Latest.events.items) == len(shop_log()) - 2 * metrics["protocol"]["test_cases"]
    assert metrics["protocol"]["uses_target_time"]
    assert not any(array.flags.writeable for array in Latest.events)
    tested_times = {times[-1] for _, times in histories_of(shop_log()).values()}
    for items, seconds, request_time in Latest.histories:
        assert items.base is seconds.base is None and seconds.max() not in tested_times
        assert request_time is None or seconds.max() < request_time, "a whole list is told no time"
    assert any(history.request_time for history in Latest.histories)


@pytest.mark.parametrize(
    ("weights", "scores", "message"),
    [
        ({"counts": [1, 2]}, None, "must return a dict from names to NumPy arrays"),
        (None, None, "must return a dict from names to NumPy arrays"),
        ({}, np.zeros(3), "one number for each of the 20 items"),
        ({}, np.full(20, np.nan), "not finite"),
    ],
)
def test_a_wrong_result_of_fit_or_score_is_named(weights, scores, message, tmp_path):
    class Wrong(FittedModel):
        fit = classmethod(lambda cls, config, events: weights)

        def score(self, history):
            return scores

    with pytest.raises(RecpodError, match=message):
        recpod.train(cycle_log(), tmp_path, model=Wrong)


class Anything(RankingModel):
    def __call__(self, dense, vectors):
        return dense.sum(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hstu", nnx.Module), "recpod's own"),
        (("a b", nnx.Module), "letters, digits"),
        (("mine", dict), "subclass of Encoder"),
        (("mine", Encoder), "lacks the method mix"),
        (("mine", FittedModel), "lacks the method fit"),
        (("mine", Anything, dict), "a dataclass with a default width"),
        (("mine", Previous, MODELS["dlrm"].config), "EncoderConfig or a subclass"),
    ],
)
def test_a_wrong_plug_in_is_refused(arguments, message):
    with pytest.raises(RecpodError, match=message):
        register_model(*arguments)


def test_a_class_cannot_take_another_models_name():
    with pytest.raises(RecpodError, match="Another model is called markov"):
        find_model(type("Markov", (Latest,), {}))


def offer(folder, package, line):
    """An installed package's record of its entry points."""
    record = folder / f"{package}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[recpod.models]\n{line}\n")


def test_an_entry_point_is_loaded_only_by_its_name_and_never_hides_a_model(tmp_path, monkeypatch):
    offer(tmp_path, "first", "twice = first:Model\nhstu = first:Model\nbroken = first:Model")
    offer(tmp_path, "second", "twice = second:Model")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_model("hstu") is MODELS["hstu"]
    for name, message in {
        "twice": "Several installed packages offer the model twice: first:Model, second:Model",
        "broken": "Cannot load the model broken from first:Model: No module named 'first'",
        "brokn": "Did you mean 'broken'",
    }.items():
        with pytest.raises(RecpodError, match=message):
            find_model(name)


@pytest.mark.slow
def test_an_installed_package_needs_no_setting_in_any_process(plugin_package, tmp_path):

    pyarrow.csv.write_csv(shop_log(), tmp_path / "log.csv")
    trained = cli("train", tmp_path / "log.csv", "--out", tmp_path / "run", "--model", "svd")
    assert trained.returncode == 0, trained.stderr
    with recpod.serve(tmp_path / "run", http_port=0, workers=2) as server:
        assert cli("verify", tmp_path / "run", "--url", server.url).returncode == 0
    without = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    refused = cli("recommend", tmp_path / "run", "--user", "u1", env=without)
    assert refused.returncode == 2 and "install its package" in refused.stderr
