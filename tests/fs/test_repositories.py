"""Exporting, serving and pruning, on a disk and on object storage."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import recpod
from clients import send
from recpod import RecpodError
from recpod.errors import WriteError
from recpod.fs import drafts, versions
from recpod.fs.folder import open_folder
from recpod.fs.objects import Url
from samples import cycle_log, trend_log
from services import eventually, python

POLLING = {"http_port": 0, "model_control_mode": "poll", "poll_seconds": 0.1}


@pytest.fixture
def model(place):
    return open_folder(Path(place, "m"))


@pytest.fixture
def export(counts_run, place):
    def several(count=1, **options):
        return [str(recpod.export(counts_run, place, "m", **options)) for _ in range(count)]

    return several


def numbers(paths):
    return [int(Path(path).name) for path in paths]


def served(server):
    return send(server, "/v2/models/m")[1].get("versions")


def withdrawn(server):
    return send(server, "/v1/models/m/withdrawn")[1]["items"]


def best(server):
    reply = send(server, "/v1/models/m/recommend", {"history": [], "k": 20})[1]
    return {item["id"] for item in reply["items"]}


def copy_into(folder, source, inside):
    for file in filter(Path.is_file, source.rglob("*")):
        folder.write(f"{inside}/{file.relative_to(source)}", file.read_bytes())


def test_exports_at_once_each_keep_a_version_of_their_own(place, tmp_path, monkeypatch):
    runs, together = [tmp_path / str(n) for n in range(4)], threading.Barrier(4, timeout=60)
    for number, run in enumerate(runs):
        recpod.train(cycle_log()[10 * number :], run, model="popularity")
    listed, waited = versions._versions, threading.local()

    def listed_together(model):  # so that all four want the same number
        listing = listed(model)
        if not hasattr(waited, "place"):
            waited.place = together.wait()
        return listing

    monkeypatch.setattr(versions, "_versions", listed_together)
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda run: recpod.export(run, place, "m"), runs))
    assert len(set(paths)) == 4
    for run, path in zip(runs, paths, strict=True):
        assert recpod.load(path).bundle.manifest == recpod.load(run).bundle.manifest
    assert not [name for name in open_folder(Path(place)).files() if "/." in name]


@pytest.mark.parametrize("name", ["2022/sales.csv", "2022/manifest.json", "notes.txt"])
def test_export_refuses_a_folder_of_other_files(place, model, export, name):
    model.write(name, b"{}")
    for force in (False, True):
        with pytest.raises(RecpodError, match=f"is not a model's folder.*{name}"):
            export(force=force)
    assert recpod.prune(place, keep=1) == [] and model.files() == [name]


def test_export_and_prune_leave_a_triton_repositorys_own_files(place, model, export):
    theirs = {
        "m/config.pbtxt": b'backend: "python"  # ours',
        "m/labels.txt": b"a",
        "m/1/model.py": b"class TritonPythonModel: ...",
        "detector/config.pbtxt": b"a_field_of_tomorrow: 1",
        "detector/1/model.plan": b"x",
        "detector/2/model.plan": b"y",
    }
    root = open_folder(Path(place))
    for name, content in theirs.items():
        root.write(name, content)
    assert numbers(export(3, format="triton")) == [2, 3, 4]
    model.write("2/__pycache__/model.cpython-312.pyc", b"Triton compiled it")
    model.write("3/model.py", b"the operator rewrote it")
    assert numbers(recpod.prune(place, keep=1)) == [2]
    assert {name: root.read(name) for name in theirs} == theirs
    assert model.names() == ["1", "3", "4", "config.pbtxt", "labels.txt"]


def test_prune_deletes_only_what_it_wrote_and_can_read(place, model, export):
    assert export(7) == [f"{place}/m/{number}" for number in range(1, 8)]
    model.write(
        "2/manifest.json",
        json.dumps(json.loads(model.read("2/manifest.json")) | {"format": 2}).encode(),
    )
    model.write("3/dense.safetensors", b"torn")
    model.write("4/tables/.notes", b"mine")
    model.remove(model.files("5"), "5")
    model.write("5/sales.csv", b"mine")
    before = model.files()
    assert recpod.prune(place, keep=10) == [] and model.files() == before
    assert list(map(str, recpod.prune(place, keep=1))) == [f"{place}/m/1", f"{place}/m/6"]
    assert model.files() == [name for name in before if name[0] not in "16"]


def test_prune_keeps_the_bases_of_every_delta_that_stays(place, model, export):
    for options in ({}, {"delta": True}, {}, {"delta": True}, {}, {"delta": True}):
        export(**options)
    model.write("2/delta.json", b'{"format": 2}')
    assert numbers(recpod.prune(place, keep=1)) == [3, 4]
    assert model.names() == ["1", "2", "5", "6", "config.pbtxt"]


def test_decisions_reach_other_servers_and_outlast_a_restart(place, counts_run, export):
    export(2)
    with recpod.serve(place, **POLLING) as first, recpod.serve(place, **POLLING) as second:
        export()
        eventually(lambda: served(first) == served(second) == ["3"])
        assert recpod.verify(counts_run, first.url, name="m", rows=20)["passed"]
        everything = best(first)

        def withdraw(server, item):
            assert send(server, "/v1/models/m/withdraw", {"items": [item]})[1]["saved"]
            assert item not in best(server)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(withdraw, (first, second), ("i1", "i2")))
        eventually(lambda: best(first) == best(second) == everything - {"i1", "i2"})
        reply = send(first, "/v2/repository/models/m/rollback", b"")
        assert reply == (200, {"name": "m", "versions": ["2"], "saved": True})
        eventually(lambda: served(second) == ["2"])
        assert numbers(recpod.prune(place, keep=1)) == [1]
    with recpod.serve(place, http_port=0) as server:
        assert served(server) == ["2"] and withdrawn(server) == ["i1", "i2"]


@pytest.mark.parametrize(("part", "state"), [("", "m/serving.json"), ("bundle", "m.serving.json")])
def test_a_run_or_a_bundle_alone_keeps_its_withdrawals(place, counts_run, part, state):
    copy_into(root := open_folder(Path(place)), counts_run / part, "m")
    before, path = root.files(), f"{place}/m"
    with recpod.serve(path, **POLLING) as first, recpod.serve(path, **POLLING) as second:
        assert send(first, "/v1/models/m/withdraw", {"items": ["i1"]})[1]["saved"]
        eventually(lambda: "i1" not in best(second))
    with recpod.serve(path, http_port=0) as server:
        assert withdrawn(server) == ["i1"]
    assert root.files() == sorted([*before, state])


@pytest.mark.parametrize("failing", ["write", "rewrite"])
def test_a_decision_that_cannot_be_saved_changes_nothing(
    place, model, export, failing, monkeypatch
):
    def full(*_):
        raise WriteError("No space left.")

    export(2)
    with recpod.serve(place, http_port=0) as server:
        send(server, "/v1/models/m/withdraw", {"items": ["i1"]})
        items, stored = best(server), model.read("serving.json")
        with monkeypatch.context() as patch:
            patch.setattr(type(model), failing, full)
            for route, body in [
                ("/v1/models/m/withdraw", {"items": ["i2"]}),
                ("/v1/models/m/restore", {"items": ["i1"]}),
                ("/v2/repository/models/m/rollback", {}),
            ]:
                status, reply = send(server, route, body)
                assert status == 503 and "could not be saved. No space left" in reply["error"]
        assert (served(server), best(server), model.read("serving.json")) == (["2"], items, stored)
        send(server, "/v1/models/m/withdraw", {"items": ["i3"]})
        assert withdrawn(server) == ["i1", "i3"]


def test_a_poll_that_could_not_read_a_decision_is_repeated(prefix, counts_run, monkeypatch):
    def fail_once(url):
        monkeypatch.setattr(Url, "read_bytes", read)
        raise RecpodError("The storage is away.")

    recpod.export(counts_run, str(prefix), "m")
    with recpod.serve(str(prefix), **POLLING) as server:
        read, state = Url.read_bytes, {"format": 1, "withdrawn": ["i1"], "rolled_back": {}}
        monkeypatch.setattr(Url, "read_bytes", fail_once)
        (prefix / "m/serving.json").write_bytes(json.dumps(state).encode())
        eventually(lambda: withdrawn(server) == ["i1"])


PAUSED_EXPORT = """
    from recpod.cli.main import main
    from recpod.exports import version
    from recpod.fs.objects import Url

    def pausing(function):
        def paused(*arguments):
            function(*arguments)
            print("paused", flush=True)
            sys.stdin.readline()
        return paused

    if "://" in sys.argv[4]:
        Url.upload = pausing(Url.upload)
    else:
        version._copy = pausing(version._copy)
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_dead_exports_files_are_swept_and_a_live_ones_are_not(
    place, model, export, counts_run, ending, monkeypatch
):
    def unfinished():
        return [name for name in model.files() if name.split("/")[0] not in finished]

    export()
    command = python(PAUSED_EXPORT, "export", counts_run, "--to", place, "--name", "m")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            finished = {"config.pbtxt", "1"}
            assert (begun := unfinished())
            with recpod.serve(place, http_port=0) as server:
                assert served(server) == ["1"]
            finished |= {Path(*export()).name}
            recpod.prune(place)
            assert unfinished() == begun
            process.send_signal(ending)
            assert process.wait(60) == (143 if ending == signal.SIGTERM else -9)
        finally:
            process.kill()
    assert unfinished() == ([] if ending == signal.SIGTERM else begun)
    monkeypatch.setattr(versions, "ABANDONED_SECONDS", -1)  # as on the next day
    finished |= {Path(*export()).name}
    assert unfinished() == []


