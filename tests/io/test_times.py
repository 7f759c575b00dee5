import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.io.cells.times import isoformat, looks_like_clocks, to_times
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


@pytest.mark.parametrize("clock", ["22:13:00", "22:13", "10:13 PM", datetime.time(22, 13)])
def test_a_clock_is_added_before_the_zone(clock):
    assert looks_like_clocks(column([clock, None]))
    paris = DataConfig(timezone="Europe/Paris")
    times = to_times(column(["2024-03-31"]), paris, column([clock]))  # summer time began that night
    assert isoformat(times[0]) == "2024-03-31T20:13:00Z"
