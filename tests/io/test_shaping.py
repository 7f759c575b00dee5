"""Skipping, filtering and cutting. Each gives the result of a file that was made so by hand."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig

LOG = pd.DataFrame(
    {
        "user": [1, 1, 1, 2, 2, 2],
        "item": list("abcabd"),
        "rating": [5, 3.5, None, 4, 1, 4],
        "type": ["buy", "view", "cart", "buy", "view", None],
        "bot": [False] * 4 + [True] * 2,
        "date": [f"2024-01-0{day}" for day in range(1, 7)],
    }
)
EVENTS = st.lists(st.tuples(*(st.integers(1, most) for most in (3, 4, 5))), min_size=1, max_size=25)


def inspect(data, **settings):
    return recpod.inspect(data, settings={"data": settings})


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"where": "rating>=4"}, [0, 3, 5]),
        ({"where": ["rating = 4.0", "type!=buy"]}, [5]),
        ({"where": "type=buy|cart"}, [0, 2, 3]),
        ({"where": "2<3.5"}, [4]),
        ({"where": "bot!=TRUE"}, [0, 1, 2, 3]),
        ({"since": "2024-01-02", "until": "5 Jan 2024"}, [1, 2, 3]),
    ],
)
def test_conditions_and_dates_keep_these_rows_and_count_the_rest(tmp_path, settings, kept):
    LOG.to_csv(
        tmp_path / "log.csv", index=False, sep=";", decimal="," if "2<" in str(settings) else "."
    )
    for data in (LOG, tmp_path / "log.csv"):
        summary = inspect(data, **settings)
        assert summary["fingerprint"] == inspect(LOG.iloc[kept])["fingerprint"]
        assert sum(summary["dropped"].values()) == len(LOG) - len(kept)


@settings(max_examples=60)
@given(
    EVENTS,
    st.sampled_from(["keep", "same_time", "consecutive", "all"]),
    st.integers(1, 3),
    st.integers(1, 2),
)
def test_duplicates_and_minimum_counts_equal_pandas(events, duplicates, users, items):
    log = pd.DataFrame(events, columns=["user", "item", "time"])
    expected = log.sort_values(["user", "time"], kind="stable")
    if duplicates == "consecutive":
        expected = expected[(expected[["user", "item"]].diff() != 0).any(axis=1)]
    elif duplicates != "keep":
        expected = expected.drop_duplicates(["user", "item"] if duplicates == "all" else None)
    for _ in events:
        enough = expected["user"].map(expected["user"].value_counts()) >= users
        enough &= expected["item"].map(expected["item"].value_counts()) >= items
        if enough.all():
            break
        expected = expected[enough]
    asked = {"duplicates": duplicates, "min_user_events": users, "min_item_events": items}
    if expected.empty:
        with pytest.raises(RecpodError, match="No event is left"):
            inspect(log, **asked)
    else:
        summary = inspect(log, **asked)
        assert summary["items"] == expected["item"].nunique()
        wanted = {
            str(user): list(map(str, rows["item"])) for user, rows in expected.groupby("user")
        }
        read = load_dataset(log, DataConfig(**asked)).content
        owned = np.split(np.array(read.item_ids.take(read.items)), read.starts[1:-1])
        assert dict(zip(read.user_ids.to_pylist(), map(list, owned), strict=True)) == wanted
        assert summary["rows"] + sum(summary["dropped"].values()) == len(log)


def test_histories_are_cut_at_long_gaps_and_a_user_is_their_latest_visit(tmp_path):
    data = {
        "user": [1] * 5 + [2] * 2,
        "item": list("abcdeab"),
        "time": [0, 60, 1860, 3661, 3700, 0, 5],
    }
    dataset = load_dataset(data, DataConfig(visit_gap="30m"))
    assert dataset.content.starts.tolist() == [0, 3, 5, 7]
    assert (dataset.summary["users"], dataset.summary["visits"]) == (2, 3)
    recpod.train(data, tmp_path, model="popularity", settings={"data.visit_gap": "30m"})
    assert recpod.recommend(tmp_path, user=1)["history"] == ["d", "e"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "rating"}, "Quote it, or the shell"),
        ({"where": "ratng>3"}, "Did you mean 'rating'"),
        ({"where": "date>2024-01-02"}, "Dates go in data.since"),
        ({"where": "type=Buy"}, "Every row .* is not type=Buy"),
        ({"since": "01/02/2024"}, "data.since must be a date such as 2024-01-31"),
        ({"since": "2024"}, "data.since must be a date such as 2024-01-31"),
        ({"visit_gap": "30"}, "must be a time such as 90s, 30m"),
    ],
)
def test_a_wrong_setting_says_what_to_do(settings, message):
    with pytest.raises(RecpodError, match=message):
        inspect(LOG, **settings)


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("user,item,date", "{n},i{n},2024011{n}", ["1,a,20240231", "1,a", "1,a,", "1,=b,=soon"]),
        ("user,item,time", "{n},i{n},170000000{n}", ["1,a,1700000000000", "1,a,b,c"]),
        (
            "label,price,tags",
            "1,{n}.5,a|b",
            ["2,1,a", "0,1e99,a", "0,cheap,a", "1,1," + "a|" * 1025],
        ),
    ],
)
def test_unreadable_rows_are_skipped_only_on_request_and_listed(tmp_path, header, good, bad):
    clean, mixed, rejects = (tmp_path / f"{name}.csv" for name in ("clean", "mixed", "rejects"))
    rows = [good.format(n=n) for n in range(10)] * 5
    clean.write_text("\n".join([header, *rows]))
    mixed.write_text("\n".join([header, *rows[:3], "", *bad, *rows[3:]]))
    with pytest.raises(RecpodError, match=r"mixed.csv, line \d.*skip_bad=True"):
        recpod.inspect(mixed)
    summary = recpod.inspect(mixed, rejects=rejects)
    assert summary["fingerprint"] == recpod.inspect(clean)["fingerprint"]
    assert summary["dropped"] == {"unreadable": len(bad)}
    listed = pd.read_csv(rejects).sort_values("line")
    assert listed["line"].tolist() == list(range(6, 6 + len(bad)))
    assert set(listed["file"]) == {str(mixed)} and "=soon" not in set(listed["value"])
    rows = [",".join(json.loads(row).values()) if row[0] == "{" else row for row in listed["row"]]
    assert rows == bad


def test_a_row_that_is_filtered_out_need_not_be_readable():
    log = LOG.assign(date=[None] * 4 + ["2024-01-01"] * 2, bot=[1, 1, 1, 0, 0, 0])
    assert inspect(log, where="bot=0", skip_bad=True)["dropped"] == {
        "unreadable": 1,
        "not bot=0": 3,
    }


def test_a_time_beyond_pythons_calendar_is_named_or_skipped():
    times = pa.array([1, 2, 10**15], pa.timestamp("ms"))
    log = pa.table({"user": [1] * 3, "item": [1] * 3, "time": times})
    with pytest.raises(RecpodError, match="row 3, column 'time': 1000000000000000 is not a time"):
        inspect(log)
    assert inspect(log, skip_bad=True)["dropped"] == {"unreadable": 1}


def test_skipping_hides_neither_a_wrong_setting_nor_an_ambiguity():
    with pytest.raises(RecpodError, match="6 of 6 rows cannot be read, which is too many"):
        inspect(LOG, skip_bad=True, time_format="%d.%m.%Y")
    with pytest.raises(RecpodError, match="data.date_order"):
        inspect(LOG.assign(date="01/02/2024"), skip_bad=True)
