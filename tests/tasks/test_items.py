import numpy as np
import pandas as pd
import pytest

import recpod
from recpod import RecpodError
from recpod.config import gather
from recpod.data.items import read_items
from recpod.hardware.settings import HardwareConfig
from recpod.io.settings import ItemsConfig
from recpod.training.step import Stepper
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
        ("synthetic:clicks,rows=100", ITEMS, "which column of the rows .* --item-col"),
    ],
)
def test_a_wrong_item_file_is_refused(tmp_path, data, items, message):
    with pytest.raises(RecpodError, match=message):
        recpod.train(data, tmp_path, items=items)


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
    with pytest.raises(RecpodError, match="was trained with other attributes"):
        make_job(LOG, None, warm)
    plan = make_job(LOG, None, warm, items=ITEMS).plan
    first = plan.initial
    stepper = Stepper(plan.objective, plan.train, HardwareConfig(), first.starts, None, first.dense)
    state = stepper.init()
    state = state | {"step": 10_000, "average": state["dense"]}
    found = plan.contents(stepper.trained(state)).read({"items": np.arange(ALL) + 3})["items"]
    np.testing.assert_allclose(found, model.bundle.vectors("items")[:], atol=1e-5)
