"""Against librdkafka's mock cluster, which speaks Kafka's protocol on loopback."""

import struct

import numpy as np
import pytest

from recpod import RecpodError
from recpod.store import Store, Tiers
from samples import cli
from services import eventually, free_port
from tables import holds, hps_config

kafka = pytest.importorskip("confluent_kafka")
TOPIC = "hps_et.m.t"


class Cluster:
    def __init__(self):
        self.producer = kafka.Producer({"test.mock.num.brokers": 2, "log_level": 0})
        brokers = self.producer.list_topics(timeout=10).brokers.values()
        self.brokers = ";".join(f"{broker.host}:{broker.port}" for broker in brokers)

    def send(self, payload, partition=0, topic=TOPIC, key=None):
        self.producer.produce(topic, payload, key, partition)
        assert self.producer.flush(10) == 0


def message(*pairs, key_type="q"):
    rows = (struct.pack(f"<{key_type}2f", key, value, value) for key, value in pairs)
    return b"HCTR" + struct.pack("<I", 8) + b"".join(rows)


@pytest.fixture
def cluster():
    return Cluster()


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "s", Tiers(cache=1.0)) as store:
        store.add("m/t", ([1, 2], np.zeros((2, 2))))
        yield store


def test_messages_reach_the_cache_in_order_and_once_across_restarts(store, cluster):
    cluster.send(message((1, 1), (2**40, 1), (1, 2)))
    cluster.send(b"HCTR" + bytes(4))  # a beacon
    cluster.send(message((2, 3)), partition=3)
    cluster.send(message((9, 9)), topic="hps_et.m.other")
    feed, table = store.follow(cluster.brokers), store.table("m/t")
    feed.catch_up()
    assert holds(table, [1, 2, 2**40], [[2, 2], [3, 3], [1, 1]])
    assert table.counters()["tiers"]["cache"]["hit"] == 3
    assert feed.counters() == {"messages": 3, "rows": 4, "skipped": 0, "gaps": 0}

    version = table.upsert([1], [[5, 5]])
    store.close()
    cluster.send(message((2, 6)), partition=3)
    feed = store.follow(cluster.brokers)
    feed.catch_up()
    assert holds(store.table("m/t"), [1, 2], [[5, 5], [6, 6]])
    assert store.table("m/t").version == version + 1

    late = store.add("m/other", width=2)
    feed.catch_up()
    assert holds(late, [9], [[9, 9]])


@pytest.mark.slow
def test_two_followers_of_one_store_apply_each_message_once(store, cluster):
    cluster.send(message((1, 0)))
    with Store(store.path) as other:
        feeds = [each.follow(cluster.brokers) for each in (store, other)]
        for value in range(1, 20):
            cluster.send(message((1, value)))
        for feed in feeds:
            feed.catch_up()
        assert sum(feed.counters()["messages"] for feed in feeds) == 20
        assert holds(other.table("m/t"), [1], [[19, 19]])


@pytest.mark.parametrize(
    ("bad", "key", "cause"),
    [
        (message((1, 8), (2, 8))[:-1], None, "torn: 31 bytes are not pairs of 16"),
        (b"HCTR\x0c\0\0\0" + bytes(80), None, "vectors have 12 bytes"),
        (b"{}", None, "does not start with HCTR"),
        (None, None, "does not start with HCTR"),
        (message((2, 8), (1, np.nan)), None, "key 1 holds nan"),
        (message((2, 8)), b"k", "Kafka key"),
    ],
)
def test_a_bad_message_is_named_and_changes_nothing(store, cluster, bad, key, cause):
    cluster.send(message((1, 1)))
    cluster.send(bad, key=key)
    cluster.send(message((3, 3)))
    table = store.table("m/t")
    with pytest.raises(RecpodError, match=f"offset 1 of {TOPIC}/0 is bad: .*{cause}"):
        store.follow(cluster.brokers).catch_up()
    assert len(table) == 2 and holds(table, [1, 2], [[1, 1], [0, 0]])
    feed = store.follow(cluster.brokers, skip_bad=True)
    feed.catch_up()
    assert feed.counters()["skipped"] == 1 and holds(table, [1, 2, 3], [[1, 1], [0, 0], [3, 3]])


