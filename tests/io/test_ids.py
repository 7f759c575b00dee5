"""One rule from an id to its key, guests, and lists of ids in text."""

import json
import urllib.request

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.data.dataset import load_dataset
from recpod.io.cells import ids
from recpod.io.cells.bags import BRACKETS, split_cell
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

RANDOM = np.random.default_rng(0)
LOG = pd.DataFrame({"user": RANDOM.integers(1, 40, 400), "item": RANDOM.integers(100, 120, 400)})


def items_of(*written, **settings):
    table = {"user": ["u"] * len(written), "item": written}
    return load_dataset(table, DataConfig(**settings)).content.item_ids.to_pylist()


@pytest.mark.parametrize("word", ["NA", "\\N", "NULL", "nan", "None", "(not set)", "-"])
def test_a_word_for_nothing_is_a_missing_id(word):
    assert items_of("a", word) == ["a"]
    assert items_of("a", word, real_ids=(word,)) == items_of("a", word, ids="exact") == ["a", word]


@given(st.lists(st.text("-.07 NAa", max_size=5) | st.sampled_from([*ids.NO_ID, "Guest", "?"])))
def test_the_quick_way_through_a_logs_ids_equals_the_plain_one(cells):
    column = Column("", pa.array(["sliced", *cells], pa.large_string())[1:], str)
    plain = ids.without(ids.respell(ids.to_ids(column), "id"), ["Guest", "?", "-"])
    assert ids.to_entities(column, "user", "whole", ()).equals(plain)


def test_a_point_is_part_of_an_id_only_among_other_text():
    assert items_of("7.0", "8.00", "7", "NA") == ["7", "8"]
    assert items_of("1.0", "1.1", "1.10") == ["1.0", "1.1", "1.10"]
    assert items_of("007", "7", "7.0") == ["007", "7", "7.0"]
    with pytest.raises(RecpodError, match="has both '7' and '7.0'.*data.ids=whole"):
        items_of("7", "7.0", "85123A")
    assert items_of("7", "7.0", "85123A", ids="whole") == ["7", "85123A"]
    assert items_of("7", "7.0", "85123A", ids="exact") == ["7", "7.0", "85123A"]


@pytest.mark.parametrize("rounded", ["9.78001E+12", "9,78001E+12", "1e+05"])
@pytest.mark.parametrize("label", [{}, {"label": [0, 1]}])
def test_ids_in_scientific_notation_are_refused(rounded, label):
    table = {"user": [1, 2], "item_id": ["5", rounded], **label}
    with pytest.raises(RecpodError, match="row 2, column 'item_id'.* scientific notation"):
        recpod.inspect(table, skip_bad=True)
    assert recpod.inspect(table, settings={"data.ids": "exact"})["rows"] == 2


@pytest.mark.parametrize(("role", "stand_in"), [("user", 0), ("user", -1), ("item", 99999)])
def test_a_stand_in_that_holds_much_of_the_log_is_questioned(role, stand_in):
    log = LOG.assign(**{role: LOG[role].where(LOG.index % 3 > 0, stand_in).astype(float)})
    with pytest.raises(RecpodError, match=f"has 34% of the events.*missing_{role}s.: .?{stand_in}"):
        recpod.inspect(log)
    missing = recpod.inspect(log, settings={f"data.missing_{role}s": stand_in})
    assert missing["dropped"] == {f"no {role}": 134}
    assert recpod.inspect(log, settings={"data.real_ids": stand_in})["rows"] == 400
    assert recpod.inspect(LOG.assign(user=LOG.user - 1))["rows"] == 400


@pytest.mark.parametrize(("role", "word"), [("user", "Guest User"), ("item", "#REF!")])
def test_a_word_that_holds_much_of_the_log_is_questioned(role, word):
    log = LOG.assign(**{role: LOG[role].astype(str).where(LOG.index % 3 > 0, word)})
    with pytest.raises(RecpodError, match=f"missing_{role}s.: '{word}'"):
        recpod.inspect(log)
    assert recpod.inspect(log, settings={f"data.missing_{role}s": word})["rows"] == 266
    assert recpod.inspect(log, settings={"data.real_ids": word})["rows"] == 400


def test_a_best_seller_among_words_is_not_questioned():
    items = ["milk" if n % 3 == 0 else chr(97 + n % 26) * 3 for n in LOG.index]
    assert recpod.inspect(LOG.assign(item=items))["rows"] == 400


