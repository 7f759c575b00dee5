"""Lookups from RAM and from mapped files, against `np.take` and `embedding_bag`."""

import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from recpod.store import Store, Tiers
from recpod.store.ledgers.mapping import zeros
from store_inputs import BAG, Batches, Side, race, read_table, timed


def two_threads(call: object, batches: list[np.ndarray]) -> float:
    """How much faster two threads get through batches than one, each with batches of its own."""

    def seconds(parts: list[list[np.ndarray]]) -> float:
        began = time.perf_counter()
        list(pool.map(timed(call), parts))
        return time.perf_counter() - began

    third = len(batches) // 3
    with ThreadPoolExecutor(2) as pool:
        seconds([batches[:2], batches[2:4]])
        return 2 * seconds([batches[:third]]) / seconds([batches[third:-third], batches[-third:]])


def in_process(peer: subprocess.Popen) -> Side:
    def side(batches: list[np.ndarray]) -> list[float]:
        pickle.dump([batch.tobytes() for batch in batches], peer.stdin)
        peer.stdin.flush()
        return pickle.load(peer.stdout)

    return side


def main() -> None:
    job = json.loads(sys.argv[1])
    folder = Path(job["folder"])
    keys, vectors = read_table(folder)
    vectors, stored = zeros(vectors.shape, np.float32), vectors  # aligned, as recpod's rows are
    vectors[:] = stored
    with Store(folder / "store") as store:
        store.add("bench/files", folder).pooled(keys[:BAG])  # which also loads the kernels
        store.table("bench/files").lookup(keys[:1])
    table = Store(folder / "store", Tiers(ram="private")).table("bench/files")
    mapped = store.table("bench/files")
    script = Path(__file__).parent / "peers/torch_bag.py"
    peer = subprocess.Popen([job["peer_python"], script, folder], stdin=-1, stdout=-1)
    pickle.load(peer.stdout)

    def take(rows: np.ndarray) -> np.ndarray:
        return np.take(vectors, rows, 0)

    def take_and_sum(rows: np.ndarray) -> np.ndarray:
        return take(rows).reshape(-1, BAG, table.width).sum(1)

    def pooled(batch: np.ndarray) -> np.ndarray:
        return table.pooled(batch.reshape(-1, BAG), combiner="sum")

    races, facts = {}, {}
    for name in ("zipf", "uniform"):
        batches = Batches(len(keys), name)
        for kind, own in (("RAM", table), ("files", mapped)):
            sides = {"recpod": timed(own.lookup, keys), "np.take": timed(take)}
            races[f"{kind}, {name}"] = race(sides, batches, 20, {"recpod": 10})
        sides = {"recpod": timed(pooled, keys), "take and sum": timed(take_and_sum)}
        races[f"pooled, {name}"] = race({**sides, "embedding_bag": in_process(peer)}, batches, 20)
        gains = [
            (
                two_threads(table.lookup, [keys[r] for r in batches(300)]),
                two_threads(take, batches(300)),
            )
            for _ in range(9)
        ]
        for side, own in zip(("recpod", "np.take"), zip(*gains, strict=True), strict=True):
            facts[f"two threads over one, {side}, {name}"] = median(own)
        seconds = timed(table.lookup, keys)(batches(50_000, BAG))
        facts[f"microseconds for {BAG} keys, {name}"] = 1e6 * median(seconds)
        (rows,) = batches(1)
        np.testing.assert_array_equal(table.lookup(keys[rows]), take(rows))
        np.testing.assert_allclose(pooled(keys[rows]), take_and_sum(rows), rtol=1e-5)
    peer.communicate()
    facts["index bytes a row, in RAM"] = table.chain.tiers[0].direct()[0].nbytes / len(keys)
    facts["index bytes a row, on disk"] = mapped.chain.ledger.direct()[0].nbytes / len(keys)
    store.remove("bench")
    print(json.dumps({"races": races, "facts": facts}))


if __name__ == "__main__":
    main()
