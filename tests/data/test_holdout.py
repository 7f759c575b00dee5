"""The cases of a test file, and the copies of training data among them."""

import numpy as np
import pandas as pd
import pytest

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.data.holdout import overlap
from recpod.data.holdout.cases import split_with_test_events, split_with_test_rows
from recpod.data.holdout.reading import read_test_file
from recpod.data.split import history_ends_of
from recpod.io import spool
from recpod.io.settings import DataConfig

START = 1_700_000_000
EVENTS = {"user_col": "user", "item_col": "item"}


def events(text):
    """`ua1` is the user u's event with the item a, in the first minute. The time is optional."""
    words = text.split()
    table = pd.DataFrame({"user": [w[0] for w in words], "item": [w[1] for w in words]})
    if words[0][2:]:
        table["timestamp"] = [START + 60 * int(word[2:]) for word in words]
    return table


def split_of(data, test, **settings):
    dataset = load_dataset(data, DataConfig(**settings))
    split = split_with_test_rows if dataset.roles.label else split_with_test_events
    return split(dataset.content, read_test_file(test, dataset).content, dataset.config)


def cases_of(split):
    """Each as `history>target`."""
    log = split.test_data
    items = "".join(log.item_ids.take(log.items).to_pylist())
    ends = history_ends_of(log, split.test, split.history_ends)
    firsts = log.starts[log.users_at(split.test)]
    spans = zip(firsts, ends, split.test, strict=True)
    return " ".join(f"{items[first:end]}>{items[case]}" for first, end, case in spans)


@pytest.mark.parametrize(
    ("data", "test", "settings", "cases", "left_out"),
    [
        ("ua1 ub2 uc5 va1", "ux3 uy6 wz1", {}, "ab>x abxc>y >z", 0),
        ("ua1 ub2 va1", "ub2 ub2 ub3 va1", {}, "ab>b abb>b", 2),
        ("ua1 ub2", "uc3 ud9", {"visit_gap": "2m"}, "ab>c >d", 0),
        ("ua1 ub2", "ua3 uc4", {"duplicates": "all", "min_user_events": 2}, "ab>c", 0),
        ("ua1 ub2 uc3", "ua1 ub2 uc3", {"until": str(START + 180)}, "ab>c", 2),
        ("ua ub va", "ux vy uy ux", {}, "ab>x ab>y a>y", 0),
        ("ua1 ub2", "ux uy", {}, "ab>x ab>y", 0),
        ("ua ub uc", "ub ux", {}, "abc>x", 1),
        ("ua ub ua", "ub ux", {}, "aba>b aba>x", 0),
        ("ua ub ua", "ua ua ub ub", {}, "aba>b", 3),
    ],
)
def test_a_case_sees_only_what_came_before_it(data, test, settings, cases, left_out, monkeypatch):
    monkeypatch.setattr(spool, "PART", 2)
    split = split_of(events(data), events(test), **EVENTS, **settings)
    assert (cases_of(split), split.protocol["left_out_as_in_data"]) == (cases, left_out)


def test_all_of_the_data_trains_but_for_validation(tmp_path):
    data = events("ua1 ub2 uc3 va1 vb4 wa1")
    recpod.prepare(data, tmp_path, **EVENTS)
    for source in (data, tmp_path):
        split = split_of(source, events("ux5"), **EVENTS)
        assert (split.train.tolist(), split.validation.tolist()) == ([0, 1, 3, 5], [2, 4])
        assert cases_of(split) == "abc>x"
    split = split_of(data, events("ux2"), split="time", **EVENTS)
    assert (split.validation.tolist(), split.protocol["cases_before_training_ends"]) == ([4], 1)


@pytest.mark.parametrize(
    "text",
    [
        f"Timestamp\tnote\tproduct_id\tcustomer_id\n{START + 600}\thello\tx\tu\n",
        f"u,x,{START + 600}\n",
    ],
)
def test_the_columns_may_be_in_another_order_or_have_other_names(text, tmp_path):
    (tmp_path / "test.txt").write_text(text)
    split = split_of(events("ua1 ub2"), tmp_path / "test.txt", **EVENTS)
    assert (cases_of(split), split.history_ends) == ("ab>x", None)


