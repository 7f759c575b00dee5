"""The cache, and the RAM of one host."""

import gc
import os
import subprocess
import threading
import weakref

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store, Tiers, plan
from recpod.store.kernels.slots import BUSY
from recpod.store.tiers.segment import shared_folder
from services import eventually, python, run_python
from tables import holds, made_up

KEYS, VECTORS = made_up(20_000, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    with Store(path) as store:
        store.add("m/t", (KEYS, VECTORS))
    return path


def hits(table, at, tier="cache"):
    before = table.counters()["tiers"][tier]["hit"]
    assert holds(table, KEYS[at], VECTORS[at])
    return (table.counters()["tiers"][tier]["hit"] - before) / len(KEYS[at])


def test_a_table_that_fits_is_wholly_resident_from_the_first_call(folder):
    for size in (1.0, "100%", "1GiB"):
        assert hits(Store(folder, Tiers(cache=size)).table("m/t"), np.s_[:]) == 1


def test_warming_takes_the_hot_keys_and_then_the_first_rows(folder):
    table = Store(folder, Tiers(cache="10%")).table("m/t", hot_keys=[*KEYS[-500:], 77, KEYS[0]])
    assert hits(table, np.s_[-500:]) == hits(table, np.s_[:1500]) == 1
    assert hits(table, np.s_[1500:2000]) == 0


def test_a_scan_does_not_flush_the_cache_but_a_new_hot_set_takes_it_over(folder):
    table = Store(folder, Tiers(cache="1000 rows")).table("m/t")
    for _ in range(3):
        hits(table, np.s_[:1000])
    for first in range(1000, 20_000, 500):
        hits(table, np.s_[first : first + 500])
    assert hits(table, np.s_[:1000]) > 0.98
    for _ in range(12):
        hits(table, np.s_[5000:5800])
    assert hits(table, np.s_[5000:5800]) > 0.9


def test_prefetched_keys_hit_and_are_not_counted_as_requests(folder):
    table = Store(folder, Tiers(cache="10%")).table("m/t")
    hits(table, np.s_[:2000])
    futures = [table.prefetch(KEYS[9000:9050]) for _ in range(100)]  # more than the queue holds
    for future in futures:
        future.result()
    assert table.counters()["requested"] == 2000
    assert hits(table, np.s_[9000:9050]) == 1


def test_counters_say_what_each_tier_did(folder):
    tiers = Tiers(cache="2 rows", ram="private", ram_size="4 rows")
    table = Store(folder, tiers).table("m/t")
    table.lookup([*KEYS[[0, 0, 1, 2, 2, 3, 50, 50, 50]], 12345])
    rest = {"stale": 0, "down": 0}
    assert table.counters() == {
        "requested": 10,
        "defaulted": 1,
        "tiers": {
            "cache": {"requested": 10, "unique": None, "hit": 3, "missed": 7, **rest},
            "ram": {"requested": 7, "unique": 4, "hit": 3, "missed": 4, **rest},
            "disk": {"requested": 4, "unique": 2, "hit": 3, "missed": 1, **rest},
        },
    }


@pytest.mark.parametrize(
    ("eviction", "low", "high"), [("least_used", 0.95, 1), ("oldest", 0.9, 1), ("random", 0.3, 0.9)]
)
def test_bounded_ram_evicts_by_its_policy(folder, eviction, low, high):
    table = Store(folder, Tiers(ram="private", ram_size="1000 rows", eviction=eviction)).table(
        "m/t"
    )
    for first in range(2000, 10_000, 200):
        share = hits(table, np.s_[:200], "ram")
        hits(table, np.s_[first : first + 200], "ram")
    assert low <= share <= high
    assert table.info()["tiers"]["ram"]["rows"] == 1000


@pytest.mark.parametrize("ram", [{"ram": "private"}, {"ram": "shared", "ram_size": "50%"}])
def test_the_dry_run_gives_the_bytes_that_opening_takes(folder, ram):
    tiers = Tiers(cache="100kB", **ram)
    planned = plan(folder, tiers, keys=10)["tables"][0]["memory"]
    with Store(folder, tiers) as store:
        taken = store.table("m/t").info()["tiers"]
    assert 99_000 < taken["cache"]["bytes"] == planned["process"]["cache"] <= 100_000
    assert taken["ram"]["bytes"] == planned.get("shared", planned["process"])["ram"]
    assert planned["process"]["work"] >= 10 * 16
    on_disk = sum(path.stat().st_size for path in (folder / "m/t/0").glob("[eik]*"))
    assert sum(planned["disk"].values()) == on_disk


def test_a_cache_bounds_the_memory_of_a_table_ten_times_its_size(tmp_path):
    code = """
        import numpy as np, re
        from recpod.store import Store, Tiers
        def anonymous():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        Store(tiers=Tiers(cache=0.5)).add("a/b", ([1], [[1]])).lookup([1, 2])  # loads the kernels
        before = anonymous()
        table = Store(sys.argv[1], Tiers(cache="20MB")).table("m/t")
        for first in range(0, 400_000, 1000):
            table.lookup(np.arange(first, first + 1000))
        print(anonymous() - before)
    """
    if not os.path.exists("/proc/self/status"):  # noqa: PTH110
        pytest.skip("needs Linux")
    Store(tmp_path).add("m/t", (np.arange(400_000), np.ones((400_000, 128), np.float32)))
    assert 15e6 < int(run_python(code, tmp_path)) < 20e6 + 40e6  # the cache, and warming's buffers


def test_models_come_and_go_and_take_their_memory_with_them(tmp_path):
    store, other = Store(tmp_path, Tiers(cache=0.5, ram="private")), Store(tmp_path)
    threads = threading.active_count()
    for name in ("A.10/items", "A.10/users", "A.11/items"):
        store.add(name, (KEYS, VECTORS))
    table, elsewhere = store.table("A.10/items"), other.table("A.10/items")
    arrays = [weakref.ref(each) for each in (*table.chain.tiers, table.chain.ledger)]
    store.remove("A.10")
    gc.collect()
    assert [ref() for ref in arrays] == [None] * 3
    assert other.names() == ["A.11/items"] and os.listdir(tmp_path) == ["A.11"]  # noqa: PTH208
    for handle in (table, elsewhere):
        with pytest.raises(RecpodError, match="A.10/items was removed"):
            handle.lookup([1])
    store.add("A.10/items", ([1], [[2]]))
    assert holds(other.table("A.10/items"), [1], [[2]])
    assert threading.active_count() <= threads


def left_of(*segments):
    """Only these, since other tests may be using the folder."""
    return [file for path in segments for file in shared_folder().glob(f"{path.name}*")]


def segment_of(table):
    return table.chain.tiers[0]._lock._path


def test_processes_share_ram_and_the_last_one_deletes_it(tmp_path):
    code = """
        from recpod.store import Store, Tiers
        table = Store(sys.argv[1], Tiers(ram="shared", ram_size="100 rows")).table("m/t")
        table.prefetch([999]).result()
        table.upsert([999], [[-5]])
    """
    with Store(tmp_path, Tiers(ram="shared", ram_size="100 rows")) as store:
        table = store.add("m/t", (np.arange(1000), np.arange(1000)[:, None]))
        run_python(code, tmp_path)
        assert holds(table, [999], [[-5]])
        assert table.counters()["tiers"]["ram"]["hit"] == 1
        assert left_of(segment := segment_of(table))
    assert not left_of(segment)


def test_shared_ram_that_a_killed_process_left_is_mended_or_deleted(tmp_path):
    code = f"""
        from recpod.store import Store, Tiers
        for name in ("m/t", "m/other"):
            tier = (table := Store(sys.argv[1], Tiers(ram="shared")).table(name)).chain.tiers[0]
            tier._slots.state[{BUSY}] = 1
            globals()[name] = table
        print(tier._lock._path.name, flush=True)
        input()
    """
    Store(tmp_path).add("m/other", ([1], [[1]]))
    with Store(tmp_path, Tiers(ram="shared")) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        with subprocess.Popen(python(code, tmp_path), stdin=-1, stdout=-1) as child:
            others = shared_folder() / child.stdout.readline().decode().strip()
            assert left_of(others, own := segment_of(table))
            child.kill()
        table.upsert(KEYS[:1], VECTORS[:1])
        eventually(lambda: hits(table, np.s_[:], "ram") == 1)
        store.add("m/third", ([1], [[1]]))
    assert not left_of(own, others)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache": "ten"}, "cache must be a size"),
        ({"cache": 1.5}, "up to 100%"),
        ({"cache": 1}, "is bytes.*write '10%'"),
        ({"ram": "reddis://u:secret@host"}, r"not 'reddis://\*\*\*@host'"),
        ({"ram_size": "1GB"}, "needs ram"),
        ({"ram": "private", "eviction": "olders"}, "Did you mean 'oldest'"),
        ({"deadline": 0}, "deadline"),
        ({"ram": "shared"}, "Give the store a path"),
        ({"ram": "private", "ram_size": 0.5}, "cannot evict"),
    ],
)
def test_bad_tiers_are_named(settings, message):
    with pytest.raises(RecpodError, match=message):
        Store(tiers=Tiers(**settings)).add("m/t", ([1], [[1]]))
