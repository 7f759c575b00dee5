"""A table in Redis: HPS's two hashes for each partition, and a watermark beside them.

docs/formats.md lists the keys. The braces in them keep a partition's three in one cluster slot.
"""

import json
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import NO_KEYS, Chunk, Mark
from recpod.store.redis.link import DownError, Link, RedisRequest, Reply, pack, pack_hmget
from recpod.store.settings import MOST_PARTITIONS
from recpod.store.spec import TableSpec, from_bytes
from recpod.store.tiers.base import DOWN, HIT, MISSED, STALE, Meanwhile

FORMAT = 1
EVICTED = 4
"""An outcome: missed, in a partition that may lack rows."""
ANYTHING = "*"
"""As the expected mark of a write, it empties the partition first."""
_KEYS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 1 << 24
_MULTI, _EXEC = pack("MULTI"), pack("EXEC")

# It changes a partition only if that is at the expected mark and has the rows it had then.
_WRITE = """
local values, scores, state = KEYS[1], KEYS[2], KEYS[3]
local expected, new, width, keys, rows, deleted, used, limit, policy, now, partial = unpack(ARGV)
width, limit = tonumber(width), tonumber(limit)
local held = redis.call('HLEN', values)
if expected == '*' then
  redis.call('UNLINK', values, scores, state)
  held = 0
else
  local was = redis.call('HMGET', state, 'mark', 'rows')
  if was[1] ~= expected or tonumber(was[2]) ~= held then return 0 end
end
redis.call('HSET', state, 'mark', 'torn')
local function remove(key)
  held = held - redis.call('HDEL', values, key)
  redis.call('HDEL', scores, key)
end
local function touch(key)
  if policy == 'oldest' then redis.call('HSET', scores, key, now) end
  if policy == 'least_used' and (tonumber(redis.call('HGET', scores, key)) or 0) < 255 then
    redis.call('HINCRBY', scores, key, 1)
  end
end
local function evict()
  local sample = redis.call('HRANDFIELD', values, policy == 'random' and 1 or 8)
  local worst, lowest = 1, math.huge
  for i, score in ipairs(redis.call('HMGET', scores, unpack(sample))) do
    if policy == 'oldest' then score = score and #score == 8 and struct.unpack('<i8', score) end
    score = tonumber(score) or 0
    if score < lowest then worst, lowest = i, score end
  end
  if policy == 'least_used' and lowest > 1 then
    for _, key in ipairs(sample) do redis.call('HINCRBY', scores, key, -1) end
  end
  remove(sample[worst])
  partial = '1'
end
for i = 1, #deleted, width do remove(string.sub(deleted, i, i + width - 1)) end
for i = 1, #used, width do
  local key = string.sub(used, i, i + width - 1)
  if redis.call('HEXISTS', values, key) == 1 then touch(key) end
end
local size = #rows * width / #keys
for i = 0, #keys / width - 1 do
  local key = string.sub(keys, i * width + 1, (i + 1) * width)
  if limit > 0 and held >= limit and redis.call('HEXISTS', values, key) == 0 then evict() end
  held = held + redis.call('HSET', values, key, string.sub(rows, i * size + 1, (i + 1) * size))
  if limit > 0 then touch(key) end
end
if partial == '1' then redis.call('HSET', state, 'partial', 1) end
redis.call('HSET', state, 'mark', new, 'rows', held)
return 1
"""


class TableInfo(TypedDict):
    """What the last writer published, for those who read Redis alone."""

    format: int
    spec: dict[str, Any]
    partitions: int
    mark: str
    count: int


class _PartitionKeys(NamedTuple):
    values: bytes
    scores: bytes
    state: bytes


class State(NamedTuple):
    """`mark` is "" if the partition has none, and "torn" if something else changed its rows."""

    mark: str
    rows: int
    partial: bool

    @classmethod
    def of(cls, stored: list[bytes | None], rows: int) -> "State":
        mark, counted, partial = stored
        whole = mark is None or counted == b"%d" % rows
        return cls((mark or b"").decode(errors="replace") if whole else "torn", rows, bool(partial))


