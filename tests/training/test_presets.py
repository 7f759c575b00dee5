import json
from dataclasses import asdict

import pytest

import recpod
from recpod import RecpodError
from recpod.config import build, gather
from recpod.io.settings import DataConfig
from recpod.models.registry import MODELS
from recpod.training.settings import TrainConfig
from recpod.workflows.presets import PRESETS, under_preset
from samples import SMALL_HSTU, shop_log, vector_of


def test_the_full_sizes_are_the_recipes():
    dlrm, hstu = PRESETS["dlrm-mlperf"](1), PRESETS["hstu-long"](1)
    assert (len(dlrm.tables), sum(dlrm.tables.values())) == (26, 204_184_588)
    assert dlrm.settings["train"]["batch_size"] == 65_536
    assert hstu.settings["train"]["batch_size"] == 2048 * 8192
    assert list(hstu.tables.values()) == [100_000_000]


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_valid_settings(name):
    _, model, sections = under_preset(name, None, gather(None))
    kinds = {"data": DataConfig, "model": MODELS[model].config, "train": TrainConfig}
    for section, kind in kinds.items():
        config = asdict(build(kind, sections[section], section))
        assert {setting: config[setting] for setting in sections[section]} == sections[section]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "smaller"),
    [
        ("dlrm-mlperf", {"model.top": "32", "model.rank": 8, "model.width": 8}),
        ("hstu-long", {"model.blocks": 1, "model.width": 32}),
    ],
)
def test_a_preset_trains_scaled_down_under_the_users_settings(tmp_path, preset, smaller):
    metrics = recpod.train(None, tmp_path, preset=preset, settings={"train.scale": 1e-5} | smaller)
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert metrics["model"] == PRESETS[preset](1).model and metrics["train"]["steps"] > 20
    assert settings["model"]["width"] == smaller["model.width"]
    assert "adagrad" in settings["train"]["table_optimizer"]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (None, {"preset": "hstu-long"}, "Give `data`.*train.scale"),
        (None, {"preset": "hstu-ml1m", "settings": {"train.scale": 0.1}}, "is for real data"),
        (None, {"preset": "hstu-long", "model": "dlrm"}, "is a hstu model"),
        ("synthetic:events", {"settings": {"train.scale": 0.1}}, "Name one with `preset`"),
        ("synthetic:events", {"model": "popularity", "profile": True}, "no step to profile"),
        ("synthetic:events", {"settings": {"hardware.remat_save": "atention"}}, "matches no"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, data, arguments, message):
    with pytest.raises(RecpodError, match=message):
        recpod.train(data, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_profile_leaves_a_trace_and_the_same_model(tmp_path, shop_run):
    recpod.train(shop_log(), tmp_path, epochs=8, settings=SMALL_HSTU, profile=True)
    summary = json.loads((tmp_path / "profile/summary.json").read_text())
    assert summary["limit"] in ("input", "lookup", "compute")
    assert set(summary["seconds"]) == {"input", "lookup", "compute", "step"}
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))
    assert (vector_of(tmp_path) == vector_of(shop_run)).all()