def test_messages_that_kafka_has_dropped_are_reported_as_a_gap(store, cluster):
    cluster.send(message((1, 1)))
    with store.follow(cluster.brokers) as feed:
        feed.catch_up()
    for value in range(20):  # the mock keeps 5 MB of a partition
        cluster.send(message((2, value))[:8] + message((2, value))[8:] * 30_000)
    with pytest.raises(RecpodError, match=f"missing: {TOPIC}/0 is wanted from offset 1,"):
        store.follow(cluster.brokers).catch_up()
    assert holds(store.table("m/t"), [2], [[0, 0]])
    feed = store.follow(cluster.brokers, skip_bad=True)
    feed.catch_up()
    assert feed.counters()["gaps"] == 1 and holds(store.table("m/t"), [2], [[19, 19]])

    anew = Cluster()  # as when a topic is deleted and made again
    anew.send(message((1, 7)))
    with pytest.raises(RecpodError, match="wanted from offset 21, and Kafka has 0 up to 1"):
        store.follow(anew.brokers).catch_up()
    store.follow(anew.brokers, skip_bad=True).catch_up()
    assert holds(store.table("m/t"), [1], [[7, 7]])


def test_a_broker_that_cannot_be_reached_is_an_error(store, monkeypatch):
    monkeypatch.setattr("recpod.store.hps.kafka.BROKER_SECONDS", 0.3)
    with pytest.raises(RecpodError, match="did not answer"):
        store.follow(f"127.0.0.1:{free_port()}")


def test_an_hps_config_follows_its_update_source_with_32_bit_keys(tmp_path, cluster):
    source = {"type": "kafka_message_queue", "brokers": cluster.brokers}
    top = {
        "supportlonglong": False,
        "update_source": source,
        "volatile_db": {"update_filters": ["^hps_.+$"]},
    }
    config = hps_config(tmp_path, [([1], np.zeros((1, 2)))], "m", top, embedding_table_names=["t"])
    cluster.send(message((2**32 - 1, 4), key_type="I"))
    with Store.from_hps(config) as store:
        eventually(lambda: holds(store.table("m/t"), [2**32 - 1], [[4, 4]]))


@pytest.mark.parametrize("fault", ["torn", "missing"])
def test_an_hps_configs_feed_stops_at_a_torn_message_or_a_gap(tmp_path, cluster, fault):
    def config(brokers):
        top = {"update_source": {"type": "kafka_message_queue", "brokers": brokers}}
        return hps_config(tmp_path, [([1], np.zeros((1, 2)))], "m", top, embedding_table_names="t")

    cluster.send(message((1, 1)))
    cluster.send(message((1, 2)))
    with Store.from_hps(config(cluster.brokers)) as store:
        store.feeds[0].catch_up()
    if fault == "torn":
        cluster.send(message((1, 8))[:-1])
    else:
        cluster = Cluster()  # whose topic ends before the stored offset
    cluster.send(message((1, 3)))
    with Store.from_hps(config(cluster.brokers)) as store:
        with pytest.raises(RecpodError, match=f"{fault}.*--skip-bad"):
            store.feeds[0].catch_up()
        assert holds(store.table("m/t"), [1], [[2, 2]])
        store.follow(cluster.brokers, skip_bad=True).catch_up()
        assert holds(store.table("m/t"), [1], [[3, 3]])


def test_the_command_updates_only_the_tables_that_an_hps_config_lets_follow(tmp_path, cluster):
    top = {"volatile_db": {"update_filters": [r"^hps_et\.m\.live$"]}}
    tables, names = [([1], np.zeros((1, 2)))] * 2, ["live", "frozen"]
    config = hps_config(tmp_path, tables, "m", top, embedding_table_names=names)
    for name in names:
        cluster.send(message((1, 9)), topic=f"hps_et.m.{name}")
    done = cli("store", "update", config, "--kafka", cluster.brokers, "--skip-bad")
    assert done.returncode == 0, done.stderr
    with Store.from_hps(config) as store:
        assert [store.table(f"m/{name}").lookup([1])[0, 0] for name in names] == [9, 0]
