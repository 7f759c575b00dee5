"""`evaluate --lists`, against a plain reference that reads the log itself."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import recpod
from recpod.cli import output
from samples import cli, cycle_log

DAY = 86_400


@pytest.fixture(scope="module")
def log():
    random = np.random.default_rng(0)
    shoppers = random.integers(1, 81, 1500)
    products = 100 + (shoppers + random.geometric(0.15, len(shoppers))) % 40
    times = 1_700_000_000 + np.sort(random.choice(100 * DAY, len(shoppers), replace=False))
    return pd.DataFrame({"shopper": shoppers, "ware": products, "time": times})


@pytest.fixture(scope="module")
def run(shared_run, log):
    columns = {"user_col": "shopper", "item_col": "ware"}
    return shared_run("given-lists", log, model="trending", horizon="14d", **columns)


@pytest.fixture(scope="module")
def lists():
    random = np.random.default_rng(1)
    return {user: (100 + random.permutation(40)[:12]).tolist() for user in range(1, 81)}


@pytest.fixture(scope="module")
def chosen(log, run):
    """By kind, and then by user."""
    start = pd.Timestamp(recpod.evaluate(run)["horizon"]["from"]).timestamp()
    had = log[log.time < start].groupby("shopper").ware.agg(set)
    later = log[(log.time >= start) & log.shopper.isin(had.index)].groupby("shopper").ware.agg(set)
    return {
        "test": dict(later),
        "repeat": {user: items & had[user] for user, items in later.items() if items & had[user]},
        "new": {user: items - had[user] for user, items in later.items() if items - had[user]},
    }


def plain_scores(lists, chosen):
    ndcgs, recalls = [], []
    for user, items in chosen.items():
        listed = list(dict.fromkeys(lists.get(user, [])))[:10]
        places = [place for place, item in enumerate(listed) if item in items]
        best = sum(1 / math.log2(place + 2) for place in range(min(len(items), 10)))
        ndcgs.append(sum(1 / math.log2(place + 2) for place in places) / best)
        recalls.append(len(places) / len(items))
    return pytest.approx({"ndcg@10": np.mean(ndcgs), "recall@10": np.mean(recalls)})


def rows_of(lists):
    rows = [(u, item, rank) for u, items in lists.items() for rank, item in enumerate(items, 1)]
    return pd.DataFrame(rows, columns=["user", "item", "rank"])


def shuffled(rows):
    return rows.sample(frac=1, random_state=0)


def cells_of(lists, spell=list, name="items"):
    return pd.DataFrame({"user": list(lists), name: [spell(items) for items in lists.values()]})


def test_the_scores_are_those_of_a_plain_reference(run, lists, chosen):
    result = recpod.evaluate(run, lists=rows_of(lists))
    for kind, items in chosen.items():
        assert result["given"][kind] == plain_scores(lists, items)
    horizon, lead = result["horizon"], result["lead"]
    assert horizon == recpod.evaluate(run)["horizon"]
    assert lead["score"] == pytest.approx(horizon["test"]["ndcg@10"])
    assert lead["rival_score"] == pytest.approx(result["given"]["test"]["ndcg@10"])
    assert lead["users"] == len(chosen["test"])


def test_the_lead_is_paired(run):
    cases = pd.read_parquet(run / "horizon.parquet")
    places = cases[cases["rank"] > 0].set_index(["user", "rank"]).item.to_dict()
    same = {u: [places.get((u, r), f"other{r}") for r in range(1, 11)] for u in cases.user.unique()}
    lead = recpod.evaluate(run, lists=rows_of(same))["lead"]
    assert lead["difference"] == pytest.approx(0, abs=0.01)
    assert lead["interval"][1] - lead["interval"][0] < lead["score"]


FORMS = {
    "by rank": lambda lists: shuffled(rows_of(lists)),
    "rank before score": lambda lists: shuffled(rows_of(lists)).eval("score = rank"),
    "by score": lambda lists: (
        shuffled(rows_of(lists)).eval("Score = 1 / rank").drop(columns="rank")
    ),
    "in file order": lambda lists: rows_of(lists).sort_values("rank").drop(columns="rank"),
    "the run's names": lambda lists: rows_of(lists).set_axis(["Shopper", "ware", "rank"], axis=1),
    "usual names": lambda lists: rows_of(lists).set_axis(["customer_id", "SKU", "Rank"], axis=1),
    "floats": lambda lists: rows_of(lists).astype(float),
    "lists": cells_of,
    "bars": lambda lists: cells_of(lists, lambda items: "|".join(map(str, items)), "item"),
    "commas": lambda lists: cells_of(lists, lambda items: ", ".join(map(str, items)), "wares"),
    "spaces": lambda lists: cells_of(lists, lambda i: " ".join(map(str, i)), "recommendations"),
    "lists of scores": lambda lists: cells_of(lists, lambda items: items[::-1]).assign(
        score=[[place / 7 for place in range(12)]] * len(lists)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_write_lists_gives_one_score(run, lists, chosen, form, tmp_path):
    table = FORMS[form](lists)
    table.to_csv(tmp_path / "lists.csv", index=False)
    table.to_json(tmp_path / "lists.jsonl", orient="records", lines=True)
    for source in (table, tmp_path / "lists.csv", tmp_path / "lists.jsonl"):
        given = recpod.evaluate(run, lists=source)["given"]
        assert given["test"] == plain_scores(lists, chosen["test"])
        assert given["unknown_items"] == given["unknown_users"] == given["rows_left_out"] == 0


@pytest.mark.parametrize("name", ["top.csv", "top.parquet"])
def test_it_reads_what_recommend_wrote(run, chosen, tmp_path, name):
    file = recpod.recommend(run, all_users=True, out=tmp_path / name)
    rows = recpod.recommend(run, all_users=True).to_pandas().astype({"user": int, "item": int})
    expected = plain_scores(dict(rows.groupby("user").item.agg(list)), chosen["test"])
    assert recpod.evaluate(run, lists=file)["given"]["test"] == expected


def test_settings_say_how_the_file_is_written(run, lists, chosen, tmp_path):
    file = tmp_path / "lists.txt"
    rows_of(lists).set_axis(["who", "what", "rank"], axis=1).to_csv(file, sep="!", index=False)
    settings = {"data.separator": "!", "data.user_col": "who"}
    with pytest.raises(recpod.RecpodError, match="is the item .*data.item_col"):
        recpod.evaluate(run, lists=file, settings=settings)
    result = recpod.evaluate(run, lists=file, settings=settings | {"data.item_col": 1})
    assert result["given"]["test"] == plain_scores(lists, chosen["test"])
    with pytest.raises(recpod.RecpodError, match="data.horizon means nothing for `lists`"):
        recpod.evaluate(run, lists=file, settings={"data.horizon": "7d"})


def test_all_that_is_not_scored_is_counted(run, log, lists, chosen):
    first, second, third, *_ = chosen["test"]
    hit = min(chosen["test"][second])
    lists = {user: items for user, items in lists.items() if user != first}
    lists |= {second: [999, 999, 999, hit, hit], third: [None], 7000: [100], 7001: [100]}
    result = recpod.evaluate(run, lists=rows_of(lists))
    assert result["given"]["test"] == plain_scores(lists, chosen["test"])
    counts = {
        "users_without_list": 2,
        "untested_users": log.shopper.nunique() - len(chosen["test"]),
        "unknown_users": 2,
        "unknown_items": 1,
        "duplicates": 3,
        "rows_left_out": 1,
    }
    assert {key: result["given"][key] for key in counts} == counts
    assert "Test users without a list, who score 0: 2." in output.given_lists(result)


def test_a_row_without_a_rank_stops_it_or_is_skipped(run, lists):
    rows = rows_of(lists).astype({"rank": float})
    rows.loc[5, "rank"] = None
    with pytest.raises(recpod.RecpodError, match="row 6, column 'rank'.*data.skip_bad.: True"):
        recpod.evaluate(run, lists=rows)
    result = recpod.evaluate(run, lists=rows, settings={"data.skip_bad": True})
    assert result["given"]["rows_left_out"] == 1


@pytest.mark.parametrize("role", ["user", "item"])
def test_ids_that_never_match_are_shown(run, lists, role):
    rows = rows_of(lists)
    rows[role] = "x" + rows[role].astype(str)
    with pytest.raises(recpod.RecpodError, match=rf"No {role} .* have 'x\d+'.* ids like '\d+'"):
        recpod.evaluate(run, lists=rows)


def test_it_needs_a_run_with_a_horizon_and_no_other_data(run, log, lists, shared_run):
    untimed = shared_run("given-lists-untimed", cycle_log(), model="trending")
    for path in (untimed, run / "bundle"):
        with pytest.raises(recpod.RecpodError, match="no test cases over a horizon.*--horizon 14d"):
            recpod.evaluate(path, lists=rows_of(lists))
    with pytest.raises(recpod.RecpodError, match="Leave out `data`"):
        recpod.evaluate(run, log, lists=rows_of(lists))


def test_the_command_begins_with_the_verdict_and_names_the_moment(run, chosen, tmp_path):
    answers = {user: sorted(items) for user, items in chosen["test"].items()}
    rows_of(answers).to_csv(tmp_path / "answers.csv", index=False)
    done = cli("evaluate", run, "--lists", tmp_path / "answers.csv")
    assert done.returncode == 0, done.stderr
    verdict, moment, *rest = done.stdout.splitlines()
    assert verdict.startswith("For the next 14 days, the lists of trending are ")
    assert "worse than the given lists. That is unlikely to be chance" in verdict
    horizon = json.loads((run / "metrics.json").read_text())["horizon"]
    assert f"made at {horizon['from']}" in moment and "seen the answers" in moment
    labels = [line.split("  ")[0] for line in rest]
    assert {"the given lists", "trending", *horizon["baselines"]} <= set(labels)
    assert done.stdout.count("on items new to the user") == 2
