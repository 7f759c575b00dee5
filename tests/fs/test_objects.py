"""Objects, and data in them, on a server for S3 and on one for GCS."""

import gzip
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hypothesis
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

import recpod
from recpod import RecpodError
from recpod.fs import object_locks, objects
from recpod.fs.folder import Folder, ObjectFolder, open_folder
from recpod.fs.mirror import mirror
from samples import cli, cycle_log
from services import eventually

NAMES = st.sampled_from(["a", "ab", "d/a", "d/e/é +%2F#?.gz", "d/e/b", "da/a"])


def test_a_folder_of_objects_behaves_as_one_on_a_disk(prefix, tmp_path_factory):
    @hypothesis.settings(max_examples=8)
    @hypothesis.given(st.lists(st.tuples(NAMES, st.none() | st.binary(max_size=2)), max_size=8))
    def check(steps):
        disk = Folder(tmp_path_factory.mktemp("disk"))
        remote = ObjectFolder(prefix / disk.local.name)
        for folder in (disk, remote):
            for name, content in steps:
                folder.remove([name]) if content is None else folder.write(name, content)
            for inside in ("d/e", "d", "da", "missing"):
                folder.remove_if_empty(inside)
        for inside in ("", "d", "d/e", "missing"):
            assert remote.names(inside) == disk.names(inside)
            assert remote.files(inside) == disk.files(inside)
        for name in ("d", *(name for name, _ in steps)):
            assert remote.has(name) == disk.has(name)
            assert not disk.has(name) or remote.read(name) == disk.read(name)

    check()


def test_objects_are_found_as_files_are(prefix, tmp_path):
    for name in ("d/day_10.csv", "d/day_2.csv", "d/x/day_3.csv.gz", "d/_SUCCESS", "d/run/run.json"):
        rows = f"user,item\n{name},a\n".encode()
        (prefix / name).write_bytes(gzip.compress(rows) if name.endswith("gz") else rows)
    pyarrow.parquet.write_table(cycle_log(), tmp_path / "log")
    (prefix / "log.parquet").upload(tmp_path / "log")
    counts = {"d": 3, "d/": 3, "d/*.csv": 2, "d/**/day_3*": 1, "d/day_2.csv": 1, "*.parquet": 1000}
    for pattern, rows in counts.items():
        assert recpod.inspect(f"{prefix}/{pattern}")["rows"] == rows
    with pytest.raises(RecpodError, match=f"No data file is at {prefix}/d/day"):
        recpod.inspect(f"{prefix}/d/day")
    with pytest.raises(RecpodError, match=f"{prefix}/nothing does not exist"):
        recpod.load(f"{prefix}/nothing")


@pytest.mark.slow
def test_wrong_credentials_are_named(s3):
    denied = cli("inspect", f"{s3}/d", env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert denied.returncode == 2 and f"{s3}/d" in denied.stderr and "credentials" in denied.stderr


def test_a_large_file_arrives_whole_or_not_at_all(prefix, tmp_path, monkeypatch):
    (file := tmp_path / "large").write_bytes(content := os.urandom(11 << 20))
    (prefix / "whole").upload(file)
    (prefix / "whole").download(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content

    def interrupted(url, chunks):
        write(url, [next(chunks)])
        raise KeyboardInterrupt

    write = objects.Url._write
    monkeypatch.setattr(objects.Url, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        (prefix / "cut").upload(file)
    assert prefix.children() == ["whole"]


def test_an_interrupted_write_neither_cuts_nor_deletes_an_object(prefix, monkeypatch):
    def interrupted(url, chunks):
        def after_a_signal():
            os.kill(os.getpid(), signal.SIGINT)
            yield from chunks

        write(url, after_a_signal())

    (prefix / "state").write_bytes(b"old")
    write = objects.Url._write
    monkeypatch.setattr(objects.Url, "_write", interrupted)
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        (prefix / "state").write_bytes(b"new")
    signal.signal(signal.SIGINT, inherited)
    eventually(lambda: (prefix / "state").read_bytes() == b"new")


def test_a_copy_sees_every_rewrite_though_the_size_stays(prefix):
    for content in (b"a", b"b", b"c"):
        ObjectFolder(prefix).rewrite("m/state", content)
        assert (mirror(prefix) / "m/state").read_bytes() == content


def test_writers_take_turns(place):
    def add_one(_):
        with folder.locked():
            folder.write("count", b"%d" % (int(folder.read("count")) + 1))

    (folder := open_folder(Path(place))).write("count", b"0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(12)))
    assert folder.read("count") == b"12" and folder.files() == ["count"]


def test_the_lock_of_a_dead_process_holds_until_its_lease_ends(prefix, monkeypatch):
    (prefix / ".locks" / ("0" * 24)).write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(object_locks, "WAIT_SECONDS", 0.3)
        with pytest.raises(RecpodError, match="have held"), object_locks.locked_prefix(prefix):
            pass
    monkeypatch.setattr(object_locks, "LEASE_SECONDS", 0)
    with object_locks.locked_prefix(prefix):
        assert len(prefix.files()) == 1
    assert not prefix.files()
