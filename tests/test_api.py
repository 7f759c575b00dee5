import subprocess
import sys

import pandas as pd
import polars as pl
import pyarrow.parquet
import pytest

import recpod
from recpod import RecpodError
from samples import cycle_log, shop_log, shop_rows


def test_the_public_names_are_callable_after_any_import(cycle_run):

    for name in recpod.__all__:
        assert callable(getattr(recpod, name))


def test_help_and_inspect_load_no_jax():
    code = (
        "import sys, recpod.cli.main\n"
        "assert not {'numpy', 'jax', 'pyarrow', 'rich'} & set(sys.modules)\n"
        "recpod.inspect('synthetic:events')\n"
        "assert 'jax' not in sys.modules\n"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_kind_of_table_reads_alike(tmp_path):
    log = shop_log()
    pyarrow.parquet.write_table(log, tmp_path / "log.parquet")
    frame = log.to_pandas()
    tables = [
        frame,
        frame.astype({"item": "category"}),
        frame.set_index("user"),
        frame.assign(timestamp=pd.to_datetime(frame["timestamp"], unit="s")),
        pl.from_arrow(log),
        pl.from_arrow(log).lazy().with_columns(pl.col("item").cast(pl.Categorical)),
        log.to_pydict(),
        [log[:100], frame[100:]],
        tmp_path / "log.parquet",
    ]
    for table in tables:
        assert recpod.inspect(table) == recpod.inspect(log)


def test_recommending_for_all_equals_one_at_a_time(shop_run, tmp_path):
    recpod.recommend(shop_run, all_users=True, k=3, out=tmp_path / "all.csv")
    recpod.recommend(shop_run, all_users=True, k=3, out=tmp_path / "all.parquet")
    written = pd.read_csv(tmp_path / "all.csv")
    assert list(written) == ["user", "rank", "item", "score"]
    assert len(written) == 150 * 3
    assert written["item"].tolist() == pd.read_parquet(tmp_path / "all.parquet")["item"].tolist()
    model = recpod.load(shop_run)
    for user, rows in written.groupby("user"):
        alone = model.recommend(user=user, k=3)["items"]
        assert rows["rank"].tolist() == [1, 2, 3]
        assert rows["score"].tolist() == pytest.approx([item["score"] for item in alone], abs=1e-3)


def test_a_user_is_known_by_all_their_events(cycle_run):
    result = recpod.recommend(cycle_run, user=3, k=50)
    assert result["history"] == [f"i{n}" for n in range(3, 13)]
    assert result["items"][0]["id"] == "i13"
    assert len(result["items"]) == 10  # the other ten are seen


def test_predictions_keep_the_input_order(rows_run, tmp_path):
    rows = shop_rows(50, seed=1).drop_columns("clicked")
    forward = recpod.predict(rows_run, rows, out=tmp_path / "p.csv")
    backward = recpod.predict(rows_run, rows.to_pandas(integer_object_nulls=True)[::-1])
    assert forward == pytest.approx(backward[::-1], abs=1e-6)
    assert pd.read_csv(tmp_path / "p.csv")["probability"].tolist() == pytest.approx(forward)


def test_rows_score_alike_from_a_table_and_from_its_csv(tmp_path):
    frame = shop_rows(400).to_pandas()
    frame = frame.assign(
        shop_id=(frame.index % 5).where(frame.index % 7 > 0), new=frame["device"] < "d5"
    )
    frame = frame.assign(price=frame["price"].map("{:.2f}".format).str.replace(".", ","))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert ",3.0," in (tmp_path / "rows.csv").read_text()
    recpod.train(tmp_path / "rows.csv", tmp_path / "run", epochs=1)
    model = recpod.load(tmp_path / "run")
    assert (model.predict(frame) == model.predict(tmp_path / "rows.csv")).all()
    # Alone, 4.000 would be four. This column had decimal commas.
    assert model.predict(frame[:1].assign(price="4.000")) == model.predict(
        frame[:1].assign(price=4000)
    )


def test_the_past_of_a_time_split_is_not_scored(tmp_path):
    metrics = recpod.train(shop_log(), tmp_path, model="popularity", split="time")
    assert recpod.evaluate(tmp_path, shop_log())["test"] == metrics["test"]
    with pytest.raises(recpod.RecpodError, match="has trained on all 200 cases"):
        recpod.evaluate(tmp_path, shop_log().sort_by("timestamp")[:2000])


def test_output_never_replaces_input(rows_run, rows_file):
    before = rows_file.read_bytes()
    with pytest.raises(RecpodError, match="holds other data"):
        recpod.predict(rows_run, rows_file, out=rows_file)
    assert rows_file.read_bytes() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, r: recpod.recommend(r, user="u1"), "dlrm model. Use `predict`"),
        (lambda s, r: recpod.predict(s, shop_rows(5)), "hstu model. Use `recommend`"),
        (lambda s, r: recpod.recommend(s), "one of `user`, `history` and `all_users=True`"),
        (lambda s, r: recpod.recommend(s, user="nobody"), "no user 'nobody'"),
        (lambda s, r: recpod.recommend(s, user="u1", k=0), "k must be"),
        (lambda s, r: recpod.recommend(s, history="a,b"), "a list of item ids"),
        (lambda s, r: recpod.recommend(s, history=["a"], timestamps=[1, 2]), "1 items but 2"),
        (lambda s, r: recpod.recommend(s, history=["a"], request_time=5), "timestamps too"),
        (lambda s, r: recpod.recommend(s / "bundle", user="u1"), "holds no users"),
        (lambda s, r: recpod.recommend(s, all_users=True, out="x.txt"), ".csv or .parquet"),
        (lambda s, r: recpod.predict(r, shop_rows(5).drop_columns("tags")), "column 'tags'"),
        (lambda s, r: recpod.inspect(cycle_log(), usr_col="a"), "Did you mean 'user_col'"),
        (lambda s, r: recpod.inspect(42), "from a int"),
        (lambda s, r: recpod.load(s / "nothing"), "does not exist"),
    ],
)
def test_a_wrong_call_says_what_to_do(shop_run, rows_run, call, message):
    with pytest.raises(RecpodError, match=message):
        call(shop_run, rows_run)
