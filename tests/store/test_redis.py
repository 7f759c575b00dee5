import shutil
import signal
import subprocess
import weakref
from urllib.parse import quote

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store, Tiers
from recpod.store.tiers import keeper
from services import Redis, eventually, free_port
from tables import holds, hps_config, hps_mix, hps_redis_rows, made_up

pytest.importorskip("redis")
KEYS, VECTORS = made_up(400)


@pytest.fixture(autouse=True)
def quick_keeper(monkeypatch):
    monkeypatch.setattr(keeper, "PERIOD", 0.05)


def outcome(table, keys=KEYS, vectors=VECTORS):
    """What the RAM tier did with these keys, all of which must come out right."""
    before = table.counters()["tiers"]["ram"]
    assert holds(table, keys, vectors)
    after = table.counters()["tiers"]["ram"]
    return {name for name in ("hit", "missed", "stale", "down") if after[name] > before[name]}


def write_as_hps(client, keys, vectors, partitions=5, tag="hps_et.m.t", key_type="<i8"):
    for name, rows in hps_redis_rows(tag, keys, vectors, partitions, key_type).items():
        client.hset(name, mapping=rows)


def test_the_partition_hash_gives_hps_values():
    from recpod.store.redis.layout import partition_of

    known = {0: 0, 1: 0x0DADBFEEB7D64133, 12345: 0x47404863DC05E5DB, -1: 0xE398180ADC04D6FC}
    assert {key: hps_mix(key) for key in known} == known
    assert partition_of(KEYS, 1000).tolist() == [hps_mix(key) % 1000 for key in KEYS]


@pytest.mark.parametrize(("key_bytes", "key_type"), [(8, "<i8"), (4, "<u4")])
def test_it_writes_hps_layout_and_removes_it(tmp_path, redis, key_bytes, key_type):
    keys, vectors = made_up(30_000) if key_bytes == 8 else (np.arange(400) * 10**7, VECTORS)
    with Store(tmp_path, Tiers(ram=redis.url, partitions=3)) as store:
        table = store.add("m/t", (keys[:100], vectors[:100] + 1), key_bytes=key_bytes)
        table.upsert(keys, vectors)
        table.delete(keys[:9])
        held = {name.decode(): redis.client.hgetall(name) for name in redis.client.keys("hps_et*")}
        assert held == hps_redis_rows("hps_et.m.t", keys[9:], vectors[9:], 3, key_type)
    store.remove("m")
    assert redis.client.keys() == []


def test_a_server_that_dies_hangs_or_comes_back_behind_is_passed_over_and_mended(tmp_path):
    vectors = VECTORS.copy()
    with (
        Redis(tmp_path / "redis") as server,
        Store(tmp_path / "s", Tiers(ram=server.url, deadline=0.2)) as store,
    ):
        table = store.add("m/t", (KEYS, vectors))
        assert outcome(table) == {"hit"}

        server.process.send_signal(signal.SIGSTOP)
        assert outcome(table) == {"down"}
        vectors[:50] += 1
        table.upsert(KEYS[:50], vectors[:50])
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: outcome(table, KEYS, vectors) == {"hit"})

        server.client.save()
        vectors[:50] += 1
        table.upsert(KEYS[:50], vectors[:50])
        server.__exit__()
        assert outcome(table, KEYS, vectors) == {"down"}
        with server:  # from the snapshot, which lacks that update
            eventually(lambda: outcome(table, KEYS, vectors) == {"hit"})


def test_a_tier_that_missed_updates_or_lost_rows_is_not_believed(tmp_path, redis, monkeypatch):
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        table = store.add("m/t", (KEYS, VECTORS + 1))
        with monkeypatch.context() as patch, table.chain._keeping.held():
            patch.setattr(table.chain.tiers[0], "push", lambda table: None)
            Store(tmp_path).table("m/t").upsert(KEYS, VECTORS)
            assert outcome(table) == {"stale"}
        eventually(lambda: outcome(table) == {"hit"})
        with table.chain._keeping.held():
            redis.client.delete("hps_et{hps_et.m.t/p2}v")  # as maxmemory would
            assert outcome(table) == {"hit", "stale"}
        eventually(lambda: outcome(table) == {"hit"})


