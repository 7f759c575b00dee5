"""Each release's tables in int8, in RocksDB and in Redis must hold their rows."""

import tempfile
from pathlib import Path

import numpy as np

from archives import add_archive, each_release, recorded, unpack
from recpod.store import Store, Tiers
from services import Redis

KEYS = np.arange(6) << 40
ASKED = [*KEYS.tolist(), 7]
TABLES = {"shop/int8": {"dtype": "int8"}, "shop/rocks": {"disk": "rocksdb"}}


def rows_of(store, name):
    rows, present = store.table(name).lookup(ASKED, return_found=True)
    return [rows.tolist(), present.tolist()]


def write():
    with (
        tempfile.TemporaryDirectory() as folder,
        Redis(Path(folder)) as redis,
        Store("store", Tiers(ram=redis.url)) as store,
    ):
        for name, options in TABLES.items():
            store.add(name, (KEYS, np.zeros((6, 2))), **options)
            table = store.add(name, (KEYS, np.arange(12).reshape(6, 2)), replace=True, **options)
            table.upsert([7], [[1, 2]])
            table.delete([0])
        answers = {name: rows_of(store, name) for name in TABLES}
        lasting = [key for key in redis.client.scan_iter() if redis.client.ttl(key) < 0]
        answers["redis"] = {key.decode(): redis.client.dump(key).hex() for key in lasting}
    for diary in Path("store/.rocksdb").glob("LOG*"):  # RocksDB's messages, with paths
        diary.unlink()
    return answers


@each_release("tiers")
def stored(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored"))


def test_tables_in_int8_and_in_rocksdb_hold_their_rows_and_take_more(stored):
    with Store(stored / "store") as store:
        for name in TABLES:
            assert rows_of(store, name) == recorded(stored)[name]
            store.table(name).upsert([8], [[0, 127]])
            assert store.table(name).lookup([8]).tolist() == [[0, 127]]


def test_a_host_without_a_disk_reads_the_tables_in_redis(stored, redis):
    for key, dump in recorded(stored)["redis"].items():
        redis.client.restore(key, 0, bytes.fromhex(dump))
    with Store(tiers=Tiers(ram=redis.url)) as store:
        assert store.names() == list(TABLES)
        for name in TABLES:
            assert rows_of(store, name) == recorded(stored)[name]


if __name__ == "__main__":
    add_archive(write, "tiers")
