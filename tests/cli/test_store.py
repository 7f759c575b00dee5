import json
import sys

import numpy as np
import pytest

from recpod.cli.main import main
from recpod.store import Store, Tiers, write_delta
from tables import holds, hps_config, hps_folder, made_up

KEYS, VECTORS = made_up()


@pytest.fixture
def store(tmp_path, monkeypatch, capsys):
    """Runs `recpod store ...` in `tmp_path`. Returns what it prints, or its error."""

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["recpod", "store", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return (
            printed.err if status else json.loads(printed.out) if "--json" in line else printed.out
        )

    monkeypatch.chdir(tmp_path)
    hps_folder(tmp_path / "rows", KEYS, VECTORS)
    return run


def test_import_update_get_info_bench_and_remove(store, tmp_path):
    assert "300 rows of width 4" in store("import rows --to s --table m/t --default 2")
    serving = Store("s", Tiers(cache=1.0)).table("m/t")
    hps_folder(tmp_path / "more", [7], np.full((1, 4), 7))
    for _ in range(2):
        assert "version 1" in store("update s --table m/t --upsert more --delete 5,0 --version 1")
    write_delta("deltas/2", "m/t", 2, ["sku"], np.ones((1, 4)))
    assert store("update s deltas --json") == {"versions": {"m/t": 2}}
    assert holds(serving, [7, "sku"], [[7] * 4, [1] * 4])

    got = store(f"get s m/t -1 5 sku {2**64 - 1} --json")
    assert [row["found"] for row in got] == [True, False, True, True]
    assert [row["vector"] for row in got[:2]] == [VECTORS[1].tolist(), [2] * 4]
    assert store("get s m/t 7").split() == ["7", "found", *"7777"]
    assert "m/t is whole" in store("info s --verify --cache 10% --ram shared")
    assert store("info s --json")["tables"][0]["rows"] == 300
    timing = store("bench s m/t --cache 50% --keys 100 --calls 5 --threads 2 --json")
    assert timing["counters"]["requested"] == 1001 and timing["counters"]["defaulted"] == 0
    assert "keys a second" in store("bench s m/t --distribution uniform --calls 1")
    store("remove s m")
    assert "no tables" in store("info s")


def test_an_hps_config_stands_for_a_store(store, tmp_path):
    hps_config(tmp_path, [(KEYS, VECTORS)])
    assert "not imported" in store("info dlrm.json")
    assert store("import dlrm.json --json")["tables"][0]["version"] == 0
    store("update dlrm.json --table dlrm/sparse_embedding0 --delete 5")
    assert store("get dlrm.json dlrm/sparse_embedding0 5").split() == ["5", "absent", *"1111"]
    hps_config(tmp_path, [(KEYS, np.zeros_like(VECTORS))])
    assert "would replace updates" in store("import dlrm.json", 2)
    assert store("import dlrm.json --replace --json")["tables"][0]["version"] == 2
    assert store("get dlrm.json dlrm/sparse_embedding0 5").split() == ["5", "found", *"0000"]
    store("remove dlrm.json dlrm")
    assert "not imported" in store("info dlrm.json")


@pytest.mark.slow
def test_redis_and_kafka(store, redis):
    kafka = pytest.importorskip("confluent_kafka")
    producer = kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    producer.produce("hps_et.m.t", b"HCTR\x10\0\0\0" + bytes(24))
    producer.flush(10)
    (broker,) = producer.list_topics(timeout=10).brokers.values()
    store(f"import rows --to s --table m/t --ram {redis.url}")
    assert "1 messages" in store(f"update s --kafka {broker.host}:{broker.port} --ram {redis.url}")
    assert store(f"get {redis.url} m/t 0").split() == ["0", "found", *"0000"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import rows", "Give --to"),
        ("import rows --to s --table m/t", "m/t exists"),
        ("import rows --to s --table m/u --width 5", "It fits width 4"),
        ("info nowhere", "does not exist"),
        ("get s m/u 1", "no table 'm/u'"),
        ("get s m/t 1 --jsn", "No such option: --jsn"),
        ("update s", "Give one of"),
        ("update s --delete 1", "need --table"),
        ("update s rows", "not a whole delta file"),
        ("bench s m/t --cache lots", "cache must be a size"),
    ],
)
def test_a_mistake_exits_2_and_is_named(store, line, message):
    store("import rows --to s --table m/t")
    assert message in store(line, status=2)