def partition_of(keys: np.ndarray, partitions: int) -> np.ndarray:
    """HPS's: Pelle Evensen's mixer rrxmrrxmsx_0, modulo the number of partitions."""
    mixed = keys.astype(np.uint64)
    for first, second, factor in ((25, 50, 0xA24BAED4963EE407), (24, 49, 0x9FB21C651E98DF25)):
        mixed = (mixed ^ _rotated(mixed, first) ^ _rotated(mixed, second)) * np.uint64(factor)
    return ((mixed ^ mixed >> 28) % partitions).astype(np.uint16)


def _rotated(words: np.ndarray, bits: int) -> np.ndarray:
    return words >> bits | words << (64 - bits)


def table_key(tag: str, part: str) -> bytes:
    return f"recpod{{{tag}}}{part}".encode()


def values_key(tag: str, partition: int) -> bytes:
    return f"hps_et{{{tag}/p{partition}}}v".encode()


def read_info(link: Link, tag: str) -> TableInfo | None:
    key = table_key(tag, "info")
    stored = link.call(key, "GET", key)
    try:
        info = stored and json.loads(stored)
        if info and info["format"] != FORMAT:
            raise RecpodError(f"{tag} has format {info['format']} in Redis. Upgrade recpod.")
    except (ValueError, KeyError, TypeError):
        raise RecpodError(f"Redis holds something else under {key.decode()}. Delete it.") from None
    return info


def sample_rows(link: Link, tag: str) -> dict[int, dict[bytes, bytes]]:
    """A few rows of each partition that has any. It stops at 64 empty ones in a row."""
    sample: dict[int, dict[bytes, bytes]] = {}
    for first in range(0, MOST_PARTITIONS, 64):
        keys = [values_key(tag, partition) for partition in range(first, first + 64)]
        replies = link.send([RedisRequest(key, pack("HSCAN", key, 0, "COUNT", 64)) for key in keys])
        if not any(flat for _, flat in replies):
            break
        for partition, (_, flat) in enumerate(replies, first):
            if flat:
                sample[partition] = dict(zip(flat[::2], flat[1::2], strict=True))
    return sample


def count_partitions(spec: TableSpec, sample: dict[int, dict[bytes, bytes]], hint: int) -> int:
    """HPS does not store their number, but it shows in where the keys are."""
    places = np.array([partition for partition, rows in sample.items() for _ in rows])
    packed = [key for rows in sample.values() for key in rows]
    if set(map(len, packed)) == {spec.key_bytes}:
        keys = spec.unpack_keys(b"".join(packed))
        for partitions in (hint, *range(max(sample) + 1, MOST_PARTITIONS + 1)):
            if (partition_of(keys, partitions) == places).all():
                return partitions
    raise RecpodError(
        f"The keys of {spec.name} in Redis are not {spec.key_bytes} bytes each in HPS's "
        "partitions. Check supportlonglong, or delete them."
    )


