import datetime
from pathlib import Path

import numpy as np
import pytest

from recpod import RecpodError
from recpod.config import build, gather, parse_assignments
from recpod.io.settings import DataConfig
from recpod.models.tabular.dlrm import DLRMConfig
from recpod.training.settings import TrainConfig


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_layers_win_over_the_file(tmp_path, encoding):
    file = tmp_path / "run.toml"
    file.write_text("[train]\r\nepochs = 3\r\nseed = 4\r\n[model]\r\ntop = [8, 4]\r\n", encoding)
    sections = gather(file, {"train": {"seed": 5}}, parse_assignments(["train.epochs=9"]))
    assert build(TrainConfig, sections["train"], "train") == TrainConfig(epochs=9, seed=5)
    assert build(DLRMConfig, sections["model"], "model").top == (8, 4)


def test_text_is_read_by_the_type_of_its_field():
    config = build(
        DataConfig, {"user_col": "007", "header": "False", "ignore_cols": "a, b"}, "data"
    )
    assert (config.user_col, config.header, config.ignore_cols) == ("007", False, ("a", "b"))
    assert build(DLRMConfig, {"top": "[32,16]", "bottom": ""}, "model") == DLRMConfig(
        16, (), (32, 16)
    )


@pytest.mark.parametrize(
    ("config", "name", "value", "expected"),
    [
        (TrainConfig, "seed", np.int64(7), 7),
        (TrainConfig, "seed", " 007", 7),
        (TrainConfig, "batch_size", "65_536", 65_536),
        (TrainConfig, "batch_size", None, None),
        (TrainConfig, "average", ".5", 0.5),
        (TrainConfig, "average", np.float32(0.1), 0.1),
        (TrainConfig, "scale", 2, 2.0),
        (TrainConfig, "refit", np.True_, True),
        (TrainConfig, "warm_start", Path("runs/old"), "runs/old"),
        (DataConfig, "user_col", 3, "3"),
        (DataConfig, "since", datetime.date(2024, 1, 2), "2024-01-02"),
        (DLRMConfig, "top", 8, (8,)),
    ],
)
def test_a_value_takes_the_type_of_its_field(config, name, value, expected):
    assert repr(getattr(build(config, {name: value}, "any"), name)) == repr(expected)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", "Did you mean 'epochs'"),
        ("trian.epochs=3", "Did you mean 'train'"),
        ("epochs=3", "a section, a dot and a name"),
        ("train.epochs", "needs a value"),
        ("train.epochs=0", "train.epochs must be at least 1"),
        ("train.epochs=1.5", "a whole number"),
        ("train.learning_rate=nan", "must be a number"),
        ("train.epochs=true", "a whole number"),
        ("train.refit=1", "true or false"),
        ("train.average=1", "below 1"),
        ("train.loss=bce", "one of sampled, full"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(RecpodError, match=message):
        build(TrainConfig, gather(None, parse_assignments([assignment]))["train"], "train")


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "run.toml").write_text("[train]\nepochs 3\n")
    with pytest.raises(RecpodError, match="run.toml is not valid TOML.*line 2"):
        gather(tmp_path / "run.toml")
