"""Which files are read, which of them join, and rows that hold several events."""

import json
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.fs.objects import Url
from recpod.io import sources
from recpod.io.readers.joining import match_names
from recpod.io.settings import DataConfig

MARKERS = [
    *("_SUCCESS", "_metadata", "_common_metadata", "_committed_1", "_started_1", ".hidden.csv"),
    *("_temporary/0/part.csv", "__MACOSX/day1.csv", "README.txt", "LICENSE"),
]
SESSIONS = [
    {"session": "a", "events": [{"aid": "5", "ts": "10"}, {"aid": "6", "ts": "11"}]},
    {"session": "b", "events": []},
    {"session": "c", "events": [{"aid": "5", "ts": "12"}]},
]


def read(data, part="log", **settings):
    return sources.read(data, DataConfig(**settings), part=part)


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def zip_of(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def as_objects(monkeypatch, files):
    monkeypatch.setattr(Url, "is_file", lambda self: False)
    monkeypatch.setattr(Url, "files", lambda self: list(files))
    return "gs://bucket/log"


def test_only_true_markers_are_passed_over(tmp_path, monkeypatch):
    files = dict.fromkeys(MARKERS, "user,item\n9,9\n") | {"_day2.csv": "user,item\n1,2\n"}
    folder = folder_of(tmp_path / "log", files)
    for data in (folder, folder / "*", folder / "**/*.csv", zip_of(tmp_path / "log.zip", files)):
        assert read(data).table.to_pylist() == [{"user": "1", "item": "2"}]
    assert [*map(str, sources.listed(as_objects(monkeypatch, files)))] == [
        "gs://bucket/log/_day2.csv"
    ]


def test_a_delta_table_is_not_read_whole(tmp_path, monkeypatch):
    files = {"_delta_log/0.json": "{}", "day=1/old.csv": "user,item\n1,2\n"}
    folder = folder_of(tmp_path / "log", files)
    names = [folder, tmp_path, folder / "day=1", folder / "*/*.csv"]
    for data in [*names, zip_of(tmp_path / "log.zip", files), as_objects(monkeypatch, files)]:
        with pytest.raises(RecpodError, match="holds a Delta table.*Export the table"):
            read(data)
    assert len(read(folder / "day=1/old.csv").table) == 1


def test_a_folder_with_more_than_movielens_loses_no_file(tmp_path):
    files = {"ratings.csv": "user,item\n1,2\n", "may.csv": "user,item\n3,4\n"}
    folder_of(tmp_path, files | {"movies.csv": "id,title\n2,Up\n"})
    with pytest.raises(RecpodError, match="Name only files of one log"):
        read(tmp_path)
    assert len(read([tmp_path / name for name in files]).table) == 2
    assert read(tmp_path, "items").names == ["id", "title"]


def days(folder, *headers):
    return folder_of(folder, {f"{n}.csv": f"{h}\n{n},7\n" for n, h in enumerate(headers)})


@pytest.mark.parametrize(
    "headers",
    [
        ("user,track_id", "user,movie_id"),
        ("user,item", "user,track_id", "user,movie_id"),
        ("customer,item", "household,item"),
    ],
)
def test_ids_of_different_things_do_not_join(tmp_path, headers):
    for command in (read, lambda data: recpod.prepare(data, tmp_path / "out")):
        with pytest.raises(RecpodError, match="different things.*one name in both"):
            command(days(tmp_path / "log", *headers))
    assert len(read(days(tmp_path / "log", *headers[-1:] * len(headers))).table) == len(headers)


def test_files_matched_one_by_one_are_checked_against_each_other(tmp_path):
    folder = days(tmp_path, "user,item", "user,track_id", "user,movie_id")
    first, tracks, films = (read(folder / f"{day}.csv") for day in range(3))
    assert match_names(tracks, first.names, first) == ["user", "item"]
    with pytest.raises(RecpodError, match="2.csv has 'movie_id' where .*1.csv has 'track_id'"):
        match_names(films, first.names, first)


def test_other_names_for_the_same_thing_join(tmp_path):
    frame = read(days(tmp_path, "user_id,track_id", "customer,Track", "CustomerID,item"))
    assert frame.table.to_pydict() == {"user_id": ["0", "1", "2"], "track_id": ["7"] * 3}


def test_semicolons_in_any_file_are_remembered(tmp_path):
    assert (
        read(folder_of(tmp_path, {"1": "user,item\n1,2", "2": "user;item\n1;2"})).separator == ";"
    )


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_list_of_objects_gives_an_event_for_each(tmp_path):
    (tmp_path / "array").write_text(json.dumps(SESSIONS))
    pyarrow.parquet.write_table(table := pa.Table.from_pylist(SESSIONS), tmp_path / "parquet")
    lines = jsonl(tmp_path / "lines", SESSIONS)
    for data in (lines, tmp_path / "array", tmp_path / "parquet", table, pd.DataFrame(SESSIONS)):
        assert read(data).table.to_pydict() == {
            "session": ["a", "a", "b", "c"],
            "aid": ["5", "6", None, "5"],
            "ts": ["10", "11", None, "12"],
        }
    assert read(lines).locate(3).endswith("line 3") and read(table).locate(3).endswith("row 3")


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"user": 1, "images": [{"url": "a"}, {"url": "b"}]}, {}),
        ({"user": 1, "asin": "x", "also": [{"asin": "y"}, {"asin": "z"}]}, {}),
        ({"user": 1, "ad": "x", "also": [{"sku": "y"}, {"sku": "z"}]}, {"item_col": "ad"}),
        ({"label": 1, "history": [{"sku": "y"}, {"sku": "z"}]}, {}),
        ({"id": 1, "variants": [{"sku": "y"}, {"sku": "z"}]}, {"part": "items"}),
    ],
)
def test_other_lists_of_objects_multiply_no_rows(tmp_path, row, settings):
    for data in (jsonl(tmp_path / "log", [row] * 2), pa.Table.from_pylist([row] * 2)):
        assert len(read(data, **settings).table) == 2


def test_of_two_lists_of_items_one_is_chosen(tmp_path):
    row = {"user": 1, "ts": 1, "seen": [{"sku": 1}], "bought": [{"sku": 2, "ts": 5}]}
    path = jsonl(tmp_path / "log", [row])
    with pytest.raises(RecpodError, match="under seen and bought.*--ignore-col"):
        read(path)
    [event] = read(path, ignore_cols=("seen",)).table.to_pylist()
    assert (event["sku"], event["ts"], event["row.ts"]) == ("2", "5", "1")


@given(
    st.lists(st.none() | st.lists(st.integers(0, 9), max_size=3), min_size=1), st.integers(1, 99)
)
def test_objects_become_rows_as_a_loop_would_make_them(baskets, size):
    events = [basket and [{"item": item} for item in basket] for basket in baskets]
    kind = pa.list_(pa.struct({"item": pa.int64()}))
    [frame] = sources.listed(pa.table({"user": range(len(events)), "of": pa.array(events, kind)}))
    tables = [piece.read().table for piece in sources.pieces(frame, DataConfig(), size)]
    assert pa.concat_tables(tables).to_pylist() == [
        {"user": user, "item": item}
        for user, basket in enumerate(baskets)
        for item in basket or [None]
    ]
