"""Every arrangement of tiers holds what a dict holds, whichever of two stores writes."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from recpod.store import Store, Tiers, chain
from recpod.store.ledgers import disk as disk_ledger
from tables import EDGE_KEYS

KEYS = np.array([*EDGE_KEYS, *range(10, 34)])
some_keys = st.lists(st.sampled_from(KEYS.tolist()), unique=True, max_size=12)
side = st.integers(0, 1)
RAMS = [
    {},
    {"ram": "private"},
    {"ram": "private", "ram_size": "7 rows", "eviction": "oldest"},
    {"ram": "shared"},
    {"ram": "shared", "ram_size": "7 rows"},
    {"ram": "redis"},
    {"ram": "redis", "ram_size": "8 rows", "partitions": 2},
    {"ram": "cluster"},
]
ARRANGEMENTS = [
    *itertools.product([None, "5 rows"], RAMS, ["files"]),
    *(
        pytest.param(c, r, "rocksdb", marks=[pytest.mark.slow] * bool(r))
        for c in (None, "5 rows")
        for r in RAMS
    ),
    (None, {}, None),
    ("5 rows", {}, None),
]


class TwoStores(RuleBasedStateMachine):
    def __init__(self, tiers, disk):
        super().__init__()
        self.folder, self.tiers, self.disk = tempfile.TemporaryDirectory(), tiers, disk
        self.stores = (
            [Store(Path(self.folder.name), tiers) for _ in "ab"]
            if disk
            else [Store(None, tiers)] * 2
        )
        self.rows, self.version, self.written = {}, 0, 0
        self.stores[0].add("m/t", self.new_rows(KEYS[::2].tolist()), default=-1, disk=disk)

    def new_rows(self, keys):
        vectors = (self.written + np.arange(2 * len(keys), dtype=np.float32)).reshape(-1, 2)
        self.written += vectors.size
        self.rows |= dict(zip(keys, vectors.tolist(), strict=True))
        return np.array(keys, np.int64), vectors

    def check(self, store, keys):
        table = store.table("m/t")
        vectors, found = table.lookup(keys, return_found=True)
        assert vectors.tolist() == [self.rows.get(key, [-1, -1]) for key in keys]
        assert found.tolist() == [key in self.rows for key in keys]
        assert (len(table), table.version) == (len(self.rows), self.version)

    @rule(at=side, keys=some_keys)
    def upsert(self, at, keys):
        self.version += 1
        assert self.stores[at].table("m/t").upsert(*self.new_rows(keys)) == self.version

    @rule(at=side, keys=some_keys)
    def delete(self, at, keys):
        self.version += 1
        self.rows = {key: row for key, row in self.rows.items() if key not in keys}
        assert self.stores[at].table("m/t").delete(keys, version=self.version) == self.version

    @rule(at=side, keys=some_keys)
    def replace(self, at, keys):
        self.rows, self.version = {}, self.version + 1
        self.stores[at].add("m/t", self.new_rows(keys), replace=True)

    @rule(at=side, keys=some_keys, times=st.integers(1, 3))
    def look_up(self, at, keys, times):
        for _ in range(times):
            self.check(self.stores[at], keys + keys[:3])

    @rule(at=side, keys=some_keys)
    def prefetch(self, at, keys):
        self.stores[at].table("m/t").prefetch(keys).result()

    @rule(at=side)
    def restart(self, at):
        if self.disk:
            self.stores[at].close()

    def teardown(self):
        try:
            for store in self.stores:
                self.check(store, KEYS.tolist())
        finally:
            self.stores[0].remove("m")
            for store in self.stores:
                store.close()
            self.folder.cleanup()


@pytest.mark.parametrize(("cache", "ram", "disk"), ARRANGEMENTS, ids=str)
def test_an_arrangement_equals_a_dict(request, monkeypatch, cache, ram, disk):
    if disk == "rocksdb":
        pytest.importorskip("rocksdict")
    if ram.get("ram") in ("redis", "cluster"):
        ram = ram | {"ram": request.getfixturevalue(ram["ram"]).url}
    monkeypatch.setattr(disk_ledger, "LEAST_LOG_BYTES", 3 * 4096)  # every fourth update compacts
    monkeypatch.setattr(chain, "_OVERLAP_BYTES", 64)  # 8 keys are a large call
    run_state_machine_as_test(
        lambda: TwoStores(Tiers(cache=cache, **ram), disk),
        settings=settings(max_examples=6, stateful_step_count=40),
    )