class RedisLayout:
    """With a `limit`, the partitions hold that many rows between them, and evict by `policy`."""

    def __init__(
        self,
        link: Link,
        spec: TableSpec,
        partitions: int,
        limit: int | None = None,
        policy: str = "",
    ) -> None:
        self.link, self.spec, self.partitions, self._policy = link, spec, partitions, policy
        self.limit = max(limit // partitions, 1) if limit else 0
        """The most rows in each partition, or 0 for no limit."""
        self._keys = [
            _PartitionKeys(key, key[:-1] + b"t", b"recpod" + key[6:-1] + b"m")
            for key in (values_key(spec.tag, partition) for partition in range(partitions))
        ]
        self._ask_state = [
            _MULTI + pack("HMGET", state, "mark", "rows", "partial") + pack("HLEN", values)
            for values, _, state in self._keys
        ]

    def text(self, mark: Mark) -> str:
        """A mark as partitions hold it: with their number, on which all readers must agree."""
        return f"{mark}/{self.partitions}"

    def split(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """The positions of the keys of each partition that has any, in their order."""
        storable = np.flatnonzero(self.spec.can_hold(keys))
        places = partition_of(keys[storable], self.partitions)
        order = storable[np.argsort(places, kind="stable")]
        ends = np.cumsum(np.bincount(places, minlength=self.partitions)).tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return {partition: order[first:last] for partition, (first, last) in spans if first < last}

    def states(self) -> list[State]:
        pairs = zip(self._keys, self._ask_state, strict=True)
        replies = self.link.send([RedisRequest(keys.values, ask + _EXEC, 4) for keys, ask in pairs])
        return [State.of(stored, rows) for stored, rows in replies]

    def read(
        self,
        keys: np.ndarray,
        out: np.ndarray,
        expected: str,
        probe: bool,
        meanwhile: Meanwhile = None,
    ) -> tuple[np.ndarray, DownError | None]:
        """Each key's outcome, and why any are `DOWN`. Only partitions at `expected` count."""
        outcomes = np.zeros(len(keys), np.uint8)
        failure = None
        packed = self.spec.pack_keys(keys)
        size = min(_KEYS_AT_ONCE, _BYTES_AT_ONCE // self.spec.row_bytes)
        for first in range(0, len(keys), size):
            shares = self.split(keys[first : first + size])
            shares = {partition: share + first for partition, share in shares.items()}
            requests = [
                self._hmget(partition, packed[share]) for partition, share in shares.items()
            ]
            replies = self.link.try_send(requests, self.link.deadline, probe, meanwhile)
            for share, reply in zip(shares.values(), replies, strict=True):
                if isinstance(reply, DownError):
                    outcomes[share], failure = DOWN, reply
                else:
                    outcomes[share] = self._copy_rows(reply, expected, share, out)
        return outcomes, failure

    def write(
        self,
        partition: int,
        marks: tuple[str, str],
        chunk: Chunk | None = None,
        *,
        deleted: np.ndarray = NO_KEYS,
        used: np.ndarray = NO_KEYS,
        partial: bool = False,
    ) -> RedisRequest:
        """It takes a partition from one mark to another. The reply is 0 if it was not at that."""
        keys, rows = chunk or (NO_KEYS, NO_KEYS)
        spec, names = self.spec, self._keys[partition]
        expected, new = marks
        arguments = (  # as the script unpacks them
            expected,
            new,
            spec.key_bytes,
            spec.pack_keys(keys).tobytes(),
            rows.tobytes(),
            spec.pack_keys(deleted).tobytes(),
            spec.pack_keys(used).tobytes(),
            self.limit,
            self._policy,
            struct.pack("<q", int(time.time())),
            int(partial),
        )
        return RedisRequest(names.values, pack("EVAL", _WRITE, len(names), *names, *arguments))

    def scan(self) -> Iterator[Chunk]:
        """A key may come twice if its hash changes meanwhile."""
        spec = self.spec
        count = min(8192, _BYTES_AT_ONCE // spec.row_bytes)
        for key, *_ in self._keys:
            cursor = None
            while cursor != b"0":
                cursor, flat = self.link.call(key, "HSCAN", key, cursor or 0, "COUNT", count)
                try:
                    keys = spec.unpack_keys(from_bytes(flat[::2], spec.key_bytes).tobytes())
                    rows = from_bytes(flat[1::2], spec.row_bytes)
                except ValueError as error:
                    raise RecpodError(f"{key.decode()} in Redis {error}.") from None
                yield keys, rows

    def drop(self, partitions: Iterable[int]) -> None:
        doomed = (self._keys[partition] for partition in partitions)
        self.link.send([RedisRequest(keys.values, pack("UNLINK", *keys)) for keys in doomed])

    def _hmget(self, partition: int, packed: np.ndarray) -> RedisRequest:
        key = self._keys[partition].values
        return RedisRequest(key, self._ask_state[partition] + pack_hmget(key, packed) + _EXEC, 5)

    def _copy_rows(
        self, reply: Reply, expected: str, positions: np.ndarray, out: np.ndarray
    ) -> np.ndarray | int:
        """Put a partition's reply in `out`. Returns each key's outcome, or one for all of them."""
        stored, rows, values = reply
        state = State.of(stored, rows)
        if state.mark != expected:
            return STALE
        outcomes: np.ndarray | int = HIT
        if not all(values):
            hits = np.array([value is not None for value in values])
            outcomes = np.where(hits, HIT, EVICTED if state.partial else MISSED)
            positions = positions[hits]
            values = [value for value in values if value is not None]
        try:
            out[positions] = from_bytes(values, self.spec.row_bytes)
        except ValueError:
            return STALE
        return outcomes
