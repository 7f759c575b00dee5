"""Prepared folders that are given together are the data that preparing them at once gives."""

import json
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

import recpod
from prepare_samples import LOG, SHAPING
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig
from samples import shop_rows, weights_of

OF_THE_WHOLE = ("duplicates", "min_user_events", "min_item_events", "visit_gap")


def by_day(folder, *days, **settings):
    folders = [f"{folder}/{number}" for number in range(len(days))]
    for day, out in zip(days, folders, strict=True):
        recpod.prepare(day, out, settings={"data": settings})
    return folders


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shaping=SHAPING, cut=st.integers(60, 240))
def test_days_of_events_are_one_log(shaping, cut, small):
    small(piece=2000)
    log = LOG.assign(user=LOG.user.where(LOG.index % 23 > 0))
    reading = {name: value for name, value in shaping.items() if name not in OF_THE_WHOLE}
    try:
        whole = load_dataset(log, DataConfig(**shaping))
    except RecpodError:
        reject()
    with tempfile.TemporaryDirectory() as folder:
        days = by_day(folder, log[:cut], log[cut:300], log[300:], **reading)
        joined = load_dataset(days, DataConfig(**shaping))
        assert joined.summary == whole.summary
        np.testing.assert_equal(dict(joined.content.columns), dict(whole.content.columns))


def test_days_of_rows_are_one_table_in_time_order(tmp_path, small):
    small()
    rows = shop_rows(400).append_column("time", [LOG.time.to_numpy()])
    recpod.prepare(rows, tmp_path / "whole")
    whole = load_dataset(tmp_path / "whole", DataConfig())
    joined = load_dataset(by_day(tmp_path, rows[:150], rows[150:]), DataConfig())
    assert json.dumps(joined.summary) == json.dumps(whole.summary)
    np.testing.assert_array_equal(joined.content.order, whole.content.order)


def test_titles_come_from_all_of_the_days(tmp_path):
    def day(items):
        users = [f"u{n}" for n in range(100)]
        return {"user": users, "item": items * 50, "title": [f"The {i}" for i in items] * 50}

    folders = by_day(tmp_path, day(["cup", "pot"]), day(["pot", "jug"]))
    items = load_dataset(folders, DataConfig()).items
    titles = dict(zip(items.ids.to_pylist(), items.titles.to_pylist(), strict=True))
    assert titles == {"cup": "The cup", "pot": "The pot", "jug": "The jug"}


def test_they_train_as_one_and_are_left_as_they_were(tmp_path):
    days = by_day(tmp_path / "days", LOG[:200], LOG[200:])
    before = sorted((tmp_path / "days").rglob("*"))
    recpod.prepare(LOG, tmp_path / "whole")
    for name, data in (("joined", days), ("one", tmp_path / "whole")):
        recpod.train(data, tmp_path / name, model="markov", split="last")
    assert weights_of(tmp_path / "joined") == weights_of(tmp_path / "one")
    assert sorted((tmp_path / "days").rglob("*")) == before


@pytest.mark.parametrize(
    ("second", "settings", "message"),
    [
        (LOG[:200], {}, "hold the same data"),
        (LOG[200:], {"min_user_events": 2}, "must see all of the data"),
        (LOG[200:], {"where": ["time>1"]}, "differ in data.where"),
        (LOG[200:].drop(columns="time"), {}, "differ in the time column"),
    ],
)
def test_folders_that_do_not_go_together_are_refused(second, settings, message, tmp_path):
    folders = by_day(tmp_path / "a", LOG[:200]) + by_day(tmp_path / "b", second, **settings)
    with pytest.raises(RecpodError, match=message):
        recpod.inspect(folders)
