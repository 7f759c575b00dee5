import json

import jax
import numpy as np
import pytest

import recpod
from backends import backend_on, check_moves, check_updates, random_rows
from recpod.distributed.devices import COPIED, SPLIT
from recpod.embedding.host import HostBackend
from recpod.embedding.sharded import ShardedBackend
from recpod.errors import TooLargeError
from recpod.hardware.settings import HardwareConfig
from recpod.schema import Feature, TableShape
from samples import devices_of, many, shop_rows, vector_of


@pytest.mark.parametrize(
    ("optimizer", "decay", "count", "where"),
    [("rowwise_adagrad", 0.0, 1, "disk"), ("adam", 0.8, 1, "host"), many("adam", 0.8, 4, "disk")],
)
def test_updates_equal_the_dense_reference(optimizer, decay, count, where):
    check_updates(HostBackend, optimizer, decay, count, embedding=where)


def test_rows_start_as_given_and_move_to_a_device_and_back():
    check_moves(HostBackend, 1, embedding="host")


def test_steps_that_are_never_read_between_give_the_devices_bits():
    """A row returns after one step, two or more, and batches have few distinct rows or many."""

    def final(kind):
        backend, devices = backend_on(1, "adam", 0.5, kind=kind), devices_of(1)
        state, random = backend.init(3), np.random.default_rng(0)

        def step(state, prepared, number):
            return backend.update(state, prepared, backend.lookup(state, prepared), number, 0.1)

        program = devices.per_device(step, (SPLIT, SPLIT, COPIED), SPLIT, donate_argnums=0)
        for number, spread in enumerate([5, 50, 6000, 5, 6000, 3000, 9, 9, 6000]):
            prepared = devices.split(backend.prepare([random_rows(random, spread)]))
            state = program(backend.enter(state, prepared), prepared, number)
        return {n: backend.dump(state, n, range(bank.rows)) for n, bank in backend.stored.items()}

    jax.tree.map(np.testing.assert_array_equal, final(HostBackend), final(ShardedBackend))


@pytest.mark.parametrize(("where", "remedy"), [("host", "=disk"), ("disk", "table_folder")])
def test_tables_that_fit_nowhere_are_refused_with_a_remedy(where, remedy):
    backend = HostBackend(
        [TableShape("t", 2_000_000_000, 50_000)],
        [Feature("f", ("t",))],
        "sgd",
        devices=devices_of(1),
        hardware=HardwareConfig(embedding=where),
        sample=lambda: [{"f": np.zeros(4, np.int32)}],
    )
    with pytest.raises(TooLargeError, match=remedy):
        backend.init(0)


@pytest.mark.slow
def test_tables_larger_than_the_device_train_from_disk_to_the_same_run(tmp_path):
    settings = {"train.epochs": 2, "train.batch_size": 64, "data.hash_buckets": 300_000}
    small = settings | {"hardware.device_gb": 0.02}
    with pytest.raises(TooLargeError, match=r"hardware\.embedding=host"):
        recpod.train(shop_rows(), tmp_path / "refused", settings=small)
    recpod.train(shop_rows(), tmp_path / "disk", settings=small | {"hardware.embedding": "disk"})
    recpod.train(shop_rows(), tmp_path / "device", settings=settings)
    np.testing.assert_array_equal(vector_of(tmp_path / "disk"), vector_of(tmp_path / "device"))
    metrics = [
        json.loads((tmp_path / run / "metrics.json").read_text()) for run in ("disk", "device")
    ]
    assert metrics[0]["test"] == metrics[1]["test"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["device", "disk"]
