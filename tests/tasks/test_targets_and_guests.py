"""Returns and dislikes are only history, and guests train but get no lists."""

import numpy as np
import pandas as pd
import pytest

import recpod
from recpod import RecpodError
from recpod.config import gather
from recpod.data.dataset import load_dataset
from recpod.data.split import split_events
from recpod.io import spool
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig
from recpod.schema import RESERVED_ROWS
from recpod.tasks.histories.users import read_users, write_users
from recpod.training.warm_start import watermark
from recpod.workflows.job import make_job
from samples import SMALL_HSTU, vector_of


def log_of(**histories):
    """A capital letter is a dislike of that item. A user whose name begins with g is a guest."""
    rows = [
        (None if user[0] == "g" else user, user, item.lower(), 1 if item.isupper() else 5, step)
        for user, items in histories.items()
        for step, item in enumerate(items, 1_700_000_000)
    ]
    table = pd.DataFrame(rows, columns=["user", "session", "item", "rating", "timestamp"])
    roles = Roles("user", "item", session="session", time="timestamp", outcomes=("rating",))
    return load_dataset(table, DataConfig(rating_scale=(1, 5)), "events", roles).content


def parts_of(log, **settings):
    split = split_events(log, DataConfig(**settings))
    parts = (split.train, split.validation, split.test)
    items = ["".join(log.item_ids.take(log.items[part]).to_pylist()) for part in parts]
    return [*items, split.protocol.get("guests")]


FLOP = "i60"


def ratings(users=120):
    """Users walk round 60 items, which they like. Twice they give one star to `FLOP`."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        walk = [(f"i{(user + step) % 60}", 5) for step in range(8)]
        for place in random.integers(0, 9, 2):
            walk.insert(place, (FLOP, 1))
        rows += [(f"u{user}", *event) for event in walk]
    table = pd.DataFrame(rows, columns=["user", "item", "rating"])
    return table.assign(timestamp=1_700_000_000 + np.arange(len(table)))


def test_the_last_two_targets_are_held_out_and_nothing_after_them_trains():
    assert parts_of(log_of(u="aBcDeF", v="ghIJ")) == ["abghij", "c", "e", None]
    with pytest.raises(RecpodError, match="No user has the 3 events.*data.every_row=true"):
        parts_of(log_of(u="aBcD"))


def test_a_cut_in_time_scores_only_targets_of_known_users():
    log = log_of(u="abcdeFgH", g1="ijklmno")
    shares = {"validation_share": 0.2, "test_share": 0.1}
    assert parts_of(log, split="time", **shares) == ["abcdijkl", "e", "g", "not scored"]


@pytest.mark.parametrize(
    ("histories", "wanted"),
    [
        ({"u": "abcd", "g1": "xyz"}, ["abxyz", "c", "d", "not scored"]),
        ({"u": "abc", "g1": "wxyz"}, ["awx", "by", "cz", "scored"]),
        ({"u": "ab", "v": "cd", "g1": "xyz"}, ["abcdx", "y", "z", "scored"]),
    ],
)
def test_guests_are_held_out_only_if_the_known_users_will_not_do(histories, wanted):
    assert parts_of(log_of(**histories)) == wanted


def test_guests_have_no_stored_history_and_are_not_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "PART", 3)  # so that the first block has only a guest
    log = log_of(g1="xyz", u="abC", v="ab")
    write_users(tmp_path, log)
    assert read_users(tmp_path)["items"].to_pylist() == [["a", "b", "c"], ["a", "b"]]
    record = watermark.record_events(log, np.arange(8), {})
    assert watermark.absent_users(log_of(u="abC"), record) == 1
    write_users(tmp_path, log_of(g1="xyz"))
    with pytest.raises(RecpodError, match="only on guests.*Give a history"):
        read_users(tmp_path)


@pytest.mark.parametrize("model", ["popularity", "markov", "hstu"])
def test_an_item_that_everybody_gives_one_star_is_not_recommended(model, tmp_path):
    arguments = {"settings": SMALL_HSTU | {"train.loss": "sampled"}, "epochs": 10}
    metrics = recpod.train(
        ratings(), tmp_path, model=model, split="last", **(arguments if model == "hstu" else {})
    )
    assert metrics["protocol"]["seen"] == "exclude", "a second dislike is no repeat"
    assert metrics["test"] == metrics["baselines"].get(model, metrics["test"])
    loaded = recpod.load(tmp_path)
    for history in (["new"], *([f"i{n}", f"i{n + 1}"] for n in range(0, 59, 5))):
        assert FLOP not in [item["id"] for item in loaded.recommend(history, k=20)["items"]]
    reply = loaded.recommend(user="u0")
    assert (reply["history"].count(FLOP), reply["unknown"]) == (2, 0)
    if model == "hstu":
        plan = make_job(ratings(130), None, gather(None, {"train.warm_start": tmp_path})).plan
        assert "61 rows kept, 0 added" in plan.initial.notes[0]


@pytest.mark.parametrize("model", ["hstu", "bert4rec"])
def test_a_dislike_is_an_input_without_weight(model):
    settings = {"data.seen": "allow", "train.loss": "sampled", "train.negatives": 64}
    plan = make_job(ratings(), model, gather(None, settings)).plan
    rows, inputs = plan.objective.batches.batch(0)
    flop = len(plan.keys["items"]) - 1
    assert (rows["events"] == flop + RESERVED_ROWS).any() and inputs.weights.any()
    assert not inputs.weights[inputs.targets == flop].any()
    drawn = np.exp(inputs.log_expected[inputs.candidates == flop])
    assert len(drawn) and drawn.min() == drawn.max(), "it is drawn, but never from a row"


@pytest.mark.slow
def test_the_loss_stays_finite_where_a_batch_has_only_dislikes(tmp_path):
    grumbles = {
        "user": "u0",
        "item": FLOP,
        "rating": 1,
        "timestamp": 1_600_000_000 + np.arange(80),
    }
    table = pd.concat([pd.DataFrame(grumbles), ratings(10)])
    recpod.train(table, tmp_path, epochs=1, settings=SMALL_HSTU | {"train.batch_size": 16})
    assert np.isfinite(vector_of(tmp_path)).all()