def test_opening_goes_on_without_a_server_that_is_down(tmp_path, caplog):
    with Store(tmp_path, Tiers(ram=f"redis://:secret@127.0.0.1:{free_port()}")) as store:
        assert outcome(store.add("m/t", (KEYS, VECTORS))) == {"down"}
        assert "is down" in caplog.text and "secret" not in caplog.text + repr(store.tiers)


def test_a_full_server_is_passed_over(tmp_path, caplog):
    keys, vectors = made_up(20_000, 64)
    with (
        Redis(tmp_path / "r", "--maxmemory", "3mb") as server,
        Store(tmp_path / "s", Tiers(ram=server.url)) as store,
    ):
        table = store.add("m/t", (keys, vectors))
        assert "hit" not in outcome(table, keys, vectors) and "maxmemory" in caplog.text
        assert table.upsert(keys[:1], vectors[:1]) == 1


@pytest.mark.parametrize("eviction", ["least_used", "oldest", "random"])
def test_a_capacity_holds_and_new_hot_rows_get_in(tmp_path, redis, eviction):
    tiers = Tiers(ram=redis.url, ram_size="100 rows", eviction=eviction, partitions=2)
    with Store(tmp_path, tiers) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        assert outcome(table, KEYS[:60], VECTORS[:60]) == {"hit"}
        assert outcome(table, KEYS[-10:], VECTORS[-10:]) == {"missed"}
        eventually(lambda: outcome(table, KEYS[-10:], VECTORS[-10:]) == {"hit"})
        table.upsert(KEYS[200:], VECTORS[200:])
        assert outcome(table) == {"hit", "missed"}
        assert [redis.client.hlen(name) for name in redis.client.keys("hps_et*v")] == [50, 50]
        with pytest.raises(RecpodError, match="only a part of m/t"):
            Store(tiers=Tiers(ram=redis.url)).table("m/t").lookup(KEYS)
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        assert outcome(store.table("m/t")) == {"hit"}


def test_a_cluster_spreads_rows_and_loses_only_a_stopped_nodes_share(tmp_path, cluster):
    seeds = f"redis://127.0.0.1:{free_port()},127.0.0.1:{cluster.nodes[1].port}"
    with Store(tmp_path, Tiers(ram=seeds, partitions=12, deadline=0.3)) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        assert outcome(table) == {"hit"}
        assert all(node.client.keys("hps_et*") for node in cluster.nodes)
        assert Store(tiers=Tiers(ram=cluster.url)).names() == ["m/t"]
        for node in cluster.nodes:
            node.process.send_signal(signal.SIGSTOP)
            try:
                assert outcome(table) == {"hit", "down"}
            finally:
                node.process.send_signal(signal.SIGCONT)
            eventually(lambda: outcome(table) == {"hit"})


def test_a_slot_that_moves_is_followed(tmp_path, cluster):
    import redis

    slot = redis.crc.key_slot(b"{hps_et.m.t/p0}")
    source = cluster.nodes[next(at for at in range(3) if slot < 16384 * (at + 1) // 3)]
    target = next(node for node in cluster.nodes if node is not source)

    def move(source, target):
        ids = [node.client.execute_command("CLUSTER", "MYID") for node in (source, target)]
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[0])
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[1])
        source.client.migrate("127.0.0.1", target.port, source.client.keys("*/p0}*"), 0, 5000)
        for node in dict.fromkeys([target, *cluster.nodes]):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", ids[1])

    with Store(tmp_path, Tiers(ram=cluster.url)) as store:
        table, follower = store.add("m/t", (KEYS, VECTORS)), Store(tiers=store.tiers).table("m/t")
        for nodes in ((source, target), (target, source)):
            move(*nodes)
            assert holds(follower, KEYS, VECTORS)
            eventually(lambda: outcome(table) == {"hit"})


