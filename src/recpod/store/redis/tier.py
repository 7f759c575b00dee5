"""Redis in front of a disk: read where its watermark is right, and mended where it is not.

Any process of one store may write it, one at a time. Of stores that name the same table in the same
Redis, the one with the lease does, and the others believe it only where its marks equal theirs.
"""

import contextlib
import json
import logging
import secrets
import time
from collections.abc import Iterable, Iterator

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import NO_KEYS, Mark, Update
from recpod.store.locks import PATIENCE
from recpod.store.redis.layout import (
    ANYTHING,
    EVICTED,
    FORMAT,
    RedisLayout,
    TableInfo,
    count_partitions,
    read_info,
    sample_rows,
    table_key,
)
from recpod.store.redis.link import DownError, Link, RedisRequest, RefusedError, pack
from recpod.store.settings import Tiers
from recpod.store.spec import TableSpec
from recpod.store.tiers.base import HIT, MISSED, KeptTable, Meanwhile, Tier

log = logging.getLogger(__name__)

LEASE_SECONDS = 10
FEED_LENGTH = 256
_FEED_KEYS = 1 << 16
_BYTES_AT_ONCE = 1 << 20
"""The rows of one script, which holds up its server for a few milliseconds."""

# Takes or renews the lease, and with a token the lock too. Returns what is in the way, if anything.
_TAKE = """
for i, wanted in ipairs({ARGV[1], ARGV[2]}) do
  local holder = redis.call('GET', KEYS[i])
  if wanted ~= '' and holder and holder ~= wanted then return holder end
  if wanted ~= '' then redis.call('SET', KEYS[i], wanted, 'EX', ARGV[3]) end
end
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class _OtherWriterError(RecpodError):
    """Another process, or another store, is writing the table."""


class RedisTier(Tier):
    name = "ram"
    needs_keeping = True
    cold = False

    def __init__(self, spec: TableSpec, identity: str, config: Tiers, limit: int | None) -> None:
        self._spec, self._identity, self._config, self._limit = spec, identity, config, limit
        self._link = Link(str(config.ram), config.deadline)
        self._layout = self._lay_out(config.partitions)
        self._opened = False
        self._rows = 0
        self._pause, self._resume = 0.0, 0.0

    def read(self, keys: np.ndarray, out: np.ndarray, mark: Mark) -> np.ndarray:
        return self.read_while(keys, out, mark, None)

    def read_while(
        self, keys: np.ndarray, out: np.ndarray, mark: Mark, meanwhile: Meanwhile
    ) -> np.ndarray:
        layout = self._layout
        outcomes, _ = layout.read(keys, out, layout.text(mark), probe=False, meanwhile=meanwhile)
        outcomes[outcomes == EVICTED] = MISSED
        if layout.limit and self._config.eviction != "random":
            used = keys[outcomes == HIT]
            marks = layout.text(mark), layout.text(mark)
            self._try(
                layout.write(partition, marks, used=used[share])
                for partition, share in layout.split(used).items()
            )
        return outcomes

    def offer(self, keys: np.ndarray, rows: np.ndarray, mark: Mark, insist: bool) -> None:
        layout = self._layout
        if layout.limit:
            size = min(self._rows_at_once, layout.limit)
            marks = layout.text(mark), layout.text(mark)
            self._try(
                layout.write(partition, marks, (keys[share[:size]], rows[share[:size]]))
                for partition, share in layout.split(keys).items()
            )

    def push(self, table: KeptTable) -> None:
        """A failure leaves it stale, for `keep` to report and mend.

        A keeper may be writing this very update, which takes as long as the update is large. The
        writer waits for that. The lock of a keeper that died expires by itself.
        """
        with contextlib.suppress(RecpodError):
            if not self._link.failing:
                self._update(table, PATIENCE)

    def keep(self, table: KeptTable) -> None:
        """On opening, only a mistake by the user is an error."""
        opening = not self._opened
        self._opened = True
        try:
            if time.monotonic() >= self._resume:
                self._mend(table, opening)
        except (DownError, _OtherWriterError) as error:
            if not opening or isinstance(error, RefusedError):
                raise
            log.warning(f"{self._spec.name}: {error} Lookups go to the disk meanwhile.")

    def describe(self) -> dict[str, int | None]:
        layout = self._layout
        return {
            "rows": self._rows,
            "capacity": layout.limit * layout.partitions or None,
            "bytes": 0,
        }

    def close(self, removed: bool) -> None:
        if removed:
            try:
                self._drop()
            except RecpodError as error:
                log.warning(f"{self._spec.name} was not removed from Redis: {error}")
        with contextlib.suppress(RecpodError):
            if not self._link.failing:
                self._release("lease", self._identity)
        self._link.close()

    @property
    def _rows_at_once(self) -> int:
        return max(_BYTES_AT_ONCE // (self._spec.row_bytes + 256), 1)

    def _lay_out(self, partitions: int) -> RedisLayout:
        return RedisLayout(self._link, self._spec, partitions, self._limit, self._config.eviction)

    def _key(self, part: str) -> bytes:
        return table_key(self._spec.tag, part)

    def _try(self, requests: Iterable[RedisRequest]) -> None:
        self._link.try_send(list(requests), self._link.deadline, probe=False)

    def _drop(self) -> None:
        """Delete the partitions that recpod wrote. Those of HPS have no `info` and no mark."""
        with self._locked("update", PATIENCE):
            if info := read_info(self._link, self._spec.tag):
                self._lay_out(info["partitions"]).drop(range(info["partitions"]))
                self._link.call(self._key("info"), "UNLINK", self._key("info"), self._key("feed"))
            else:
                states = self._layout.states()
                self._layout.drop(partition for partition, state in enumerate(states) if state.mark)

    def _mend(self, table: KeptTable, opening: bool) -> None:
        info = read_info(self._link, self._spec.tag)
        if info and info["partitions"] != self._layout.partitions:
            self._layout = self._lay_out(info["partitions"])
        states, limit = self._layout.states(), self._layout.limit
        with table.steady() as ledger:
            mark = ledger.mark
        self._rows = sum(state.rows for state in states)
        # Only on opening, or processes with different sizes would take turns to fill it.
        resized = {
            partition
            for partition, state in enumerate(states)
            if opening and (state.rows > limit if limit else state.partial)
        }
        current = {state.mark for state in states} == {self._layout.text(mark)}
        if current and info and info["mark"] == str(mark) and not resized:
            self._take("")
            return
        if holder := self._take(""):
            raise _OtherWriterError(f"Another store, {holder}, keeps other rows of it in Redis.")
        # Whoever has the lock is doing this work. Writers do not wait for a fill, so one starts
        # only when the log has proved not to be enough, and their updates are fetched after it.
        with contextlib.suppress(_OtherWriterError):
            if not resized and self._update(table, 0):
                return
            with self._locked("fill", 0) as token:
                self._pause = min(2 * self._pause + 1, 300)  # in case it fails, as a full one does
                self._resume = time.monotonic() + self._pause
                if not info and not any(state.mark for state in states):
                    self._check_foreign(table)
                self._fill(table, token, resized)
                self._pause = self._resume = 0.0
            self._update(table, self._link.deadline)

    def _update(self, table: KeptTable, patience: float) -> bool:
        """Bring Redis to the table's version from the log. False if that does not reach."""
        with self._locked("update", patience) as token:
            info = read_info(self._link, self._spec.tag)  # which refuses a later format
            mark = self._catch_up(table, token)
            if mark is not None:
                self._publish(table, mark, info)
        return mark is not None

    def _check_foreign(self, table: KeptTable) -> None:
        """Rows that HPS left may hold streamed updates that no file has."""
        spec, sample = self._spec, sample_rows(self._link, self._spec.tag)
        if not sample:
            return
        if self._config.overwrite_redis:
            RedisLayout(self._link, spec, max(sample) + 1).drop(sample)
            return
        layout = self._lay_out(count_partitions(spec, sample, self._config.partitions))
        default = np.array([spec.default], np.float32).view(np.uint8)
        for keys, rows in layout.scan():
            on_disk = np.empty_like(rows)
            with table.steady() as ledger:
                absent = ~ledger.read(keys, on_disk)
            if spec.dtype == "float32":
                on_disk[absent] = default  # HPS stores it for keys that it found nowhere
            differing = keys[(on_disk != rows).any(1)]
            if len(differing):
                raise RecpodError(
                    f"Redis holds rows of {spec.name} that recpod did not write, and the key "
                    f"{differing[0]} differs from the disk's. To keep them, import the table from "
                    "Redis with --replace. To lose them, set overwrite_redis, or in an HPS config "
                    "volatile_db.initialize_after_startup."
                )
        self._layout = layout

    def _catch_up(self, table: KeptTable, token: str) -> Mark | None:
        """Update the partitions that the log reaches. Returns the mark if all are at it now."""
        layout = self._layout
        by_mark: dict[str, list[int]] = {}
        for partition, state in enumerate(layout.states()):
            by_mark.setdefault(state.mark, []).append(partition)
        updates = {}
        with table.steady() as ledger:
            mark = ledger.mark
            for text in by_mark:
                watermark = _mark_of(layout, text)
                if watermark != mark:
                    updates[text] = None if watermark is None else ledger.since(watermark)
        applied = [
            update is not None
            and self._apply(update, by_mark[text], (text, layout.text(mark)), token)
            for text, update in updates.items()
        ]
        return mark if all(applied) else None

    def _apply(
        self, update: Update, partitions: list[int], marks: tuple[str, str], token: str
    ) -> bool:
        """A partition whose share takes several scripts is at no version between them."""
        layout, size = self._layout, self._rows_at_once
        written, deleted = layout.split(update.keys), layout.split(update.deleted)
        longest = max(map(len, [*written.values(), *deleted.values()]), default=0)
        firsts = range(0, longest or 1, size)
        for first in firsts:
            before = marks[0] if first == 0 else token
            after = marks[1] if first == firsts[-1] else token
            requests = []
            for partition in partitions:
                share = written.get(partition, NO_KEYS)[first : first + size]
                gone = update.deleted[deleted.get(partition, NO_KEYS)[first : first + size]]
                chunk = update.keys[share], update.rows[share]
                requests.append(layout.write(partition, (before, after), chunk, deleted=gone))
            if first:
                self._take(token)
            if not all(self._link.send(requests)):
                return False
        return True

    def _fill(self, table: KeptTable, token: str, resized: set[int]) -> None:
        """Write those partitions afresh that the log does not reach."""
        layout, size, link = self._layout, self._rows_at_once, self._link
        watermarks = [_mark_of(layout, state.mark) for state in layout.states()]
        with table.steady() as ledger:
            mark, chunks = ledger.mark, ledger.scan()
            reached = {
                watermark
                for watermark in set(watermarks)
                if watermark and (watermark == mark or ledger.since(watermark) is not None)
            }
        room = {
            partition: layout.limit or 2**62
            for partition, watermark in enumerate(watermarks)
            if watermark not in reached or partition in resized
        }
        link.send([layout.write(partition, (ANYTHING, token)) for partition in room])
        for keys, rows in chunks if room else ():
            for partition, share in layout.split(keys).items():
                if partition not in room:
                    continue
                wanted = share[: max(room[partition], 0)]
                for first in range(0, len(wanted), size):
                    batch = wanted[first : first + size]
                    request = layout.write(partition, (token, token), (keys[batch], rows[batch]))
                    if table.stopping or not link.send([request])[0]:
                        raise DownError("Filling Redis was interrupted.")
                room[partition] -= len(share)
            self._take(token)
            if max(room.values()) < 0:
                break
        marks = token, layout.text(mark)
        link.send(
            [layout.write(partition, marks, partial=left < 0) for partition, left in room.items()]
        )
        self._rows = sum(state.rows for state in layout.states())

    def _publish(self, table: KeptTable, mark: Mark, info: TableInfo | None) -> None:
        """For those who read Redis alone: the version, and the keys that their caches must drop."""
        if info and info["mark"] == str(mark):
            return
        with table.steady() as ledger:
            if ledger.mark != mark:  # its writer, or the next round, will publish that
                return
            count = ledger.count
            update = ledger.since(Mark.parse(info["mark"])) if info else None
        key, feed = self._key("info"), self._key("feed")
        commands = []
        if info and update and len(update.keys) + len(update.deleted) <= _FEED_KEYS:
            changed = update.keys.tobytes() + update.deleted.tobytes()
            commands.append(pack("RPUSH", feed, f"{info['mark']} {mark} ".encode() + changed))
            commands.append(pack("LTRIM", feed, -FEED_LENGTH, -1))
        new = TableInfo(
            format=FORMAT,
            spec=self._spec.to_json(),
            partitions=self._layout.partitions,
            mark=str(mark),
            count=count,
        )
        commands.append(pack("SET", key, json.dumps(new)))
        self._link.send([RedisRequest(key, command) for command in commands])

    @contextlib.contextmanager
    def _locked(self, purpose: str, seconds: float) -> Iterator[str]:
        """It only saves wasted work: the marks alone keep the rows right."""
        token = f"{purpose} {secrets.token_hex(8)}"
        deadline = time.monotonic() + seconds
        while holder := self._take(token):
            if not holder.startswith("update") or time.monotonic() > deadline:
                raise _OtherWriterError(f"Another writer, {holder}, has it in Redis.")
            time.sleep(0.002)
        try:
            yield token
        finally:
            if not self._link.failing:
                self._release("lock", token)

    def _take(self, token: str) -> str:
        """Renew the lease, and with a token the lock. Returns who is in the way, or ""."""
        lease, lock = self._key("lease"), self._key("lock")
        words = "EVAL", _TAKE, 2, lease, lock, self._identity, token, LEASE_SECONDS
        return (self._link.call(lease, *words) or b"").decode(errors="replace")

    def _release(self, part: str, holder: str) -> None:
        self._link.call(self._key(part), "EVAL", _RELEASE, 1, self._key(part), holder)


def _mark_of(layout: RedisLayout, text: str) -> Mark | None:
    with contextlib.suppress(ValueError):
        mark = Mark.parse(text.partition("/")[0])
        return mark if layout.text(mark) == text else None
    return None
