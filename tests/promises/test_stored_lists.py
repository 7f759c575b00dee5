"""What a shop stores: signals, two stages, several labels, titles and a server's histories."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import recpod
from archives import TINY, TINY_DLRM, add_archive, each_release, recorded, scores, unpack
from clients import send
from recpod.data.dataset import load_dataset
from recpod.io.settings import DataConfig
from samples import item_file, rated_log, trend_log

COUNTING = ("trending", "again", "itemknn", "ease", "als")
USERS = {"user": list(range(120)), "region": [f"r{n % 3}" for n in range(120)]}
LIVE = {"user": "new", "new_only": True, "k": 99}


def impressions():
    log = rated_log()[:1500].drop_null()
    rating = log["rating"].to_numpy()
    labels = {"clicked": (rating > 1).astype(int), "liked": (rating > 4).astype(int)}
    return pa.table(log.drop_columns("rating").to_pydict() | labels | {"seconds": 9 * rating})


def answers(folder):
    first, both = (recpod.load(folder / "runs" / name) for name in ("first", "both"))
    predicted = recpod.predict(folder / "runs/labels", folder / "rows.csv")[:20]
    return {
        "next days": scores(first.recommend(user=3, k=99)),
        "next event": scores(first.recommend(["i4", "i5"], k=99, where=["group!=g1"])),
        "similar": scores(first.similar("i4")),
        "two stages": scores(both.recommend(user=3)),
        "labels": {str(n): value for n, value in enumerate(predicted.ravel().tolist())},
        **{name: scores(recpod.recommend(folder / "runs" / name, user=3)) for name in COUNTING},
    }


def write():
    log = trend_log()
    titled = log.append_column("title", pa.array([f"The {item}" for item in log["item"]]))
    recpod.prepare(titled, "prepared")
    pyarrow.csv.write_csv(impressions(), "rows.csv")
    recpod.train(log, "runs/first", items=item_file(), users=USERS, epochs=2, settings=TINY)
    recpod.train(log, "runs/both", retriever="runs/first", epochs=1, settings={"model.width": 4})
    labels = {"label_col": ["clicked", "liked", "seconds"], "settings": TINY_DLRM}
    recpod.train("rows.csv", "runs/labels", epochs=1, **labels)
    for name in COUNTING:
        recpod.train("prepared", f"runs/{name}", model=name)
    for path in list(Path("runs").rglob("tensorboard")):
        shutil.rmtree(path)
    for path in Path("runs").rglob("report.html"):
        path.unlink()
    recpod.export("runs/first", "models", "m", force=True)
    recpod.import_histories(log[:200], "models.histories.sqlite")
    with recpod.serve("models", http_port=0) as server:
        send(server, "/v1/models/m/items", {"items": [{"id": "i99", "group": "g2"}]})
        send(server, "/v1/models/m/events", {"events": [{"user": "new", "item": "i5", "id": 1}]})
        live = scores(send(server, "/v1/models/m/recommend", LIVE)[1])
    return answers(Path()) | {"live": live}


@each_release("lists")
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


@pytest.mark.slow
def test_runs_give_the_answers_that_they_gave(stored):
    for question, answer in answers(stored).items():
        assert answer == pytest.approx(recorded(stored)[question], abs=1e-3), question


@pytest.mark.slow
def test_a_server_knows_the_events_and_items_that_it_was_sent(stored):
    with recpod.serve(stored / "models", http_port=0) as server:
        listed = scores(send(server, "/v1/models/m/recommend", LIVE)[1])
    assert listed == pytest.approx(recorded(stored)["live"], abs=1e-3)
    assert "i99" in listed
    assert "i5" not in listed


def test_prepared_data_has_its_titles(stored):
    items = load_dataset(stored / "prepared", DataConfig()).items
    assert np.array_equal(items.titles, [f"The {id_}" for id_ in items.ids])


if __name__ == "__main__":
    add_archive(write, "lists")
