import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import recpod
from recpod import RecpodError
from recpod.io.cells.bags import to_bags
from recpod.io.cells.ids import to_ids
from recpod.io.cells.values import to_labels
from recpod.io.sources import from_memory


def column(values):
    return from_memory({"x": values}).column("x")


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
