"""kill -9, a full disk and damaged files lose nothing that was acknowledged."""

import json
import shutil
import subprocess
import time

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store
from recpod.store.ledgers import disk as disk_ledger
from recpod.store.tools import planning
from services import python, run_python
from tables import holds, made_up

KEYS = np.arange(2000)


@pytest.fixture(params=["files", "rocksdb"])
def disk(request):
    if request.param == "rocksdb":
        pytest.importorskip("rocksdict")
    return request.param


def version_of(folder):
    """Every row holds the version that wrote it."""
    with Store(folder) as store:
        table = store.table("m/t")
        assert holds(table, KEYS, np.full((len(KEYS), 8), table.version))
        version = table.version
    assert "m/t" in planning.verify(folder)
    return version


@pytest.mark.slow
def test_a_writer_killed_at_any_moment_keeps_what_it_acknowledged(tmp_path, disk):
    code = """
        import numpy as np
        from recpod.store import Store
        from recpod.store.ledgers import disk as disk_ledger
        disk_ledger.LEAST_LOG_BYTES = 200_000
        store = Store(sys.argv[1])
        table = store.table("m/t")
        while True:
            rows = np.arange(2000), np.full((2000, 8), version := table.version + 1)
            table.upsert(*rows) if version % 5 else store.add("m/t", rows, replace=True)
            print(version, flush=True)
    """
    with Store(tmp_path) as store:
        store.add("m/t", (KEYS, np.zeros((2000, 8))), disk=disk)
    for delay in np.random.default_rng(0).uniform(0, 0.1, 5):
        with subprocess.Popen(python(code, tmp_path), stdout=subprocess.PIPE) as writer:
            first = writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        assert version_of(tmp_path) in (acknowledged, acknowledged + 1)


@pytest.mark.slow
def test_a_crash_before_each_sync_leaves_one_version_or_the_next(tmp_path, disk):
    """A child for each step of an import, an update, a compaction and a replacement."""
    code = """
        import itertools, os, shutil, signal
        import numpy as np
        from recpod.store import Store
        from recpod.store.ledgers import disk as disk_ledger
        disk_ledger.LEAST_LOG_BYTES = 100_000
        rows = lambda version: (np.arange(2000), np.full((2000, 8), version))
        Store().add("warm/up", rows(0)).upsert(*rows(1))
        for step in itertools.count():
            if not (child := os.fork()):
                syncs, sync = itertools.count(), os.fsync
                os.fsync = lambda fd: os.kill(os.getpid(), 9) if next(syncs) == step else sync(fd)
                store = Store(f"{sys.argv[1]}/{step}")
                table = store.add("m/t", rows(0), disk=sys.argv[2])
                for version in (1, 2, 3):
                    print(step, version - 1, flush=True)
                    if version < 3:
                        table.upsert(*rows(version))
                    else:
                        store.add("m/t", rows(3), replace=True)
                os._exit(0)
            if os.waitpid(child, 0)[1] != signal.SIGKILL:
                break
    """
    acknowledged = dict(map(str.split, run_python(code, tmp_path, disk).splitlines()))
    versions = set()
    for folder in tmp_path.iterdir():
        least = int(acknowledged.get(folder.name, -1))
        with Store(folder) as store:
            version = version_of(folder) if store.names() else -1
            assert version in (least, least + 1)
            versions.add(version)
            store.add("m/t", (KEYS, np.full((2000, 8), version + 1)), disk=disk, replace=True)
        assert version_of(folder) == version + 1
        assert not list(folder.rglob("*.draft")) and len(list(folder.glob("m/t/[0-9]*"))) == 1
    assert versions == {-1, 0, 1, 2, 3}


