"""Encodings, quotes, headers and lines of delimited text."""

import csv
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recpod import RecpodError
from recpod.io import sources
from recpod.io.readers.delimited.parsing import read_records
from recpod.io.settings import DataConfig


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delimited")

    def read(content, name="log", size=None, part="log", **settings):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        pieces = sources.pieces(folder / name, DataConfig(**settings), size, part=part)
        return sources.joined([piece.read() for piece in pieces])

    return read


def rows(frame):
    return [list(row.values()) for row in frame.table.to_pylist()]


def lines(frame):
    return [int(frame.locate(row).split()[-1]) for row in range(len(frame.table))]


@pytest.mark.parametrize(
    ("encoding", "item", "line"),
    [("cp1251", "молоко", 3), ("cp1252", "café", 3), ("utf-16-le", "a", 1), ("utf-16-be", "a", 1)],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_undeclared_encoding_stops_until_it_is_named(read, encoding, item, line, ending):
    content = f"user,item\n1,x\n2,{item}\n".replace("\n", ending).encode(encoding)
    with pytest.raises(RecpodError, match=f"log, line {line} is not utf-8 text.*data.encoding"):
        read(content)
    assert rows(read(content, encoding=encoding)) == [["1", "x"], ["2", item]]


def test_a_bad_byte_far_into_a_file_is_named_with_its_line(read, monkeypatch):
    monkeypatch.setattr(sources, "_TEXT_BYTES", 1 << 16)
    with pytest.raises(RecpodError, match="line 50002 is not utf-8"):
        read(b"user,item\n" + (b"1," + b"2" * 100 + b"\n") * 50_000 + b"3,\xff\n")


def test_a_mark_comes_before_the_setting(read):
    assert rows(read("user,item\n1,é\n".encode("utf-8-sig"), encoding="cp1252")) == [["1", "é"]]
    with pytest.raises(RecpodError, match="'klingon' is no known encoding"):
        read("user,item\n", encoding="klingon")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8"])
@pytest.mark.parametrize(
    ("name", "log", "mark"), [("movies.dat", "ratings.dat", "::"), ("u.item", "u.data", "|")]
)
def test_movielens_titles_need_no_setting(read, encoding, name, log, mark):
    films = [["1", "Été (1995)", "Drama"], ["2", "Cité, La (1990)", "War"]]
    content = "".join(mark.join(film) + "\n" for film in films).encode(encoding)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(f"ml/{name}", content)
        archive.writestr(f"ml/{log}", "")
    assert rows(read(content, name)) == rows(read(packed.getvalue(), part="items")) == films


def test_other_files_of_films_are_not_taken_for_latin_1(read):
    for content in ("0000008::Été::Drama\n".encode("latin-1"), "1::Зеркало::x\n".encode("cp1251")):
        with pytest.raises(RecpodError, match="data.encoding"):
            read(content, "movies.dat")


def test_book_crossing_needs_no_setting(read):
    text = '"User-ID";"ISBN";"Book-Rating"\n"1";"º34\\"";"0"\n"2";"\\"05";"8"\n'
    frame = read(text.encode("latin-1"))
    assert (rows(frame), frame.separator) == ([["1", 'º34"', "0"], ["2", '"05', "8"]], ";")


def test_backslashes_escape_quotes_and_nothing_else(read):
    cells = {
        r'"say \"hi\", twice"': 'say "hi", twice',
        r"\N": r"\N",
        r'"C:\new\table"': r"C:\new\table",
        '"C:\\new\\"': "C:\\new\\",
        r'"a ""b"""': 'a "b"',
    }
    text = "user,item\n" + "".join(f"1,{cell}\n" for cell in cells)
    assert [item for _, item in rows(read(text))] == list(cells.values())


@pytest.mark.parametrize("between", ["", "1,b\n", "1,b\n\n" * 50])
def test_two_stray_quotes_swallow_no_row(read, between):
    text = f'user,item\n1,a\n1,"Weird Al\n{between}2,Single 12"\n2,z\n'
    with pytest.raises(RecpodError, match="line 3: a quote is closed only on a later line"):
        read(text, skip_bad=True)
    assert len(rows(read(text, quoted=False))) == 4 + between.count("b")
    assert len(rows(read(text, quoted=True))) == 3


@pytest.mark.parametrize("size", [None, 7, 1000])
@pytest.mark.parametrize("after", ["", "2,b\n" * 50_000, "x\n" * 70_000 + '"\n'], ids=len)
def test_an_unclosed_quote_is_named(read, size, after):
    with pytest.raises(RecpodError, match="line 603: a quote is not closed"):
        read("user,item\n" + "1,a\n" * 601 + '1,"b\n' + after, size=size, skip_bad=True)


def test_a_tsv_that_quotes_its_values_does_not_keep_them_for_one_stray(read):
    with pytest.raises(RecpodError, match="line 4: a quote is not closed"):
        read('user\titem\n"1"\t"a"\n"2"\t"b"\n"3"\t"c\n')


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_a_title_as_wide_as_a_table_of_two_columns(read, separator):
    text = "Orders, November\nuser,item\nann,pear\nbob,plum\n".replace(",", separator)
    assert rows(read(text)) == [["ann", "pear"], ["bob", "plum"]]
    text = "Orders, November\nwho,what\n1,2\n3,4\n5,6\n".replace(",", separator)
    with pytest.raises(RecpodError, match="line 1: cannot tell.*delete the lines above"):
        read(text)
    assert read(text, user_col="who").names == read(text.partition("\n")[2]).names


def test_a_title_above_lists_is_no_user(read):
    assert rows(read("Orders in November\n1 5 6\n2 7\n")) == [["1", "5"], ["1", "6"], ["2", "7"]]
    assert lines(read("Orders in November\n1 5 6\n2 7 8\n")) == [2, 3]


def test_a_last_row_that_may_be_totals_stops(read):
    text = "user,item\nann,1\nbob,2\ntotal,3\n"
    with pytest.raises(RecpodError, match="line 4: 'total,3' may be totals or a footer"):
        read(text)
    assert lines(read(text, skip_bad=True)) == [2, 3]
    assert lines(read("user,item\nann,1\ntotal,3\nbob,2\n")) == [2, 3, 4]


def test_a_footer_as_wide_as_the_table_stops(read):
    text = "user,item\n" + "u1,7\n" * 40 + "Exported by Ann, page 1\n"
    with pytest.raises(RecpodError, match="line 42: .* may be totals or a footer"):
        read(text)
    assert rows(read(text, skip_bad=True)) == [["u1", "7"]] * 40
    assert len(rows(read(text.replace("u1", "Ann Lee")))) == 41


@pytest.mark.parametrize("separator", ["\t", " "])
def test_recbole_headers_name_the_separator(read, separator):
    names, cells = ["item_id:token", "tags:token_seq", "v:float_seq"], ["0", "a,b|c", "1,2,3"]
    frame = read("".join(separator.join(row) + "\n" for row in [names, *[cells] * 9]))
    assert (frame.names, rows(frame)) == (names, [cells] * 9)


def test_a_table_of_one_column_keeps_its_empty_cells(read):
    for text in ("price\n10\n\n30\n\n", 'price\n10\n""\n30\n'):
        assert rows(read(text)) == [["10"], [""], ["30"]]


def test_skipped_lines_and_those_that_stay_know_their_places(read):
    frame = read('Sales\nuser,item\n1,"a\n\nb"\n\n2\n3,c,,\n4,d,e\n \n5,f\n', skip_bad=True)
    assert (rows(frame), lines(frame)) == ([["1", "a\n\nb"], ["3", "c"], ["5", "f"]], [3, 8, 11])
    assert [(r.place.split()[-1], r.row) for r in frame.rejects] == [("7", "2"), ("9", "4,d,e")]


cells = st.text('ab1 ,;¦"\\\t\né\x1f', max_size=5)


@given(
    st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=6),
    st.sampled_from(",;\t¦"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_reads_back(read, table, separator, quoting):
    writer = csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting)
    starts = []
    for row in [("user", "item", "note"), *table]:
        starts.append(out.getvalue().count("\n") + 1)
        writer.writerow(row)
    frame = read(out.getvalue(), separator=separator, quoted=True)
    assert (rows(frame), lines(frame)) == (list(map(list, table)), starts[1:])


values = st.text('a1 ,"\n', max_size=5).filter(lambda v: '"\n' not in f'"{v}')
"""A line that ends in `\\"` is taken to end in a folder's path."""


@given(st.lists(st.tuples(values, values), min_size=1, max_size=6))
def test_quotes_that_a_backslash_escapes_read_back(read, table):
    escaped = [[cell.replace('"', '\\"') for cell in row] for row in table]
    text = "user;item\n" + "".join(f'"{user}";"{item}"\n' for user, item in escaped)
    assert rows(read(text, separator=";")) == list(map(list, table))


@given(st.lists(st.text('aé :,"\x1f', max_size=8), max_size=8), st.sampled_from([",", "::"]))
def test_unquoted_text_is_split_as_python_splits_it(texts, separator):
    records = read_records("".join(f"{text}\n" for text in texts).encode(), separator, False)
    assert records.cells.to_pylist() == [text.split(separator) for text in texts]
    assert records.lines.tolist() == list(range(len(texts)))
