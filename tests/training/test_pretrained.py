import numpy as np
import pytest

import recpod
from recpod import RecpodError
from recpod.store import Store
from samples import SMALL_HSTU, shop_log, shop_rows


def stored(tmp_path, ids, width):
    """A table with all of these ids but two."""
    ids = sorted(set(ids) - {None})[2:]
    vectors = np.random.default_rng(0).normal(0, 0.1, (len(ids), width)).astype(np.float32)
    Store(tmp_path / "store").add("shop/ids", (ids, vectors))
    return ids, vectors, tmp_path / "store/shop/ids"


def test_frozen_items_keep_their_vectors_and_learn_their_bias(tmp_path):
    ids, vectors, path = stored(tmp_path, shop_log()["item"].to_pylist(), 12)
    settings = {name: value for name, value in SMALL_HSTU.items() if name != "model.width"}
    settings |= {"train.pretrained": path, "train.frozen": True}
    recpod.train(shop_log(), tmp_path / "run", epochs=2, settings=settings)
    trained = Store().add("a/b", tmp_path / "run/bundle/tables/0").lookup(ids)
    assert (trained[:, :12] == vectors).all() and trained[:, 12].std() > 0.02

    recpod.train(shop_log(), tmp_path / "run", epochs=2, settings=settings)
    Store(tmp_path / "store").table("shop/ids").upsert(ids[:1], vectors[:1] + 1)
    with pytest.raises(RecpodError, match="holds a run whose pretrained.items"):
        recpod.train(shop_log(), tmp_path / "run", epochs=2, settings=settings)


def test_a_column_starts_from_its_table_and_moves(tmp_path):
    ids, vectors, path = stored(tmp_path, shop_rows()["device"].to_pylist(), 8)
    settings = {"train.pretrained": f"device={path}", "train.table_learning_rate": 1e-3}
    recpod.train(shop_rows(), tmp_path / "run", epochs=1, settings=settings)
    moved = abs(recpod.load(tmp_path / "run").tables["device"].lookup(ids) - vectors)
    assert 0 < moved.mean() < 0.02


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.pretrained": "devise={}"}, "Did you mean 'device'"),
        ({"train.pretrained": "{}"}, "COLUMN=STORE/MODEL/TABLE"),
        ({"train.pretrained": "device={}s"}, "no table 'shop/idss'"),
        ({"train.pretrained": "device={}", "model.width": "4"}, "width 8, and model.width is 4"),
        ({"train.pretrained": "device={}"}, "none of the .* training ids of device"),
        ({"train.frozen": "true"}, "needs train.pretrained"),
    ],
)
def test_a_table_that_cannot_serve_is_named_before_anything_is_written(tmp_path, settings, message):
    path = stored(tmp_path, ["x", "y", "z"], 8)[2]
    with pytest.raises(RecpodError, match=message):
        recpod.train(
            shop_rows(), tmp_path / "run", settings={n: v.format(path) for n, v in settings.items()}
        )
    assert not (tmp_path / "run").exists()
