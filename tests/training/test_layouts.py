"""Any devices, placement and micro-batches give one device's run."""

import functools

import jax
import numpy as np
import pytest

from recpod import RecpodError
from recpod.config import gather
from recpod.distributed.hosts import Hosts
from recpod.hardware.settings import HardwareConfig
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.next_item.evaluation.evaluator import Cases
from recpod.tasks.next_item.scoring import sharded
from recpod.training.checkpoint import saving
from recpod.training.checkpoint.restoring import find_checkpoints, restore
from recpod.training.run_folder import RunFolder
from recpod.training.runner import run_steps
from recpod.training.step import Stepper
from recpod.workflows.job import make_job
from samples import SMALL_HSTU, devices_of, many, shop_log, shop_rows

TASKS = {
    "sampled": ("hstu", SMALL_HSTU | {"train.weight_decay": 0.5}),
    "full": ("hstu", SMALL_HSTU | {"train.loss": "full"}),
    "dlrm": ("dlrm", {"train.batch_size": 500}),  # the seventh batch ends an epoch, and is short
    "odd": ("dlrm", {"train.batch_size": 501}),
    "dcnv2": ("dcnv2", {"train.batch_size": 500, "train.table_optimizer": "adam"}),
}
ROWS = {"placement": ("rows",)}


@functools.cache
def task_of(name):
    model, settings = TASKS[name]
    return make_job(
        shop_log() if model == "hstu" else shop_rows(), model, gather(None, settings)
    ).plan


def stepper_of(name, count=1, **hardware):
    plan, devices = task_of(name), devices_of(count, **hardware)
    return Stepper(plan.objective, plan.train, HardwareConfig(**hardware), devices=devices)


def curve(stepper, state=None, until=12):
    marks = []
    state = run_steps(stepper, state or stepper.init(), until, lambda *mark: marks.append(mark))
    return state, np.array(marks)


@functools.cache
def on_one_device(name):
    state, marks = curve(stepper := stepper_of(name))
    return stepper.trained(state), marks


@pytest.mark.parametrize(
    ("name", "count", "hardware"),
    [
        ("sampled", 1, {"micro_batches": 3, "remat_save": ".*/input", "attention": "blockwise"}),
        ("sampled", 1, {"embedding": "disk"}),
        ("sampled", 1, {"steps_per_call": 5}),
        many("dlrm", 3, {"embedding": "host", "micro_batches": 2}),
        many("sampled", 3, ROWS | {"dense": "sharded", "exchange_rows": 8}),
        many("full", 5, ROWS | {"micro_batches": 2}),
        many("dlrm", 8, {"placement": ("tags=rows", "device=whole"), "mesh": (2, 4)}),
        many("dlrm", 2, {"steps_per_call": 5}),
        many("dcnv2", 6, ROWS | {"dense": "sharded", "mesh": (3, -1), "remat_save": ".*"}),
    ],
)
def test_the_loss_curve_and_the_metrics_equal_one_devices(name, count, hardware):
    state, marks = curve(stepper := stepper_of(name, count, **hardware))
    trained, wanted = on_one_device(name)
    np.testing.assert_allclose(marks, wanted, rtol=1e-4)
    assert (marks[:, 2] == wanted[:, 2]).all()
    validate = task_of(name).validate
    assert validate(stepper.trained(state)) == pytest.approx(validate(trained), abs=2e-3)


@pytest.mark.parametrize("name", ["sampled", "dlrm"])
def test_bfloat16_follows_float32_and_keeps_its_state_in_float32(name):
    state, marks = curve(stepper_of(name, precision="bfloat16"))
    np.testing.assert_allclose(marks, on_one_device(name)[1], rtol=0.02)
    assert not np.allclose(marks, on_one_device(name)[1], rtol=1e-5)
    assert {str(array.dtype) for array in jax.tree.leaves(state)} == {"float32", "int32"}


@pytest.mark.devices
def test_a_checkpoint_is_the_same_files_on_any_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 5000)

    def save(folder, stepper, state):
        with (run := RunFolder(tmp_path / folder, Hosts())).claimed({}):
            (saver := saving.Saver(run, stepper)).save(state, {"best_step": 0}, bool)
            saver.close()
        return run, find_checkpoints(run)[6]

    first = stepper_of("sampled", 8, dense="sharded", **ROWS)
    run, saved = save("eight", first, curve(first, until=6)[0])
    assert len(saved.parts) > 5
    for stepper in (stepper_of("sampled", 3, placement=("replicated",)), stepper_of("sampled")):
        state = restore(run, stepper, saved)
        assert save(str(stepper.devices.count), stepper, state)[1].parts == saved.parts
        np.testing.assert_allclose(
            curve(stepper, state)[1], on_one_device("sampled")[1][6:], rtol=1e-4
        )


@pytest.mark.slow
def test_micro_batches_double_until_the_step_fits():
    use = stepper_of("dlrm").compiled().memory_analysis()
    needed = (use.argument_size_in_bytes + use.temp_size_in_bytes) / 1e9
    stepper = stepper_of("dlrm", device_gb=0.9 * needed)
    stepper.fit_memory()
    assert stepper.micro_batches > 1
    np.testing.assert_allclose(curve(stepper)[1], on_one_device("dlrm")[1], rtol=1e-4)
    with pytest.raises(RecpodError, match="A step of 1 micro-batches needs"):
        stepper_of("dlrm", device_gb=0.9 * needed, micro_batches=1).fit_memory()


def test_calls_of_several_steps_take_the_padding_of_more_micro_batches():
    use = stepper_of("odd", steps_per_call=3).compiled().memory_analysis()
    needed = (use.argument_size_in_bytes + use.temp_size_in_bytes) / 1e9
    stepper = stepper_of("odd", steps_per_call=3, device_gb=0.9 * needed)
    stepper.fit_memory()
    assert stepper.micro_batches > 1
    np.testing.assert_allclose(curve(stepper)[1], on_one_device("odd")[1], rtol=1e-4)


@pytest.mark.parametrize("seen", ["allow", "exclude"])
def test_ranks_from_blocks_of_the_catalogue_equal_the_scorers(seen, monkeypatch):
    for name, size in {"_CASES": 16, "_ITEMS": 40, "_CASES_PER_HOST": 70}.items():
        monkeypatch.setattr(sharded, name, size)
    plan, trained = task_of("sampled"), on_one_device("sampled")[0]
    read = trained.read  # half of the items tie with another
    trained = trained._replace(read=lambda rows: read({ITEMS: rows[ITEMS] // 2 * 2}))
    monkeypatch.setattr(plan, "_seen", seen)
    whole = plan.evaluator(trained)
    cases = Cases.of(whole.log, plan.watched, whole.catalogue)
    targets = np.where(np.arange(len(cases.targets)) % 9, cases.targets, -1)
    spread = plan.evaluator(trained._replace(large=True)).scorer
    assert isinstance(spread, sharded.ShardedScorer)
    wanted = whole.scorer.ranks(cases.histories, targets)
    assert spread.ranks(cases.histories, targets).tolist() == wanted.tolist()
    assert len(set(wanted)) > 10
