"""A table in Redis: HPS's two hashes for each partition, and a watermark beside them.

docs/formats.md lists the keys. The braces in them keep a partition's three in one cluster slot.
"""

import json
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import NO_KEYS, Chunk, Mark
from recpod.store.redis.link import DownError, Link, RedisRequest, pack, pack_hmget
from recpod.store.settings import MOST_PARTITIONS
from recpod.store.spec import TableSpec, from_bytes
from recpod.store.tiers.base import DOWN, HIT, MISSED, STALE, Meanwhile

FORMAT = 1
EVICTED = 4
"""An outcome: missed, in a partition that may lack rows."""
ANYTHING = "*"
_KEYS_AT_ONCE, _BYTES_AT_ONCE = 1 << 16, 1 << 24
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
  for at, score in ipairs(redis.call('HMGET', scores, unpack(sample))) do
    if policy == 'oldest' then score = score and #score == 8 and struct.unpack('<i8', score) end
    score = tonumber(score) or 0
    if score < lowest then worst, lowest = at, score end
  end
  if policy == 'least_used' and lowest > 1 then
    for _, key in ipairs(sample) do redis.call('HINCRBY', scores, key, -1) end
  end
  remove(sample[worst])
  partial = '1'
end
for at = 1, #deleted, width do remove(string.sub(deleted, at, at + width - 1)) end
for at = 1, #used, width do
  local key = string.sub(used, at, at + width - 1)
  if redis.call('HEXISTS', values, key) == 1 then touch(key) end
end
local size = #rows * width / #keys
for at = 0, #keys / width - 1 do
  local key = string.sub(keys, at * width + 1, (at + 1) * width)
  if limit > 0 and held >= limit and redis.call('HEXISTS', values, key) == 0 then evict() end
  held = held + redis.call('HSET', values, key, string.sub(rows, at * size + 1, (at + 1) * size))
  if limit > 0 then touch(key) end
end
if partial == '1' then redis.call('HSET', state, 'partial', 1) end
redis.call('HSET', state, 'mark', new, 'rows', held)
return 1
"""


class State(NamedTuple):
    """A partition's. `mark` is "" if it has none, and "torn" if its rows changed behind it."""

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
        rotated = (mixed >> bits | mixed << (64 - bits) for bits in (first, second))
        mixed = (mixed ^ next(rotated) ^ next(rotated)) * np.uint64(factor)
    return ((mixed ^ mixed >> 28) % partitions).astype(np.uint16)


def table_key(tag: str, part: str) -> bytes:
    return f"recpod{{{tag}}}{part}".encode()


def values_key(tag: str, partition: int) -> bytes:
    return f"hps_et{{{tag}/p{partition}}}v".encode()


def read_info(link: Link, tag: str) -> dict[str, Any] | None:
    """What the last writer published: `spec`, `partitions`, `mark` and `count`."""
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
    """A few rows of each partition that has any. It looks on while it finds some."""
    found: dict[int, dict[bytes, bytes]] = {}
    for first in range(0, MOST_PARTITIONS, 64):
        keys = [values_key(tag, each) for each in range(first, first + 64)]
        replies = link.all([RedisRequest(key, pack("HSCAN", key, 0, "COUNT", 64)) for key in keys])
        if not any(flat for _, flat in replies):
            break
        for at, (_, flat) in enumerate(replies, first):
            found |= {at: dict(zip(flat[::2], flat[1::2], strict=True))} if flat else {}
    return found


def count_partitions(spec: TableSpec, sample: dict[int, dict[bytes, bytes]], hint: int) -> int:
    """HPS does not store their number, but it shows in where the keys are."""
    places = np.array([at for at, rows in sample.items() for _ in rows])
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
        """For each partition. 0 is none."""
        self._keys = [
            (key, key[:-1] + b"t", b"recpod" + key[6:-1] + b"m")
            for key in (values_key(spec.tag, each) for each in range(partitions))
        ]
        self._ask_state = [
            _MULTI + pack("HMGET", state, "mark", "rows", "partial") + pack("HLEN", values)
            for values, _, state in self._keys
        ]

    def text(self, mark: Mark) -> str:
        """With the number of partitions, which those who share the table must agree on."""
        return f"{mark}/{self.partitions}"

    def split(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """The positions of the keys of each partition that has any, in their order."""
        held = np.flatnonzero(self.spec.can_hold(keys))
        places = partition_of(keys[held], self.partitions)
        order = held[np.argsort(places, kind="stable")]
        ends = np.cumsum(np.bincount(places, minlength=self.partitions)).tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return {at: order[first:last] for at, (first, last) in spans if first < last}

    def states(self) -> list[State]:
        pairs = zip(self._keys, self._ask_state, strict=True)
        replies = self.link.all([RedisRequest(keys[0], ask + _EXEC, 4) for keys, ask in pairs])
        return [State.of(*reply) for reply in replies]

    def read(
        self,
        keys: np.ndarray,
        out: np.ndarray,
        expected: str,
        probe: bool,
        meanwhile: Meanwhile = None,
    ) -> tuple[np.ndarray, DownError | None]:
        """Each key's outcome, and why any are `DOWN`. Only partitions at `expected` count."""
        outcomes, failure = np.zeros(len(keys), np.uint8), None
        packed = self.spec.pack_keys(keys)
        size = min(_KEYS_AT_ONCE, _BYTES_AT_ONCE // self.spec.row_bytes)
        for first in range(0, len(keys), size):
            parts = {p: at + first for p, at in self.split(keys[first : first + size]).items()}
            requests = [self._hmget(partition, packed[at]) for partition, at in parts.items()]
            replies = self.link.each(requests, self.link.deadline, probe, meanwhile)
            for at, reply in zip(parts.values(), replies, strict=True):
                if isinstance(reply, DownError):
                    outcomes[at], failure = DOWN, reply
                else:
                    outcomes[at] = self._take(reply, expected, at, out)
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
        written, *others = (self.spec.pack_keys(each).tobytes() for each in (keys, deleted, used))
        what: list[Any] = [self.spec.key_bytes, written, rows.tobytes(), *others]
        how = self.limit, self._policy, struct.pack("<q", int(time.time())), int(partial)
        own = self._keys[partition]
        return RedisRequest(own[0], pack("EVAL", _WRITE, 3, *own, *marks, *what, *how))

    def scan(self) -> Iterator[Chunk]:
        """A key may come twice if its hash changes meanwhile."""
        spec = self.spec
        for key, *_ in self._keys:
            cursor, count = None, min(8192, _BYTES_AT_ONCE // spec.row_bytes)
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
        self.link.all([RedisRequest(keys[0], pack("UNLINK", *keys)) for keys in doomed])

    def _hmget(self, partition: int, packed: np.ndarray) -> RedisRequest:
        key = self._keys[partition][0]
        return RedisRequest(key, self._ask_state[partition] + pack_hmget(key, packed) + _EXEC, 5)

    def _take(self, reply: list[Any], expected: str, at: np.ndarray, out: np.ndarray) -> Any:
        state, values = State.of(*reply[:2]), reply[2]
        if state.mark != expected:
            return STALE
        outcomes: Any = HIT
        if not all(values):
            found = np.array([value is not None for value in values])
            outcomes = np.where(found, HIT, EVICTED if state.partial else MISSED)
            at, values = at[found], [value for value in values if value is not None]
        try:
            out[at] = from_bytes(values, self.spec.row_bytes)
        except ValueError:
            return STALE
        return outcomes
