from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from flax import nnx

import recpod
from recpod import RecpodError
from recpod.bundle.format import Bundle
from recpod.config import gather
from recpod.data.items import read_items
from recpod.hardware.settings import HardwareConfig
from recpod.io.settings import ItemsConfig
from recpod.schema import RESERVED_ROWS
from recpod.tasks import items as item_training
from recpod.tasks.new_items import NewItemEncoder
from recpod.training.step import Stepper, TrainedModel
from recpod.workflows.job import make_job
from samples import SMALL_HSTU

KINDS, KNOWN, ALL = 10, 200, 220
RANDOM = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {
        "sku": [f"s{n}" for n in range(ALL)],
        "name": [f"Thing {n}" for n in range(ALL)],
        "category": [f"kind {n % KINDS}" for n in range(ALL)],
        "price": np.arange(ALL) % 7 + 0.99,
        "text": list(RANDOM.normal(size=(ALL, 4)).round(3)),
        "url": [f"/p/{n}" for n in range(ALL)],
    }
)
# Each user keeps to one category. The last event of every fifth is an item that nobody else had.
LOG = pd.DataFrame(
    [
        (user, f"s{n * KINDS + user % KINDS}")
        for user in range(300)
        for n in [*RANDOM.permutation(KNOWN // KINDS)[:9], *[KNOWN // KINDS] * (user % 5 == 0)]
    ],
    columns=["user", "sku"],
)


def test_an_item_file_reads_alike_in_any_format(tmp_path):
    ITEMS.to_json(tmp_path / "items.jsonl", orient="records", lines=True)
    pd.concat([ITEMS, ITEMS[:3]]).to_csv(tmp_path / "items.csv", index=False)
    first, *others = (read_items(own, ItemsConfig(), "sku") for own in (ITEMS, *tmp_path.iterdir()))
    assert first.kinds == {"category": "categorical", "price": "numeric", "text": "vector"}
    assert {file.fingerprint for file in others} == {first.fingerprint}


@pytest.mark.parametrize(
    ("data", "items", "message"),
    [
        (LOG, ITEMS.assign(sku=range(ALL)), "has none of the log's items. Its ids are like '0'"),
        (
            LOG,
            ITEMS.rename(columns={"sku": "code"}),
            "which column .* is the item's id.*items.item_col",
        ),
        (LOG, ITEMS.assign(text=[[0.5], *ITEMS["text"][1:]]), "row 1, column 'text'.* vector of 4"),
        ("synthetic:clicks,rows=100", ITEMS, "which column of the rows .* `item_col`"),
    ],
)
def test_a_wrong_item_file_is_refused(tmp_path, data, items, message):
    with pytest.raises(RecpodError, match=message):
        recpod.train(data, tmp_path, items=items)


def test_a_file_that_is_mapped_whole_gives_the_loss_of_one_that_is_looked_up(monkeypatch):
    objective = make_job(LOG, None, gather(None, {}), items=ITEMS).plan.objective
    rows, whole = objective.batch(0)
    monkeypatch.setattr(item_training, "_MOST_COMPILED_NUMBERS", 0)
    _, looked_up = objective.batch(0)
    assert (whole.attributes["events"].ndim, looked_up.attributes["events"].ndim) == (2, 3)
    weight = nnx.Param(RANDOM.normal(size=objective.map_shape).astype(np.float32))
    vectors = {name: jnp.ones((*ids.shape, weight.shape[1])) for name, ids in rows.items()}
    monkeypatch.setattr(objective._plain, "loss", lambda model, summed, inputs: summed)
    first, second = (
        objective.loss(SimpleNamespace(attributes=weight), vectors, inputs)
        for inputs in (whole, looked_up)
    )
    for name in vectors:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4)


def test_the_rarer_a_described_item_the_less_of_its_row_is_served():
    plan = make_job(LOG, None, gather(None, {}), items=ITEMS[1:]).plan
    (shape,), trained = plan.objective.tables, plan._catalogue.counts[:KNOWN]
    model = SimpleNamespace(attributes=np.zeros(plan.objective.map_shape, np.float32))
    ones = TrainedModel(model, lambda wanted: {"items": np.ones((KNOWN, shape.width))}, None, False)
    served = plan.objective.summed(ones).read({"items": np.arange(KNOWN) + RESERVED_ROWS})["items"]
    is_described = np.array(plan._catalogue.ids[:KNOWN].to_pylist()) != "s0"
    assert served[:, 0] == pytest.approx(np.where(is_described, trained / (trained + 8), 1))
    assert (served[:, -1] == 1).all() and len(set(trained)) > 5


def test_a_log_gives_its_items_their_commonest_titles_and_never_a_users_name(tmp_path):
    titles = LOG["sku"].str.replace("s", "Thing ").mask(LOG.index < 5, "damaged")
    recpod.train(LOG.assign(Description=titles), tmp_path, model="popularity")
    listed = recpod.load(tmp_path).recommend([], k=ALL)["items"]
    assert all(item["title"] == item["id"].replace("s", "Thing ") for item in listed)
    for log, settings in (
        (LOG.assign(name=[f"Person {user}" for user in LOG["user"]]), {"data.user_col": "user"}),
        (LOG.assign(Description=titles), {"data.ignore_cols": "Description"}),
    ):
        assert make_job(log, "popularity", gather(None, settings)).plan.setup.dataset.items is None


@pytest.mark.slow
def test_a_description_places_a_new_item_and_one_with_nothing_is_unknown(tmp_path):
    words = ["tea", "boots", "soap", "lamp", "rope", "paint", "seeds", "socks", "glue", "rice"]
    items = {
        "sku": [*ITEMS["sku"], "blank", "odd"],
        "description": [*(f"{words[n % KINDS]} no{n}" for n in range(ALL)), None, "xyzzy"],
    }
    recpod.train(LOG, tmp_path / "run", items=items, epochs=30, settings=SMALL_HSTU)
    model, new = recpod.load(tmp_path / "run"), ITEMS["sku"][KNOWN:].tolist()
    reply = model.recommend(["s203"], allow=[*new, "blank", "odd"], k=99)
    assert not reply["popular"] and reply["items"][0]["id"] == "s213"
    assert {item["id"] for item in reply["items"]} == set(new) - {"s203"}
    assert model.recommend(["blank", "odd"])["popular"]

    cells = pa.table({"title": items["description"][213:214]})
    position = model.catalogue.ids.to_pylist().index("s213")
    for how in ({}, {"delta": True}, {"quantize": "int8"}):
        bundle = Bundle(recpod.export(tmp_path / "run", tmp_path / "models", "m", **how))
        (vector,), _ = NewItemEncoder.of_bundle(bundle).vectors(cells)
        np.testing.assert_allclose(vector, model.bundle.vectors("items")[:][position], atol=1e-6)


@pytest.mark.slow
def test_a_new_item_is_recommended_by_its_attributes_and_a_warm_start_keeps_them(tmp_path):
    metrics = recpod.train(LOG, tmp_path, items=ITEMS, epochs=30, settings=SMALL_HSTU)
    facts = metrics["protocol"]
    assert facts["targets_not_in_training"] == facts["new_item_cases"] == 60
    assert metrics["test"]["hr@10"] <= 240 / 300 and metrics["new_items"]["mrr"] > 0.07
    model, new = recpod.load(tmp_path), ITEMS["sku"][KNOWN:].tolist()
    found = model.recommend(["s3", "s13"], allow=new, k=2)
    assert {(own["id"], own["title"]) for own in found["items"]} == {
        (f"s{n}", f"Thing {n}") for n in (203, 213)
    }
    assert found["history_titles"] == ["Thing 3", "Thing 13"]

    warm = gather(None, {"train.warm_start": tmp_path})
    with pytest.raises(RecpodError, match="needs the items' attributes"):
        make_job(LOG, None, warm)
    plan = make_job(LOG, None, warm, items=ITEMS).plan
    first = plan.initial
    stepper = Stepper(plan.objective, plan.train, HardwareConfig(), first.starts, None, first.dense)
    state = stepper.init()
    state = state | {"step": 10_000, "average": state["dense"]}
    found = plan.contents(stepper.trained(state)).read({"items": np.arange(ALL) + 3})["items"]
    np.testing.assert_allclose(found, model.bundle.vectors("items")[:], atol=1e-5)
