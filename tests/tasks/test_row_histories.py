"""Labelled rows that attend over their users' earlier rows, and have a file of users."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.bundle.format import Bundle
from recpod.config import gather
from recpod.data.rows.labelled import HISTORY
from recpod.data.rows.transforms import _fine_edges
from recpod.schema import NO_KEY, SECOND
from recpod.tasks.rows.scoring.histories import GAP, RowHistories
from recpod.workflows.job import make_job

START, HOUR = 1_700_000_000, 3600


def impressions(count=3000):
    """A user clicks an item if and only if they have not been shown it before."""
    users, items = np.random.default_rng(0).integers(0, [[400], [10]], (2, count))
    clicked = np.zeros(count, int)
    clicked[np.unique(users * 10 + items, return_index=True)[1]] = 1
    columns = {"user_id": users, "item_id": items, "timestamp": START + HOUR * np.arange(count)}
    return pa.table(columns | {"clicked": clicked})


def plan_of(rows, test=None, **settings):
    sections = gather(None, {f"data.{name}": value for name, value in settings.items()})
    return make_job(rows, None, sections, test=test).plan


@pytest.fixture(scope="module")
def run(shared_run):
    return shared_run("row histories", impressions(), epochs=6)


def test_what_only_the_history_shows_is_learned_and_needs_only_ids(run):
    metrics, rows = recpod.evaluate(run), impressions()
    assert metrics["test"]["auc"] > 0.9 > 0.7 > metrics["baselines"]["logistic_regression"]["auc"]
    logits = pa.parquet.read_table(run / "cases.parquet")["logit"].to_numpy()
    predicted = recpod.predict(run, rows[-300:].select(["user_id", "item_id"]))
    assert predicted == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)


def test_no_scored_row_is_in_the_histories_that_it_sees(run):
    stored, times = RowHistories.of_bundle(Bundle(run / "bundle")), impressions()["timestamp"]
    assert stored.times.max() == times[-301].as_py() * SECOND
    assert recpod.evaluate(run)["validation"]["auc"] < 0.995  # a repeat within a part is unknown
    assert recpod.evaluate(run, impressions()[-600:])["protocol"]["left_out_as_trained_on"] == 300


def test_a_row_never_sees_the_rows_of_its_own_visit():
    rows = impressions(1000).to_pydict()
    rows["user_id"] = np.arange(1000) // 5 % 40
    rows["timestamp"] = START + np.arange(1000) // 5 * HOUR + np.arange(1000) % 5
    batches = plan_of(pa.table(rows), history=64).objective.batches
    lengths = np.concatenate([(batches.batch(step)[0][HISTORY] > 0).sum(1) for step in range(20)])
    assert set(lengths) == {0, 5, 10, 15}


def test_histories_are_used_only_where_they_can_help():
    rows = impressions(1000)
    assert plan_of(rows).data.history == 8
    assert plan_of(rows, history=0).data.history == 0
    assert plan_of(rows.set_column(0, "user_id", [np.arange(1000) // 2])).data.history == 0
    assert plan_of(rows[200:], test=rows[:200]).data.history == 0
    with pytest.raises(RecpodError, match=r"data\.history needs columns of the user, of the time"):
        plan_of(rows.drop_columns("timestamp"), history=4)


@pytest.mark.slow
def test_a_warm_start_on_one_new_day_keeps_the_earlier_rows(run, tmp_path):
    everything = impressions(3600)
    everything = pa.concat_tables([impressions(), everything[3000:]])
    recpod.train(everything[2700:], tmp_path, warm_start=run, refit=True, epochs=1)
    stored, users = RowHistories.of_bundle(Bundle(tmp_path / "bundle")), everything["user_id"]
    length = Bundle(tmp_path / "bundle").manifest["data"]["history"]
    assert len(stored.users) == np.bincount(users).clip(max=length).sum()


@pytest.mark.slow
def test_a_user_without_rows_is_scored_by_the_user_file(tmp_path):
    users = np.random.default_rng(0).integers(0, 1000, 3000)
    rows = {"user_id": users, "item_id": np.arange(3000) % 7, "clicked": users % 2}
    file = {"user_id": np.arange(1002), "club": ["red", "blue"] * 501}
    file["name"] = [f"Person number {n}" for n in range(1002)]  # it needs no sentence model
    recpod.train(rows, tmp_path, users=file, epochs=3)
    red, blue = recpod.predict(tmp_path, {"user_id": [1000, 1001], "item_id": [1, 1]})
    assert red + 0.2 < blue
    with pytest.raises(RecpodError, match="Give the file again with `users`"):
        recpod.train(rows, tmp_path.parent / "warm", warm_start=tmp_path)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1), st.integers(1, 4))
def test_each_row_gets_the_latest_rows_of_its_user_from_before_its_visit(rows, length):
    users, visits, items = np.array(sorted(rows, key=lambda row: row[:2])).T
    times, outcomes = visits * 2 * GAP, np.arange(len(users), dtype=np.float16)[:, None]
    histories = RowHistories(users, times, items, outcomes, 0)
    keys, signals = histories.earlier(histories.spans(users, times - GAP), items, length)
    for row in range(len(users)):
        earlier = np.flatnonzero((users == users[row]) & (visits < visits[row]))[::-1][:length]
        assert keys[row].tolist() == [*items[earlier], *[NO_KEY] * (length - len(earlier))]
        expected = [[1, items[other] == items[row], other] for other in earlier]
        assert signals[row].tolist() == expected + [[0, 0, 0]] * (length - len(earlier))
        latest = histories.latest_before(times[row] - GAP, length)
        assert latest.items[latest.users == users[row]].tolist() == items[earlier][::-1].tolist()


def test_a_column_that_is_nearly_always_0_still_gets_its_buckets():
    values = np.append(np.zeros(99_000), np.arange(1, 1001))
    sizes = np.bincount(_fine_edges(values, 11).searchsorted(values))
    assert sizes.tolist() == [99_000, *[100] * 10]
