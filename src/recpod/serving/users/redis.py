"""The histories in Redis, which several hosts share. In a cluster, one server holds them all."""

import contextlib
import hashlib
import logging
import random
import time
from collections.abc import Iterator, Sequence

from recpod.inference.refusal import RefusedError
from recpod.serving.users.database import (
    JOURNAL_LENGTH,
    WAIT_SECONDS,
    Edit,
    Entries,
    Position,
    Table,
)
from recpod.store.redis.link import DownError, Link, Reply

log = logging.getLogger(__name__)

_PREFIX = b"{recpod-histories-1}:"
_TABLES = {"users": _PREFIX + b"users", "items": _PREFIX + b"items"}
_POSITION, _JOURNAL, _CHANGED = (_PREFIX + name for name in (b"position", b"journal", b"changed"))

# The arguments come in threes after the first four: a key, the digest of the record that was read,
# and the record to write. A script that is sent twice finds its own records, and does nothing.
_WRITE_IF_UNCHANGED = """
local records, position, journal, changed = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local is_items, entry, visits, length = ARGV[1] == 'items', ARGV[2], tonumber(ARGV[3]), ARGV[4]
local is_unchanged, is_written = true, true
for i = 5, #ARGV, 3 do
    local record = redis.call('HGET', records, ARGV[i]) or ''
    is_unchanged = is_unchanged and redis.sha1hex(record) == ARGV[i + 1]
    is_written = is_written and record == ARGV[i + 2]
end
if not is_unchanged then return is_written and 2 or 0 end
local stamp = is_items and redis.call('HINCRBY', position, 'items', 1)
for i = 5, #ARGV, 3 do
    redis.call('HSET', records, ARGV[i], ARGV[i + 2])
    if is_items then redis.call('ZADD', changed, stamp, ARGV[i]) end
end
if visits > 0 then
    local last = redis.call('HINCRBY', position, 'visits', visits)
    redis.call('ZADD', journal, last, string.format('%d ', last) .. entry)
    redis.call('ZREMRANGEBYSCORE', journal, '-inf', last - length)
end
return 1
"""


class RedisDatabase:
    is_local = False

    def __init__(self, url: str) -> None:
        self._link = Link(url, WAIT_SECONDS)

    def prepare(self) -> None:
        self.position()
        with contextlib.suppress(RefusedError):  # a managed server may not tell
            words = self._call("INFO").split()
            if b"aof_enabled:0" in words:
                log.warning(f"{self._link.name} loses events if it crashes. Set `appendonly yes`.")
            if any(word.startswith(b"maxmemory_policy:allkeys") for word in words):
                log.warning(
                    f"{self._link.name} drops the histories when it is full. Set "
                    "`maxmemory-policy noeviction`."
                )

    def position(self) -> Position:
        counts = self._call("HMGET", _POSITION, *Position._fields)
        return Position(*(int(count or 0) for count in counts))

    def read(self, table: Table, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._call("HMGET", _TABLES[table], *keys) if keys else []

    def change(self, table: Table, keys: Sequence[bytes], edit: Edit) -> None:
        deadline, names = time.monotonic() + WAIT_SECONDS, (_POSITION, _JOURNAL, _CHANGED)
        while time.monotonic() < deadline:
            stored = dict(zip(keys, self.read(table, keys), strict=True))
            change = edit(list(stored.values()))
            words: list[bytes | str | int] = [table, change.entry, change.visits, JOURNAL_LENGTH]
            for key, record in change.records.items():
                digest = hashlib.sha1(stored[key] or b"", usedforsecurity=False).hexdigest()
                words += key, digest, record
            if not change.records or self._call(
                "EVAL", _WRITE_IF_UNCHANGED, 4, _TABLES[table], *names, *words
            ):
                return
            time.sleep(random.uniform(0, 0.005))
        raise RefusedError(503, "Other servers kept changing the same histories. Try again.")

    def scan_users(self) -> Iterator[dict[bytes, bytes]]:
        cursor, scanned = None, set[bytes]()  # Redis may give a key twice
        while cursor != b"0":
            cursor, words = self._call("HSCAN", _TABLES["users"], cursor or 0, "COUNT", 256)
            pairs = zip(words[::2], words[1::2], strict=True)
            page = {key: record for key, record in pairs if key not in scanned}
            scanned.update(page)
            yield page

    def visits_after(self, position: int) -> Entries:
        members = self._call("ZRANGEBYSCORE", _JOURNAL, f"({position}", "+inf")
        return [(int(last), entry) for last, entry in (m.split(b" ", 1) for m in members)]

    def items_after(self, position: int) -> Entries:
        words = self._call("ZRANGEBYSCORE", _CHANGED, f"({position}", "+inf", "WITHSCORES")
        records = self.read("items", words[::2])
        return [(int(p), record) for p, record in zip(words[1::2], records, strict=True) if record]

    def scrub(self) -> None:
        """Redis rewrites its own files when it sees fit."""

    def close(self) -> None:
        self._link.close()

    def _call(self, *words: bytes | str | int) -> Reply:
        try:
            return self._link.call(_PREFIX, *words)
        except DownError as error:
            raise RefusedError(503, f"The histories cannot be reached. {error}") from None
