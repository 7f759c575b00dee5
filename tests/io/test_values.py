import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.io.cells.ids import to_bags, to_ids
from recpod.io.cells.times import to_times
from recpod.io.cells.values import to_labels, to_numbers
from recpod.io.settings import DataConfig
from recpod.io.sources import from_memory

MOMENT = 1_700_000_000  # 2023-11-14 22:13:20 UTC


def column(values):
    return from_memory({"x": values}).column("x")


@pytest.mark.parametrize(
    "value",
    [
        MOMENT,
        float(MOMENT),
        MOMENT * 10**3,
        str(MOMENT * 10**6),
        MOMENT * 10**9,
        f"{MOMENT}.0",
        "1,700,000,000",
        "2023-11-14 22:13:20",
        "2023-11-14T22:13:20Z",
        "2023-11-14T23:13:20+01:00",
        "2023-11-14 22:13:20 UTC",
        "2023/11/14 22:13:20",
        "14.11.2023 22:13:20",
        "14/11/2023 22:13:20",
        "11/14/23 10:13:20 PM",
        "Nov 14, 2023, 10:13:20 pm",
        "Tue, 14 Nov 2023 17:13:20 -0500",
        "20231114221320",
        datetime.datetime(2023, 11, 14, 22, 13, 20),
    ],
)
def test_one_moment_in_many_spellings(value):
    assert to_times(column([value]), DataConfig()).tolist() == [MOMENT * 10**9]


@given(st.integers(10**18, 2 * 10**18))
def test_nanoseconds_stay_exact(time):
    for value in (time, str(time), f"{time // 10**9}.{time % 10**9:09}"):
        assert to_times(column([value]), DataConfig())[0] == time


def test_settings_settle_what_is_ambiguous():
    def day(value, **settings):
        return str(to_times(column([value]), DataConfig(**settings)).astype("M8[ns]")[0])[:13]

    with pytest.raises(RecpodError, match="'01/02/2024' could have the day or the month first"):
        day("01/02/2024")
    assert day("01/02/2024", date_order="dmy") == "2024-02-01T00"
    assert day("01/02/2024", date_order="mdy") == "2024-01-02T00"
    with pytest.raises(RecpodError, match="one of dmy, mdy, ymd"):
        day("24-01-30")
    assert day("24-01-30", date_order="ymd") == "2024-01-30T00"
    assert day("2024 day 33", time_format="%Y day %j") == "2024-02-02T00"
    assert day("2024-07-01 12:00", timezone="Europe/Paris") == "2024-07-01T10"
    assert day("2024-07-01 12:00Z", timezone="Europe/Paris") == "2024-07-01T12"
    assert day(7_200_000, time_unit="ms") == "1970-01-01T02"
    with pytest.raises(RecpodError, match="Mars"):
        day("2024-07-01", timezone="Mars")


@pytest.mark.parametrize("value", ["2023-02-30", "9999-12-31", "soon", "1.7E+09", None, 2**63 - 1])
def test_an_unreadable_time_is_refused(value):
    with pytest.raises(RecpodError, match="row 2, column 'x'"):
        to_times(column(["2023-01-01" if "-" in str(value) else "5", value]), DataConfig())


def test_a_column_named_as_a_date_is_never_passed_over():
    log = {"user": [1], "item": [2]}
    assert recpod.inspect({**log, "OrderDate": ["45244.5"]})["last_time"] == "2023-11-14T12:00:00Z"
    assert recpod.inspect({**log, "watch_time": [35]})["last_time"] is None
    with pytest.raises(RecpodError, match="column 'OrderDate': 'week 46' is not a time"):
        recpod.inspect({**log, "OrderDate": ["week 46"]})


def test_times_in_two_units_are_refused():
    with pytest.raises(RecpodError, match="row 3.*another unit"):
        to_times(column([MOMENT * 1000, MOMENT * 1000 + 1, MOMENT]), DataConfig())


def test_less_common_pandas_and_arrow_columns():
    frame = pd.DataFrame(
        {"user": [1, 2], "item": [3, 4], "band": pd.cut([1, 9], 2), "more": [{"a": 1}] * 2}
    )
    assert recpod.inspect(frame.set_index("user", drop=False))["ignored"] == ["band", "more"]
    for times, last in [
        (pd.period_range("2024-01-01", periods=2), "2024-01-02T00:00:00Z"),
        (pd.to_timedelta([1, 5], "D"), "1970-01-06T00:00:00Z"),
    ]:
        assert recpod.inspect(frame.assign(time=times))["last_time"] == last
    parts = [{"label": [1], "tags": [["a"]]}, {"label": [0], "tags": [None]}]
    assert recpod.inspect(parts)["columns"]["multi_hot"] == ["tags"]
    assert (
        recpod.inspect({"label": [1], "x": [2], "timestamp": [7]})["columns"]["time"] == "timestamp"
    )


def test_float_ids_read_as_integers_while_that_is_exact():
    assert to_ids(column([17850.0, np.nan, 1.5])).to_pylist() == ["17850", None, "1.5"]
    with pytest.raises(RecpodError, match="too large to be an exact id"):
        to_ids(column([2.0**60]))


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


def test_labels():
    for cells in (
        [1, 0],
        [True, False],
        ["Yes", "no"],
        [1.0, 0.0],
        ["+1", "-1"],
        ["1e+00", "0,00"],
    ):
        assert to_labels(column(cells)).tolist() == [1, 0]
    for cells in ([1, 4], [1, None], [1, 0, -1]):
        with pytest.raises(RecpodError, match="label"):
            to_labels(column(cells))


def test_bags_from_text_and_from_lists():
    for cells in (["a| b", "", None, "c|"], [["a", "b"], [], None, ["c", None]]):
        ids, counts = to_bags(column(cells), "|")
        assert (ids.to_pylist(), counts.tolist()) == (["a", "b", "c"], [2, 0, 0, 1])


def test_roles_of_labelled_rows():
    rows = {
        "Unnamed: 0": [0, 1, 2],
        "click": [0, 1, 0],
        "user_id": [5, 6, 7],
        "time_on_page": ["1.5", "", "30"],
        "postcode": ["01234", "20095", "80331"],
        "hash": ["12345678", "1e345678", "ab345678"],
        "genres": ["a|b", "a", ""],
        "tags": pa.array([[1], [2, 3], []]),
        "event_time": ["2024-01-01", "2024-01-03", "2024-01-02"],
    }
    assert recpod.inspect(rows)["columns"] == {
        "time": "event_time",
        "label": "click",
        "numeric": ["time_on_page"],
        "categorical": ["user_id", "postcode", "hash"],
        "multi_hot": ["genres", "tags"],
    }
    flagged = recpod.inspect(rows, numeric_cols=[2], ignore_cols=["hash", "tags"])
    assert flagged["columns"]["numeric"] == ["user_id", "time_on_page"]
    assert flagged["ignored"] == ["Unnamed: 0", "hash", "tags"]


def test_one_bad_cell_does_not_turn_numbers_into_categories():
    with pytest.raises(RecpodError, match="row 100, column 'price': '3..5' is not a number"):
        recpod.inspect({"label": [0, 1] * 50, "price": [*map(str, range(99)), "3..5"]})
