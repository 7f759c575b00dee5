import contextlib
import datetime
from dataclasses import replace
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.io.cells.times import isoformat, looks_like_clocks, looks_like_times, to_times
from recpod.io.frame import UnreadableError
from recpod.io.settings import DataConfig
from recpod.io.sources import from_memory

MOMENT = 1_700_000_000  # 2023-11-14 22:13:20 UTC


def column(values, name="x"):
    return from_memory({name: values}).column(name)


def read(values, name="x", **settings):
    return [isoformat(time) for time in to_times(column(values, name), DataConfig(**settings))]


@pytest.mark.parametrize(
    "value",
    [
        MOMENT,
        float(MOMENT),
        MOMENT * 10**3,
        str(MOMENT * 10**6),
        MOMENT * 10**9,
        f"{MOMENT}.0",
        638355968000000000,
        "133444736000000000",
        13344473600000000,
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
        "20231114221320000",
        "20231114T231320+0100",
        "1.7E9",
        "1.700000000000000000e+09",
        "2023-11-14 22:13:20 +0000 UTC",
        "2023-11-14 23:13:20 +0100 CET m=+0.000012",
        "2023-11-15 02:13:20 +0400 +04",
        "2023-11-14 22:13:20.000000 UTC",
        "2023-11-14 17:13:20-05",
        "2023-11-14 17:13:20 -0500",
        "2023-11-14 22:13:20,000",
        "2023-11-14T23:13:20+01:00[Europe/Paris]",
        "Tue Nov 14 23:13:20 CET 2023",
        "Tue Nov 14 22:13:20 +0000 2023",
        "Tue Nov 14 22:13:20 2023",
        "Wed Nov 15 2023 03:43:20 GMT+0530 (India Standard Time)",
        "Tuesday, November 14th, 2023 at 10:13:20\u202fp.m.",
        "2023/11/14 11:13:20 PM GMT+1",
        "2023/11/15 03:43:20 utc+530",
        "14/Nov/2023:22:13:20 +0000",
        "14-NOV-23 10.13.20.000000 PM",
        "14NOV2023:22:13:20",
        "14. 11. 2023, 22:13:20",
        "2023年11月14日 22:13:20",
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


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.datetimes(datetime.datetime(1971, 1, 1), datetime.datetime(2068, 1, 1)), min_size=1
    ),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%a, %d %B %Y", "%b %d, %Y"]),
    st.sampled_from(["%H:%M:%S.{}", "%I:%M:%S.{} %p", "%H:%M:%S,{} %z"]),
    st.integers(0, 10**9 - 1),
    st.integers(-48, 56),
)
def test_written_times_agree_with_python(moments, date, clock, nanos, quarters):
    offset = datetime.timedelta(minutes=15 * quarters * ("%z" in clock))
    moments = [m.replace(microsecond=0, tzinfo=datetime.timezone(offset)) for m in moments]
    cells = [moment.strftime(f"{date} {clock}").format(f"{nanos:09}") for moment in moments]
    wanted = [int(moment.timestamp()) * 10**9 + nanos for moment in moments]
    assert to_times(column(cells), DataConfig(date_order="dmy")).tolist() == wanted


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("0129-+/.,: eETZ", max_size=12), min_size=1, max_size=3))
def test_any_text_is_read_or_refused(cells):
    looks_like_times(column(cells, "date"))
    with contextlib.suppress(RecpodError):
        assert len(read(cells, "date")) == len(cells)


@pytest.mark.parametrize(
    "value",
    ["31.04.2023", "29 Feb 2023", "1112023 10:00", "14 Marraskuu 2023", "2023-11-14 2:00 +99", ""],
)
def test_no_date_is_made_up(value):
    with pytest.raises(UnreadableError, match="row 2"):
        read(["14.11.2023", value])


