"""Names suggest roles, and counts decide."""

import numpy as np
import pandas as pd
import pytest

import recpod
from recpod import RecpodError

RANDOM = np.random.default_rng(0)
COUNT = 600
USERS, ITEMS = RANDOM.integers(1, 40, COUNT), RANDOM.integers(101, 131, COUNT)
MOMENTS = pd.to_datetime(1_700_000_000 + np.sort(RANDOM.integers(0, 5 * 10**6, COUNT)), unit="s")
LOG = pd.DataFrame({"user_id": USERS, "item_id": ITEMS, "timestamp": MOMENTS})
DAYS = pd.date_range("2019-01-01", periods=200).strftime("%Y-%m-%d")
CLICKS = RANDOM.integers(0, 2, COUNT)
ROWS = pd.DataFrame(
    {"user_id": USERS, "item_id": ITEMS, "x": RANDOM.random(COUNT), "click": CLICKS}
)


def columns(table, **options):
    return recpod.inspect(table, **options)["columns"]


def same_log(table, wanted=LOG, **options):
    return recpod.inspect(table, **options)["fingerprint"] == recpod.inspect(wanted)["fingerprint"]


def without_header(folder, *cells):
    pd.DataFrame(dict(enumerate(cells))).to_csv(folder / "log", header=False, index=False)
    return folder / "log"


def test_without_a_header_an_epoch_time_may_come_first(tmp_path):
    seconds = 1_700_000_000 + 7 * np.arange(COUNT)[::-1]
    assert same_log(without_header(tmp_path, seconds, USERS, ITEMS), LOG.assign(timestamp=seconds))


def test_an_order_line_is_not_the_item():
    shop = LOG.rename(columns={"item_id": "product_id"}).assign(sku=[f"S{n}" for n in ITEMS])
    assert same_log(shop.assign(item_id=range(COUNT)))
    with pytest.raises(RecpodError, match="'product_id' has more ids than 'item_id'"):
        columns(shop.assign(item_id=np.arange(COUNT) % 4))
    with pytest.raises(RecpodError, match=r"among item_id, offer_id\). No 'item_id' occurs twice"):
        columns(LOG.assign(item_id=range(COUNT), offer_id=ITEMS))


def test_two_candidates_that_differ_are_asked_about():
    shop = LOG.rename(columns={"item_id": "product_id"}).assign(sku=ITEMS * 10 + USERS % 3)
    with pytest.raises(RecpodError, match=r"is the item \(among product_id, sku\)"):
        columns(shop)
    assert same_log(shop, item_col="PRODUCT_ID")


@pytest.mark.parametrize("useless", [1, None, "NULL"])
def test_a_user_column_that_tells_no_one_apart_is_passed_over(useless):
    assert same_log(LOG.assign(user_id=useless, customer_id=USERS))


def test_baskets_are_the_users_unless_a_column_may_name_the_buyer():
    baskets = np.arange(COUNT) // 4
    log = pd.DataFrame({"order_id": baskets, "product_id": ITEMS})
    assert columns(log)["user"] == "order_id"
    with pytest.raises(RecpodError, match=r"is the user \(among order_id, email\)"):
        columns(log.assign(email=[f"{n % 30}@example.com" for n in baskets]))


@pytest.mark.parametrize(
    "cells",
    [
        (RANDOM.choice(["star", "like", "read"], COUNT), USERS, ITEMS, MOMENTS),
        (USERS, MOMENTS, ITEMS / 7, -ITEMS / 3, ITEMS),
        (range(2, COUNT + 2), USERS, ITEMS, MOMENTS),
        (USERS, ITEMS, RANDOM.geometric(0.15, COUNT), MOMENTS),
        (USERS, MOMENTS, ITEMS, np.zeros(COUNT, int)),
    ],
)
def test_without_a_header_the_columns_that_can_be_ids_are(tmp_path, cells):
    assert same_log(without_header(tmp_path, *cells))


