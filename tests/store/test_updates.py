import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store, Tiers, write_delta
from recpod.store.ledgers import disk as disk_ledger
from services import eventually, run_python
from tables import holds, rocksdb_rows

ROWS = ([7, 8], [[0, 0], [8, 8]])


@pytest.fixture(params=["files", "rocksdb", None])
def store(request, tmp_path):
    if request.param == "rocksdb":
        pytest.importorskip("rocksdict")
    with Store(request.param and tmp_path / "store", Tiers(cache=1.0)) as store:
        store.add("m/t", ROWS, disk=request.param)
        yield store


def test_a_replay_changes_nothing_and_a_gap_or_a_conflict_is_reported(store):
    table = store.table("m/t")
    assert [table.upsert([7], [[v, v]], version=v) for v in (1, 2, 1, 2)] == [1, 2, 2, 2]
    with pytest.raises(RecpodError, match="at version 2.*versions 3 to 4 are missing"):
        table.delete([7], version=5)
    with pytest.raises(RecpodError, match="already has a version 2, with other rows"):
        table.upsert([7], [[9, 9]], version=2)
    assert table.version == 2 and holds(table, [7], [[2, 2]])


def test_the_callers_arrays_can_be_reused(store):
    keys, vectors = np.array([9]), np.ones((1, 2), np.float32)
    store.table("m/t").upsert(keys, vectors)
    keys[:], vectors[:] = 7, 5
    assert store.table("m/t").upsert([9], [[1, 1]], version=1) == 1


def test_deltas_apply_in_order_of_version_and_only_once(store, tmp_path):
    write_delta(tmp_path / "d/10", "m/t", 2, ["sku"], [[2, 2]], deleted=[8])
    write_delta(tmp_path / "d/9", "m/t", 1, [7, "sku"], [[1, 1], [1, 1]])
    write_delta(tmp_path / "d/11", "m/t", 3, deleted=[7])
    assert store.apply(tmp_path / "d") == store.apply([tmp_path / "d/9"]) == {"m/t": 3}
    assert len(store.table("m/t")) == 1 and holds(store.table("m/t"), ["sku"], [[2, 2]])


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        (("m/t", 3, [7], [[2, 2]]), None, "second: .*version 2 is missing"),
        (("m/t", 1, [7], [[2, 2]]), None, "first and .*second are both version 1"),
        (("m/t", 2, [7], [[2, 2, 2]]), None, r"second: .*shape \(1, 2\)"),
        (("m/u", 1, [7], [[2, 2]]), None, "no table 'm/u'"),
        (("m/t", 2, [7], [[2, 2]]), lambda raw: raw[:-3], "second is not a whole delta"),
        (("m/t", 2, [7], [[2, 2]]), lambda raw: raw[:-1] + b"!", "second does not match"),
        (("m/t", 2, [7], [[2, 2]]), lambda raw: raw.replace(b"delta/1", b"delta/2"), "Upgrade"),
    ],
)
def test_one_bad_delta_stops_them_all(tmp_path, arguments, damage, message):
    table = (store := Store()).add("m/t", ROWS)
    write_delta(tmp_path / "first", "m/t", 1, [7], [[1, 1]])
    write_delta(path := tmp_path / "second", *arguments)
    path.write_bytes((damage or bytes)(path.read_bytes()))
    with pytest.raises(RecpodError, match=message):
        store.apply(tmp_path)
    assert table.version == 0


