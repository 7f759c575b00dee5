import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recpod import RecpodError
from recpod.embedding.banks.bank import EVERY_DEVICE, Bank
from recpod.embedding.banks.stack import Stack
from recpod.embedding.optimizers import ROW_OPTIMIZERS
from recpod.embedding.plan import TableLoad, make_plan
from recpod.schema import TableShape

LOADS = {
    "user": TableLoad(10_000_000, 128, 2000),
    "country": TableLoad(200, 128, 90),
    **{f"rare{index}": TableLoad(50_000, 128, 20) for index in range(4)},
}


def test_tables_are_placed_by_size_and_traffic():
    plan = make_plan(LOADS, 4)
    assert (plan.placements["user"].kind, plan.placements["country"].kind) == ("rows", "replicated")
    rare = {plan.placements[f"rare{index}"] for index in range(4)}
    assert rare == {("whole", device) for device in range(4)}
    assert plan.device_bytes == 128 * (2_500_000 + 200 + 50_000)
    assert (
        "user        10,000,000 rows    1.28 GB      2,000 a step  split by rows"
        in plan.describe()[1]
    )


def test_a_named_wish_wins_over_a_general_one():
    plan = make_plan(LOADS, 4, ["user=whole:2", "replicated"])
    assert plan.placements.pop("user") == ("whole", 2)
    assert {placement.kind for placement in plan.placements.values()} == {"replicated"}


def test_a_busy_table_is_split_if_copies_would_not_fit():
    loads = {"items": TableLoad(1000, 1000, 1000)}
    assert make_plan(loads, 4).placements["items"].kind == "replicated"
    assert make_plan(loads, 4, memory=300_000).placements["items"].kind == "rows"
    with pytest.raises(
        RecpodError, match="need 250 kB on a device, which has 100 kB. Use 10 devices"
    ):
        make_plan(loads, 4, memory=100_000)


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ("split", "takes replicated"),
        ("rows:1", "takes"),
        ("whole:4", "0 to 3"),
        ("usr=rows", "'user'"),
    ],
)
def test_a_wrong_wish_is_named(wish, message):
    with pytest.raises(RecpodError, match=message):
        make_plan(LOADS, 4, [wish])


@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.sampled_from(["rows", "whole", "replicated"])),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 7),
)
def test_every_row_has_a_place_of_its_own(sizes_and_kinds, devices):
    tables = [TableShape(str(index), rows, 2) for index, (rows, _) in enumerate(sizes_and_kinds)]
    wishes = [f"{index}={kind}" for index, (_, kind) in enumerate(sizes_and_kinds)]
    plan = make_plan({table.name: TableLoad(table.rows, 8, 1) for table in tables}, devices, wishes)
    bank = Bank(tables, Stack(0, 2, 1, ROW_OPTIMIZERS["sgd"], 0), plan)
    homes, places = bank.locate(np.arange(bank.rows))
    assert 8 * bank.stack.rows == plan.device_bytes and places.max() < bank.stack.rows
    for device in range(devices):
        stack_rows = places[(homes == device) | (homes == EVERY_DEVICE)]
        assert len(set(stack_rows)) == len(stack_rows)
