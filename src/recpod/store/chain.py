"""An open table's tiers: asking them in order, and keeping them in step with the ledger."""

import atexit
import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from recpod.errors import RecpodError
from recpod.fs.locks import BusyError
from recpod.kernel_cache import frozen
from recpod.keys.index import distinct
from recpod.store.arrangement import arrange
from recpod.store.changes import NO_KEYS
from recpod.store.kernels import lookup as kernels
from recpod.store.ledgers.base import WRITER_PATIENCE, Closed, Ledger, MovedError, RemovedError
from recpod.store.ledgers.layered import Direct
from recpod.store.ledgers.rows import NO_INDEX, NO_ROWS
from recpod.store.locks import Gate, Mutex
from recpod.store.settings import Tiers, is_redis
from recpod.store.spec import DTYPES
from recpod.store.tiers.base import HIT, MISSED, STALE, Tier
from recpod.store.tiers.counters import TierCounts
from recpod.store.tiers.keeper import Keeper

log = logging.getLogger(__name__)
T = TypeVar("T")
_OVERLAP_BYTES = 1 << 18


class Chain:
    """Each call sees one version of the table, and no older one than was acknowledged before it.

    Locks nest in this order: the ledger's writer or `_keeping`, `_refreshing`, `_gate`.
    """

    def __init__(
        self, ledger: Ledger, config: Tiers, hot_keys: np.ndarray = NO_KEYS, keep: bool = True
    ) -> None:
        """Without `keep`, no tier is filled."""
        spec = self.spec = ledger.spec
        self.ledger, self.config, self._hot_keys = ledger, config, hot_keys
        self._gate, self._refreshing = Gate(spec.name), Mutex(spec.name)
        self._keeping = Mutex(spec.name)
        self._format = DTYPES.index(spec.dtype), frozen(np.array(spec.default, np.float32))
        self._direct: tuple[Any, ...] | None = None
        self.tiers: list[Tier] = []
        self.defaulted = 0
        self._keeper = Keeper(spec.name, self.keep)
        _OPEN.add(self)
        try:
            self.tiers.extend(arrange(ledger, config))
            self.counts = {name: TierCounts() for name in self._names()}
            self._first = next(iter(self.counts.values()))
            self._regular = ledger.needs_keeping or any(t.needs_keeping for t in self.tiers)
            self._choose_path()
            if keep:
                self.keep()
        except BaseException:
            self.close()
            raise
        if self._regular and keep:
            self._keeper.regular = True
            self._keeper.wake()

    def run(self, kernel: Any, keys: np.ndarray, out: np.ndarray, *rest: Any) -> None:
        """Call a lookup kernel. `rest` is its arguments from `found` on."""
        if self.ledger.behind():
            self._refresh_for_reader()
        try:
            self._gate.enter()
            if self._direct is not None:
                absent = kernel(*self._direct, keys, out, *rest)
                hit = len(keys) - absent
                self._first.hit += hit
                self._first.missed += absent
                self.defaulted += absent
                return
        finally:
            self._gate.leave()
        self.at_one_version(lambda: self.run_tiered(kernel, keys, out, *rest), fresh=True)

    def run_tiered(self, kernel: Any, keys: np.ndarray, out: np.ndarray, *rest: Any) -> None:
        """The same, within `at_one_version`."""
        as_stored = kernel is kernels.gather and self.spec.dtype == "float32"
        rows = out.view(np.uint8) if as_stored else self._scratch(len(keys))
        absent = self._fetch(keys, rows)
        count = len(absent)
        self.defaulted += count
        if as_stored:
            out[absent] = self._format[1]
            if len(found := rest[0]):
                found[:], found[absent] = True, False
            return
        places = np.arange(len(keys))
        places[absent] = -1
        stored = NO_INDEX, frozen(rows), NO_INDEX, NO_ROWS
        kernel(*stored, *self._format, frozen(places), out, *rest)

    def prefetch(self, keys: np.ndarray) -> None:
        unique = distinct(np.array(keys))[0]
        self.at_one_version(lambda: self._fetch(unique, self._scratch(len(unique)), ahead=True))

    def at_one_version(self, work: Callable[[], T], fresh: bool = False) -> T:
        deadline = time.monotonic() + self.config.deadline
        while True:
            try:
                with self._entered(fresh):
                    return work()
            except MovedError as error:
                if time.monotonic() > deadline:
                    raise RecpodError(f"{self.spec.name}: {error}") from None
            fresh = False
            time.sleep(0.001)

    @contextlib.contextmanager
    def steady(self) -> Iterator[Ledger]:
        with self._entered(False):
            yield self.ledger

    @contextlib.contextmanager
    def alone(self) -> Iterator[Ledger]:
        with self._refreshing.held(), self._gate.closed():
            try:
                yield self.ledger
            finally:
                self._choose_path()

    def hottest(self) -> Iterator[np.ndarray]:
        with self.steady() as ledger:
            return itertools.chain([self._hot_keys], ledger.hottest())

    @property
    def stopping(self) -> bool:
        return self._keeper.stopping

    @contextlib.contextmanager
    def writing(self, seconds: float = WRITER_PATIENCE) -> Iterator[Ledger]:
        """The ledger at its latest version, to append to. At the end every tier has the change."""
        with self.ledger.writing(seconds):
            self.refresh()
            yield self.ledger
            self.refresh()
            for tier in self.tiers:
                tier.push(self)
            self._compact_if_due()
        if any(tier.cold for tier in self.tiers):
            self._keeper.wake()

    def refresh(self) -> None:
        try:
            with self._refreshing.held():
                ledger = self.ledger
                if not ledger.behind():
                    return
                adopt = ledger.prepare()
                with self._gate.closed():
                    self._direct = None
                    adopt()
                    for tier in self.tiers:
                        tier.follow(ledger)
                    self._choose_path()
                ledger.tidy()
        except RemovedError as error:
            self.close(str(error), removed=True)
            raise

    def keep(self) -> None:
        """All slow work that is due, the later tiers first."""
        with self.steady() as ledger:
            due = ledger.needs_keeping and ledger.compaction_due()
        if due:
            with contextlib.suppress(BusyError), self.writing(0):
                pass
        with self._keeping.held(WRITER_PATIENCE):
            for tier in reversed(self.tiers):
                tier.keep(self)

    def close(self, message: str | None = None, removed: bool = False) -> None:
        """Free everything, once the lookups under way have finished."""
        self._keeper.stop()
        with self._refreshing.held(), self._gate.closed():
            ledger, tiers, self.tiers, self._direct = self.ledger, self.tiers, [], None
            if self.closed:
                return
            closed: Any = Closed(message or f"The table {self.spec.name} is closed.")
            self.ledger = closed
        for tier in tiers:
            tier.close(removed)
        ledger.close()

    @property
    def closed(self) -> bool:
        return isinstance(self.ledger, Closed)

    def _names(self) -> list[str]:
        return [*(tier.name for tier in self.tiers), self.ledger.tier]

    def _scratch(self, count: int) -> np.ndarray:
        return np.empty((count, self.spec.row_bytes), np.uint8)

    def _choose_path(self) -> None:
        first: Tier | Ledger = self.tiers[0] if self.tiers else self.ledger
        arrays: Direct | None = first.direct()
        self._direct = None if arrays is None else (*arrays, *self._format)

    @contextlib.contextmanager
    def _entered(self, fresh: bool) -> Iterator[None]:
        if not fresh and self.ledger.behind():
            self._refresh_for_reader()
        try:
            self._gate.enter()
            yield
        finally:
            self._gate.leave()

    def _refresh_for_reader(self) -> None:
        self.refresh()
        if self._regular or any(tier.cold for tier in self.tiers):
            self._keeper.wake()

    def _compact_if_due(self) -> None:
        """The update is durable already, so a failure here must not fail it."""
        if self.ledger.compaction_due():
            try:
                self.ledger.compact()
            except (RecpodError, OSError) as error:
                log.warning(f"{self.spec.name} was not compacted, and its log grows: {error}")
            self.refresh()

    def _fetch(self, keys: np.ndarray, out: np.ndarray, ahead: bool = False) -> np.ndarray:
        """Fill `out` with stored rows. Returns the positions of the keys that do not exist."""
        if not self.tiers or self.tiers[0].name != "cache":
            unique, inverse = distinct(np.array(keys))
            rows, found = self._fetch_distinct(unique, None if ahead else np.bincount(inverse))
            np.take(rows, inverse, 0, out, "clip")
            return np.flatnonzero(~found[inverse])

        cache, mark, read = self.tiers[0], self.ledger.mark, list[np.ndarray]()

        def outcomes() -> np.ndarray:
            if not read:  # with repeats, which is faster than merging them
                read.append(cache.read(keys, out, mark))
            return read[0]

        def below(asked: np.ndarray) -> np.ndarray:
            if not len(asked):
                return asked
            unique, inverse = distinct(keys[asked])
            repeats = None if ahead else np.bincount(inverse)
            rows, found = self._fetch_distinct(unique, repeats, outcomes)
            outcomes()
            out[asked] = rows[inverse]
            cache.offer(unique[found], rows if found.all() else rows[found], mark, ahead)
            return asked[~found[inverse]]

        # In a large call, Redis works on the misses while the hits are copied.
        overlap = out.size >= _OVERLAP_BYTES and is_redis(self.config.ram)
        early = cache.surely_absent(keys) if overlap else NO_KEYS
        absent, settled = below(early), outcomes() == HIT
        settled[early] = True
        late = np.flatnonzero(~settled)
        if len(late):
            absent = np.append(absent, below(late))
        if not ahead:
            others = len(early) + len(late)
            self._first.hit += len(keys) - others
            if others and outcomes()[0] == STALE:
                self._first.stale += others
                self._keeper.wake()
            else:
                self._first.missed += others
        return absent

    def _fetch_distinct(
        self, keys: np.ndarray, repeats: np.ndarray | None, meanwhile: Callable[[], object] = tuple
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the RAM tier and the ledger. Without `repeats` it is a prefetch, and not counted."""
        ledger, rows = self.ledger, self._scratch(len(keys))
        ram = self.tiers[-1] if self.tiers and self.tiers[-1].name == "ram" else None
        if ram is None:
            found = ledger.read(keys, rows)
            if repeats is not None:
                self.counts[ledger.tier].add(found.view(np.uint8), repeats)
            return rows, found
        outcomes = ram.read_while(keys, rows, ledger.mark, meanwhile)
        found = outcomes == HIT
        asked = np.flatnonzero(outcomes > HIT if ram.whole else ~found)
        if len(asked):
            below = self._scratch(len(asked))
            found[asked] = there = ledger.read(keys[asked], below)
            rows[asked] = below
            if (wanted := there & (outcomes[asked] == MISSED)).any():
                ram.offer(keys[asked[wanted]], below[wanted], ledger.mark, repeats is None)
            if repeats is not None:
                self.counts[ledger.tier].add(there.view(np.uint8), repeats[asked])
            if ram.cold:
                self._keeper.wake()
        if repeats is not None:
            self.counts[ram.name].add(outcomes, repeats)
        return rows, found


def _close_all() -> None:
    """Before the interpreter ends, since a thread may be inside RocksDB."""
    for chain in list(_OPEN):
        chain.close()


_OPEN: weakref.WeakSet[Chain] = weakref.WeakSet()
atexit.register(_close_all)
