import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig
from recpod.training.warm_start import watermark
from samples import shop_rows

EVENTS = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 1)), min_size=1)


def content(data):
    return load_dataset(data, DataConfig()).content


@settings(max_examples=60)
@given(EVENTS, EVENTS, st.booleans(), st.integers(0, 2))
def test_exactly_the_events_that_were_trained_on_are_not_new(first, second, timed, held_out):
    table = pd.DataFrame(first + second, columns=["user", "item", "time"])
    table = table.assign(time=table["time"].cumsum()).iloc[:, : 2 + timed]
    old, new = content(table[: len(first)]), content(table)
    counts = np.maximum(np.diff(old.starts) - held_out, 1)

    def starts_of(log):
        places = np.arange(len(log.items)) - log.starts[log.users]
        return places < np.pad(counts, (0, 4))[log.users]

    record = watermark.record_events(old, np.flatnonzero(starts_of(old)), {})
    assert (watermark.learned_events(new, record) == starts_of(new)).all()
    record = watermark.record_events(new, np.arange(len(new.items)), record)
    if timed:  # going back to old data forgets nothing
        older = content(table[table["time"] < table["time"].min() + 1])
        record = watermark.record_events(older, np.arange(len(older.items)), record)
    assert watermark.learned_events(new, record).all()


def test_without_times_another_history_is_new():
    old, new = (content({"user": [1, 1], "item": items}) for items in ([1, 2], [3, 2]))
    assert not watermark.learned_events(new, watermark.record_events(old, np.arange(2), {})).any()


def test_rows_are_old_by_their_time_or_as_the_start_of_the_same_file():
    record = watermark.record_rows(content(shop_rows()[:500]), np.arange(400), {})
    assert watermark.learned_rows(content(shop_rows()), record).sum() == 400
    assert not watermark.learned_rows(content(shop_rows()[500:]), record).any()

    rows = content({"label": [0, 1, 0], "x": [1, 2, 3], "timestamp": [10, 20, 30]})
    record = watermark.record_rows(
        rows, np.arange(1), watermark.record_rows(rows, np.arange(2), {})
    )
    assert watermark.learned_rows(rows, record).tolist() == [True, True, False]


def test_a_date_far_in_the_future_makes_no_later_row_old():
    times = np.append(2 * 10**9, 1_700_000_000 + np.arange(299))
    rows = content({"label": times % 2, "x": times % 7, "timestamp": times})
    record = watermark.record_rows(rows, np.arange(200), {})
    assert np.flatnonzero(watermark.learned_rows(rows, record)).tolist() == list(range(1, 200))
