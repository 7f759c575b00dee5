"""The prepared folder: resuming it, refusing it, and training from it."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import recpod
from recpod import RecpodError
from recpod.bundle import heldout
from recpod.data.dataset import load_dataset
from recpod.data.prepare import budget, events, job, journal
from recpod.fs import atomic
from recpod.io.settings import DataConfig
from recpod.tasks.histories.users import read_users
from samples import SMALL_HSTU, cli, shop_log, shop_rows, vector_of

DYING = """
import json, os, sys
import recpod
from recpod.data.prepare import job, reader

reader.PIECE_BYTES, job.COMMIT_SECONDS, add = 4096, 0, job._Job._add

def dying(self, piece):
    add(self, piece)
    if piece.place == (1, 3):
        self._journal._synced.result()
        for name in self._journal.sizes:
            self._journal.flushed(name)
        os.kill(os.getpid(), 9)

job._Job._add = dying
data, out, settings = sys.argv[1:]
recpod.prepare(data, out, skip_bad=True, settings=json.loads(settings))
"""


def in_files(folder, table):
    folder.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(table)), 2)):
        (folder / f"{index}.csv").write_text(table.iloc[rows].to_csv(index=False) + "torn\n")
    return folder


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rated_log():
    log = shop_log()
    return log.append_column("rating", [np.arange(len(log)) % 5 + 1])


LIKED = {"data.actions": ["rating>=4", "rating=1"]}


@pytest.mark.parametrize(
    ("table", "settings"), [(shop_log, {}), (rated_log, LIKED), (shop_rows, {})]
)
def test_a_kill_loses_one_piece_and_changes_no_byte(table, settings, tmp_path, small, monkeypatch):
    data = in_files(tmp_path / "data", table().to_pandas(integer_object_nulls=True))
    out = tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", DYING, data, out, json.dumps(settings)])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(RecpodError, match="not prepared to the end"):
        recpod.inspect(out)
    small(piece=4096, head=200_000)
    add, places = job._Job._add, []
    monkeypatch.setattr(job._Job, "_add", lambda *a: places.append(a[1].place) or add(*a))
    recpod.prepare(data, out, skip_bad=True, settings=settings)
    assert places[0] == (1, 3)
    recpod.prepare(data, tmp_path / "whole", skip_bad=True, settings=settings)
    assert files_of(out) == files_of(tmp_path / "whole")


def test_work_in_another_layout_is_thrown_away(tmp_path, monkeypatch):
    data, out = in_files(tmp_path / "data", shop_log().to_pandas()), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_LAYOUT", 1)
        patch.setattr(events, "_spill_file", str)
        patch.setattr(budget, "_SORTING", 10**9)
        with pytest.raises(RecpodError, match="Sorting the longest history"):
            recpod.prepare(data, out, skip_bad=True)
    assert recpod.prepare(data, out, skip_bad=True) == recpod.inspect(data, skip_bad=True)


def test_a_folder_gives_the_actions_that_it_holds_and_no_others(tmp_path):
    recpod.prepare(rated_log(), rated := tmp_path / "rated", settings=LIKED)
    stored = tuple(LIKED["data.actions"])
    for config, kind in [
        (DataConfig(), None),
        (DataConfig(), "events"),
        (DataConfig(actions=stored), None),
    ]:
        dataset = load_dataset(rated, config, kind)
        assert dataset.config.actions == stored
        assert set(dataset.content.actions.tolist()) == {0, 1, 2}
    for actions in (stored[:1], stored[::-1], ("rating>=3",)):
        with pytest.raises(
            RecpodError, match=r"prepared with the actions \['rating>=4', 'rating=1"
        ):
            load_dataset(rated, DataConfig(actions=actions))
    for table in (rated_log, shop_rows):
        recpod.prepare(table(), plain := tmp_path / table.__name__)
        with pytest.raises(RecpodError, match="prepared without actions"):
            load_dataset(plain, DataConfig(actions=stored))


def test_too_little_memory_or_disk_is_named_and_the_work_is_kept(tmp_path, small, monkeypatch):
    small(piece=4096)
    data, out = in_files(tmp_path / "data", shop_log().to_pandas()), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(budget, "_PER_ID", 1_000_000)
        with pytest.raises(RecpodError, match=r"users and items .* `memory` is 700 MB"):
            recpod.prepare(data, out, skip_bad=True, memory="700MB")
    with monkeypatch.context() as patch:
        patch.setattr(job, "_ESTIMATE_BYTES", 0)
        patch.setattr(job.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        with pytest.raises(RecpodError, match=r"has room for .* needs about"):
            recpod.prepare(data, out, skip_bad=True)
    assert recpod.prepare(data, out, skip_bad=True) == recpod.inspect(data, skip_bad=True)


def test_mistakes_are_named_and_overwrite_nothing(tmp_path):
    shop_log().to_pandas().to_csv(data := tmp_path / "log.csv", index=False)
    summary = json.loads(cli("prepare", data, "--out", out := tmp_path / "out", "--json").stdout)
    assert recpod.prepare(data, out) == summary == recpod.inspect(tmp_path)
    for call, message in [
        (lambda: recpod.prepare(data, tmp_path), "holds other files"),
        (lambda: recpod.prepare(data, out, ignore_cols=[2]), "other files or settings"),
        (lambda: recpod.prepare(data, out, memory="lots"), "a size such as"),
        (lambda: recpod.prepare(data, out, memory="64MiB"), "700 MB or more"),
        (lambda: recpod.prepare(data, out, settings={"data.split": "time"}), "when training"),
        (lambda: recpod.inspect(out, where=["item=1"]), r"data\.where.*recpod prepare"),
        (lambda: recpod.inspect([out, data]), "not with raw files"),
        (lambda: recpod.train(out, tmp_path / "run", model="dlrm"), "prepared as an event log"),
    ]:
        with pytest.raises(RecpodError, match=message):
            call()
    fcntl.flock(held := os.open(out, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(RecpodError, match="Another process"):
        recpod.prepare(data, out)
    os.close(held)


@pytest.mark.parametrize("name", ["events", "order/2024.csv", ".preparing/notes.txt"])
def test_a_users_file_in_an_unfinished_folder_is_never_replaced(name, tmp_path):
    (tmp_path / ".preparing").mkdir()
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("mine")
    with pytest.raises(RecpodError, match="is in the way"):
        recpod.prepare(shop_log(), tmp_path)
    assert file.read_text() == "mine"


def test_publishing_that_was_cut_short_is_done_again(tmp_path, monkeypatch):
    rows = shop_rows(300).to_pandas(integer_object_nulls=True).assign(time=-np.arange(300))
    write_json = atomic.write_json

    def failing(target, value):
        if target.name == "prepared.json":
            raise OSError("cut short")
        write_json(target, value)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write_json", failing)
        with pytest.raises(RecpodError, match="cut short"):
            recpod.prepare(rows, tmp_path / "out", time_col="time")
    assert (tmp_path / "out/order").exists()
    for folder in ("out", "fresh"):
        recpod.prepare(shop_log(), tmp_path / folder)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        (shop_log, {}),
        (rated_log, LIKED),
        (
            lambda: (
                shop_rows(300).to_pandas(integer_object_nulls=True).assign(time=-np.arange(300))
            ),
            {"data.time_col": "time"},
        ),
    ],
)
def test_damage_to_any_file_is_noticed(table, settings, tmp_path):
    recpod.prepare(table(), out := tmp_path / "out", settings=settings)
    for name, content in files_of(out).items():
        for damaged in (content[:-9], content[:8] + bytes([content[8] ^ 64]) + content[9:]):
            (out / name).write_bytes(damaged)
            with pytest.raises(RecpodError, match="is damaged"):
                recpod.inspect(out)
        (out / name).write_bytes(content)
    (out / "prepared.json").write_text('{"format": "recpod-prepared/2", "key_scheme": ""}')
    with pytest.raises(RecpodError, match="Upgrade recpod"):
        recpod.inspect(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["events", "rows"])
def test_training_from_the_stream_gives_the_same_run_and_warm_start(kind, tmp_path, small):
    table, settings = shop_log().to_pandas(), SMALL_HSTU | {"data.split": "time"}
    if kind == "rows":
        times = 1_700_000_000 + np.random.default_rng(0).permutation(4000)
        table, settings = (
            shop_rows().to_pandas(integer_object_nulls=True).assign(timestamp=times),
            {},
        )
    earlier = table[table.timestamp < table.timestamp.quantile(0.7)]

    def runs(name, old, new):
        first, second = tmp_path / f"{name}-old", tmp_path / f"{name}-new"
        recpod.train(old, first, epochs=1, settings=settings)
        metrics = recpod.train(new, second, epochs=1, warm_start=first)
        return second, {n: scores for n, scores in metrics.items() if n not in ("train", "refit")}

    plain, wanted = runs("memory", earlier, table)
    small(piece=4096, head=1 << 24, part=301)
    recpod.prepare(earlier, tmp_path / "a")
    recpod.prepare(table, tmp_path / "b")
    before = files_of(tmp_path / "b")
    streamed, scored = runs("stream", tmp_path / "a", tmp_path / "b")
    np.testing.assert_array_equal(vector_of(streamed), vector_of(plain))
    for metrics in (scored, wanted):
        del metrics["protocol"]["warm_start"]
    assert scored == wanted
    assert files_of(tmp_path / "b") == before
    assert recpod.evaluate(streamed, tmp_path / "b") == recpod.evaluate(plain, table)
    cases = [heldout.read(run) for run in (plain, streamed)]
    if kind == "events":
        assert (cases[0], read_users(plain)) == (cases[1], read_users(streamed))
    else:
        np.testing.assert_array_equal(
            *(recpod.predict(plain, heldout_rows) for heldout_rows in cases)
        )