def test_a_slow_read_of_an_old_row_never_reaches_the_cache_after_its_update(tmp_path, monkeypatch):
    store = Store(tmp_path, Tiers(cache="1 rows"))
    table = store.add("m/t", ([8, 7], [[8], [0]]))
    table.upsert([7], [[1]], version=1)
    read, reading, resume = table.chain.ledger.read, threading.Event(), threading.Event()

    def slowly(keys, out):
        found = read(keys, out)
        if not reading.is_set():
            reading.set()
            resume.wait(30)
        return found

    monkeypatch.setattr(table.chain.ledger, "read", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = table.prefetch([7])
        reading.wait(30)
        write = pool.submit(table.upsert, [7], [[2]], version=2)
        eventually(lambda: Store(tmp_path).table("m/t").version == 2)
        resume.set()
        slow.result(), write.result()
    table.upsert([7], [[1]], version=1)
    assert holds(table, [7], [[2]]) and table.counters()["tiers"]["cache"]["hit"] == 1
    store.close()
    assert holds(store.table("m/t"), [7], [[2]])


TIERS = [
    ("files", {}),
    ("files", {"cache": "40 rows", "ram": "private"}),
    ("files", {"cache": "20 rows", "ram": "shared", "ram_size": "60 rows"}),
    ("rocksdb", {"cache": "40 rows", "ram": "redis"}),
    (None, {"cache": "40 rows"}),
]


@pytest.mark.parametrize(("disk", "tiers"), TIERS, ids=str)
def test_readers_see_whole_versions_and_never_an_old_one(
    request, tmp_path, monkeypatch, disk, tiers
):
    if tiers.get("ram") == "redis":
        pytest.importorskip("rocksdict")
        tiers = tiers | {"ram": request.getfixturevalue("redis").url}
    monkeypatch.setattr(disk_ledger, "LEAST_LOG_BYTES", 200_000)
    stores = [Store(disk and tmp_path, Tiers(**tiers)) for _ in "ab"]
    writer = stores[0].add("m/t", (np.arange(100), np.zeros((100, 64))), disk=disk)
    tables, acknowledged = [writer, stores[bool(disk)].table("m/t")], [0]

    def read(seed):
        random, calls = np.random.default_rng(seed), 0
        while acknowledged[0] < 60:
            least = acknowledged[0]
            vectors = tables[seed % 2].lookup(random.zipf(1.2, 200) % 100)
            assert vectors.min() == vectors.max() >= least
            calls += 1
        return calls

    with ThreadPoolExecutor(4) as pool, stores[0], stores[1]:
        readers = [pool.submit(read, seed) for seed in range(4)]
        try:
            for version in range(1, 60):
                rows = np.arange(100), np.full((100, 64), version)
                if version % 20:
                    acknowledged[0] = writer.upsert(*rows)
                else:
                    acknowledged[0] = stores[0].add("m/t", rows, replace=True).version
        finally:
            acknowledged[0] = 60
        assert all(reader.result() for reader in readers)


def test_a_hundred_callers_at_once_all_get_their_own_rows(tmp_path):
    rows = np.arange(5000), np.arange(5000)[:, None].repeat(8, 1)
    table = Store(tmp_path, Tiers(cache="5%", ram="private", ram_size="20%")).add("m/t", rows)

    def call(seed):
        batches = np.random.default_rng(seed).zipf(1.1, (30, 300)) % 5000
        return all(holds(table, keys, rows[1][keys]) for keys in batches)

    with ThreadPoolExecutor(100) as pool:
        assert all(pool.map(call, range(100)))
    assert table.counters()["requested"] == 100 * 30 * 300


@pytest.mark.parametrize("disk", ["files", "rocksdb"])
def test_writers_in_several_processes_take_turns(tmp_path, disk):
    code = """
        from recpod.store import Store, Tiers
        from recpod.store.ledgers import disk as disk_ledger
        disk_ledger.LEAST_LOG_BYTES = 40_000
        table, first = Store(sys.argv[1], Tiers(ram="shared")).table("m/t"), int(sys.argv[2])
        for key in range(first, first + 60):
            table.upsert([key], [[key, key]])
            assert table.lookup(key)[0] == key
    """
    if disk == "rocksdb":
        pytest.importorskip("rocksdict")
    with Store(tmp_path) as store:
        store.add("m/t", width=2, disk=disk)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda first: run_python(code, tmp_path, first), (0, 60, 120)))
    with store:
        assert store.table("m/t").version == len(store.table("m/t")) == 180
        assert holds(store.table("m/t"), np.arange(180), np.arange(180)[:, None].repeat(2, 1))


def test_a_forked_worker_reads_and_writes(tmp_path, redis):
    code = """
        import os
        from recpod.store import Store, Tiers
        store = Store(sys.argv[1], Tiers(cache="1 rows", ram=sys.argv[2]))
        table = store.add("m/t", ([1, 2, 3], [[1], [2], [3]]), disk="rocksdb")
        table.prefetch([1]).result()
        if not (child := os.fork()):
            table.prefetch([2]).result(30)
            os._exit(table.lookup(3)[0] != 3 or table.upsert([3], [[4]]) != 1)
        assert os.waitpid(child, 0)[1] == 0 and table.lookup(3)[0] == 4
    """
    pytest.importorskip("rocksdict")
    run_python(code, tmp_path, redis.url)
    assert rocksdb_rows(tmp_path / ".rocksdb", "hps_et.m.t")[b"\3" + bytes(7)] == b"\0\0\x80@"
