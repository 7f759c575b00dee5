from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.cells.values import to_numbers
from recpod.io.frame import UndecidedError
from recpod.io.settings import DataConfig
from recpod.io.sources import from_memory


def column(values):
    return from_memory({"x": values}).column("x")


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "", "-2"],
        ["1234,5", "NA", "-2"],
        ["1,234.5", " ", "−2"],
        ["1.234,50", "null", "-2e0"],
    ],
)
def test_numbers_in_either_convention(cells):
    np.testing.assert_array_equal(to_numbers(column(cells)), [1234.5, np.nan, -2])


@pytest.mark.parametrize(
    ("cell", "message"),
    [("x", "not a number"), ("1e99", "not a finite"), ("1,234", "data.decimal")],
)
def test_an_unreadable_number_is_refused(cell, message):
    with pytest.raises(RecpodError, match=message):
        to_numbers(column(["1", cell]))


def in_pieces(*pieces):
    choices = {}
    return [to_numbers(replace(column(cells), choices=choices)).tolist() for cells in pieces]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["(1,200.5)", "3-", "4"], [-1200.5, -3, 4]),
        (["$1,299.00", "-$5", "$-6", "($7.50)", "$ (8)", "$ -"], [1299, -5, -6, -7.5, -8, 0]),
        (["12,50 €", "1.299,00\u00a0€", "3,00- €", "7"], [12.5, 1299, -3, 7]),
        (["R$ 1,5", "R$2"], [1.5, 2]),
        (["CHF 1'299.50", "5 CHF"], [1299.5, 5]),
        (["₹1,23,456.50"], [123456.5]),
        (["15%", "2.5 %", "0"], [15, 2.5, 0]),
        (["1 234 567", "2"], [1234567, 2]),
        (["2.250", "1.125"], [2.25, 1.125]),
        (["2.250", "980", "0.125"], [2.25, 980, 0.125]),
        (["2.250", "980", "1,5"], [2250, 980, 1.5]),
        (["2.250e3", "980"], [2250, 980]),
    ],
)
def test_numbers_as_shops_and_accountants_write_them(cells, numbers):
    assert to_numbers(column(cells)).tolist() == numbers


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "{}%"]),
)
def test_amounts_are_read_as_they_were_written(cents, marks, form):
    amounts = [amount / 100 for amount in cents]
    cells = [
        form.format(f"{amount:,.2f}".translate(str.maketrans(",.", marks))) for amount in amounts
    ]
    assert to_numbers(column(cells), dtype="f8").tolist() == amounts


def test_prices_are_numbers_and_price_bands_are_not():
    rows = {"label": [0, 1], "price": ["$5.50", "$6.25"], "band": ["$", "$$"]}
    columns = recpod.inspect(rows)["columns"]
    assert (columns["numeric"], columns["categorical"]) == (["price"], ["band"])


@pytest.mark.parametrize("cells", [["$5", "5 €"], ["$5", "CA$5"], ["15%", "0.2"], ["15", "15%"]])
def test_a_column_in_two_units_is_refused(cells):
    for pieces in ([cells], [cells[:1], cells[1:]]):
        with pytest.raises(RecpodError, match="mixes .* with another unit"):
            in_pieces(*pieces)


def test_numbers_with_spaces_between_them_are_not_one_number():
    with pytest.raises(RecpodError, match="'12 3456' is not a number"):
        to_numbers(column(["12 3456"]))


@pytest.mark.parametrize(("last", "separator"), [("980", ","), ("980", None), ("1.000", ";")])
def test_a_point_that_may_mark_thousands_needs_a_setting(last, separator):
    cells = replace(column(["2.250", last]), separator=separator)
    with pytest.raises(UndecidedError, match="'2.250' could be a fraction or thousands"):
        to_numbers(cells)
    assert [to_numbers(cells, mark)[0] for mark in ("comma", "point", "trained")] == [
        2250,
        2.25,
        2.25,
    ]


def test_pieces_doubt_what_the_whole_column_does():
    for pieces in ([["2.250"], ["980"]], [["980"], ["2.250"]]):
        with pytest.raises(UndecidedError, match="data.decimal"):
            in_pieces(*pieces)
    with pytest.raises(RecpodError, match="data.decimal"):
        in_pieces(["2.250"], ["1,5"])
    assert in_pieces(["980"], ["1,5"], ["2.250"]) == [[980], [1.5], [2250]]
    assert in_pieces(["2.250"], ["1.5"], ["980"]) == [[2.25], [1.5], [980]]


def test_a_later_file_settles_the_points_of_an_earlier_one(tmp_path):
    files = [tmp_path / "1.csv", tmp_path / "2.csv"]
    files[0].write_text("label;x\n1;2.250\n0;980\n")
    files[1].write_text("label;x\n1;1,5\n")
    recpod.prepare(files, tmp_path / "out")
    for data in (files, tmp_path / "out"):
        features = load_dataset(data, DataConfig()).content.features
        assert features.take(np.arange(3)).numbers[:, 0].tolist() == [2250, 980, 1.5]
