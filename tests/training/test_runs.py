import json
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pyarrow.csv
import pytest

import recpod
from recpod import RecpodError, TrainingDivergedError
from recpod.tasks.histories import defaults
from recpod.tasks.rows.batches import RowBatches
from samples import (
    COMMAND,
    SMALL_HSTU,
    cli,
    cycle_log,
    saved_steps,
    shop_log,
    shop_rows,
    weights_of,
)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(shop_run, tmp_path):
    pyarrow.csv.write_csv(shop_log(), tmp_path / "log.csv")
    run = tmp_path / "run"
    arguments = ["train", str(tmp_path / "log.csv"), "--out", str(run), "--epochs", "8"]
    arguments += [f"--set={name}={value}" for name, value in SMALL_HSTU.items()]
    # Saving all the time puts the kill in the middle of an epoch, and most likely of a save.
    with subprocess.Popen([*COMMAND, *arguments, "--set=train.checkpoint_seconds=0"]) as process:
        try:
            while max(saved_steps(run), default=0) < 20:
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGSTOP)  # or it could finish while this process imports
            with pytest.raises(RecpodError, match="Another process is training"):
                recpod.train(shop_log(), run, epochs=8, settings=SMALL_HSTU)
        finally:
            process.kill()
    with pytest.raises(RecpodError, match="has not finished"):
        recpod.load(run)
    resumed = json.loads(cli(*arguments, "--json").stdout)
    assert 20 <= resumed["train"]["resumed_from_step"] < resumed["train"]["steps"]
    assert weights_of(run) == weights_of(shop_run)
    assert resumed["test"] == recpod.evaluate(shop_run)["test"]


@pytest.mark.slow
def test_a_disk_that_refuses_writes_loses_nothing(rows_run, tmp_path):
    pyarrow.csv.write_csv(shop_rows(), tmp_path / "rows.csv")
    arguments = ["train", tmp_path / "rows.csv", "--out", tmp_path / "run"]
    arguments += ["--set=data.hash_buckets=64", "--set=data.hashed_cols=device"]
    limited = ["sh", "-c", 'ulimit -f 80; exec "$@"', "sh", *COMMAND, *map(str, arguments)]
    failed = subprocess.run(limited, capture_output=True, text=True, timeout=600)
    assert failed.returncode == 2
    assert "Cannot write" in failed.stderr and "Traceback" not in failed.stderr
    assert cli(*arguments).returncode == 0
    assert weights_of(tmp_path / "run") == weights_of(rows_run)


def test_a_non_finite_loss_names_its_step_and_saves_nothing_after_it(tmp_path, monkeypatch):
    clean = RowBatches.batch

    def poisoned(self, step, share):
        rows, inputs = clean(self, step, share)
        return rows, inputs._replace(numbers=inputs.numbers + (np.inf if step == 49 else 0))

    monkeypatch.setattr(RowBatches, "batch", poisoned)
    with pytest.raises(TrainingDivergedError, match="at step 50"):
        recpod.train(shop_rows(), tmp_path)
    assert saved_steps(tmp_path) == [40]
    assert not (tmp_path / "bundle").exists()

    for pattern in ("bank0-*", "checkpoint.json"):
        next(tmp_path.glob(f"checkpoints/40/{pattern}")).write_bytes(b"")
        with pytest.raises(RecpodError, match="checkpoint .*40 is damaged: .*checksum"):
            recpod.train(shop_rows(), tmp_path)


def test_sigterm_saves_and_the_run_resumes_to_the_same_bytes(
    rows_run, rows_file, tmp_path, monkeypatch
):
    clean, sent = RowBatches.batch, []

    def signalling(self, step, share):
        if step == 49 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
        return clean(self, step, share)

    monkeypatch.setattr(RowBatches, "batch", signalling)
    settings = {"data.hash_buckets": 64, "data.hashed_cols": ["device"]}
    with pytest.raises(recpod.TrainingStoppedError, match="Saved step [45]. and stopped"):
        recpod.train(rows_file, tmp_path, settings=settings)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert recpod.train(rows_file, tmp_path, settings=settings)["train"]["resumed_from_step"] > 40
    assert weights_of(tmp_path) == weights_of(rows_run)


def test_only_the_same_command_may_touch_a_run(cycle_run, tmp_path, monkeypatch):
    run = shutil.copytree(cycle_run, tmp_path / "run")
    for data, changes, message in [
        (cycle_log(), {"seed": 1}, "train.seed is 0, and not 1"),
        (cycle_log(), {"seen": "allow"}, "data.seen is .exclude., and not .allow"),
        (cycle_log(), {"model": "popularity"}, "a run of hstu"),
        (cycle_log()[1:], {}, "other data"),
    ]:
        with pytest.raises(RecpodError, match=message):
            recpod.train(data, run, **changes)
    monkeypatch.setattr(defaults, "clip", lambda *_: 7)  # as if a release changed the defaults
    assert recpod.train(cycle_log(), run) == recpod.evaluate(cycle_run)
    assert weights_of(run) == weights_of(cycle_run)
    with pytest.raises(RecpodError, match="is not a run"):
        recpod.train(cycle_log(), tmp_path)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ({"label": [1] * 50, "x": range(50)}, {}, "'label' is 1 in all 50 of the rows"),
        ({"label": [0] * 9 + [1] * 41, "x": range(50)}, {}, "validation rows.*sorted by label"),
        ({"rating": [1, 5], "x": [1, 2]}, {"label_col": "rating"}, "5 is not a label"),
        (cycle_log(), {"model": "dlrm"}, "`label_col`"),
        (cycle_log(), {"model": "hsut"}, "Did you mean 'hstu'"),
        (cycle_log(), {"settings": {"model.widht": 8}}, "Did you mean 'width'"),
        (cycle_log(), {"settings": {"model.heads": 3}}, "multiple of model.heads"),
        (cycle_log(), {"settings": {"model.time_bias": True}}, "needs a time column"),
        (cycle_log(), {"settings": {"hardware.micro_batches": 77}}, "at most the batch's"),
        (cycle_log(), {"settings": {"hardware.placement": "item=rows"}}, "Did you mean 'items'"),
        (cycle_log(), {"settings": {"hardware.device_gb": 1e-6}}, "need 24 kB .* Use 25 devices"),
        (cycle_log(), {"user_col": "item", "item_col": 1}, "both `user_col` and `item_col`"),
        (shop_rows(), {"model": "hstu", "label_col": "clicked"}, "is for labelled rows"),
        (shop_rows(), {"split": "last"}, "for event logs"),
    ],
)
def test_bad_input_leaves_no_run(tmp_path, data, arguments, message):
    with pytest.raises(RecpodError, match=message):
        recpod.train(data, tmp_path / "run", **arguments)
    assert not list(tmp_path.iterdir())