def test_ids_as_large_as_epoch_times_do_not_rival_written_ones(tmp_path):
    path = without_header(tmp_path, USERS, MOMENTS, ITEMS + 214_500_000)
    assert columns(path) == {"user": "c0", "item": "c2", "time": "c1"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ((USERS, ITEMS % 5 + 1, MOMENTS), "c1 holds only numbers up to 5"),
        ((np.arange(COUNT) // 3, USERS, ITEMS, MOMENTS), "c0, c1, c2 could all hold ids"),
    ],
)
def test_counts_that_make_no_sense_are_asked_about(tmp_path, cells, message):
    path = without_header(tmp_path, *cells)
    with pytest.raises(RecpodError, match=message):
        columns(path)
    assert columns(path, user_col=0, item_col=1)["item"] == "c1"


@pytest.mark.parametrize(
    "attribute",
    [{"date": DAYS[ITEMS]}, {"created_at": DAYS[USERS]}, {"release_date": DAYS[ITEMS]}],
)
def test_a_date_of_the_item_or_the_user_is_no_time_of_the_event(attribute):
    assert "time" not in columns(LOG.drop(columns="timestamp").assign(**attribute))
    assert same_log(LOG.rename(columns={"timestamp": "when"}).assign(**attribute))


def test_a_visit_has_one_time_and_keeps_it():
    assert columns({"session_id": USERS, "item": ITEMS, "day": DAYS[USERS]})["time"] == "day"


def test_the_finer_of_two_times_that_agree_is_taken():
    log = LOG.drop(columns="timestamp").assign(date=MOMENTS.strftime("%Y%m%d"))
    milliseconds = MOMENTS.astype("datetime64[ms]").astype("int64")
    assert same_log(log.assign(time_ms=milliseconds))
    assert columns(log.assign(time_ms=milliseconds - 10**9))["time"] == "date"


def test_two_times_that_differ_are_asked_about():
    log = LOG.rename(columns={"timestamp": "order_date"})
    assert same_log(log.assign(ship_date=MOMENTS + pd.Timedelta(days=3)))
    with pytest.raises(RecpodError, match="among order_date, paid_date"):
        columns(log.assign(paid_date=MOMENTS + pd.Timedelta(days=3)))


@pytest.mark.parametrize("flag", [None, "date", "time"])
def test_a_date_and_its_time_of_day_are_one_time(flag):
    parts = {"date": MOMENTS.strftime("%d.%m.%Y"), "time": MOMENTS.strftime("%H:%M:%S")}
    log = LOG.drop(columns="timestamp").assign(watch_time="00:03:12", **parts)
    assert same_log(log, time_col=flag)


def test_a_column_of_dates_orders_labelled_rows():
    roles = columns(ROWS.assign(shown=MOMENTS.astype(str), signup=DAYS[USERS]))
    assert (roles["time"], roles["categorical"]) == ("shown", ["user_id", "item_id"])


def test_outcomes_are_features_only_when_named():
    dwell = CLICKS * RANDOM.integers(1, 300, COUNT)
    rows = ROWS.assign(is_like=CLICKS * (ITEMS % 2), dwell_seconds=dwell)
    rows = rows.assign(past_purchases=USERS / 3, rating=ITEMS / 30)
    roles = columns(rows)
    assert roles["outcomes"] == ["is_like", "dwell_seconds"]
    assert roles["numeric"] == ["x", "past_purchases", "rating"]
    assert "dwell_seconds" in columns(rows, numeric_cols=["dwell_seconds"])["numeric"]


@pytest.mark.parametrize(
    ("leak", "flag"),
    [
        (CLICKS + RANDOM.random(COUNT), "numeric"),
        (np.where(CLICKS, "kept", "left"), "categorical"),
        (CLICKS * (RANDOM.random(COUNT) < 0.3) * RANDOM.random(COUNT), "numeric"),
        ([f"o{n}" if click else None for n, click in enumerate(CLICKS)], "categorical"),
    ],
)
def test_a_column_that_gives_the_label_away_stops_the_run(leak, flag):
    rows = ROWS.assign(f7=leak)
    with pytest.raises(RecpodError, match=f"'f7' gives the label 'click' away.*{flag}_cols=.'f7'"):
        columns(rows)
    assert columns(rows, ignore_cols=["f7"]) == columns(ROWS)
    assert "f7" in columns(rows, **{f"{flag}_cols": ["f7"]})[flag]


def test_a_group_that_has_one_label_is_no_leak():
    random = np.random.default_rng(0)
    age = random.integers(1, 80, 2000)
    school = np.where(age < 16, age // 6, "left")
    label = ((age < 16) | (random.random(2000) < 0.3)).astype(int)
    assert columns({"label": label, "age": age, "school": school})["categorical"] == ["school"]


def test_two_outcomes_do_not_excuse_each_other():
    lines = CLICKS * (np.arange(COUNT) % 3)
    with pytest.raises(RecpodError, match="'f7' gives the label 'click' away"):
        columns(ROWS.assign(f7=lines, f8=lines * 9.5))


def test_a_strong_feature_is_no_leak():
    assert "f7" in columns(ROWS.assign(f7=RANDOM.normal(2 * CLICKS)))["numeric"]


def test_whole_numbers_are_categories_where_their_values_show_it():
    count = 20_000
    by_effect, amount = RANDOM.integers(0, 12, (2, count))
    shares = RANDOM.dirichlet(np.ones(15))
    logits = RANDOM.permutation(12)[by_effect] / 4 - amount / 4
    rows = {
        "a": by_effect,
        "b": RANDOM.choice(15, count, p=shares),
        "c": RANDOM.choice(RANDOM.integers(10_000, 99_999, 900), count),
        "store": RANDOM.integers(0, 5, count),
        "d": amount,
        "e": RANDOM.poisson(3, count),
        "f": RANDOM.zipf(1.5, count) % 10**6,
        "price": RANDOM.choice([199, 499, 999, 1499], count),
        "label": RANDOM.logistic(size=count) < logits,
    }
    roles = columns(rows)
    assert roles["categorical"] == ["a", "b", "c", "store"]
    assert roles["numeric"] == ["d", "e", "f", "price"]


def test_the_types_in_recboles_header_hold():
    rows = {"label:float": [1, 0], "year:token": [1990, 1991], "n:float": ["007", "8"]}
    rows["class:token_seq"] = ["Drama Crime", "War"]
    [first] = recpod.inspect(rows, rows=1)["preview"]
    assert list(first.values()) == [1, 7.0, "1990", ["Drama", "Crime"]]


def test_a_feature_under_two_names_is_refused(tmp_path):
    ROWS[:300].to_csv(tmp_path / "1.csv", index=False)
    ROWS[300:].rename(columns={"x": "z"}).to_csv(tmp_path / "2.csv", index=False)
    with pytest.raises(RecpodError, match="If they are one column, give it one name"):
        columns(tmp_path)
    assert columns(tmp_path, ignore_cols=["z"])["numeric"] == ["x"]
