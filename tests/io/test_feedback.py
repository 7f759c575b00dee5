"""Which events happened, and which of those are targets."""

import numpy as np
import pandas as pd
import pytest

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig


def verdicts(name, values, **settings):
    """A letter for each value: `t` for a target, `h` for history only, and `-` for no event."""
    table = {"user": ["u"] * len(values), "item": range(len(values)), name: values}
    log = load_dataset(pd.DataFrame(table), DataConfig(**settings), "events").content
    is_target = np.ones(len(log.items), bool) if log.is_target is None else log.is_target
    kept = dict(zip(log.item_ids.take(log.items).to_pylist(), is_target, strict=True))
    return "".join("-" if str(n) not in kept else "ht"[int(kept[str(n)])] for n in table["item"])


CASES = [
    ("rating", [1, 2, 3, 4, 5, None], "hhtttt"),
    ("Rating", ["0,5", "2,5", "3", "5,0", "NULL"], "hhttt"),
    ("stars", ["1 out of 5 stars", "4 out of 5 stars"], "ht"),
    ("rating", [1, 5, 6, 10], "hhtt"),
    ("rating", [0, 4, 5, 10], "hhtt"),
    ("rating", [-1, 2, 9], "tht"),
    ("rating", [-9.5, -1, 0.5, 8], "hhtt"),
    ("rating", [-1, 1], "ht"),
    ("rating", [20, 60, 95], "htt"),
    ("rating", ["like", "dislike"], "th"),
    ("Book-Rating", [0, 2, 8], "tht"),
    ("Quantity", ["6", "-1", "(2)", "0", "1,200", ""], "thh-tt"),
    ("amount", ["$5.00", "-$5.00", "$0.00"], "tht"),
    ("event_type", ["view", "Remove from cart", "REFUND", "impression"], "thh-"),
    ("status", ["complete", "canceled", "failed"], "th-"),
    ("is_returned", [False, True], "th"),
    ("movie_rating", [1, 5], "ht"),
    ("my_score", [2, 9], "ht"),
    ("rating", [True, False], "th"),
    ("vote", ["up", "down"], "th"),
    ("quantity_sold", [1, -1], "th"),
    ("TotalAmount", [1.5, -1.5], "th"),
    ("return_flag", ["N", "Y"], "th"),
    ("payment_status", ["paid", "Order Cancelled", "payment_failed", "not returned"], "th-t"),
    ("liked", ["yes", "no"], "th"),
    ("purchased", [1, 0, None], "t-t"),
    ("comment_interaction:float", [0, 1, 2], "-tt"),
]


@pytest.mark.parametrize(("name", "values", "wanted"), CASES)
def test_what_a_column_says_of_its_events(name, values, wanted):
    assert verdicts(name, values) == wanted
    for setting in ({"every_row": True}, {"ignore_cols": (name,)}, {"where": (f"{name}!=x",)}):
        assert verdicts(name, values, **setting) == "t" * len(values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rating", [1] * 30),
        ("rating", [1] * 20 + [2, 3, 40, 700]),
        ("rating", ["PG", "R"]),
        ("avg_rating", [1.2, 4.4]),
    ],
)
def test_what_is_no_opinion_marks_nothing(name, values):
    assert verdicts(name, values) == "t" * len(values)


def test_an_items_average_is_no_users_rating():
    users, items = np.indices((10, 8)).reshape(2, -1)
    log = {"user": users, "item": items, "rating": 1.1 + items * 0.4}
    assert "outcomes" not in recpod.inspect(log)["columns"]
    rounded = {"user": users, "item": items, "product_rating": 1 + items // 2}
    assert "outcomes" not in recpod.inspect(rounded)["columns"]


def test_ratings_that_are_nearly_all_low_are_asked_about():
    weights = [1] * 38 + [3, 5]
    with pytest.raises(RecpodError, match="95% of column 'rating' is below the middle"):
        verdicts("rating", weights)
    assert verdicts("rating", weights, rating_scale=(1, 5)) == "h" * 38 + "tt"


def test_a_row_happened_if_any_of_its_flags_says_so():
    log = {"user": [1] * 3, "item": [1, 2, 3], "viewed": [1, 0, 0], "bought": [0, 1, 0]}
    log["is_like"] = [0, 0, 0]
    summary = recpod.inspect(log)
    assert (summary["rows"], summary["dropped"]) == (2, {"marked as not having happened": 1})
    assert "non_targets" not in summary
    assert recpod.inspect(log, where=["viewed=0"])["rows"] == 2
    assert recpod.inspect(log, settings={"data.actions": "bought=1"})["rows"] == 3


def test_without_a_header_ratings_and_kinds_of_event_count(tmp_path):
    (path := tmp_path / "log").write_text("1,7,5,buy\n1,8,1,buy\n1,9,5,return\n")
    summary = recpod.inspect(path)
    assert (summary["columns"]["outcomes"], summary["non_targets"]) == (["c2", "c3"], 2)


def test_a_value_that_passes_a_filter_only_by_its_case_stops():
    with pytest.raises(RecpodError, match="'Cancelled' passes --where .* only by its case"):
        verdicts("STATE", ["paid", "Cancelled"], where=("state!=cancelled",))
    assert verdicts("STATE", ["paid", "Cancelled"], where=("state!=Cancelled",)) == "t-"


def test_a_prepared_folder_refuses_only_a_rule_that_would_change_it(tmp_path):
    log = {"user": [1, 1], "item": [1, 2]}
    recpod.prepare(log | {"rating": [4, 5]}, tmp_path / "liked")
    recpod.prepare(log | {"rating": [1, 5]}, tmp_path / "mixed")
    assert recpod.inspect(tmp_path / "liked", settings={"data.every_row": True})["rows"] == 2
    with pytest.raises(RecpodError, match="prepared already, with data.every_row=false"):
        recpod.inspect(tmp_path / "mixed", settings={"data.every_row": True})
