"""`recpod plan`, by the CPU's compiler. `test_compiled.py` has the TPU's."""

import json

import pytest

import recpod
from recpod import RecpodError
from recpod.cli.accelerators import _plan_lines
from recpod.config import gather
from recpod.hardware import virtual_devices
from recpod.hardware.accelerators import find_accelerator
from recpod.planning import hlo
from recpod.planning.launch import PlanRequest
from recpod.planning.report import reports
from samples import cli

MLPERF_ROWS = 204_184_588


def test_mlperfs_tables_do_not_fit_on_one_chip_and_the_plan_says_by_how_much():
    request = PlanRequest(None, None, "dlrm-mlperf", gather(None))
    report = next(reports(request, find_accelerator("v6e-1")))
    assert not report["fits"] and not report["compiled"]
    assert report["batch"]["rows"] == 65_536
    memory = report["memory"]
    assert memory["tables"] == pytest.approx(MLPERF_ROWS * 128 * 4, rel=1e-5)
    assert memory["over"] == pytest.approx(2 * memory["tables"] - 31.24 * 2**30)
    text = "\n".join(_plan_lines(report))
    assert "DOES NOT FIT, by at least 176 GB" in text
    assert "rowwise_adagrad brings the tables' state from 209 GB to 105 GB" in text


@pytest.mark.slow
def test_a_plan_counts_a_sharded_step_without_holding_its_tables():
    done = cli(
        *("plan", "--preset", "hstu-long", "--accelerator", "cpu-4", "--json"),
        *("--set", "model.blocks=1", "--set", "model.max_length=64"),
        *("--set", "train.batch_size=512", "--set", "hardware.device_gb=60"),
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["compiled"] and report["fits"] and report["table_copies"] == []
    memory = report["memory"]
    assert memory["tables"] == pytest.approx(100_000_000 * 513 * 4 / 4, rel=1e-3)
    assert 0 < memory["activations"] < 1e9 and memory["needed"] < memory["available"]
    assert {"all-to-all", "all-reduce"} <= set(report["collectives"])
    assert "block1/input" in report["activations"]
    assert _plan_lines(report)[-1].endswith("compiles and fits. It was compiled, not run.")


@pytest.mark.gpu
def test_hstu_compiles_for_h100s_with_their_kernel_and_options():
    if virtual_devices.missing_extra("gpu"):
        pytest.skip("the cuda extra is not installed")
    settings = {"model.blocks": 1, "train.batch_size": 16 * 8192}
    report = recpod.plan(preset="hstu-long", accelerator="h100-8", slices=2, settings=settings)
    assert report["compiled"] and report["fits"] and report["table_copies"] == []
    assert report["hardware"]["attention"] == "kernel" and report["hardware"]["compiler_options"]
    assert "all-to-all" in report["collectives"]
    assert report["estimate"]["step_seconds_at_least"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accelerator": "v6e-16"}, "Give `data`, or `preset`"),
        ({"accelerator": "v6e-15", "preset": "hstu-long"}, "The nearest: v6e-8 or v6e-16"),
        ({"accelerator": "cpu", "preset": "hstu-lung"}, "Did you mean 'hstu-long'"),
        ({"accelerator": "cpu", "settings": ["train.seed=1"]}, "settings must be a dict"),
    ],
)
def test_a_wrong_request_says_what_to_do(arguments, message):
    with pytest.raises(RecpodError, match=message):
        recpod.plan(**arguments)


def test_a_missing_compiler_names_its_extra(monkeypatch):
    monkeypatch.setattr(virtual_devices.importlib.util, "find_spec", lambda name: None)
    for name, extra in [("v6e-8", "tpu"), ("h100-1", "cuda")]:
        with pytest.raises(RecpodError, match=rf"needs its compiler.*recpod\[{extra}\]"):
            virtual_devices.check_compiler(find_accelerator(name))


def test_a_model_class_that_the_compiling_process_cannot_import_is_named():
    model = type("Mine", (), {"__module__": "no_such_module"})
    with pytest.raises(RecpodError, match="Mine.*top level of a module"):
        recpod.plan("synthetic:events", accelerator="cpu", model=model)


def test_collectives_and_whole_copies_are_read_from_a_programs_text():
    text = """
      %table = f32[1000,16]{1,0} parameter(0)
      %kept = f32[1000,16]{1,0} scatter(%table, %rows, %new), to_apply=%set
      %turned = bf16[16,1000]{1,0} transpose(%table), dimensions={1,0}
      %begun = (f32[1000,16]{1,0}, f32[4000,16]{1,0}) all-gather-start(%table)
      ROOT %sum = (f32[8]{0}, bf16[4]{0}) all-reduce(%a, %b), to_apply=%add
    """
    assert hlo.collectives(text) == {
        "all-gather": {"count": 1, "bytes": 256_000},
        "all-reduce": {"count": 1, "bytes": 40},
    }
    table = type("Table", (), {"shape": (4000, 16)})
    assert hlo.whole_copies(text, [table], 4) == ["turned", "begun"]
