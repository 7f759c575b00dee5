"""JSON, workbooks, archives, drifting files, published sets and limits."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from datetime import UTC, datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.io import sources
from recpod.io.output import RECOMMENDATIONS, check_target, write_rows
from recpod.io.settings import DataConfig

USERS, ITEMS = ["9007199254740993", "u é", "u é"], ["007", "7", 'a,"b']
TIMES = [1_700_000_000, 1_700_000_060, 1_700_100_000]
LOG = {"user_id": USERS, "item_id": ITEMS, "timestamp": TIMES}
ROWS = [dict(zip(LOG, row, strict=True)) for row in zip(*LOG.values(), strict=True)]


def fingerprint(data, **settings):
    return recpod.inspect(data, settings={"data": settings})["fingerprint"]


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        lines(ROWS),
        lines(ROWS).replace('"9007199254740993"', "9007199254740993").replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
        gzip.compress(json.dumps(ROWS).encode()),
        lines([ROWS[0] | {"tags": [["a"], {"b": 1}]}, dict(reversed(ROWS[1].items())), ROWS[2]]),
        lines({"user": {"id": row["user_id"]}, **dict(list(row.items())[1:])} for row in ROWS),
        "".join(f"{row!r}\n" for row in ROWS),
    ],
)
def test_json_reads_as_the_table(tmp_path, content):
    assert fingerprint(saved(tmp_path / "log", content)) == fingerprint(LOG)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('// exported\n[{"user": 1, "item": 2}]', "no comments"),
        ('/* two\nlines */\n# more\n{"user": 1, "item": 2}', "no comments"),
        *[
            (pd.DataFrame({"user": [1], "item": [2]}).to_json(orient=orient), "orient='records'")
            for orient in ("columns", "split", "values")
        ],
    ],
)
def test_json_of_another_shape_is_named_as_such(tmp_path, text, cause):
    (path := tmp_path / "log.json").write_text(text)
    with pytest.raises(RecpodError, match=cause):
        recpod.inspect(path)


def test_one_row_without_an_inner_object_changes_no_other(tmp_path):
    rows = [{"user": 1, "item": {"id": 7, "price": n}} for n in range(3)] + [
        {"user": 1, "item": ""}
    ]
    summary = recpod.inspect(saved(tmp_path / "log", lines(rows)))
    assert (summary["items"], summary["dropped"]) == (1, {"no item": 1})


def test_two_kinds_of_label_are_not_joined():
    files = [{label: [0, 1], "a": [1, 2], "b": [1, 2]} for label in ("click", "conversion")]
    with pytest.raises(RecpodError, match="lacks the column 'click'"):
        recpod.inspect(files, label_col="click")


def test_a_workbook_reads_as_the_table_wherever_it_stands_on_its_sheet(tmp_path):
    moments = [datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None) for seconds in TIMES]
    rows = [
        [None, *row] for row in [list(LOG), *zip(USERS, [7, 7, ITEMS[2]], moments, strict=True)]
    ]
    path = workbook(tmp_path / "log.xlsx", Data=[[None, "Sales, November"], [], *rows])
    book = openpyxl.load_workbook(path)
    book["Data"]["C4"].number_format = "000"
    book.save(path)
    assert fingerprint(path) == fingerprint(LOG)

    workbook(path, Notes=[["made by hand"]], Data=[list(LOG), *zip(*LOG.values(), strict=True)])
    with pytest.raises(RecpodError, match="has the sheets Notes, Data. Name one with .*data.s"):
        fingerprint(path)
    assert fingerprint(path, sheet="Data") == fingerprint(LOG)

    workbook(path, Data=[["user", "item"], [1, 2], [9007199254740993, 3]])
    with pytest.raises(RecpodError, match="line 3, cell A3: .* more digits than a spreadsheet"):
        fingerprint(path)


def test_columns_may_drift_between_files(tmp_path, capsys):
    saved(tmp_path / "1.csv", f"user_id,item_id,timestamp\n{USERS[0]},007,{TIMES[0]}\n")
    drifted = {"TS": TIMES[1], "Item ID": 7, "customer": USERS[1], "shop": "x"}
    saved(tmp_path / "2.jsonl", lines([drifted]))
    saved(tmp_path / "3.csv", f'{USERS[2]},"a,""b",{TIMES[2]}\n')
    assert fingerprint(tmp_path) == fingerprint(LOG)
    assert "1.csv lacks the column 'shop'" in capsys.readouterr().err
    saved(tmp_path / "4.csv", "user_id,item_id\n1,2\n")
    with pytest.raises(RecpodError, match="4.csv lacks the column 'timestamp'"):
        fingerprint(tmp_path)


def test_one_user_in_three_files_with_a_row_filtered_out_is_one_history(tmp_path):
    for index, rating in enumerate([5, 1, 4]):
        table = pa.table({"user": ["u"], "item": [index], "rating": [rating]})
        pyarrow.parquet.write_table(table, tmp_path / f"{index}.parquet")
    assert fingerprint(tmp_path, where="rating>1") == fingerprint(
        {"user": ["u", "u"], "item": [0, 2]}
    )


@pytest.mark.parametrize(
    "files",
    [
        {
            "ratings.dat": "1::10::5::978300760\n1::20::3::978300761\n",
            "movies.dat": "",
            "users.dat": "",
        },
        {"u.data": "1\t10\t5\t978300760\n1\t20\t3\t978300761\n", "u.item": "", "u1.base": ""},
        {
            "ratings.csv": "userId,movieId,rating,timestamp\n1,10,5.0,978300760\n1,20,3,978300761",
            "tags.csv": "userId,movieId,tag,timestamp\n2,10,funny,978300762\n",
            "movies.csv": "",
        },
    ],
)
def test_movielens_is_read_from_its_zip_or_its_folder(tmp_path, files):
    with zipfile.ZipFile(tmp_path / "ml.zip", "w") as archive:
        for name, content in files.items():
            archive.write(saved(tmp_path / "ml" / name, content), f"ml/{name}")
    wanted = fingerprint({"user": [1], "item": [10], "time": [978300760]})
    for name in ("ml", "ml.zip"):
        assert fingerprint(tmp_path / name, where="rating>=4") == wanted


@pytest.mark.parametrize(
    "line",
    [
        "A2SUAM1J3GNN3B,B00004TMFE,5.0,1252800000",
        "B00004TMFE,A2SUAM1J3GNN3B,5.0,1252800000",
        '{"reviewerID": "A2SUAM1J3GNN3B", "asin": "B00004TMFE", "helpful": [2, 3], "overall": 5.0, '
        '"unixReviewTime": 1252800000, "reviewTime": "09 13, 2009"}',
        '{"rating": 5.0, "title": "Good", "images": [], "asin": "B000000001", "parent_asin": '
        '"B00004TMFE", "user_id": "A2SUAM1J3GNN3B", "timestamp": 1252800000000}',
    ],
)
def test_amazons_reviews_of_each_year(tmp_path, line):
    wanted = {"user": ["A2SUAM1J3GNN3B"] * 2, "item": ["B00004TMFE"] * 2, "time": [1252800000] * 2}
    assert fingerprint(saved(tmp_path / "reviews", f"{line}\n" * 2)) == fingerprint(wanted)


def test_criteos_archive_and_days(tmp_path):
    rows = [[n % 2, *[n] * 12, "", *[f"{n * 0x9E3779B1 % 2**32:08x}"] * 26] for n in range(1, 9)]
    text = ["\t".join(map(str, row)) + "\n" for row in rows]
    with tarfile.open(tmp_path / "dac.tar.gz", "w:gz") as archive:
        for name, content in {
            "readme.txt": "x",
            "test.txt": "1\t2",
            "train.txt": "".join(text),
        }.items():
            archive.add(saved(tmp_path / "dac" / name, content), name)
    for day, part in ((2, text[:3]), (10, text[3:])):
        saved(tmp_path / f"days/day_{day}.gz", gzip.compress("".join(part).encode()))
    first, *others = (recpod.inspect(tmp_path / name) for name in ("dac.tar.gz", "dac", "days"))
    assert others == [first, first] and first["rows"] == 8
    assert (len(first["columns"]["numeric"]), len(first["columns"]["categorical"])) == (12, 26)


def zipped(content, name="log.csv"):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return out.getvalue()


@pytest.mark.parametrize(
    "pack",
    [
        *(gzip.compress, bz2.compress, lzma.compress, zipped),
        lambda content: pa.compress(content, "zstd", asbytes=True),
        lambda content: zipped(content, "[Content_Types].xml"),
    ],
)
def test_a_file_that_expands_beyond_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("recpod.io.readers.unpacking._FREE_BYTES", 1000)
    path = saved(tmp_path / "log", pack(b"1,2\n" * 200_000))
    with pytest.raises(RecpodError, match="unpacks to over 500 times.*data.max_expansion"):
        fingerprint(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "user,item\n1," + "2" * 2**24, "line 2 has over 16,777,216 bytes"),
        (lambda: ("1," * 10_000 + "1\n") * 2, "has 10,001 columns, and a table may have 10,000"),
        (lambda: lines([dict.fromkeys(map(str, range(10_001)), 1)]), "has 10,001 columns"),
        (lambda: lines(ROWS) + '{"user_id": 1, "it', "line 4: .* is not a whole JSON object"),
        (lambda: lines(ROWS) + '{"a": ' + "[" * 100_000, "line 4: .* is not a whole JSON object"),
        (lambda: lines([*ROWS, ROWS[0] | {"timestamp": "soon"}]), "line 4, column 'timestamp'"),
        (lambda: json.dumps(ROWS)[:-1], "its JSON array is not closed"),
        (lambda: zipped("<x/>", "[Content_Types].xml"), "cannot be read as an xlsx workbook"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, make, message):
    with pytest.raises(RecpodError, match=message):
        fingerprint(saved(tmp_path / "log", make()))


@given(st.lists(st.text("'=+-@1a,\"＝", min_size=1, max_size=4), min_size=1, max_size=6))
def test_ids_in_a_csv_cannot_be_formulas_and_read_back_exactly(tmp_path_factory, ids):
    table = pa.table([ids, [1] * len(ids), ids, [-0.5] * len(ids)], RECOMMENDATIONS)
    path = write_rows(tmp_path_factory.getbasetemp() / "top.csv", [table])
    for cell in pd.read_csv(path, dtype=str)["item"]:
        assert cell[0] not in "=+-@＝" or (cell[0] == "-" and cell[1:].isdigit())
    assert sources.read(path, DataConfig(separator=",")).table["item"].to_pylist() == ids


def test_an_input_that_looks_like_earlier_output_is_not_replaced(tmp_path):
    (file := tmp_path / "scores.csv").write_text("probability\n0.5\n")
    (tmp_path / "link.csv").symlink_to(file)
    for data in (file, [str(tmp_path)], tmp_path / "s*.csv", tmp_path / "link.csv"):
        with pytest.raises(RecpodError, match="is part of the input"):
            check_target(file, ["probability"], data)
    assert check_target(file, ["probability"], ["synthetic:clicks", pa.table({"x": [1]})]) == file