def test_a_full_disk_fails_the_call_and_nothing_else(tmp_path, disk):
    """On a small tmpfs where the system lets a user mount one, and else under a file-size limit."""
    code = """
        import pathlib, resource, shutil
        import numpy as np, pytest
        from recpod import RecpodError
        from recpod.store import Store
        from recpod.store.ledgers import disk as disk_ledger
        small, kept, disk, mounted = sys.argv[1:]
        disk_ledger.LEAST_LOG_BYTES = 1 << 30
        rows = lambda version, count=2000: (np.arange(count), np.full((count, 8), version))
        store = Store(small)
        table = store.add("m/t", rows(0), disk=disk)
        table.upsert(*rows(1))
        if not mounted:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, resource.RLIM_INFINITY))
        full = "Cannot write .*(No space left|File too large)"
        for name in ("m/big", "m/t"):
            with pytest.raises(RecpodError, match=full):
                store.add(name, rows(9, 2_000_000), disk=disk, replace=True)
        assert store.names() == ["m/t"] and not list(pathlib.Path(small).rglob("*.draft"))
        with pytest.raises(RecpodError, match=full):
            for version in range(2, 10_000):
                table.upsert(*rows(version))
        assert table.version == version - 1 > 5
        assert (table.lookup(np.arange(2000)) == version - 1).all()
        shutil.copytree(small, kept)
        print(version - 1)
    """
    if disk == "rocksdb":
        pytest.importorskip("rocksdict")
    small, kept = tmp_path / "small", tmp_path / "kept"
    small.mkdir()
    script = 'mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, small]
    mounted = shutil.which("unshare") and not subprocess.run([*inside, "true"]).returncode
    command = python(code, small, kept, disk, "yes" if mounted else "")
    done = subprocess.run((inside if mounted else []) + command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert version_of(kept) == int(done.stdout)
    with Store(kept) as store:
        assert store.table("m/t").upsert([1], np.ones((1, 8))) == int(done.stdout) + 1


def test_a_compaction_that_fails_does_not_fail_the_update(tmp_path, monkeypatch, caplog):
    Store(tmp_path).add("m/t", ([1], [[1]])).close()
    monkeypatch.setattr(disk_ledger, "LEAST_LOG_BYTES", 0)
    (tmp_path / "m/t/0/emb_vector").write_bytes(b"oops")
    table = Store(tmp_path).table("m/t")
    assert table.upsert([2], [[2]]) == 1 and holds(Store(tmp_path).table("m/t"), [2], [[2]])
    assert "was not compacted" in caplog.text and "do not match their checksum" in caplog.text


def test_any_damaged_file_is_noticed_and_the_table_can_be_removed(tmp_path):
    with Store(tmp_path) as store:
        store.add("m/t", made_up(1)).upsert([1], np.ones((1, 4)))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) == 7
    for path in files:
        whole = path.read_bytes()
        flipped = whole.replace(b"0", b"1") if path.suffix else bytes([whole[0] ^ 1]) + whole[1:]
        for damaged in (flipped, whole[:-3], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(RecpodError, match="damaged"):
                planning.verify(tmp_path) if damaged is flipped else store.table("m/t")
        path.write_bytes(whole)
    (tmp_path / "m/t/table.json").unlink()
    store.remove("m/t")
    assert not list(tmp_path.iterdir())


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    Store(tmp_path).add("m/t", made_up())
    path = tmp_path / "m/t/table.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(RecpodError, match="format 2.*Upgrade"):
        Store(tmp_path).table("m/t")


def test_rocksdb_from_another_time_is_not_believed(tmp_path):
    pytest.importorskip("rocksdict")
    with Store(tmp_path / "s") as store:
        store.add("m/t", ([1], [[1]]), disk="rocksdb")
    shutil.copytree(tmp_path / "s/.rocksdb", tmp_path / "old")
    with store:
        store.add("m/t", ([1], [[2]]), replace=True)
    moved = (tmp_path / "s").rename(tmp_path / "moved")
    with Store(moved) as store:
        assert holds(store.table("m/t"), [1], [[2]])
    shutil.rmtree(moved / ".rocksdb")
    (tmp_path / "old").rename(moved / ".rocksdb")
    with pytest.raises(RecpodError, match="holds other rows"):
        store.table("m/t")
