import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recpod.data.events.packing import Packing, cut_windows
from recpod.data.events.repeats import LONG, LongHistories, candidate_repeats, event_repeats
from recpod.data.rows.labelled import Cells
from recpod.schema import MISSING, PADDING, RESERVED_ROWS
from recpod.tasks.next_item.batches import Sampling, SequenceBatches
from recpod.tasks.rows.batches import ONE_HOT, RowBatches


@given(st.lists(st.integers(0, 40), min_size=1, max_size=20), st.integers(1, 16))
def test_windows_and_packing_hold_each_event_once_and_in_order(lengths, length):
    lengths = np.array(lengths)
    starts = np.cumsum(lengths) - lengths
    packing = Packing.plan(*cut_windows(starts, lengths, length, np.random.default_rng(0)), length)
    events, _, positions = packing.fill(np.arange(len(packing) + 1))
    real = events >= 0
    assert sorted(events[real]) == list(range(lengths.sum()))
    users = np.repeat(np.arange(len(lengths)), lengths)
    assert (users[events[real]] == users[(events - positions)[real]]).all()
    follows = positions[:, 1:] > 0
    assert (events[:, 1:][follows] == events[:, :-1][follows] + 1).all()
    assert np.isin(starts[lengths > 0], events[real & (positions == 0)]).all()


def code(x):
    octave = (1 + x).bit_length() - 1
    return 8 * octave + ((1 + x - 2**octave) * 8 >> octave)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30), st.data())
def test_repeats_equal_plain_counting(items, data):
    times = [at * at * 50 for at in range(len(items))]
    positions = st.integers(0, len(items) - 1)
    spans = [
        sorted(pair) for pair in data.draw(st.lists(st.tuples(positions, positions), min_size=1))
    ]
    candidates = sorted(data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=5)))

    def expected(start, end, item):
        had = [at for at in range(start, end) if items[at] == item]
        if not had:
            return [0, 0, 0]
        return [code(len(had)), code(end - 1 - had[-1]), code(1 + times[end] - times[had[-1]])]

    (starts, ends), arrays = np.array(spans).T[:, None], (np.int32(items), np.array(times))
    timed = np.ones(starts.shape, bool)
    found = candidate_repeats(
        *arrays, starts, ends, arrays[1][ends], timed, np.int32([candidates]), True
    )
    assert np.stack(found, -1)[0].tolist() == [[expected(*s, c) for c in candidates] for s in spans]
    own = event_repeats(*arrays, np.array([0, len(items)]), 6)
    assert own.T.tolist() == [expected(0, at, item) for at, item in enumerate(items)]


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.booleans())
def test_the_index_of_long_histories_gives_what_reading_them_does(seed, shared):
    random, bounds = np.random.default_rng(seed), np.cumsum([0, 3 * LONG, 40, 2 * LONG])
    items, times = (300 * random.random(bounds[-1]) ** 4).astype(np.int32), np.arange(bounds[-1])
    users = np.sort(random.integers(0, 3, (4, 6)))
    starts, ends = bounds[users], random.integers(bounds[users], bounds[users + 1])
    candidates = np.sort(random.integers(0, 310, (1 if shared else 4, 50), np.int32))
    asked = starts, ends, times[ends], random.random(ends.shape) < 0.8, candidates, True
    read = candidate_repeats(items, times, *asked)
    long = LongHistories.of(items, starts, ends)
    np.testing.assert_array_equal(candidate_repeats(items, times, *asked, long), read)
    partly = LongHistories.of(items, bounds[:1], np.array([LONG + 9]))
    np.testing.assert_array_equal(candidate_repeats(items, times, *asked, partly), read)


def test_the_events_of_an_indexed_history_are_not_read_again():
    items, end = np.zeros(LONG + 1, np.int32), np.array([[LONG + 1]])
    long = LongHistories.of(items, 0 * end, end)
    asked = 0 * end, end, end, end < 0, np.int32([[0, 1]]), False
    codes = candidate_repeats(items + 1, np.arange(LONG + 1), *asked, long)
    assert codes.had.tolist() == [[[code(LONG + 1), 0]]]


def sequence_batches(sampling, seed=0, batch_size=24):
    """Every event has an item of its own, so an item names its event."""
    starts = np.cumsum([0, 1, 30, 2, 9, 5, 17])
    items = np.arange(starts[-1], dtype=np.int32)
    options = {"length": 8, "batch_size": batch_size, "recency": True, "seed": seed}
    return SequenceBatches(
        items, items * 60, starts, items + 20, sampling=sampling, **options
    ), starts


def test_an_epoch_predicts_each_event_from_the_one_before():
    batches, starts = sequence_batches(Sampling(4), batch_size=8)
    targets = []
    for step in range(batches.steps_per_epoch):
        rows, inputs = batches.batch(step)
        real = inputs.weights == 1
        assert (rows["targets"][real] == rows["events"][real] + 1).all()
        assert (rows["events"][~real] == PADDING).all()
        targets += (rows["targets"][real] - RESERVED_ROWS).tolist()
    assert sorted(targets) == [event for event in range(starts[-1]) if event not in starts]


@given(st.integers(0, 9), st.integers(0, 4), st.integers(1, 5))
def test_a_share_is_those_rows_of_the_whole_batch(step, first, count):
    ids, share = np.arange(13, dtype=np.int32)[:, None], range(first, min(first + count, 5))
    events = sequence_batches(Sampling(6, from_row=2), batch_size=40)[0]
    for batches in (events, RowBatches(ids * 1.0, ids, {}, ids[:, 0], batch_size=5, seed=0)):
        whole = jax.tree.map(lambda array: array[share.start : share.stop], batches.batch(step))
        jax.tree.map(np.testing.assert_array_equal, batches.batch(step, share), whole)


def test_a_batch_depends_only_on_the_seed_and_the_step():
    def flat(batch):
        return [leaf.tolist() for leaf in jax.tree.leaves(batch)]

    walked, _ = sequence_batches(Sampling(6, from_row=2))
    last = [walked.batch(step) for step in range(20)][-1]
    assert flat(last) == flat(sequence_batches(Sampling(6, from_row=2))[0].batch(19))
    assert flat(last) != flat(sequence_batches(Sampling(6, from_row=2), seed=1)[0].batch(19))


@pytest.mark.parametrize("own", [0, 4])
def test_the_correction_makes_each_item_count_once(own):
    batches, starts = sequence_batches(Sampling(32, own))
    total, steps = np.zeros(starts[-1]), 1000
    for step in range(steps):
        inputs = batches.batch(step)[1]
        np.add.at(total, inputs.candidates, np.exp(-inputs.log_expected))
    assert total / (steps * batches.rows) == pytest.approx(1, abs=0.15)


def test_an_epoch_holds_each_labelled_row_once():
    counts = np.arange(10) % 3
    bags = {"bag": Cells(np.repeat(np.arange(10) + 50, counts), counts)}
    ids = np.arange(10)[:, None]
    batches = RowBatches(ids * 1.0, ids, bags, np.zeros(10), batch_size=4, seed=0)
    orders = [[], []]
    for step in range(2 * batches.steps_per_epoch):
        rows, inputs = batches.batch(step)
        for (row,), bag in zip(rows[ONE_HOT].tolist(), rows["bag"].tolist(), strict=True):
            assert bag == [[MISSING, PADDING], [row + 50, PADDING], [row + 50] * 2][row % 3]
        orders[step // 3] += rows[ONE_HOT][inputs.weights == 1, 0].tolist()
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(10))
    assert orders[0] != orders[1]
