"""Each test stops one side of a race at the moment that matters, and lets the other side run."""

import contextlib
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recpod.store import Store, Tiers
from recpod.store.ledgers import disk as disk_ledger
from recpod.store.ledgers import rocks
from recpod.store.tiers import keeper
from services import eventually, python
from tables import holds, made_up

KEYS, VECTORS = made_up(400)


@pytest.fixture
def idle_keepers(monkeypatch):
    """The test calls `keep` itself."""
    monkeypatch.setattr(keeper.Keeper, "wake", lambda self: None)


def writing_end(pipe):
    """None until something opens the pipe to read it."""
    with contextlib.suppress(OSError):
        return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb")


@pytest.mark.parametrize("then", ["closes", "writes on"])
def test_a_flush_while_a_reader_opens_rocksdb_hides_no_row(tmp_path, monkeypatch, then):
    """RocksDB reads IDENTITY after the manifest and before the logs, so a pipe holds it there."""
    pytest.importorskip("rocksdict")
    code = "from recpod.store import Store; print(Store(sys.argv[1]).table('m/t').lookup(1)[0])"
    with Store(tmp_path) as store:
        table = store.add("m/t", width=1, disk="rocksdb")
        table.upsert([0], [[6]])
        store.close()
        if then == "closes":  # with a new generation, which the flushed watermark is older than
            monkeypatch.setattr(disk_ledger, "LEAST_LOG_BYTES", 0)
        store.table("m/t").upsert([1], [[7]])
        identity = tmp_path / ".rocksdb/IDENTITY"
        saved = identity.rename(tmp_path / "saved")
        os.mkfifo(identity)
        with subprocess.Popen(python(code, tmp_path), stdout=subprocess.PIPE) as reader:
            with eventually(lambda: writing_end(identity)) as pipe:
                saved.replace(identity)
                store.close()
                if then == "writes on":  # to a new log, whose watermark vouches for the lost one
                    store.table("m/t").upsert([2], [[8]])
                pipe.write(identity.read_bytes())
            assert reader.stdout.read() == b"7.0\n"


def test_a_thread_that_loses_the_claim_to_rocksdb_leaves_it_to_the_winner(
    tmp_path, monkeypatch, idle_keepers
):
    pytest.importorskip("rocksdict")
    claim = rocks.Holder.claim
    monkeypatch.setattr(rocks.Holder, "claim", lambda *_: None)
    with Store(tmp_path) as store:
        table = store.add("m/t", (KEYS, VECTORS), disk="rocksdb")

        def overtaken(*arguments):
            monkeypatch.setattr(rocks.Holder, "claim", claim)
            assert table.chain.ledger.compaction_due()
            return claim(*arguments)

        monkeypatch.setattr(rocks.Holder, "claim", overtaken)
        table.chain.keep()
        assert rocks.families(tmp_path / ".rocksdb") == ["hps_et.m.t"]


def after(monkeypatch, owner, method, action):
    """Run `action` once, when the next call of the method has returned."""
    original = getattr(owner, method)

    def hooked(*arguments):
        monkeypatch.setattr(owner, method, original)
        result = original(*arguments)
        action()
        return result

    monkeypatch.setattr(owner, method, hooked)


def redis_holds(redis, vectors):
    return holds(Store(tiers=Tiers(ram=redis.url)).table("m/t"), KEYS, vectors)


def test_a_keeper_that_meets_a_writer_does_not_shut_out_its_next_update(
    tmp_path, redis, monkeypatch, idle_keepers
):
    with Store(tmp_path, Tiers(ram=redis.url)) as store, ThreadPoolExecutor(1) as pool:
        table = store.add("m/t", (KEYS, VECTORS))
        tier, keeping = table.chain.tiers[0], []
        take, refused = tier._take, []
        waiting, locked, first_done, second_done = (threading.Event() for _ in range(4))

        def take_slowly(token):
            """The keeper finds the writer's lock, and is next heard of between the two updates."""
            holder = take(token)
            if threading.current_thread() is not threading.main_thread() and token:
                reached, resume = (locked, second_done) if refused else (waiting, first_done)
                refused.append(holder)
                reached.set()
                resume.wait(30)
            return holder

        def start_keeper():
            keeping.append(pool.submit(table.chain.keep))
            keeping[0].add_done_callback(lambda _: locked.set())
            assert waiting.wait(30)

        monkeypatch.setattr(tier, "_take", take_slowly)
        after(monkeypatch, tier, "_catch_up", start_keeper)
        table.upsert(KEYS, VECTORS + 1)
        first_done.set()
        assert locked.wait(30) and refused[0].startswith("update")
        try:
            table.upsert(KEYS, VECTORS + 2)
            assert redis_holds(redis, VECTORS + 2)
        finally:
            second_done.set()
        keeping[0].result()


def test_a_writer_waits_for_a_keeper_that_is_slower_than_one_request(
    tmp_path, redis, monkeypatch, idle_keepers
):
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        with Store(tmp_path) as other:
            other.table("m/t").upsert(KEYS, VECTORS + 1)
        locked = threading.Event()
        after(
            monkeypatch, table.chain.tiers[0], "_catch_up", lambda: (locked.set(), time.sleep(1.3))
        )
        with ThreadPoolExecutor(1) as pool:
            keeping = pool.submit(table.chain.keep)
            assert locked.wait(30)
            table.upsert(KEYS, VECTORS + 2)
            assert redis_holds(redis, VECTORS + 2)
            keeping.result()


def test_an_update_at_the_very_end_of_a_fill_is_not_left_behind(
    tmp_path, redis, monkeypatch, idle_keepers
):
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        tier = table.chain.tiers[0]
        release = tier._release

        def update_first(part, holder):
            if holder.startswith("fill"):
                table.upsert(KEYS, np.ones_like(VECTORS))
            release(part, holder)

        redis.client.flushall()
        monkeypatch.setattr(tier, "_release", update_first)
        table.chain.keep()
        assert redis_holds(redis, np.ones_like(VECTORS))
