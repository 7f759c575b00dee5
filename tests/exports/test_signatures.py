"""A signature must differ just where the served tensors do."""

import itertools
import shutil

import pytest

import recpod
from recpod import RecpodError
from recpod.serving.backends.bundle import open_bundle
from recpod.tasks.signature import Signature, incompatibility, signature_of
from samples import shop_rows


def test_signatures_differ_just_where_the_served_tensors_do(
    cycle_run, shop_run, rated_run, rows_run
):
    def tensors(run):
        backend = open_bundle(run)
        return set(backend.inputs), set(backend.outputs)

    runs = cycle_run, shop_run, rated_run, rows_run
    described = [(signature_of(run / "bundle"), tensors(run)) for run in runs]
    for (old, old_tensors), (new, new_tensors) in itertools.product(described, repeat=2):
        assert (incompatibility(old, new) is None) == (old_tensors == new_tensors)
    assert set(described[3][0].columns) == {spec.name for spec in described[3][1][0]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"b": "categorical", "a": "numeric"}, None),
        ({"a": "numeric"}, "lacks the input 'b'"),
        ({"a": "numeric", "b": "categorical", "c": "numeric"}, "needs the input 'c'"),
        ({"a": "numeric", "b": "multi_hot"}, "takes 'b' as a list of ids instead of an id"),
        (dict.fromkeys("cdefghij", "numeric"), "differs in 5 more inputs"),
    ],
)
def test_a_changed_column_is_named(columns, message):
    old = Signature("rows", {"a": "numeric", "b": "categorical"})
    problem = incompatibility(old, Signature("rows", columns))
    assert message in problem if message else problem is None


def test_actions_in_another_order_would_be_misread():
    old, new = (Signature("actions", actions=order) for order in (("a", "b"), ("b", "a")))
    assert "has the actions ['b', 'a']" in incompatibility(old, new)


@pytest.mark.slow
def test_an_onnx_export_must_keep_its_tensors(rows_run, tmp_path):
    narrow, models = tmp_path / "narrow", tmp_path / "models"
    recpod.train(shop_rows(), narrow, settings={"model.width": 4})
    for run in (rows_run, narrow):
        recpod.export(run, models, "whole")  # whose callers never see the width
    for _ in range(2):
        recpod.export(rows_run, models, "m", format="onnx")
    with pytest.raises(RecpodError, match="These tensors differ: vectors"):
        recpod.export(narrow, models, "m", format="onnx")
    with pytest.raises(
        RecpodError, match="other inputs than this model: vectors.*delete that file"
    ):
        recpod.export(narrow, models, "m", format="onnx", force=True)
    (models / "m/config.pbtxt").unlink()
    with pytest.raises(RecpodError, match="One is an ONNX model"):
        recpod.export(rows_run, models, "m")
    assert recpod.export(narrow, models, "m", format="onnx", force=True).name == "3"
    theirs = models / "m/1/model.onnx"
    theirs.write_bytes(theirs.read_bytes().replace(b"recpod", b"theirs", 1))
    assert recpod.prune(models, keep=1, name="m") == [models / "m/2"]


def test_a_linked_version_counts_and_is_never_pruned(cycle_run, rows_run, tmp_path):
    (tmp_path / "models/m").mkdir(parents=True)
    (tmp_path / "models/m/1").symlink_to(shutil.copytree(rows_run / "bundle", tmp_path / "kept"))
    with pytest.raises(RecpodError, match="cannot replace"):
        recpod.export(cycle_run, tmp_path / "models", "m")
    recpod.export(rows_run, tmp_path / "models", "m")
    assert recpod.prune(tmp_path / "models", keep=1) == []