def test_an_abbreviation_is_read_once_its_place_is_named():
    moments = [datetime.datetime(2023, 11, 5, hour, 30, tzinfo=datetime.UTC) for hour in (5, 6)]
    cells = [f"{moment.astimezone(ZoneInfo('America/New_York')):%F %T %Z}" for moment in moments]
    assert cells == ["2023-11-05 01:30:00 EDT", "2023-11-05 01:30:00 EST"]
    for zone in ("UTC", "Europe/Paris"):
        with pytest.raises(RecpodError, match="row 1.*data.timezone=America/New_York"):
            read(cells, timezone=zone)
    assert read(cells, timezone="America/New_York") == [f"{m:%FT%T}Z" for m in moments]
    for zone in ("IST", "Asia/Kolkata"):
        assert read([f"2023-11-15 03:43 {zone}"], timezone="Asia/Kolkata") == [
            "2023-11-14T22:13:00Z"
        ]


def test_each_cell_keeps_its_own_offset():
    cells = [
        "2023-11-14T23:00+01:00",
        "2023-11-14T22Z",
        "2023-11-14 17:00",
        "14 Nov 2023 22:00 GMT",
    ]
    assert set(read(cells, timezone="America/New_York")) == {"2023-11-14T22:00:00Z"}


@pytest.mark.parametrize(
    ("name", "values", "first"),
    [
        ("x", [2023111522, 2023111523], "2023-11-15T22:00:00Z"),
        ("x", [2023111522, 2023111567, 2023119999], "2034-02-09T15:25:22Z"),
        ("x", [20231115221320123], "2023-11-15T22:13:20.123000Z"),
        ("month", [202311, 202312], "2023-11-01T00:00:00Z"),
        ("date", ["2023-11"], "2023-11-01T00:00:00Z"),
        ("hour", [14102100, 14103023], "2014-10-21T00:00:00Z"),
        ("date", [1112023, 14112023], "2023-11-01T00:00:00Z"),
        ("date", ["11 14, 2023"], "2023-11-14T00:00:00Z"),
        ("date", ["3 Sept 99"], "1999-09-03T00:00:00Z"),
        ("date", ["01.11.23", "30.11.23"], "2023-11-01T00:00:00Z"),
        *[
            (name, [45244.92592593, 45245], "2023-11-14T22:13:20Z")
            for name in ("ordered_at", "order_time", "timestamp", "created", "InvoiceDate")
        ],
    ],
)
def test_the_whole_column_and_its_name_tell_what_digits_mean(name, values, first):
    assert looks_like_times(column(values, name))
    assert read(values, name)[0] == first


def test_amounts_and_counters_are_no_days():
    for name in ("watch_time", "price", "purchase", "update"):
        assert not looks_like_times(column([45000, 45001], name))
    counter = np.arange(1, 70_000)
    assert (to_times(column(counter, "timestamp"), DataConfig()) == counter * 10**9).all()
    assert read([45000], "timestamp", time_unit="s") == ["1970-01-01T12:30:00Z"]
    assert read([2023111522], time_unit="s") == ["2034-02-09T15:25:22Z"]


def test_the_time_column_of_a_file_holds_days_under_any_name():
    days = replace(column(["45244,5"], "Bestellt"), separator=";")
    assert isoformat(to_times(days, DataConfig())[0]) == "2023-11-14T12:00:00Z"


@pytest.mark.parametrize(
    "cells", [["23.11.14", "23.11.30"], ["23/11/14"], ["231114", "231115"], ["01022024"]]
)
def test_dates_that_read_in_two_orders_are_refused(cells):
    with pytest.raises(RecpodError, match="data.date_order"):
        read(cells, "date")
    order, first = ("ymd", "2023-11-14") if "23" in cells[0] else ("mdy", "2024-01-02")
    assert read(cells, "date", date_order=order)[0].startswith(first)


@pytest.mark.parametrize(
    "values",
    [
        [MOMENT, 0],
        [MOMENT * 1000, -1],
        [45244, 0],
        [2023111522, 0],
        ["2023-11-14", "0000-00-00"],
        ["2023-11-14", "1970-01-01"],
        ["14.11.2023", "30.12.1899"],
        [datetime.date(2023, 11, 14), datetime.date(1900, 1, 1)],
        [str(MOMENT * 1000), "1.70001E+12"],
    ],
)
def test_what_stands_for_no_time_is_refused_or_skipped(values):
    log = {"user": [1] * 3, "item": [1, 2, 3], "date": [*values, values[0]]}
    with pytest.raises(RecpodError, match="row 2, column 'date'.* is not a time"):
        recpod.inspect(log)
    assert recpod.inspect(log, skip_bad=True)["first_time"].startswith("2023-11-1")