def test_guests_keep_their_baskets_and_get_no_list(tmp_path):
    log = LOG.assign(InvoiceNo=LOG.index // 5, user=LOG.user.where(LOG.index >= 100))
    log.loc[:4, "InvoiceNo"] = None
    summary = recpod.train(log, tmp_path / "run", model="popularity")["data"]
    assert summary == recpod.prepare(log, tmp_path / "prepared")
    assert (summary["guests"], summary["guest_events"]) == (19, 95)
    assert (summary["users"], summary["dropped"]) == (log.user.nunique(), {"no user": 5})
    listed = recpod.recommend(tmp_path / "run", all_users=True, k=1)["user"].to_pylist()
    assert sorted(map(int, listed)) == sorted(log.user.dropna().unique())
    assert recpod.inspect(log, settings={"data.guests": False})["dropped"] == {"no user": 100}
    renamed = log.rename(columns={"InvoiceNo": "till"})
    assert recpod.inspect(renamed, session_col="till")["fingerprint"] == summary["fingerprint"]


def test_every_way_of_asking_reads_an_id_as_the_file_was_read(tmp_path):
    LOG.astype(float).to_csv(path := tmp_path / "log.csv", index=False)
    titles = {"item": ["100.0", "101"], "title": ["Tea", "Jam"]}
    recpod.train(path, run := tmp_path / "run", model="markov", items=titles, seen="allow")
    model = recpod.load(run)
    assert model.recommend(user=7) == model.recommend(user=7.0) == model.recommend(user="7.0")
    wanted = model.recommend([100, 101], allow=[102, 103], block=[102])
    assert [item["id"] for item in wanted["items"]] == ["103"]
    with recpod.serve(run, name="m", http_port=0) as server:
        for form in (float, "{}.0".format, str):
            lists = {"history": [100, 101], "allow": [102, 103], "block": [102]}
            lists = {name: list(map(form, listed)) for name, listed in lists.items()}
            result = model.recommend(**lists)
            assert (result["items"], result["history_titles"]) == (wanted["items"], ["Tea", "Jam"])
            url, body = f"{server.url}/v1/models/m/recommend", json.dumps(lists).encode()
            with urllib.request.urlopen(url, body) as reply:
                assert [item["id"] for item in json.load(reply)["items"]] == ["103"]


def test_a_word_for_nothing_in_a_feature_is_missing_unless_cells_are_empty_too():
    def countries(*cells):
        rows = recpod.inspect({"label": [1] * len(cells), "country": cells}, rows=3)["preview"]
        return [row["country"] for row in rows]

    assert countries("FR", "\\N") == ["FR", None]
    assert countries("FR", "NA", "") == ["FR", "NA", None]


GENRES = [[f"g {n}" for n in RANDOM.choice(12, RANDOM.integers(1, 4), False)] for _ in range(200)]
CODES = [(100 + RANDOM.choice(35, RANDOM.integers(1, 4), False)).tolist() for _ in range(200)]


@pytest.mark.parametrize("lists", [GENRES, CODES])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        json.dumps,
        lambda ids: str(np.array(ids)),
        lambda ids: "{" + ",".join(map(str, ids)) + "}",
        *(lambda ids, between=between: between.join(map(str, ids)) for between in (",", ", ", ";")),
    ],
)
def test_text_that_spells_lists_is_read_as_those(lists, spell):
    def fingerprint(cells):
        return recpod.inspect({"label": [0, 1] * 100, "tags": cells})["fingerprint"]

    assert fingerprint(list(map(spell, lists))) == fingerprint(lists)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"{n:,}" for n in RANDOM.integers(0, 10**7, 500)], "numeric"),
        ([f"{n / 100:g}".replace(".", ",") for n in RANDOM.integers(0, 10**4, 500)], "numeric"),
        (["Paris, France", "Lyon, France", "Bonn, Germany"], "categorical"),
        (["[10,100)", "(250,500]", "500+"], "categorical"),
    ],
)
def test_other_text_with_commas_is_no_list(cells, kind):
    assert recpod.inspect({"label": [1] * len(cells), "x": cells})["columns"][kind] == ["x"]


@given(st.lists(st.text("a'\",[] é\\", min_size=1)), st.sampled_from([str, json.dumps]))
def test_a_printed_list_reads_back(words, spell):
    assert split_cell(spell(words), BRACKETS) == words


@pytest.mark.parametrize("spell", [str, ",".join])
def test_a_served_model_takes_lists_as_they_were_spelt_or_as_lists(tmp_path, spell):
    rows = {"label": RANDOM.integers(0, 2, 200), "tags": list(map(spell, GENRES))}
    recpod.train(rows, tmp_path, epochs=1)
    wanted = recpod.predict(tmp_path, {"tags": GENRES[:9]})
    with recpod.serve(tmp_path, name="m", http_port=0) as server:
        for cells in (rows["tags"][:9], GENRES[:9]):
            body = json.dumps({"rows": [{"tags": cell} for cell in cells]}).encode()
            with urllib.request.urlopen(f"{server.url}/v1/models/m/rank", body) as reply:
                assert json.load(reply)["probabilities"] == pytest.approx(wanted, abs=1e-6)