def test_a_sweep_spares_a_whole_version_and_files_that_no_claim_lists(
    prefix, counts_run, monkeypatch
):
    recpod.export(counts_run, str(prefix), "m")
    model, claim = prefix / "m", f".{'0' * 24}.claim"
    before = set(model.files())
    for name in ("2/dense.safetensors", "2/notes.txt"):
        (model / name).write_bytes(b"x")
    for number in "12":
        (model / number / claim).write_bytes(b"dense.safetensors\nmanifest.json")
    monkeypatch.setattr(versions, "ABANDONED_SECONDS", -1)
    assert recpod.prune(str(prefix)) == []
    assert set(model.files()) == before | {"2/notes.txt"}


def test_a_draft_without_a_lock_is_swept_after_a_day(tmp_path):
    for name in (".0123456789ab.draft", ".ba9876543210.draft", ".notes.draft"):
        (tmp_path / name).mkdir()
    for name in (".0123456789ab.draft", ".notes.draft"):
        os.utime(tmp_path / name, (0, 0))
    drafts.sweep_drafts(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".ba9876543210.draft", ".notes.draft"}


def test_another_signature_needs_force(place, model, export, rows_run):
    export()
    before = model.files()
    with pytest.raises(RecpodError, match="scores labelled rows.*recommends items.*force=True"):
        recpod.export(rows_run, place, "m")
    assert model.files() == before
    recpod.export(rows_run, place, "m", force=True)
    recpod.export(rows_run, place, "m", delta=True)
    assert [model.has(f"{number}/forced.txt") for number in "123"] == [False, True, True]
    with pytest.raises(RecpodError, match=f"cannot replace {place}/m/3"):
        export()
    seals = {n: json.loads(model.read(f"{n}/manifest.json"))["sha256"] for n in "23"}
    state = {"format": 1, "withdrawn": [], "rolled_back": seals}
    model.write("serving.json", json.dumps(state).encode())
    assert numbers(export()) == [4] and not model.has("4/forced.txt")
    assert numbers(recpod.prune(place, keep=1)) == [1, 2, 3]


@pytest.mark.slow
def test_the_gate_reads_a_delta_and_a_refitted_run_wherever_they_are(blended_run, place):
    toy, models = f"{place}/toy", f"{place}/models"
    recpod.train(trend_log(70), toy, model="popularity")
    for _ in range(2):
        recpod.export(blended_run, models, "m", delta=True)
    with pytest.raises(RecpodError, match="worse than version 2, on lists for the next visit"):
        recpod.export(toy, models, "m")