@pytest.mark.parametrize("pieces", [(0, 10**9), (10**9, 0)])
def test_a_zero_is_refused_in_any_piece_unless_times_count_from_it(pieces):
    def last(**settings):
        choices, config = {}, DataConfig(**settings)
        return max(to_times(replace(column([n]), choices=choices), config)[0] for n in pieces)

    with pytest.raises(RecpodError, match="stands for .* data.time_unit"):
        last()
    assert last(time_unit="ms") == 10**15


@pytest.mark.parametrize("stand_in", ["2099-12-31", "2200-01-01 00:00:00"])
def test_a_time_far_in_the_future_is_questioned(tmp_path, stand_in):
    log = {"user": [1] * 3, "item": [1, 2, 3], "date": ["2023-11-13", stand_in, "2023-11-14"]}
    for command in (recpod.inspect, lambda log: recpod.prepare(log, tmp_path / "prepared")):
        with pytest.raises(RecpodError, match="in the future.*data.until.: .2023-11-16"):
            command(log)
    assert recpod.inspect(log, settings={"data.until": "2023-11-16"})["rows"] == 2
    assert recpod.inspect(log, settings={"data.until": "2201-01-01"})["rows"] == 3
    assert recpod.inspect(log | {"date": ["2150-01-01", "2150-01-02", stand_in]})["rows"] == 3


def test_times_that_a_float32_has_rounded_are_refused():
    with pytest.raises(RecpodError, match="float32.*data.time_unit"):
        read(np.float32([MOMENT + 1]))
    assert read(np.float32([MOMENT + 1]), time_unit="s") == ["2023-11-14T22:13:20Z"]
    assert read(np.float32([45244.5]), "date") == ["2023-11-14T12:00:00Z"]


def test_a_date_in_three_columns_is_not_passed_over():
    log = {"user": [1, 1], "item": [1, 2], "Year": [2023] * 2, "Month": [2, 1], "Day": [5, 6]}
    with pytest.raises(RecpodError, match="three columns.*ignore_cols=.'Day'"):
        recpod.inspect(log)
    assert recpod.inspect(log, ignore_cols=["Day"])["last_time"] is None


def test_times_are_recognized_all_over_a_column():
    assert looks_like_times(column([""] * 5000 + ["2023-11-14"]))
    assert not looks_like_times(column(["2023-11-14"] * 300 + ["soon"] * 3000))
    for cells in (["10.1.2.3"], ["555-12-3456"], ["11:34"], [None]):
        assert not looks_like_times(column(cells))


def test_a_clock_has_its_own_zone_and_its_own_errors():
    def with_clock(date, clock):
        return isoformat(to_times(column([date]), DataConfig(), column([clock], "time"))[0])

    assert with_clock("14.11.2023", "23:13:20+01") == "2023-11-14T22:13:20Z"
    assert not looks_like_clocks(column(["12.50", "45:10"]))
    for clock in ("noon", "", "25:00"):
        with pytest.raises(RecpodError, match="column 'time'.* is not a time of day"):
            with_clock("2023-11-14", clock)
    with pytest.raises(RecpodError, match="has a time of day"):
        with_clock("2023-11-14 10:00", "11:00")


def test_a_users_format_keeps_a_zone_that_the_cell_names():
    cells, form = ["2023-11-14 22 UTC"], "%Y-%m-%d %H %Z"
    assert read(cells, time_format=form, timezone="Asia/Tokyo") == ["2023-11-14T22:00:00Z"]


def test_fractions_of_a_counter_are_doubted_only_in_text():
    assert to_times(column([1.125, 2.0]), DataConfig()).tolist() == [1125 * 10**6, 2 * 10**9]
    with pytest.raises(RecpodError, match="data.decimal"):
        read(["1.125", "2"])
    assert read(["1.125", "2"], decimal="comma")[0] == "1970-01-01T00:18:45Z"
