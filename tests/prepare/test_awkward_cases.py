"""Small inputs that are easy to misread, each read whole and prepared."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig


@pytest.fixture(params=["whole", "prepared"])
def read(request, tmp_path):
    def read(*contents, **settings):
        data = [saved(tmp_path / str(index), content) for index, content in enumerate(contents)]
        if request.param == "whole":
            return load_dataset(data, DataConfig(**settings))
        recpod.prepare(data, tmp_path / "out", settings={"data": settings})
        return load_dataset(tmp_path / "out", DataConfig())

    return read


def saved(path, content):
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, dict):
        pyarrow.parquet.write_table(pa.table(content), path)
    return path if path.exists() else content


def timed(*times):
    return "user,item,time\n" + "".join(f"u,i,{time}\n" for time in times)


def numbers_of(dataset):
    return dataset.content.features.take(np.arange(dataset.summary["rows"])).numbers[:, 0]


@pytest.mark.parametrize(
    ("times", "settings", "last"),
    [
        (["202311141230", "202312011205"], {}, "2023-12-01T12:05"),
        (["20231114", "20240101", "0"], {"skip_bad": True}, "2024-01-01T00:00"),
        (["01.03.2024", "02.01.2024"], {"date_order": "mdy"}, "2024-02-01T00:00"),
        (["14/11/23", "30/11/23", "01/12/23"], {}, "2023-12-01T00:00"),
    ],
)
def test_dates(read, times, settings, last):
    assert read(timed(*times), **settings).summary["last_time"] == f"{last}:00Z"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([timed("23/11/14", "23/11/30", "23/12/01")], "one of dmy, mdy, ymd"),
        (['[{"user": 1, "item": 2}, {"user": 1, "item": "1" a"}, {"user": 3}]'], "in an array"),
    ],
)
def test_what_skipping_cannot_settle(read, contents, message):
    with pytest.raises(RecpodError, match=message):
        read(*contents, skip_bad=True)


def test_a_stray_date_does_not_set_the_order_of_later_files(tmp_path):
    days = timed("01/02/2024", "13/01/2024"), timed("01/03/2024", "01/04/2024", "01/14/2024")
    data = [saved(tmp_path / str(index), day) for index, day in enumerate(days)]
    with pytest.raises(RecpodError, match="data.date_order"):
        recpod.prepare(data, tmp_path / "out", skip_bad=True)


def test_filtered_rows_decide_no_spelling(read):
    text = "label;kind;x\n1;us;1.25\n0;us;2.500\n" + "1;de;3,5\n" * 3
    assert numbers_of(read(text, where=("kind=us",))).tolist() == [1.25, 2.5]


def test_filtered_rows_count_as_readable(read):
    text = "user,item,type\nu,i,buy\n" + "u,i,view\n" * 200 + "u,i\n" * 3
    dropped = read(text, where=("type=buy",), skip_bad=True).summary["dropped"]
    assert dropped == {"unreadable": 3, "not type=buy": 200}


def test_typed_floats_beside_other_types_keep_their_values(read):
    mixed = read({"label": [1], "x": [2.125]}, "label;x\n1;3,5\n0;4,5\n")
    assert numbers_of(mixed).tolist() == [2.125, 3.5, 4.5]


def test_rounded_ids_are_refused_beside_exact_ones(read):
    with pytest.raises(RecpodError, match="too large to be an exact id"):
        read({"user": [2**60 + 1], "item": [1]}, {"user": [2.0**60], "item": [1]})


def test_tables_in_memory_may_drift(read):
    tables = pa.table({"user_id": [1], "item_id": [3]}), pa.table({"userId": [5], "itemId": [7]})
    assert read(*tables).summary["users"] == 2


def test_one_object_with_many_keys_changes_no_column(read, small):
    small(piece=1000)
    rows = [{"user": {"id": n % 5}, "item": n} for n in range(60)]
    rows[40]["user"] |= {f"k{n}": 1 for n in range(40)}
    summary = read("".join(json.dumps(row) + "\n" for row in rows)).summary
    assert (summary["rows"], summary["users"], summary["columns"]["user"]) == (60, 5, "user.id")


def test_an_inch_mark_does_not_make_a_file_quoted(read, small):
    small()
    text = 'user\titem\nu\t12" pizza\n' + "u\ti\n" * 200 + 'u\t"Heroes" album\n'
    assert read(text).content.item_ids.to_pylist() == ['12" pizza', "i", '"Heroes" album']


def test_a_time_column_that_comes_late_is_named(tmp_path, small, capsys):
    small(head=10)
    data = [saved(tmp_path / "a", "user,item\nu,i\nv,i\n"), saved(tmp_path / "b", timed(10**9))]
    recpod.prepare(data, tmp_path / "out")
    assert "Column 'time' has no value in the first rows" in capsys.readouterr().err


def test_an_id_with_and_without_a_point_is_named(tmp_path, capsys):
    data = saved(tmp_path / "log", "user,item\n7,1.0\n8.0,2.0\n7.0,1.0\n")
    for read in (recpod.inspect, lambda path: recpod.prepare(path, tmp_path / "out")):
        assert read(data)["users"] == 3
        said = capsys.readouterr().err
        assert "'user' has both '7' and '7.0'" in said and "'item'" not in said
