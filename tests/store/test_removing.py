"""The store deletes and overwrites only what it wrote and can read."""

import json
import shutil

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store, Tiers, write_delta
from recpod.store.ledgers import disk as disk_ledger
from recpod.store.ledgers import rocks
from recpod.store.store import open_config
from tables import (
    holds,
    hps_config,
    hps_folder,
    hps_redis_rows,
    hps_rocksdb,
    made_up,
    rocksdb_rows,
)

KEYS, VECTORS = made_up(50)
NAME, TAG = "dlrm/sparse_embedding0", "hps_et.dlrm.sparse_embedding0"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("m/x/table.json", '{"columns": []}', "no whole table.json or head"),
        ("m/x/head", "sixteen letters.", "no whole table.json or head"),
        ("m/u/table.json", '{"format": 2}', "format 2.*Upgrade"),
        ("m/u/notes.txt", "mine", "notes.txt is or holds something that recpod did not write"),
        ("m/u/0/notes.txt", "mine", "0 is or holds something"),
        ("m/u/2024/key", "mine", "2024 is or holds something"),
    ],
)
def test_removing_a_model_with_anything_foreign_removes_nothing(tmp_path, path, text, message):
    with Store(tmp_path) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        store.add("m/u", (KEYS, VECTORS))
        put(tmp_path / path, text)
        before = contents(tmp_path)
        with pytest.raises(RecpodError, match=message):
            store.remove("m")
        assert contents(tmp_path) == before and holds(table, KEYS, VECTORS)


def test_files_beside_a_table_outlive_its_import_and_removal(tmp_path):
    for path in (".m.lock", "m/.letter.draft", "m/2024/sales.csv"):
        put(tmp_path / path)
    before = contents(tmp_path)
    with Store(tmp_path) as store:
        store.add("m/t", (KEYS, VECTORS))
        store.remove("m")
    assert contents(tmp_path) == before


def test_a_compaction_sweeps_only_generations(tmp_path, monkeypatch):
    with Store(tmp_path) as store:
        table, folder = store.add("m/t", (KEYS, VECTORS)), tmp_path / "m/t"
        shutil.copytree(folder / "0", folder / "0.backup")
        hps_folder(folder / "2024", KEYS, VECTORS)
        put(folder / "7")
        foreign = {p: data for p, data in contents(folder).items() if p.parent != folder / "0"}
        del foreign[folder / "head"]
        monkeypatch.setattr(disk_ledger, "LEAST_LOG_BYTES", 0)
        table.delete([1])
    assert foreign.items() <= contents(folder).items()
    assert (folder / "1").exists() and not (folder / "0").exists()


def test_a_delta_replaces_only_a_delta_that_it_can_read(tmp_path):
    path = tmp_path / "delta"
    path.touch()
    for version in (2, 1):
        write_delta(path, "m/t", version, deleted=[5])
    for data in (b"mine", path.read_bytes().replace(b"delta/1", b"delta/2")):
        path.write_bytes(data)
        with pytest.raises(RecpodError, match="not replaced"):
            write_delta(path, "m/t", 1, deleted=[5])
        assert path.read_bytes() == data


def test_removing_a_table_leaves_what_hps_wrote_in_redis(tmp_path, redis):
    Store(tmp_path).add("m/t", (KEYS, VECTORS))
    rows = hps_redis_rows("hps_et.m.t", KEYS, VECTORS + 1, 8)
    for name, fields in rows.items():
        redis.client.hset(name, mapping=fields)
    Store(tmp_path, Tiers(ram=redis.url)).remove("m/t")
    assert {name.decode(): redis.client.hgetall(name) for name in redis.client.keys("*")} == rows


def test_a_later_format_in_redis_is_neither_updated_nor_removed(tmp_path, redis, caplog):
    def rows():
        return {name: redis.client.hgetall(name) for name in redis.client.keys("hps_et*")}

    key = "recpod{hps_et.m.t}info"
    with Store(tmp_path, Tiers(ram=redis.url)) as store:
        table = store.add("m/t", (KEYS, VECTORS))
        redis.client.set(key, json.dumps(json.loads(redis.client.get(key)) | {"format": 2}))
        before = rows()
        table.upsert(KEYS, VECTORS + 1)
        store.remove("m/t")
    assert rows() == before and redis.client.exists(key)
    assert "was not removed from Redis: hps_et.m.t has format 2" in caplog.text


def test_removing_finds_every_partition_that_recpod_wrote(tmp_path, redis):
    with Store(tmp_path, Tiers(ram=redis.url, partitions=20)) as store:
        store.add("m/t", (KEYS, VECTORS))
    Store(tmp_path, Tiers(ram=redis.url)).remove("m/t")
    assert redis.client.keys() == []


def on_rocksdb(folder):
    pytest.importorskip("rocksdict")
    top = {"persistent_db": {"type": "rocksdb", "path": str(folder / "db")}}
    return hps_config(folder, [(KEYS, VECTORS)], top=top)


@pytest.mark.parametrize("still_open", [True, False])
def test_removing_a_table_gives_hps_its_column_family_back(tmp_path, still_open):
    database = hps_rocksdb(tmp_path / "db", TAG, KEYS, VECTORS)
    with Store.from_hps(on_rocksdb(tmp_path)) as store:
        store.table(NAME).upsert([77], np.ones((1, 4)))
        if not still_open:
            store.close()
        store.remove(NAME)
    assert len(rocksdb_rows(database, TAG)) == len(KEYS) + 1
    assert holds(Store().add("a/b", database), KEYS, VECTORS)


def test_no_database_is_made_over_files_that_rocksdb_would_delete(tmp_path):
    put(tmp_path / "db/000012.sst")
    with pytest.raises(RecpodError, match="holds 000012.sst but no file CURRENT"):
        Store.from_hps(on_rocksdb(tmp_path))
    assert contents(tmp_path / "db") == {tmp_path / "db/000012.sst": b"mine"}


def test_rows_that_hps_writes_between_an_import_and_its_loading_stay(tmp_path, caplog):
    config = on_rocksdb(tmp_path)
    open_config(config, warm=False).close()
    assert not rocks.is_database(tmp_path / "db")
    before = rocksdb_rows(hps_rocksdb(tmp_path / "db", TAG, KEYS, VECTORS + 1), TAG)
    with Store.from_hps(config) as store:
        assert holds(store.table(NAME), KEYS, VECTORS)
        store.remove(NAME)
    assert rocksdb_rows(tmp_path / "db", TAG) == before
    assert "another program has written its rows" in caplog.text
