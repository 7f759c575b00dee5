"""The library packs the ids, and `sparse_cores.py` stands in for the hardware."""

import logging

import numpy as np
import pytest

import recpod
import sparse_cores
from backends import (
    backend_on,
    check_moves,
    check_overwrite,
    check_updates,
    random_rows,
    read_all,
    shares_of,
)
from recpod import RecpodError, TrainingStoppedError
from recpod.checks.on_devices import _sparse_core
from recpod.distributed.devices import SPLIT
from recpod.embedding.choice import find_backend
from recpod.hardware.accelerators import find_accelerator
from recpod.hardware.settings import HardwareConfig
from recpod.training import loop
from samples import devices_of, shop_rows, vector_of

pytestmark = pytest.mark.devices
CORES = {"hardware.embedding": "sparsecore"}


@pytest.fixture
def kind(monkeypatch):
    pytest.importorskip("jax_tpu_embedding")
    sparse_cores.emulate(monkeypatch)
    return find_backend(HardwareConfig(embedding="sparsecore"), devices_of(1).accelerator, "sgd")


@pytest.mark.parametrize(
    ("optimizer", "decay", "count", "hardware"),
    [("sgd", 0.0, 1, {}), ("adam", 0.8, 4, {}), ("adagrad", 0.0, 2, {"exchange_rows": 400})],
)
def test_updates_equal_the_dense_reference(kind, optimizer, decay, count, hardware, caplog, capfd):
    """Skewed batches go beyond the limits that the sample gave."""
    with caplog.at_level(logging.INFO, "recpod"):
        backend = check_updates(kind, optimizer, decay, count, **hardware)
    assert ("Compiling again" in caplog.text) == (count > 1)
    assert ("In each of 1 round," in backend.describe()[1]) == (not hardware)
    assert "input_preprocessing" not in capfd.readouterr().err


def test_rows_start_as_given_and_move_to_a_cpu_and_back(kind):
    check_moves(kind, 2)


def test_no_id_is_dropped_however_far_a_batch_is_beyond_the_sample(kind):
    backend, random = backend_on(4, kind=kind), np.random.default_rng(0)
    devices, state = devices_of(4), backend.init(0)
    for stride in (8, 6000):  # all on one core, and then all one row
        rows = random_rows(random, stride=stride, size=300)
        prepared = devices.split(backend.prepare(shares_of(rows, 4)))
        vectors = devices.per_device(backend.lookup, SPLIT, SPLIT)(state, prepared)["many"]
        assert (vectors == read_all(backend, state)["b"][rows["many"]]).all()


def test_the_doctor_passes_it_unless_it_is_wrong(kind, monkeypatch):
    assert _sparse_core(devices_of(2)).status == "ok"
    monkeypatch.setattr(kind, "update", lambda self, state, *_: state)
    assert _sparse_core(devices_of(1)).status == "failed"


@pytest.mark.parametrize("width", [20, 128, 256])
def test_rows_are_written_and_read_by_line_or_by_number(kind, width):
    from recpod.embedding.sparsecore.layout import CoreStack

    check_overwrite(CoreStack, width)


def test_a_run_begun_on_sparse_cores_ends_on_a_cpu_as_one_that_never_left_it(
    kind, tmp_path, monkeypatch
):
    data = shop_rows()
    first = list(devices_of(1).mesh.devices.ravel())
    monkeypatch.setattr("jax.devices", lambda: first)
    settings = {"train.batch_size": 256, "train.epochs": 1, "train.validate_every": 8}
    recpod.train(data, tmp_path / "plain", settings=settings)
    with monkeypatch.context() as patch:
        patch.setattr(
            loop.StopRequest, "requested", property(lambda _: True, lambda *_: None), raising=False
        )
        with pytest.raises(TrainingStoppedError):
            recpod.train(data, tmp_path / "mixed", settings=settings | CORES)
    assert recpod.train(data, tmp_path / "mixed", settings=settings)["train"]["resumed_from_step"]
    recpod.train(data, tmp_path / "cores", settings=settings | CORES)
    wanted = vector_of(tmp_path / "plain")
    for name in ("mixed", "cores"):
        assert np.linalg.norm(vector_of(tmp_path / name) - wanted) < 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("accelerator", "optimizer", "placement", "message"),
    [
        (("v5e-8",), "sgd", (), "v5e-8 has no SparseCore. Use one of v5p, v6e, tpu7x"),
        (("v6e-8", 2), "sgd", (), "only within a slice"),
        (("v6e-8",), "rowwise_adagrad", (), "cannot run rowwise_adagrad"),
        (("v6e-8",), "sgd", ("rows",), "takes no hardware.placement"),
    ],
)
def test_what_it_cannot_do_is_refused(accelerator, optimizer, placement, message):
    hardware = HardwareConfig(embedding="sparsecore", placement=placement)
    with pytest.raises(RecpodError, match=message):
        find_backend(hardware, find_accelerator(*accelerator), optimizer)
