"""What Python's callers get: results that are dicts and tables, and errors that name arguments."""

import inspect
import json
import pickle
import re
from pathlib import Path

import pytest

import recpod
from recpod import RecpodError, api, store
from recpod.inference.routes import Rules
from recpod.python_errors import ARGUMENTS, in_python_terms
from recpod.results import Items


def test_scores_are_the_stored_dict_and_a_frame(blended_run):
    scores = recpod.evaluate(blended_run)
    assert json.loads(json.dumps(scores)) == pickle.loads(pickle.dumps(scores)) == scores
    frame = scores.to_pandas().set_index(["question", "model", "metric"])
    value, low, high = frame.loc["horizon", "hstu", "ndcg@10"]
    assert value == scores["horizon"]["test"]["ndcg@10"]
    assert [low, high] == scores["horizon"]["intervals"]["test"]["ndcg@10"]
    assert frame.loc["single_cases", "markov", "mrr"].value == scores["baselines"]["markov"]["mrr"]
    assert "than those of the best simple method" in scores._repr_html_()
    compared = recpod.compare(blended_run, blended_run).to_pandas()
    assert set(compared.difference.dropna()) == {0}


def test_lists_and_candidates_have_a_row_for_each_item(cycle_run, rated_run):
    listed = recpod.recommend(cycle_run, history=[], k=3)
    assert listed.to_arrow().to_pylist() == [
        {"rank": rank, **item} for rank, item in enumerate(listed["items"], 1)
    ]
    ranked = recpod.rank(rated_run, ["a", "b"], history=[])
    assert list(ranked.to_pandas()) == ["rank", "id", *ranked["actions"]]


def test_a_title_stays_text_in_a_notebook():
    page = Items(items=[{"id": "1", "score": 0.5, "title": "<script>"}])._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Name one with --time-col.", "Name one with `time_col`."),
        ("Use --split last.", 'Use `split="last"`.'),
        ("Add --ignore-col 'a b'.", "Add `ignore_cols=['a b']`."),
        ("Add --set data.every_row=true.", 'Add `settings={"data.every_row": True}`.'),
        (
            "As in --set data.rating_scale=1,10, or",
            'As in `settings={"data.rating_scale": "1,10"}`, or',
        ),
        ("Add --set data.real_ids=007.", 'Add `settings={"data.real_ids": "007"}`.'),
        ("Give --force, or other DATA.", "Give `force=True`, or other `data`."),
        ("--out 7/x holds DATA.csv", "`out` 7/x holds DATA.csv"),
        ("The user's id '--out' is in a--out.", "The user's id '--out' is in a--out."),
        ("Run `recpod train --out X`, --shm-size.", "Run `recpod train --out X`, --shm-size."),
    ],
)
def test_flags_become_arguments_and_nothing_else_changes(message, expected):
    assert in_python_terms(message, ARGUMENTS) == expected


def test_a_call_names_its_arguments_and_keeps_the_commands_words(tmp_path):
    with pytest.raises(RecpodError, match="Give one of `item` and `all_items=True`") as raised:
        recpod.similar(tmp_path)
    assert raised.value.with_flags == "Give one of --item and --all."


def test_every_flag_in_a_message_has_a_real_argument():
    calls = [getattr(recpod, name) for name in recpod.__all__ if name.islower()] + [store.Store.add]
    real = {name for call in calls for name in inspect.signature(call).parameters}
    assert set(ARGUMENTS.values()) <= {*real, *api.Columns.__annotations__, *Rules.__annotations__}
    package = Path(recpod.__file__).parent
    files = [
        file
        for folder in ("io", "data", "tasks", "training", "workflows", "exports")
        for file in (package / folder).rglob("*.py")
    ]
    flags = {f for file in files for f in re.findall(r" --([a-z-]+[a-z])\b", file.read_text())}
    assert flags <= ARGUMENTS.keys()
