"""Preparing in many tasks gives the bytes and the errors of one machine. Here they run in turn."""

import contextlib
import pickle
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recpod
from prepare_samples import FILES, LOG, NOTED, SHAPING, csv
from recpod import RecpodError
from recpod.data.prepare.spread import segments
from recpod.distributed import cluster
from recpod.keys.scheme import key_of
from samples import shop_rows
from services import object_storage


class InTurn:
    cores = 3

    def map(self, function, shared, jobs):
        for job in jobs:
            yield copied(function(*copied((shared, job))))


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(autouse=True)
def in_turn(monkeypatch, small):
    small(piece=700)
    monkeypatch.setattr(segments, "_TASKS_PER_CORE", 1)
    monkeypatch.setattr(cluster, "connected", lambda _: contextlib.nullcontext(InTurn()))


def outcome(data, out, **options):
    """The files, or the error."""
    try:
        recpod.prepare(data, out, **options)
    except RecpodError as error:
        return str(error)
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


def both(folder, *contents, **settings):
    data = [Path(folder, f"data{number}") for number in range(len(contents))]
    for path, content in zip(data, contents, strict=True):
        path.write_bytes(content)
    alone = outcome(data, Path(folder, "alone"), settings={"data": settings})
    assert outcome(data, Path(folder, "spread"), settings={"data": settings}, ray="x") == alone
    return alone


@pytest.mark.parametrize("name", FILES)
def test_any_file_gives_the_same_bytes(name, tmp_path):
    assert isinstance(both(tmp_path, FILES[name]()), dict)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(shaping=SHAPING, cut=st.integers(100, 399), cores=st.integers(1, 4))
def test_any_shaping_of_several_files_gives_the_same_bytes(shaping, cut, cores, monkeypatch):
    monkeypatch.setattr(InTurn, "cores", cores)
    log = LOG.assign(user=LOG.user.where(LOG.index % 23 > 0), session=LOG.index // 9)
    log["device"] = np.where(LOG.index % 3, "phone", "desk")
    with tempfile.TemporaryDirectory() as folder:
        result = both(folder, csv(log[:cut]), log[cut:].to_parquet(), **shaping)
    assert isinstance(result, dict) or "No event is left" in result


ROWS = shop_rows(400).to_pandas(integer_object_nulls=True)
ODD = {
    "unreadable rows": (csv(NOTED) + b"1,2,3,never,\nshort\n" * 20, {"skip_bad": True}),
    "a late column": (csv(LOG.assign(rating=LOG.rating.where(LOG.index > 300))), {}),
    "a late choice": (csv(ROWS.assign(x=["2"] * 300 + ["1,5"] * 100)), {}),
    "pieces without events": (csv(LOG) + b",,3,\n" * 600, {}),
    "one user": (csv(LOG.assign(user="only")), {}),
    "equal times": (csv(ROWS.assign(time=LOG.time // 400_000 * 400_000)), {}),
    "two labels": (csv(ROWS.assign(liked=LOG.rating % 2)), {"other_label_cols": ["liked"]}),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_data_gives_the_same_bytes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content, settings = ODD[name]
    assert isinstance(both(".", content, **settings), dict)


TWO_OF_ONE_KEY = ["pear", *["plum"] * 398, str(key_of("pear"))]
NUMBERED = [f"u{n}" for n in range(400)]
REFUSED = {
    "line 302.* not a time": LOG.assign(time=["13/01/2024"] * 300 + ["01/13/2024"] * 100),
    "line 202.* another unit": LOG.assign(time=LOG.time * np.repeat([1, 1000], 200)),
    "line 401.* third label": pd.DataFrame({"label": [1, 0] * 150 + [1] * 99 + [-1], "x": 1}),
    "'item'.* share the key": LOG.assign(item=TWO_OF_ONE_KEY),
    "'user'.* share the key": LOG.assign(user=TWO_OF_ONE_KEY),
    "'x'.* share the key": pd.DataFrame({"label": LOG.rating % 2, "x": TWO_OF_ONE_KEY}),
    "user 'deleted' .* 25%": LOG.assign(user=np.where(LOG.index % 4, NUMBERED, "deleted")),
    "item '-1' .* 25%": LOG.assign(item=np.where(LOG.index % 4, LOG.index, -1)),
    "both '7' and '7.0'": LOG.assign(item=["7.0", "7.5", *["8"] * 397, "7"]),
    "in the future": LOG.assign(time=[*LOG.time[:399], 4_102_358_400]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_only_the_whole_shows_is_refused_alike(message, tmp_path):
    assert re.search(message, both(tmp_path, csv(REFUSED[message])))


@pytest.mark.parametrize("agrees", [True, False])
def test_titles_are_kept_alike_unless_they_differ_from_row_to_row(agrees, tmp_path):
    rows = (f"u{n % 31},i{n % 7},{n},Tea pot {n % 7 if agrees else n}\n" for n in range(400))
    files = both(tmp_path, ("user,item,time,title\n" + "".join(rows)).encode())
    assert ("titles.parquet" in files) == agrees


def test_a_repeated_command_parses_only_what_was_left_or_torn(tmp_path, monkeypatch):
    (path := tmp_path / "log.csv").write_bytes(csv(LOG))
    write, names = segments._write, []

    def failing_once(plan, store, name, pieces):
        names.append(name)
        if len(names) == 3:
            raise OSError(28, "No space left on device")
        return write(plan, store, name, pieces)

    monkeypatch.setattr(segments, "_write", failing_once)
    assert "No space left" in outcome(path, tmp_path / "out", ray="x")
    (torn,) = tmp_path.glob(f"out/.preparing/*/first/{names[0]}.events")
    torn.write_bytes(bytes(torn.stat().st_size))
    monkeypatch.setattr(InTurn, "cores", 2)
    assert outcome(path, tmp_path / "out", ray="x") == outcome(path, tmp_path / "alone")
    assert len(names) == len(set(names)) + 2 > 4


def test_it_reads_and_writes_object_storage(tmp_path, small):
    small(piece=6000)
    with object_storage("gs", tmp_path) as bucket:
        (bucket / "log.csv").write_bytes(csv(LOG))
        data, out = str(bucket / "log.csv"), bucket / "out"
        summary = recpod.prepare(data, str(out), ray="x")
        stored = {name: (out / name).read_bytes() for name in out.files()}
        assert stored == outcome(data, tmp_path / "alone")
        assert recpod.prepare(data, str(out), ray="x") == summary == recpod.inspect(str(out))
        with pytest.raises(RecpodError, match="holds other files"):
            recpod.prepare(data, str(bucket), ray="x")


def test_a_table_in_memory_is_refused(tmp_path):
    assert "every node can read" in outcome(LOG, tmp_path, ray="x")
