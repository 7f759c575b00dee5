"""Redis as the last tier, on a host that has no disk: a table that a store or HPS keeps there."""

import math
import re
import time
from collections.abc import Callable, Iterator

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import NO_KEYS, Chunk, Mark, Update
from recpod.store.ledgers.base import Ledger, MovedError
from recpod.store.redis.layout import (
    EVICTED,
    RedisLayout,
    TableInfo,
    count_partitions,
    read_info,
    sample_rows,
    table_key,
)
from recpod.store.redis.link import DownError, Link
from recpod.store.redis.tier import FEED_LENGTH
from recpod.store.settings import Tiers
from recpod.store.spec import TableSpec, name_of_tag, tag_of
from recpod.store.tiers.base import HIT, STALE


def tables_in(config: Tiers) -> list[str]:
    link = Link(str(config.ram), config.deadline)
    tags = set()
    for node in link.nodes():
        cursor = None
        while cursor != b"0":
            cursor, keys = link.call(
                node, "SCAN", cursor or 0, "MATCH", "*{hps_et.*", "COUNT", 9999
            )
            matches = (
                re.fullmatch(rb"hps_et\{(.*)/p\d+\}v|recpod\{(.*)\}info", key) for key in keys
            )
            tags |= {(match[1] or match[2]).decode(errors="replace") for match in matches if match}
    link.close()
    return sorted(filter(None, map(name_of_tag, tags)))


class RedisLedger(Ledger):
    """With nothing to fall through to, a read that Redis cannot vouch for is an error."""

    tier = "ram"
    refusal = (
        "is read from Redis alone, which cannot make an update durable or atomic. Update it "
        "through a store that has a path and the same Redis"
    )

    def __init__(self, name: str, config: Tiers) -> None:
        self._link = Link(str(config.ram), config.deadline)
        self._staleness = config.staleness
        self.identity = name
        self.positions = {}
        self._due = -math.inf
        """When Redis must next be asked for the version."""
        self._feed: dict[str, tuple[str, np.ndarray]] = {}
        """For a mark, the next one and the keys that changed on the way."""
        self._cached = config.cache is not None
        self._latest = info = read_info(self._link, tag_of(name))
        if info:
            self.spec = TableSpec.of(name, **info["spec"])
            self._adopt(info)
            return
        sample = sample_rows(self._link, tag_of(name))
        pair = next((pair for rows in sample.values() for pair in rows.items()), None)
        self.spec = TableSpec.sampled(name, pair, f"Redis at {self._link.name}")
        if self._cached:
            raise RecpodError(
                f"HPS wrote {name} to Redis without versions, so a cache of it could go stale "
                "unnoticed. Leave the cache out, or import the table into a store."
            )
        partitions = count_partitions(self.spec, sample, config.partitions)
        self._layout = RedisLayout(self._link, self.spec, partitions)
        self.mark, self._expected = Mark(0, 1), ""
        self.count = sum(state.rows for state in self._layout.states())

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        outcomes, failure = self._layout.read(keys, out, self._expected, probe=True)
        if failure:
            raise DownError(f"No tier is left for {self.spec.name}. {failure}")
        if (outcomes == STALE).any():
            self._due = -math.inf
            raise MovedError("Redis is between versions, or lost rows, and no tier is left.")
        evicted = keys[outcomes == EVICTED]
        if len(evicted):
            raise RecpodError(
                f"Redis holds only a part of {self.spec.name}, without the key {evicted[0]}, and "
                "no tier is left. Give its writer no ram_size, or open the store's folder."
            )
        if not self._expected and not outcomes.all() and self.count:
            self._check_not_emptied()
        return outcomes == HIT

    def scan(self) -> Iterator[Chunk]:
        before = self._layout.states()
        if any(state.mark != self._expected or state.partial for state in before):
            raise RecpodError(f"Redis does not hold one whole version of {self.spec.name}.")
        yield from self._layout.scan()
        if self._layout.states() != before:
            raise RecpodError(f"{self.spec.name} changed in Redis while it was read. Try again.")

    def hottest(self) -> Iterator[np.ndarray]:
        return (keys for keys, _ in self._layout.scan())

    def behind(self) -> bool:
        now = time.monotonic()
        if now >= self._due:
            info = self._latest = read_info(self._link, self.spec.tag)
            self._due = now + self._staleness
        else:
            info = self._latest
        return (f"{info['mark']}/{info['partitions']}" if info else "") != self._expected

    def prepare(self) -> Callable[[], None]:
        # Read again under the table's lock, since threads may store their answers out of order.
        self._latest = info = read_info(self._link, self.spec.tag)
        self._check_not_rolled_back(info)
        if info is None:
            return super().prepare()
        if TableSpec.of(self.spec.name, **info["spec"]) != self.spec:
            raise RecpodError(f"{self.spec.name} is now another table in Redis. Open it again.")
        key = table_key(self.spec.tag, "feed")
        count = Mark.parse(info["mark"]).version - self.mark.version
        if self._cached and 0 < count <= FEED_LENGTH:
            feed = {}
            for entry in self._link.call(key, "LRANGE", key, -count - 8, -1):
                before, after, changed = entry.split(b" ", 2)
                feed[before.decode()] = after.decode(), np.frombuffer(changed, "<i8")
            self._feed = feed
        return lambda: self._adopt(info)

    def since(self, mark: Mark) -> Update | None:
        """Every changed key is given as a deletion, so that a cache fetches it again."""
        reached = str(mark)
        changed = [NO_KEYS]
        feed = dict(self._feed)
        while reached != str(self.mark):
            if reached not in feed:
                return None
            reached, keys = feed.pop(reached)
            changed.append(keys)
        return Update(
            NO_KEYS, np.zeros((0, self.spec.row_bytes), np.uint8), np.concatenate(changed)
        )

    def close(self) -> None:
        self._link.close()

    def _adopt(self, info: TableInfo) -> None:
        self._layout = RedisLayout(self._link, self.spec, info["partitions"])
        self.mark, self.count = Mark.parse(info["mark"]), info["count"]
        self._expected = self._layout.text(self.mark)

    def _check_not_rolled_back(self, info: TableInfo | None) -> None:
        """A restart from a snapshot, or a failover, leaves a whole version that is an old one."""
        if not self._expected:
            return
        name, seen = self.spec.name, self.mark
        if info is None:
            raise RecpodError(f"Redis has lost {name}, or it was removed, and no tier is left.")
        info_mark = Mark.parse(info["mark"])
        if info_mark != seen and info_mark.version <= seen.version:
            raise RecpodError(
                f"Redis has gone back to version {info_mark} of {name}, after this reader saw "
                f"{seen}. The store that writes it mends that while it is open. If the table was "
                "imported anew, close it here and open it again."
            )

    def _check_not_emptied(self) -> None:
        """HPS's rows have no watermark, but HPS never deletes all of them."""
        if not any(state.rows for state in self._layout.states()):
            raise RecpodError(f"Redis has lost {self.spec.name}, and no tier is left.")