def test_a_password_and_tls_as_a_url_and_as_an_hps_config(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    for name in ("ours", "other"):
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = "-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"
        names = "-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:redis.localhost"
        subprocess.run([*make.split(), *files, *names], check=True, capture_output=True)
    pem, key, port, password = tmp_path / "ours.pem", tmp_path / "ours.key", free_port(), "p@s/s:?#"
    tls = (
        "--tls-port",
        port,
        "--tls-cert-file",
        pem,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        pem,
    )
    url = f"rediss://:{quote(password, safe='')}@127.0.0.1:{port}"
    url += f"?ssl_certfile={pem}&ssl_keyfile={key}"
    good = f"{url}&ssl_ca_certs={pem}&ssl_server_name=redis.localhost"
    with Redis(tmp_path / "redis", *tls, password=password) as server:
        with Store(tmp_path / "s", Tiers(ram=good)) as store:
            assert outcome(store.add("m/t", (KEYS, VECTORS))) == {"hit"}
        for bad in (
            server.url,
            good.replace("p%40", "wrong"),
            good.replace(f"certs={pem}", f"certs={tmp_path}/other.pem"),
            good.replace("redis.localhost", "other.localhost"),
        ):
            with pytest.raises(RecpodError, match="refused the connection"):
                Store(tmp_path / "s", Tiers(ram=bad)).table("m/t")
        volatile = {"type": "redis_cluster", "address": f"127.0.0.1:{port}", "password": password}
        volatile |= {"enable_tls": "true", "tls_ca_certificate": "ours.pem"}
        volatile |= {"tls_client_certificate": str(pem), "tls_client_key": str(key)}
        config = hps_config(tmp_path, [(KEYS, VECTORS)], top={"volatile_db": volatile})
        with Store.from_hps(config) as store:
            assert outcome(store.table("dlrm/sparse_embedding0")) == {"hit"}


def test_a_host_without_a_disk_follows_the_writer_and_fails_when_redis_does(tmp_path):
    with Redis(tmp_path / "redis") as server:
        tiers = Tiers(cache=1.0, ram=server.url, deadline=0.2)
        with Store(tmp_path / "s", tiers) as store:
            table = store.add("m/t", (KEYS, VECTORS), default=3, dtype="float16")
            follower = Store(tiers=tiers).table("m/t")
            lagging = Store(tiers=Tiers(cache=1.0, ram=server.url, staleness=600)).table("m/t")
            table.upsert([77, KEYS[0]], np.ones((2, 4)))
            table.delete(KEYS[1:2])
            assert (follower.lookup([77, *KEYS]) == table.lookup([77, *KEYS])).all()
            assert follower.counters()["tiers"]["cache"]["missed"] == 3
            with pytest.raises(RecpodError, match="read from Redis alone"):
                follower.delete([1])
        server.client.delete("hps_et{hps_et.m.t/p2}v")
        with pytest.raises(RecpodError, match="lost rows, and no tier is left"):
            follower.lookup(np.arange(100))
    with pytest.raises(RecpodError, match="is down"):
        follower.lookup(KEYS)
    assert lagging.lookup(KEYS[5:], return_found=True)[1].all()


def test_a_host_without_a_disk_refuses_a_redis_that_went_back(tmp_path):
    with Redis(tmp_path / "redis") as server:
        store = Store(tmp_path / "s", Tiers(ram=server.url))
        readers = [Store(tiers=Tiers(cache=cache, ram=server.url)) for cache in (None, 1.0)]
        with store:
            table = store.add("m/t", (KEYS, VECTORS))
            server.client.save()
            table.upsert(KEYS, VECTORS + 1)
            table.delete(KEYS[:1])
            tables = [reader.table("m/t") for reader in readers]
            assert all(holds(each, KEYS[1:], VECTORS[1:] + 1) for each in tables)
    with server:
        for each in tables * 2:
            with pytest.raises(RecpodError, match="gone back to version 0:.* reader saw 2:"):
                each.lookup(KEYS)
        with store:
            store.table("m/t")
        for each in tables:
            assert holds(each, KEYS[1:], VECTORS[1:] + 1)
            assert not each.lookup(KEYS[0], return_found=True)[1]

        server.client.flushall()  # as a snapshot from before the import would leave it
        for each in tables:
            with pytest.raises(RecpodError, match="has lost m/t"):
                each.lookup(KEYS[1:])
        with Store(tmp_path / "other", store.tiers) as other:  # as many versions, of other rows
            table = other.add("m/t", (KEYS, VECTORS))
            table.delete([1]), table.delete([2])
            with pytest.raises(RecpodError, match="gone back to version 2:"):
                tables[0].lookup(KEYS)
        readers[0].close()
        assert holds(readers[0].table("m/t"), KEYS, VECTORS)


def test_rows_that_hps_wrote_are_read_and_imported(tmp_path, redis):
    write_as_hps(redis.client, KEYS, VECTORS, 13)
    write_as_hps(redis.client, [3, 2**32 - 1], VECTORS[:2], 16, "hps_et.m.short", "<u4")
    alone = Store(tiers=Tiers(ram=redis.url))
    assert alone.names() == ["m/short", "m/t"]
    assert holds(alone.table("m/t"), KEYS, VECTORS)
    assert holds(alone.table("m/short"), [3, -1], VECTORS[:2])
    assert holds(Store(tmp_path).add("a/b", redis.url, from_table="hps_et.m.t"), KEYS, VECTORS)
    with pytest.raises(RecpodError, match="no rows of m/u"):
        alone.table("m/u")
    redis.client.flushall()
    with pytest.raises(RecpodError, match="has lost m/t"):
        alone.table("m/t").lookup(KEYS)


def test_updates_that_only_hps_redis_has_are_never_overwritten_unasked(tmp_path, redis):
    Store(tmp_path).add("m/t", (KEYS, VECTORS - (KEYS == 5)[:, None]))
    write_as_hps(redis.client, KEYS, VECTORS)
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        with pytest.raises(RecpodError, match="the key 5 differs"):
            store.table("m/t")
        assert outcome(store.add("m/t", redis.url, replace=True)) == {"hit"}
    assert len(redis.client.keys("hps_et*")) == 5

    redis.client.flushall()
    write_as_hps(redis.client, KEYS, VECTORS + 1, 11)
    with Store(tmp_path, Tiers(ram=redis.url, overwrite_redis=True)) as store:
        assert outcome(store.table("m/t")) == {"hit"}
    assert len(redis.client.keys("hps_et*")) == 8


def test_two_stores_share_equal_rows_and_never_read_each_others_different_ones(tmp_path, redis):
    with Store(tmp_path / "a", Tiers(ram=redis.url)) as a, Store(tmp_path / "b", a.tiers) as b:
        first, second = (store.add("m/t", (KEYS, VECTORS)) for store in (a, b))
        assert outcome(first) == outcome(second) == {"hit"}
        first.upsert(KEYS, VECTORS + 1)
        second.upsert(KEYS, VECTORS + 2)
        assert outcome(first, KEYS, VECTORS + 1) == {"hit"}
        assert outcome(second, KEYS, VECTORS + 2) == {"stale"}
        a.close()
        eventually(lambda: outcome(second, KEYS, VECTORS + 2) == {"hit"})


def test_a_dead_server_keeps_no_caller_alive(tmp_path):
    """A server's versions would each hold the one before, through a stored error's traceback."""
    table = Store(tmp_path, Tiers(ram=f"redis://127.0.0.1:{free_port()}")).add(
        "a/b", (KEYS, VECTORS)
    )

    def look_up(held):
        table.lookup(KEYS)
        return weakref.ref(held)

    table.lookup(KEYS)  # loading the kernels leaves cycles of Numba's own
    # Without `gc.collect`, which does nothing while another thread, such as the keeper, collects.
    watched = look_up(np.zeros(1))
    assert watched() is None
