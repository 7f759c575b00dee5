"""The items of labelled rows: which column they are, how they are spelt, and the rare ones."""

import json
from urllib.request import urlopen

import numpy as np
import pyarrow as pa
import pytest

import recpod
from recpod.config import gather
from recpod.workflows.job import make_job
from samples import shop_rows


@pytest.mark.slow
def test_an_item_file_does_not_hide_that_an_item_is_rare(tmp_path):
    """Items that occur once are seldom clicked, and the file lists them all."""
    random, count = np.random.default_rng(0), 8000
    is_rare = random.random(count) < 0.3
    ids = [
        f"i{n}" for n in np.where(is_rare, 1000 + np.arange(count), random.integers(0, 20, count))
    ]
    clicked = (random.random(count) < np.where(is_rare, 0.05, 0.5)).astype(int)
    rows = pa.table({"item_id": ids, "price": random.random(count), "clicked": clicked})
    listed = sorted(set(ids[:6400]))
    items = {"id": listed, "group": [f"g{n}" for n in random.integers(0, 5, len(listed))]}
    recpod.train(rows, tmp_path, items=items, epochs=5)
    asked = {"item_id": ["unlisted", ids[is_rare.argmax()], "i3"], "price": [0.5] * 3}
    assert recpod.predict(tmp_path, asked) == pytest.approx([0.05, 0.05, 0.5], abs=0.1)


def test_ids_that_pandas_wrote_as_floats_have_titles_and_can_be_withdrawn(tmp_path):
    rows = shop_rows(600).drop_columns("device")
    rows = rows.append_column("item_id", pa.array([f"{n % 9}.0" for n in range(600)]))
    items = {"id": ["7.0", "8"], "title": ["Seven", "Eight"]}
    recpod.train(rows, tmp_path / "run", items=items, epochs=1)
    recpod.predict(tmp_path / "run", rows[7:9], out=tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.split(",")[1] for line in lines] == ["title", '"Seven"', '"Eight"']
    with recpod.serve(tmp_path / "run", name="m", http_port=0) as server:

        def post(route, body):
            with urlopen(f"{server.url}/v1/models/m/{route}", json.dumps(body).encode()) as reply:
                return json.load(reply)

        assert post("withdraw", {"items": ["7.0", 8]})["unknown"] == 0
        reply = post("rank", {"rows": rows[6:9].drop_columns("clicked").to_pylist()})
    assert reply["order"] == [0] and reply["probabilities"][1:] == [0, 0]


def test_an_item_column_named_by_position_stays_that_column_in_a_warm_start(tmp_path):
    recpod.train(shop_rows(600), tmp_path, item_col=2, epochs=1)
    assert recpod.load(tmp_path).item_table == "device"
    reordered = pa.concat_tables([shop_rows(600), shop_rows(600, 1)]).select([2, 0, 1, 3, 4])
    plan = make_job(reordered, None, gather(None, {"train.warm_start": tmp_path})).plan
    assert plan.data.item_col == "device"


def test_prepared_rows_take_their_item_column_in_training(tmp_path):
    recpod.prepare(shop_rows(600), tmp_path)
    items = {"id": ["d1", "d2"], "title": ["One", "Two"]}
    plan = make_job(tmp_path, None, gather(None, {"data.item_col": "device"}), items=items).plan
    assert any("They have titles" in note for note in plan.notes)


def test_an_item_file_is_refused_for_a_hashed_column():
    settings = gather(None, {"data.item_col": "device", "data.hash_buckets": 8})
    with pytest.raises(recpod.RecpodError, match="'device' is hashed"):
        make_job(shop_rows(600), None, settings, items={"id": ["d1"], "title": ["One"]})
