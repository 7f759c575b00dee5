import jax
import numpy as np
import pytest

from backends import TABLES, check_moves, check_overwrite, check_updates
from recpod.distributed.devices import SPLIT
from recpod.embedding.banks.tiled import TiledStack
from recpod.embedding.optimizers import ROW_OPTIMIZERS
from recpod.embedding.sharded import ShardedBackend
from recpod.ops.target import Target, targeting
from recpod.schema import Feature, TableShape
from samples import devices_of, many


@pytest.mark.parametrize(
    ("optimizer", "decay", "count", "hardware"),
    [
        *((name, decay, 1, {}) for name in ROW_OPTIMIZERS for decay in (0.0, 0.8)),
        many("adam", 0.8, 4, {}),
        many("adagrad", 0.0, 6, {"placement": ("rows",), "exchange_rows": 50, "mesh": (2, 3)}),
        many("adam", 0.8, 3, {"placement": ("whole", "a=rows"), "exchange_rows": 300}),
        many("rowwise_adagrad", 0.0, 4, {"placement": ("a=replicated", "b=rows", "c=whole:3")}),
    ],
)
def test_sparse_updates_equal_the_dense_reference(optimizer, decay, count, hardware):
    check_updates(ShardedBackend, optimizer, decay, count, **hardware)


@pytest.mark.parametrize(
    ("count", "placement"), [(1, "whole"), many(3, "rows"), many(4, "replicated")]
)
def test_rows_start_as_given_and_move_between_any_layouts(count, placement):
    check_moves(ShardedBackend, count, placement=(placement,))


@pytest.mark.parametrize("count", [1, many(4)])
def test_one_of_many_tables_reads_alone_as_it_does_among_all(count):
    tables = [TableShape(f"t{index}", 20, 4) for index in range(100)]
    backend = ShardedBackend(tables, [], "sgd", devices=devices_of(count))
    state = backend.init(0)
    together = backend.read(state, 0, {table.name: np.arange(20) for table in tables})
    for name in ("t0", "t57", "t99"):
        alone = backend.read(state, 0, {name: np.array([19, 3])})[name]
        np.testing.assert_array_equal(alone, together[name][[19, 3]])


@pytest.mark.parametrize("count", [1, many(2)])
def test_a_gpus_way_to_update_rows_gives_the_same(count):
    with targeting(Target("gpu", "plain")):
        check_updates(ShardedBackend, "adam", 0.8, count)


@pytest.mark.parametrize(("count", "placement"), [(1, ()), many(4, ("b=rows",))])
def test_a_tpus_way_to_hold_and_sum_rows_gives_the_same(count, placement):
    def tiled(*arguments, devices, **options):
        devices.platform = "tpu"
        backend = ShardedBackend(*arguments, devices=devices, **options)
        assert isinstance(backend._banks["bank0"].stack, TiledStack)
        return backend

    with targeting(Target("tpu", "plain")):
        check_updates(tiled, "rowwise_adagrad", 0.8, count, placement=placement)
        check_moves(tiled, count, placement=placement)
    check_overwrite(TiledStack, 65)


@pytest.mark.parametrize(
    ("optimizer", "decay", "count"),
    [("rowwise_adagrad", 0.0, 1), ("adam", 0.9, 1), many("adam", 0.9, 4)],
)
def test_neither_a_step_nor_the_start_copies_a_table(optimizer, decay, count):
    rows, devices = {"f": np.arange(20_000).reshape(-1, 2) % [20_000, 9]}, devices_of(count)
    tables, features = (
        [TableShape("t", 50_000_000, 16), TableShape("u", 9, 16)],
        [Feature("f", ("t", "u"))],
    )
    backend = ShardedBackend(
        tables, features, optimizer, decay, devices=devices, sample=lambda: [rows]
    )

    def step(state, prepared):
        return backend.update(state, prepared, backend.lookup(state, prepared), 3, 0.1)

    prepared = devices.split(backend.prepare([rows]) * count)
    stepping = devices.per_device(step, SPLIT, SPLIT, donate_argnums=0).lower(
        backend.shapes(), prepared
    )
    for lowered in (stepping, backend._create.lower(np.uint32(0))):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 20_000_000
    held = sum(x.size * 4 for x in jax.tree.leaves(backend.shapes())) // count
    assert held == backend.plan.device_bytes


@pytest.mark.parametrize("row", [-1, 7])
def test_a_row_outside_its_table_is_an_error(row):
    with pytest.raises(IndexError):
        ShardedBackend(TABLES[:1], [Feature("f", ("a",))], "sgd").prepare([{"f": np.array([row])}])
