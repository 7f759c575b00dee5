import numpy as np
import pytest

from recpod import RecpodError
from recpod.io.cells.values import to_numbers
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
