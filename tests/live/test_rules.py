"""Rules and similar items, against a plain walk down the whole ranking."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recpod
from recpod.data.id_lists import read_id_list
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.scoring.similar import Neighbours
from recpod.tasks.next_item.signals.items import ItemCounts
from samples import cli, trend_log

IDS = [f"i{n}" for n in range(73)]
FACTS = {
    id_: {
        "stock": None if n % 11 == 0 else n % 4,
        "category": None if n % 13 == 0 else f"c{n % 7 // 4}",
        "tags": [f"t{n % 3}", f"t{n % 5}"],
    }
    for n, id_ in enumerate(IDS)
}
TODAY = pa.Table.from_pylist([{"id": id_, **facts} for id_, facts in FACTS.items()])
CONDITIONS = {
    "stock>0": lambda item: (item["stock"] or 0) > 0,
    " Stock <= 2.0": lambda item: item["stock"] is not None and item["stock"] <= 2,
    "stock=1.0|3": lambda item: item["stock"] in (1, 3),
    "category!=C0": lambda item: item["category"] != "c0",
    "tags=t4|t2": lambda item: bool({"t4", "t2"} & set(item["tags"])),
}
some_ids = st.lists(st.sampled_from([*IDS, "unheard-of"]), max_size=40)
some_rules = st.fixed_dictionaries(
    {},
    optional={
        "allow": some_ids,
        "block": some_ids,
        "new_only": st.booleans(),
        "where": st.lists(st.sampled_from(list(CONDITIONS)), max_size=2),
        "cap": st.dictionaries(st.sampled_from(["category", "tags"]), st.integers(1, 3)),
    },
)


def walk(ranking, had, k, allow=IDS, block=(), new_only=False, where=(), cap=None):
    listed, counts = [], Counter()
    for id_ in ranking:
        facts = FACTS[id_]
        values = {(n, v) for n in cap or {} for v in np.ravel(facts[n]).tolist() if v is not None}
        is_out = id_ not in allow or id_ in block or (new_only and id_ in had)
        has_room = all(counts[name, value] < cap[name] for name, value in values)
        if not is_out and has_room and all(CONDITIONS[text](facts) for text in where):
            listed.append(id_)
            counts.update(values)
    return listed[:k]


def ids_of(result):
    return [item["id"] for item in result["items"]]


@pytest.fixture(scope="module")
def knn_run(shared_run):
    return shared_run("knn with items", trend_log(), model="itemknn", items=TODAY, seen="exclude")


@pytest.fixture(scope="module", params=["blended", "indexed", "fitted"])
def model(request, blended_run, knn_run, tmp_path_factory):
    if request.param == "fitted":
        return recpod.load(knn_run)
    path = blended_run
    if request.param == "indexed":
        pytest.importorskip("faiss")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("recpod.exports.version._FEWEST_INDEXED_ITEMS", 1)
            path = recpod.export(blended_run, tmp_path_factory.mktemp("models"), "m", index=True)
    loaded = recpod.load(path)
    loaded.update_items(TODAY)
    return loaded


@settings(max_examples=40)
@given(rules=some_rules, had=st.lists(st.sampled_from(IDS), max_size=4), k=st.integers(1, 8))
def test_a_list_takes_each_item_that_the_rules_leave_from_the_best_down(model, rules, had, k):
    for call in (model.recommend, model.similar):
        whole, listed = call(had, k=100)["items"], call(had, k=k, **rules)
        scores = {item["id"]: item["score"] for item in whole}
        expected = [scores[id_] for id_ in walk(scores, had, k, **rules)]
        assert [scores[id_] for id_ in ids_of(listed)] == pytest.approx(expected, abs=1e-5)
        assert walk(ids_of(listed), had, k, **rules) == ids_of(listed)
    assert not set(had) & set(scores)


def test_batch_and_server_give_the_lists_of_single_calls(shop, run):
    rules = {"where": ["stock>0"], "cap": {"category": 2}, "new_only": True, "block": ["i5"]}
    model = recpod.load(run)
    model.update_items(TODAY)
    shop.ask("items", {"items": TODAY.to_pylist()})
    by_user = recpod.recommend(run, all_users=True, items=TODAY, k=6, **rules).to_pylist()
    by_item = recpod.similar(run, all_items=True, items=TODAY, k=6, **rules).to_pylist()
    for user in ("3", "40", "119"):
        expected = ids_of(model.recommend(user=user, k=6, **rules))
        assert [row["item"] for row in by_user if row["user"] == user] == expected
        assert shop.ids(user=user, k=6, **rules) == expected != []
    for item in ("i3", "i21", "i72"):
        expected = ids_of(model.similar(item, k=6, **rules))
        assert [row["similar"] for row in by_item if row["item"] == item] == expected
        assert shop.ids("similar", items=[item], k=6, **rules) == expected != []


def test_the_mail_file_is_one_command_and_can_be_written_again(knn_run, tmp_path):
    (tmp_path / "today.csv").write_text("id;name;price\ni2;=Tea;1,50\ni3;Cup;12,00\ni4;Pot;3,5\n")
    (tmp_path / "block.txt").write_text("i4\n")
    out = tmp_path / "mail.csv"
    recpod.recommend(knn_run, all_users=True, out=out)
    flags = "--items", tmp_path / "today.csv", "--where", "price<4", "--cap", "category=3"
    done = cli(
        "recommend", knn_run, "--all", "--out", out, *flags, "--block", f"@{tmp_path}/block.txt"
    )
    assert done.returncode == 0, done.stderr
    table = pyarrow.csv.read_csv(out)
    assert table.column_names == ["user", "rank", "item", "score", "title"]
    assert {(row["item"], row["title"]) for row in table.to_pylist()} == {("i2", "'=Tea")}


def test_a_later_file_changes_only_the_cells_that_it_has(blended_run):
    model = recpod.load(blended_run)
    model.update_items({"id": ["twin", "i3"], "title": ["Thing 21", None], "group": ["g3", "g3"]})
    before = model.recommend(["twin"], allow=["i3"])
    model.update_items({"id": ["twin", "i3"], "stock": [4, 1]})
    assert model.recommend(["twin"], allow=["i3"]) == before and not before["popular"]
    assert before["items"][0]["title"] == "Thing 3"


def test_a_stock_with_a_comma_is_never_taken_for_none(knn_run):
    model, stock = recpod.load(knn_run), {"id": ["i2", "i3", "i4"], "stock": ["5", "1,200", "0"]}
    model.update_items(stock)
    with pytest.raises(recpod.RecpodError, match="'1,200' may mark decimals or thousands"):
        model.recommend([], where=["stock>2"])
    model.update_items(stock, {"items.decimal": "point"})
    assert set(ids_of(model.recommend([], allow=stock["id"], where=["stock>2"]))) == {"i2", "i3"}


def test_a_run_that_was_killed_after_its_bundle_is_finished(tmp_path):
    log = "synthetic:events,users=50"
    metrics = recpod.train(log, tmp_path, model="popularity")
    (tmp_path / "metrics.json").unlink()
    assert recpod.train(log, tmp_path, model="popularity")["test"] == metrics["test"]


def test_lines_of_several_ids_are_not_cut_to_their_first(tmp_path):
    (tmp_path / "ids.txt").write_text("22423,22697\n85123A,22699\n")
    with pytest.raises(recpod.RecpodError, match="one id on each line"):
        read_id_list(tmp_path / "ids.txt")


def test_similar_finds_what_shares_a_visit(knn_run):
    done = cli("similar", knn_run, "--item", "i30,i50", "-k", 4, "--block", "i0,i1,nothing")
    assert "With i30, i50" in done.stdout and "does not know 1 of the ids to block" in done.stdout
    assert {line.split()[1] for line in done.stdout.splitlines()[-4:]} & {
        "i29",
        "i31",
        "i49",
        "i51",
    }
    unknown = recpod.similar(knn_run, "unheard-of")
    assert unknown["popular"] and unknown["unknown"] == 1


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"where": ["stok>0"]}, "Did you mean 'stock'"),
        ({"where": ["stock"]}, "takes a condition"),
        ({"where": ["stock>few"]}, "compare with a number"),
        ({"where": ["category>1"]}, "needs numbers"),
        ({"where": ["stock=>1"]}, "Write >= or <="),
        ({"where": ["category='c0'"]}, "no quotes"),
        ({"where": 5}, "takes a condition"),
        ({"cap": {"category": 0}}, "a number from 1"),
        ({"cap": "category=3"}, "cap is a dict"),
        ({"blocks": []}, "Did you mean 'block'"),
    ],
)
def test_a_mistake_in_a_rule_is_named(knn_run, rules, message):
    with pytest.raises(recpod.RecpodError, match=message):
        recpod.load(knn_run).recommend(["i3"], **rules)


@pytest.mark.parametrize(
    "content",
    [
        b"007\nb c\n",
        b"\xef\xbb\xbf007\r\n\r\n b c \r\n",
        "007\nb c".encode("utf-16"),
        b"007, b c\n",
        b'"007"\n"b c"\n',
        b"stock,sku\n3,007\n4,b c\n",
        b"id;title\n007;Tea, green\nb c;Cup\n",
    ],
)
def test_a_list_of_ids_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "ids.csv").write_bytes(content)
    assert read_id_list(tmp_path / "ids.csv") == ["007", "b c"]


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=5), min_size=1, max_size=6))
def test_neighbours_are_weighted_counts_of_shared_baskets(baskets):
    starts = np.cumsum([0, *map(len, baskets)])
    events = TrainingEvents(np.concatenate(baskets).astype(np.int32), None, starts, None)
    had = np.array([np.isin(np.arange(6), basket) for basket in baskets], float)
    shared = had.T @ (had / np.sqrt(had.sum(1, keepdims=True)))
    counts = shared.diagonal().clip(min=1e-9)
    expected = shared / counts[:, None] ** 0.8 / counts**0.2 * (1 - np.eye(6))
    items, sums = Neighbours.of(events, 6).of_basket(np.array([0, 4]))
    np.testing.assert_allclose(np.bincount(items, sums, 6), expected[[0, 4]].sum(0), atol=1e-5)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(1, 29))
def test_live_visits_count_as_they_would_in_a_log_however_they_are_batched(visits, cut):
    def counted(items, ages):
        flags, starts = np.ones(len(items), bool), np.arange(len(items) + 1)
        return ItemCounts.of(np.array(items, np.int32), np.array(ages), starts, flags, 4, 0.0)

    live, step, visits = counted([0, 1, 0], [3.0, 1.0, 0.0]), 0.01, np.array(visits)
    for part in filter(len, (visits[:cut], visits[cut:])):
        live = live.after(part, step)
    ages = [*(np.array([3, 1, 0]) + step * len(visits)), *(step * np.arange(len(visits))[::-1])]
    for got, expected in zip(live, counted([0, 1, 0, *visits], ages), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-9)