@pytest.mark.parametrize("test", ["ux9", "ux"])
def test_a_prepared_folder_is_read_as_its_file_would_be(test, tmp_path):
    table = events(test).rename(columns={"user": "customer", "timestamp": "ts"})
    recpod.prepare(table, tmp_path)
    assert cases_of(split_of(events("ua1 ub2"), tmp_path, **EVENTS)) == "ab>x"


def test_a_prepared_folder_must_have_read_ids_as_the_data_does(tmp_path):
    data = events("ua1 ub2 va1 vb2").assign(item=["1.5", "2.5", "7.0", "1.5"])
    test = events("ux9").assign(item="7.0").rename(columns={"item": "sku"})
    recpod.prepare(test, tmp_path / "whole")
    with pytest.raises(RecpodError, match="7.0 in column 'sku'.*data.ids=exact"):
        split_of(data, tmp_path / "whole")
    recpod.prepare(test, tmp_path / "exact", settings={"data.ids": "exact"})
    exact = read_test_file(tmp_path / "exact", load_dataset(data, DataConfig()))
    assert exact.content.item_ids.to_pylist() == ["7.0"]


def test_the_file_has_the_rating_scale_of_the_data_and_scores_only_known_users():
    data = events("ua1 ub2 uc3 va1 vb2 vc3").assign(rating=[10, 2, 9, 7, 8, 1])
    data = data.assign(session_id=list("sssttt"))
    test = events("ux4 uy5 vx4 gx4").assign(stars=[4, 8, 5, 9], session_id=list("sstg"))
    test.loc[3, "user"] = None
    split = split_of(data, test, session_col="session_id", **EVENTS)
    assert (cases_of(split), split.protocol["guests"]) == ("abcx>y", "not scored")


def rows(count, seed, values):
    """So many `values` of the one feature, of which a few are common and most are rare."""
    random = np.random.default_rng(seed)
    feature = (values * random.random(count) ** 3).astype(int)
    return pd.DataFrame({"label": random.integers(0, 2, count), "shop": [f"s{n}" for n in feature]})


@pytest.mark.parametrize("values", [3, 300, 3000, 10**12])
def test_copies_of_rows_are_left_out_and_honest_twins_are_not(values):
    data, honest = rows(2000, 0, values), rows(1000, 1, values)
    assert len(split_of(data, honest).test) == 1000
    both = pd.concat([data, honest])
    assert split_of(data, both).test.tolist() == list(range(2000, 3000))
    if values > 3:
        shuffled = both.sample(frac=1, random_state=0)[["shop", "label"]]
        left = shuffled.iloc[split_of(data, shuffled).test]
        assert sorted(left["shop"]) == sorted(honest["shop"])


def test_some_copies_are_left_out_where_they_can_be_told_and_else_refused(monkeypatch):
    def with_copies(values):
        data = rows(2000, 0, values)
        return split_of(data, pd.concat([rows(300, 1, values), data[:700]]))

    assert with_copies(10**12).test.tolist() == list(range(300))
    with pytest.raises(RecpodError, match="copies cannot be told"):
        with_copies(30_000)
    monkeypatch.setattr(overlap, "MOST_SAMPLED_ROWS", 200)
    with pytest.raises(RecpodError, match="copies cannot be told"):
        with_copies(10**12)
    data = rows(2000, 0, 10**12)
    assert len(split_of(data, pd.concat([data, rows(300, 1, 10**12)])).test) == 300


@pytest.mark.parametrize(
    ("data", "test", "message"),
    [
        (events("ua1 ub2"), events("ua1 ub2"), "Every event of the --test file is also in DATA"),
        (events("ua ub ua"), events("ua ub ua"), "Every event of the --test file is also in DATA"),
        (rows(50, 0, 3), rows(50, 0, 3), "Every row of the --test file is also in DATA"),
        (rows(50, 0, 3), rows(50, 1, 3)[["label"]], "lacks the column 'shop' of DATA"),
    ],
)
def test_a_file_that_cannot_be_a_test_is_refused(data, test, message):
    with pytest.raises(RecpodError, match=message):
        split_of(data, test, **(EVENTS if "user" in data else {}))
