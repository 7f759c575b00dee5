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
from typing import Any

import numpy as np

from recpod.errors import RecpodError
from recpod.store.changes import Mark, Update
from recpod.store.locks import PATIENCE
from recpod.store.redis.layout import (
    ANYTHING,
    EVICTED,
    FORMAT,
    RedisLayout,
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
FEED_LENGTH, _FEED_KEYS = 256, 1 << 16
_BYTES_AT_ONCE = 1 << 20
"""Of one script, which holds up its server for a few milliseconds."""

# Takes or renews the lease, and with a token the lock too. Returns what is in the way, if anything.
_TAKE = """
for at, wanted in ipairs({ARGV[1], ARGV[2]}) do
  local holder = redis.call('GET', KEYS[at])
  if wanted ~= '' and holder and holder ~= wanted then return holder end
  if wanted ~= '' then redis.call('SET', KEYS[at], wanted, 'EX', ARGV[3]) end
end
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class _InTheWayError(RecpodError):
    """Another process, or another store, is writing the table."""


class RedisTier(Tier):
    name, needs_keeping, cold = "ram", True, False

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
            used, marks = keys[outcomes == HIT], (layout.text(mark),) * 2
            self._try(layout.write(p, marks, used=used[at]) for p, at in layout.split(used).items())
        return outcomes

    def offer(self, keys: np.ndarray, rows: np.ndarray, mark: Mark, insist: bool) -> None:
        layout, size = self._layout, self._rows_at_once
        if layout.limit:
            parts = ((p, at[: min(size, layout.limit)]) for p, at in layout.split(keys).items())
            marks = (layout.text(mark),) * 2
            self._try(layout.write(p, marks, (keys[at], rows[at])) for p, at in parts)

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
        opening, self._opened = not self._opened, True
        try:
            if time.monotonic() >= self._resume:
                self._mend(table, opening)
        except (DownError, _InTheWayError) as error:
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
        self._link.each(list(requests), self._link.deadline, probe=False)

    def _drop(self) -> None:
        """Delete the partitions that recpod wrote. Those of HPS have no `info` and no mark."""
        with self._locked("update", PATIENCE):
            if info := read_info(self._link, self._spec.tag):
                self._lay_out(info["partitions"]).drop(range(info["partitions"]))
                self._link.call(self._key("info"), "UNLINK", *map(self._key, ("info", "feed")))
            else:
                states = self._layout.states()
                self._layout.drop(at for at, state in enumerate(states) if state.mark)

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
            at
            for at, state in enumerate(states)
            if opening and (state.rows > limit if limit else state.partial)
        }
        current = {state.mark for state in states} == {self._layout.text(mark)}
        if current and info and info["mark"] == str(mark) and not resized:
            self._take("")
            return
        if holder := self._take(""):
            raise _InTheWayError(f"Another store, {holder}, keeps other rows of it in Redis.")
        # Whoever has the lock is doing this work. Writers do not wait for a fill, so one starts
        # only when the log has proved not to be enough, and their updates are fetched after it.
        with contextlib.suppress(_InTheWayError):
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
            own = np.empty_like(rows)
            with table.steady() as ledger:
                absent = ~ledger.read(keys, own)
            if spec.dtype == "float32":
                own[absent] = default  # HPS stores it for keys that it found nowhere
            for key in keys[(own != rows).any(1)][:1]:
                raise RecpodError(
                    f"Redis holds rows of {spec.name} that recpod did not write, and the key {key} "
                    "differs from the disk's. To keep them, import the table from Redis with "
                    "--replace. To lose them, set overwrite_redis, or in an HPS config "
                    "volatile_db.initialize_after_startup."
                )
        self._layout = layout

    def _catch_up(self, table: KeptTable, token: str) -> Mark | None:
        """Bring on the partitions that the log reaches. Returns the mark if all are there now."""
        layout, behind = self._layout, dict[str, list[int]]()
        for partition, state in enumerate(layout.states()):
            behind.setdefault(state.mark, []).append(partition)
        with table.steady() as ledger:
            mark, held = ledger.mark, {text: _mark_of(layout, text) for text in behind}
            updates = {t: m and ledger.since(m) for t, m in held.items() if m != mark}
        done = [
            update is not None
            and self._apply(update, behind[text], (text, layout.text(mark)), token)
            for text, update in updates.items()
        ]
        return mark if all(done) else None

    def _apply(
        self, update: Update, partitions: list[int], marks: tuple[str, str], token: str
    ) -> bool:
        """A partition whose share takes several scripts is at no version between them."""
        layout, size = self._layout, self._rows_at_once
        written, deleted, none = (
            layout.split(update.keys),
            layout.split(update.deleted),
            update.keys[:0],
        )
        longest = max(map(len, [none, *written.values(), *deleted.values()]))
        firsts = range(0, longest or 1, size)
        for first in firsts:
            own = marks[0] if first == 0 else token, marks[1] if first == firsts[-1] else token
            requests = []
            for p in partitions:
                at, gone = (each.get(p, none)[first : first + size] for each in (written, deleted))
                chunk = update.keys[at], update.rows[at]
                requests.append(layout.write(p, own, chunk, deleted=update.deleted[gone]))
            if first:
                self._take(token)
            if not all(self._link.all(requests)):
                return False
        return True

    def _fill(self, table: KeptTable, token: str, resized: set[int]) -> None:
        """Write those partitions afresh that the log does not reach."""
        layout, size, link = self._layout, self._rows_at_once, self._link
        held = [_mark_of(layout, state.mark) for state in layout.states()]
        with table.steady() as ledger:
            mark, chunks = ledger.mark, ledger.scan()
            reached = {m for m in set(held) if m and (m == mark or ledger.since(m) is not None)}
        room = {
            p: layout.limit or 2**62 for p, m in enumerate(held) if m not in reached or p in resized
        }
        link.all([layout.write(p, (ANYTHING, token)) for p in room])
        for keys, rows in chunks if room else ():
            for p, at in layout.split(keys).items():
                wanted = at[: max(room.get(p, 0), 0)]
                for part in (wanted[first : first + size] for first in range(0, len(wanted), size)):
                    request = layout.write(p, (token, token), (keys[part], rows[part]))
                    if table.stopping or not link.all([request])[0]:
                        raise DownError("Filling Redis was interrupted.")
                if p in room:
                    room[p] -= len(at)
            self._take(token)
            if max(room.values()) < 0:
                break
        marks = token, layout.text(mark)
        link.all([layout.write(p, marks, partial=left < 0) for p, left in room.items()])
        self._rows = sum(state.rows for state in layout.states())

    def _publish(self, table: KeptTable, mark: Mark, info: dict[str, Any] | None) -> None:
        """For those who read Redis alone: the version, and the keys that their caches must drop."""
        if info and info["mark"] == str(mark):
            return
        with table.steady() as ledger:
            if ledger.mark != mark:  # its writer, or the next round, will publish that
                return
            count, update = ledger.count, info and ledger.since(Mark.parse(info["mark"]))
        spec, key, feed = self._spec, self._key("info"), self._key("feed")
        new = {"format": FORMAT, "spec": spec.to_json(), "partitions": self._layout.partitions}
        commands = [pack("SET", key, json.dumps(new | {"mark": str(mark), "count": count}))]
        if info and update and len(update.keys) + len(update.deleted) <= _FEED_KEYS:
            entry = (
                f"{info['mark']} {mark} ".encode()
                + update.keys.tobytes()
                + update.deleted.tobytes()
            )
            commands[:0] = pack("RPUSH", feed, entry), pack("LTRIM", feed, -FEED_LENGTH, -1)
        self._link.all([RedisRequest(key, command) for command in commands])

    @contextlib.contextmanager
    def _locked(self, purpose: str, seconds: float) -> Iterator[str]:
        """It only saves wasted work: the marks alone keep the rows right."""
        token, deadline = f"{purpose} {secrets.token_hex(8)}", time.monotonic() + seconds
        while holder := self._take(token):
            if not holder.startswith("update") or time.monotonic() > deadline:
                raise _InTheWayError(f"Another writer, {holder}, has it in Redis.")
            time.sleep(0.002)
        try:
            yield token
        finally:
            if not self._link.failing:
                self._release("lock", token)

    def _take(self, token: str) -> str:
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
