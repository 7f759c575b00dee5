"""Piece by piece, data is read as it is read whole."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

import recpod
from prepare_samples import ACTIONS, DATES, FILES, LOG, NOTED, SHAPING, csv
from recpod import RecpodError
from recpod.config import gather
from recpod.data.dataset import load_dataset
from recpod.data.shuffling import _LISTED, shuffle
from recpod.io import sources, spool
from recpod.io.settings import DataConfig
from recpod.keys.mapped import is_mapped
from recpod.keys.numbering import Hashed, Numbering
from recpod.keys.scheme import key_of
from recpod.tasks.rows import vocabularies
from recpod.workflows.job import make_job
from samples import shop_rows


def both(data, out, **options):
    whole = recpod.inspect(data, **options)
    assert json.dumps(recpod.prepare(data, out, **options)) == json.dumps(whole)
    assert recpod.inspect(out) == whole
    return whole


@pytest.mark.parametrize("name", FILES)
def test_any_file_gives_what_it_gives_in_memory(name, tmp_path, small):
    small()
    (path := tmp_path / "data").write_bytes(FILES[name]())
    both(path, tmp_path / "out")


@pytest.mark.parametrize(
    "data",
    [
        {"duplicates": "all", "min_user_events": 4, "min_item_events": 3},
        {"duplicates": "same_time", "visit_gap": "5h", "ties": "shuffle", "seed": 3},
        {"where": ["rating>4"], "since": "2023-11-16", "duplicates": "consecutive"},
    ],
)
def test_shaping_is_the_same(data, tmp_path, small):
    whole = recpod.inspect(LOG, settings={"data": data})
    small()
    assert both(LOG, tmp_path / "out", settings={"data": data}) == whole


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shaping=SHAPING, piece=st.integers(500, 5000), part=st.integers(20, 500))
def test_every_column_is_the_same_under_any_shaping(shaping, piece, part, small):
    table = LOG.assign(user=LOG.user.where(LOG.index % 23 > 0))
    small(part=1 << 20)
    try:
        whole = load_dataset(table, DataConfig(**shaping))
    except recpod.RecpodError as error:
        if "No event is left" in str(error):
            reject()
        raise
    small(piece=piece, part=part)
    with tempfile.TemporaryDirectory() as folder:
        summary = recpod.prepare(table, folder, settings={"data": shaping})
        stored = load_dataset(folder, DataConfig())
        assert json.dumps(summary) == json.dumps(whole.summary)
        assert (stored.config, stored.schema) == (whole.config, whole.schema)
        np.testing.assert_equal(dict(stored.content.columns), dict(whole.content.columns))


@pytest.mark.parametrize("timed", [True, False])
def test_each_action_stays_with_its_event(timed, tmp_path, small):
    small()
    table = LOG.assign(item=LOG.item * 10 + LOG.rating, user=LOG.user.where(LOG.index % 23 > 0))
    table = table if timed else table.drop(columns="time")
    data = {"actions": ACTIONS, "duplicates": "all", "min_item_events": 2, "ties": "shuffle"}
    assert both(table, tmp_path, settings={"data": data})["ignored"] == []
    log = load_dataset(tmp_path, DataConfig()).content
    ratings = log.item_ids.take(log.items).cast(pa.int64()).to_numpy() % 10
    np.testing.assert_array_equal(log.actions, (ratings >= 4) + 2 * np.isin(ratings, (1, 5)))


ACTION_FILES = {
    "no header": lambda: csv(LOG, header=False),
    "a label is no feature": lambda: csv(LOG.assign(click=LOG.rating % 2)),
    "empty at first": lambda: csv(LOG.assign(rating=LOG.rating.where(LOG.index > 300))),
    "unreadable": lambda: csv(LOG) + b"u,1,good,1700000000\n",
    "a piece without events": lambda: csv(LOG) + b",,3,\n" * 200,
}


@pytest.mark.parametrize("name", ACTION_FILES)
def test_actions_are_read_as_in_memory(name, tmp_path, small):
    small()
    (path := tmp_path / "data").write_bytes(ACTION_FILES[name]())
    summary = both(path, tmp_path / "out", skip_bad=True, settings={"data.actions": ACTIONS})
    assert summary["columns"]["actions"] == list(ACTIONS)


def test_events_of_one_second_keep_their_order_with_any_workers_and_pieces(tmp_path, small):
    (path := tmp_path / "log.csv").write_bytes(csv(LOG.assign(time=LOG.time // 200_000 * 200_000)))
    wanted = pd.read_csv(path).sort_values("time", kind="stable").groupby("user").item.agg(list)
    for workers, piece in [(1, 1 << 20), (8, 64), (3, 999)]:
        small(piece=piece, part=piece // 3)
        recpod.prepare(path, out := tmp_path / str(workers), workers=workers, memory="4GB")
        log = load_dataset(out, DataConfig()).content
        histories = np.split(log.item_ids.take(log.items).cast(pa.int64()), log.starts[1:-1])
        assert dict(zip(log.user_ids.to_pylist(), map(list, histories), strict=True)) == dict(
            wanted
        )


def test_a_user_across_three_files_that_drift_has_one_history(tmp_path):
    (folder := tmp_path / "log").mkdir()
    rows = [
        {"user": [7, 7], "item": ["c", "x"], "rating": [5, 1], "time": [30, 31]},
        {"Time": [10], "Rating": [4], "Item": ["a"], "User": ["7"], "extra": [1]},
        {"user": [7.0], "item": ["b"], "rating": [5], "time": [20]},
    ]
    for index, columns in enumerate(rows):
        pd.DataFrame(columns).to_parquet(folder / f"{index}.parquet")
    assert both(folder, folder / "out", where=["rating>1"])["users"] == 1
    log = load_dataset(folder / "out", DataConfig()).content
    assert log.item_ids.take(log.items).to_pylist() == ["a", "b", "c"]


def test_unreadable_rows_are_named_or_listed_alike(tmp_path, small):
    small()
    lines = csv(NOTED).split(b"\n")
    lines[300:300] = [b"1,2,3,never,"] * 40 + [b"short"]
    (path := tmp_path / "log.csv").write_bytes(b"\n".join(lines))
    with pytest.raises(RecpodError, match=r"line 301, column 'time': 'never'"):
        recpod.prepare(path, tmp_path / "out")
    assert both(path, tmp_path / "out", skip_bad=True)["dropped"] == {"unreadable": 41}
    listed = [
        sorted(load_dataset(data, DataConfig(skip_bad=True)).rejects)
        for data in (path, tmp_path / "out")
    ]
    assert listed[0] == listed[1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LOG.assign(time=DATES[:288].strftime("%d/%m/%Y")[LOG.item * 4]), "data.date_order"),
        (LOG.assign(time=["13/01/2024"] * 300 + ["01/13/2024"] * 100), "line 302.* not a time"),
        (LOG.assign(time=LOG.time * np.repeat([1, 1000], 200)), "line 202.* another unit"),
        (pd.DataFrame({"label": [1, 0] * 150 + [1] * 99 + [-1], "x": 1}), "line 401.* third label"),
        (pd.DataFrame({"label": 1, "x": ["1.500"] * 300 + ["2"] * 99 + ["1,5"]}), "data.decimal"),
        (LOG.assign(time="never"), "is not a time"),
    ],
)
def test_pieces_that_disagree_are_refused(table, message, tmp_path, small):
    small()
    (path := tmp_path / "data.csv").write_bytes(csv(table))
    with pytest.raises(RecpodError, match=message):
        recpod.prepare(path, tmp_path / "out")


@pytest.mark.parametrize("label", [{}, {"label": 1}])
def test_two_ids_of_one_key_are_refused_however_far_apart(label, tmp_path, small):
    small()
    table = LOG.assign(item=["pear", *["plum"] * 398, str(key_of("pear"))], **label)
    with pytest.raises(RecpodError, match=r"'pear'.* share the key"):
        recpod.prepare(table, tmp_path / "out")


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.text('aé, "\r\n', max_size=4)] * 2), max_size=12),
    st.integers(1, 40),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_text_is_cut_only_between_records(rows, size, encoding):
    table = pd.DataFrame([("u", "i")] * 130 + rows, columns=["user", "item"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        path.write_bytes(csv(table, lineterminator="\r\n").decode().encode(encoding))
        readings = []
        for piece_size in (None, size):
            frames = [piece.read() for piece in sources.pieces(path, DataConfig(), piece_size)]
            readings.append(
                [
                    (frame.locate(index), [cell.strip() for cell in row.values()])
                    for frame in frames
                    for index, row in enumerate(frame.table.to_pylist())
                ]
            )
    assert readings[0] == readings[1]


@given(st.lists(st.lists(st.text("01-a", min_size=1, max_size=21) | st.text(min_size=1))))
def test_ids_are_numbered_as_a_dict_would(batches):
    numbering, plain = Numbering(), {}
    for ids in batches:
        hashed = Hashed.of(pa.array(["", *ids], pa.large_string())[1:])
        assert hashed.keys.tolist() == list(map(key_of, ids))
        wanted = [plain.setdefault(id_, len(plain)) for id_ in ids]
        assert numbering.number(hashed)[0].tolist() == wanted


def test_a_long_shuffle_is_a_permutation_without_a_pattern():
    places = np.arange(count := _LISTED + 12_345)
    order, other = (shuffle(count, [0, epoch])(places) for epoch in (0, 1))
    assert (np.bincount(order, minlength=count) == 1).all()
    for beside in (places, np.roll(order, 1), other):
        cells = np.bincount(order * 32 // count * 32 + beside * 32 // count)
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 1200  # chi-squared, mean 961


def test_vocabularies_that_are_counted_in_partitions_are_the_same(tmp_path, monkeypatch):
    recpod.prepare(shop_rows(), tmp_path / "rows")
    whole = make_job(shop_rows(), None, gather(None, {})).plan
    monkeypatch.setattr(vocabularies, "_CELLS_AT_ONCE", 3000)
    monkeypatch.setattr(spool, "PART", 12)
    in_parts = make_job(tmp_path / "rows", None, gather(None, {})).plan
    np.testing.assert_equal(in_parts.keys, whole.keys)
    np.testing.assert_equal(in_parts.objective.batches.batch(3), whole.objective.batches.batch(3))
    assert any(map(is_mapped, in_parts.keys.values()))
