import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.cells.values import whole_numbers
from recpod.io.settings import DataConfig

CLEAN = """user,item,timestamp
u1,007,1700000000
u1,7,1700000060
u2,sku-é,1700000120
u2,nb,1700000180
u1,7,1700000240
"""
EXPECTED = {"u1": ["007", "7", "7"], "u2": ["sku-é", "nb"]}
BODY = CLEAN.partition("\n")[2]


def sequences(data, **settings):
    log = load_dataset(data, DataConfig(**settings)).content
    items = log.item_ids.take(log.items).to_pylist()
    spans = zip(log.user_ids.to_pylist(), log.starts, log.starts[1:], strict=False)
    return {user: items[start:end] for user, start, end in spans}


def write(folder, content, name="log"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


FORMS = {
    "clean": CLEAN,
    **{f"separator {s!r}": CLEAN.replace(",", s) for s in ("\t", "::", " ", ";", "|", ", ", "   ")},
    **{f"no header {s!r}": BODY.replace(",", s) for s in (",", "\t", "::", " ")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "quoted and padded": "".join(
        '"' + x.replace(",", '" , "') + '" \n' for x in CLEAN.splitlines()
    ),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows": "user,item,timestamp\n" + BODY.replace("\n", ",\n"),
    "title": "Orders in November\n\n" + CLEAN,
    "title with the separator": "Orders, November\n" + CLEAN,
    "title with commas above tabs": "Orders, November\n" + CLEAN.replace(",", "\t"),
    "titles as wide as the table": "Orders, November, 2023\nShop 1, by Ann, 3 Dec\n\n" + CLEAN,
    "title of known names": "Customer, Product, Report\n" + CLEAN,
    "title with a stray quote": '"Orders" of May\n"user","item","timestamp"\n' + BODY,
    "title with a date": "Exported,2023-11-14,\n" + CLEAN,
    "totals": CLEAN + "Total,5,\n",
    "totals in every column": CLEAN + "Grand total:,5,8500000600\n",
    "trailing separator on the header": "user,item,timestamp,\n" + BODY,
    "dos end": CLEAN + "\x1a",
    "padded title": "Orders,,\n,,\n" + CLEAN,
    "two header rows": "Who and what,,When\n" + CLEAN,
    "comment": "# exported by a tool\n" + BODY,
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "other names": CLEAN.replace("user,item,timestamp", "Customer ID,productId,Order Date"),
    "recbole": CLEAN.replace("user,item,timestamp", "user_id:token,item_id:token,timestamp:float"),
    "joined with cat": CLEAN.replace("u2,nb", "user,item,timestamp\nu2,nb"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped({"log.csv": CLEAN, "README.txt": "about"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_one(tmp_path, form):
    path = write(tmp_path, FORMS[form])
    assert sequences(path) == EXPECTED
    assert recpod.inspect(path)["last_time"] == "2023-11-14T22:17:20Z"


def test_the_benchmark_layouts_need_no_flag(tmp_path):
    expected = {"1": ["5", "3", "9"], "2": ["3"], "3": ["9", "5"]}
    assert sequences(write(tmp_path, "1 5\n1 3\n2 3\n1 9\n3 9\n3 5\n")) == expected
    assert sequences(write(tmp_path, "1 5 3 9\n2 3\n3 9 5\n")) == expected
    assert sequences(write(tmp_path, "1\t5 3 9\n2\t3\n3\t9 5\n")) == expected
    assert sequences(write(tmp_path, "1,5,3,9\n2,3,,\n3,9,5\n"), layout="lists") == expected


def test_stray_quotes_in_a_tsv_swallow_no_row(tmp_path):
    text = 'user\titem\n1\t"Weird Al\n1\tb\n2\tSingle 12"\n2\tz\n'
    assert sequences(write(tmp_path, text)) == {"1": ['"Weird Al', "b"], "2": ['Single 12"', "z"]}


def test_one_known_word_does_not_make_a_header(tmp_path):
    assert sequences(write(tmp_path, BODY.replace("007", "book")))["u1"] == ["book", "7", "7"]
    assert recpod.inspect(write(tmp_path, "label,0,1\n1,5,6\n0,7,8\n"))["rows"] == 2


def test_a_run_inside_the_data_folder_is_not_data(tmp_path):
    write(tmp_path, CLEAN)
    for _ in range(2):
        assert recpod.train(tmp_path, tmp_path / "run", model="popularity")["data"]["rows"] == 5


def test_a_folder_or_glob_is_one_log_in_natural_order(tmp_path):
    write(tmp_path, "user,item\na,1\n", "day_2.csv")
    write(tmp_path, "", "day_3.csv")
    pyarrow.parquet.write_table(
        pa.table({"item": [2**62 + 1], "user": ["a"]}), tmp_path / "day_10.pq"
    )
    write(tmp_path, "about", "README.md")
    write(tmp_path, "", "_SUCCESS")
    assert sequences(tmp_path) == sequences(f"{tmp_path}/*") == {"a": ["1", str(2**62 + 1)]}


def test_rows_without_a_user_or_an_item_are_counted(tmp_path):
    summary = recpod.inspect(write(tmp_path, CLEAN + ",7,1\n ,8,\nu3,,2\n"))
    assert (summary["rows"], summary["dropped"]) == (5, {"no user": 2, "no item": 1})


def test_ties_keep_file_order_unless_shuffled():
    log = {"user": [1] * 21, "item": list(range(21)), "time": [9] + [5] * 20}
    assert sequences(log)["1"] == [str(n) for n in [*range(1, 21), 0]]
    shuffled = sequences(log, ties="shuffle")["1"]
    assert shuffled == sequences(log, ties="shuffle")["1"] != sequences(log)["1"]
    assert shuffled[-1] == "0"
    grown = [{"user": [2], "item": [7], "time": [5]}, log]
    assert (
        sequences(grown, ties="shuffle")["1"]
        == shuffled
        != sequences(log, ties="shuffle", seed=1)["1"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("user,item\n", "is empty"),
        (CLEAN + "u3,8\n", "line 7: 'u3,8' has 2 fields where 3"),
        (CLEAN + "\n\nu3,8,1,extra\n", "line 9: .* has 4 fields"),
        (CLEAN + "\nu3,8,yesterday\n", "line 8, column 'timestamp': 'yesterday' is not a time"),
        (CLEAN + '"u\n3",8,1\nu3,9,\n', "line 9, column 'timestamp': an empty cell"),
        (CLEAN + 'u3,"8,1\nu3,9,2\n', "line 7: a quote is not closed"),
        ("who,what,n\n1,2,3\n", "which column .* is the user.*user_col"),
        ("user,product_id,sku\n1,2,3\n", "is the item \\(among product_id, sku\\)"),
        ("ann,pear\nbob,plum\n", "whether 'ann,pear' is a header"),
        ("".join(f"{n} {n} {n}\n" for n in range(40)), "what column 2 .* is"),
        ('{"user": 1, "item": 2\n', "line 1: .* is not a whole JSON object"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short or damaged"),
        (b"PAR1\0\0\0junk", "damaged Parquet"),
        (bytes(range(256)), "is not utf-8 text"),
        (CLEAN + "(5 rows)\n", "line 7: '.5 rows.' has 1 fields where 3"),
        (CLEAN + "item,user,timestamp\n9,u3,1\n", "line 7 is the header in another order"),
        (BODY + CLEAN, "line 1: cannot tell whether 'u1,007,1700000000' is a header"),
        (CLEAN.encode() + b"u3,\xff,1\n", "line 7 is not utf-8"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 2 data files"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(RecpodError, match=message) as error:
        recpod.inspect(write(tmp_path, content, "bad.csv"))
    assert "bad.csv" in str(error.value)


def test_what_cannot_be_found_is_named(tmp_path):
    for name, message in [
        ("x.csv", "does not exist"),
        ("*.csv", "No file matches"),
        ("", "no data"),
    ]:
        with pytest.raises(RecpodError, match=message):
            recpod.inspect(tmp_path / name)
    with pytest.raises(RecpodError, match="user_col.*no column 'usr'. Did you mean 'user'"):
        recpod.inspect(write(tmp_path, CLEAN), user_col="usr")
    with pytest.raises(RecpodError, match="other lacks the column 'timestamp'"):
        recpod.inspect([write(tmp_path, CLEAN), write(tmp_path, "user,item\n1,2\n", "other")])


@given(st.lists(st.text("0189-. ", max_size=3) | st.integers(2**62, 2**65).map(str), max_size=3))
def test_whole_numbers_are_read_as_python_reads_them_or_not_at_all(cells):
    numbers = whole_numbers(pa.array(["x", *cells], pa.large_string())[1:])
    if all(cell.isdigit() and int(cell) < 2**63 for cell in cells):
        assert numbers.tolist() == list(map(int, cells))
    else:
        assert numbers is None
