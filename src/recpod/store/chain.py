"""An open table's tiers: asking them in order, and keeping them in step with the ledger."""

import atexit
import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import numpy as np

from recpod.errors import RecpodError
from recpod.fs.locks import BusyError
from recpod.kernel_cache import frozen
from recpod.keys.index import distinct
from recpod.store.arrangement import arrange
from recpod.store.changes import NO_KEYS
from recpod.store.kernels import lookup as kernels
from recpod.store.ledgers.base import WRITER_PATIENCE, Closed, Ledger, MovedError, RemovedError
from recpod.store.ledgers.rows import NO_INDEX, NO_ROWS
from recpod.store.locks import Gate, Mutex
from recpod.store.settings import Tiers, is_redis
from recpod.store.spec import DTYPES
from recpod.store.tiers.base import HIT, MISSED, STALE, Meanwhile, Tier
from recpod.store.tiers.counters import TierCounts
from recpod.store.tiers.keeper import Keeper

log = logging.getLogger(__name__)
T = TypeVar("T")
LookupKernel = Callable[..., int]
"""`gather` or `pool`, which return how many keys got the default."""
_OVERLAP_BYTES = 1 << 18
"""From this size of result, Redis is asked for the cache's misses while its hits are copied."""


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
        self._gate = Gate(spec.name)
        self._refreshing = Mutex(spec.name)
        self._keeping = Mutex(spec.name)
        self._kind = DTYPES.index(spec.dtype)
        self._default = frozen(np.array(spec.default, np.float32))
        self._direct: tuple[np.ndarray | int, ...] | None = None
        """A kernel's arguments before the keys, if it can read the first tier by itself."""
        self.tiers: list[Tier] = []
        self.defaulted = 0
        self._keeper = Keeper(spec.name, self.keep)
        _OPEN.add(self)
        try:
            self.tiers.extend(arrange(ledger, config))
            names = [*(tier.name for tier in self.tiers), ledger.tier]
            self.counts = {name: TierCounts() for name in names}
            self._first = self.counts[names[0]]
            self._regular = ledger.needs_keeping or any(tier.needs_keeping for tier in self.tiers)
            self._choose_path()
            if keep:
                self.keep()
        except BaseException:
            self.close()
            raise
        if self._regular and keep:
            self._keeper.regular = True
            self._keeper.wake()

    def run(
        self,
        kernel: LookupKernel,
        keys: np.ndarray,
        out: np.ndarray,
        hits: np.ndarray,
        *pooling: np.ndarray | float,
    ) -> None:
        """Call a lookup kernel. `pooling` is the arguments that only `pool` has."""
        if self.ledger.behind():
            self._refresh_for_reader()
        try:
            self._gate.enter()
            if self._direct is not None:
                absent = kernel(*self._direct, keys, out, hits, *pooling)
                hit = len(keys) - absent
                self._first.hit += hit
                self._first.missed += absent
                self.defaulted += absent
                return
        finally:
            self._gate.leave()
        self.at_one_version(lambda: self.run_tiered(kernel, keys, out, hits, *pooling), fresh=True)

    def run_tiered(
        self,
        kernel: LookupKernel,
        keys: np.ndarray,
        out: np.ndarray,
        hits: np.ndarray,
        *pooling: np.ndarray | float,
    ) -> None:
        """As `run`, asking the tiers one by one. Call it within `at_one_version`."""
        as_stored = kernel is kernels.gather and self.spec.dtype == "float32"
        rows = out.view(np.uint8) if as_stored else self._scratch(len(keys))
        absent = self._fetch(keys, rows)
        self.defaulted += len(absent)
        if as_stored:
            out[absent] = self._default
            if len(hits):
                hits[:] = True
                hits[absent] = False
            return
        places = np.arange(len(keys))
        places[absent] = -1
        stored = NO_INDEX, frozen(rows), NO_INDEX, NO_ROWS
        kernel(*stored, self._kind, self._default, frozen(places), out, hits, *pooling)

    def prefetch(self, keys: np.ndarray) -> None:
        unique = distinct(np.array(keys))[0]
        rows = self._scratch(len(unique))
        self.at_one_version(lambda: self._fetch(unique, rows, prefetching=True))

    def at_one_version(self, work: Callable[[], T], fresh: bool = False) -> T:
        """Repeat `work` until it has met only one version. `fresh` skips the first catching up."""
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
        """The ledger, caught up and held at one version. Keep it short: writers wait."""
        with self._entered(False):
            yield self.ledger

    @contextlib.contextmanager
    def alone(self) -> Iterator[Ledger]:
        """The ledger, while nothing else reads the table."""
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
        """Catch up with the updates that any process has made."""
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
        """Do the slow work that is due: compaction, then filling the tiers from last to first."""
        with self.steady() as ledger:
            due = ledger.needs_keeping and ledger.compaction_due()
        if due:
            with contextlib.suppress(BusyError), self.writing(0):
                pass  # every write ends with the compaction that is due
        with self._keeping.held(WRITER_PATIENCE):
            for tier in reversed(self.tiers):
                tier.keep(self)

    def close(self, message: str | None = None, removed: bool = False) -> None:
        """Free everything, once the lookups under way have finished."""
        self._keeper.stop()
        with self._refreshing.held(), self._gate.closed():
            if self.closed:
                return
            ledger, tiers = self.ledger, self.tiers
            self.tiers, self._direct = [], None
            self.ledger = cast(Ledger, Closed(message or f"The table {self.spec.name} is closed."))
        for tier in tiers:
            tier.close(removed)
        ledger.close()

    @property
    def closed(self) -> bool:
        return isinstance(self.ledger, Closed)

    def _scratch(self, count: int) -> np.ndarray:
        return np.empty((count, self.spec.row_bytes), np.uint8)

    def _choose_path(self) -> None:
        first: Tier | Ledger = self.tiers[0] if self.tiers else self.ledger
        arrays = first.direct()
        self._direct = None if arrays is None else (*arrays, self._kind, self._default)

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

    def _fetch(self, keys: np.ndarray, out: np.ndarray, prefetching: bool = False) -> np.ndarray:
        """Fill `out` with stored rows. Returns the positions of the keys that do not exist."""
        if self.tiers and self.tiers[0].name == "cache":
            return self._fetch_through_cache(keys, out, prefetching)
        unique, inverse = distinct(np.array(keys))
        rows, hits = self._fetch_distinct(unique, None if prefetching else np.bincount(inverse))
        np.take(rows, inverse, 0, out, "clip")
        return np.flatnonzero(~hits[inverse])

    def _fetch_through_cache(
        self, keys: np.ndarray, out: np.ndarray, prefetching: bool
    ) -> np.ndarray:
        cache, mark = self.tiers[0], self.ledger.mark
        outcomes: np.ndarray | None = None

        def read_cache() -> np.ndarray:
            """It is read once, and with repeated keys, which is faster than merging them."""
            nonlocal outcomes
            if outcomes is None:
                outcomes = cache.read(keys, out, mark)
            return outcomes

        def fetch_misses(positions: np.ndarray) -> np.ndarray:
            """Returns those of the positions whose keys do not exist."""
            if not len(positions):
                return positions
            unique, inverse = distinct(keys[positions])
            repeats = None if prefetching else np.bincount(inverse)
            rows, hits = self._fetch_distinct(unique, repeats, meanwhile=read_cache)
            read_cache()  # before the cache is offered these rows, or they would count as hits
            out[positions] = rows[inverse]
            cache.offer(unique[hits], rows if hits.all() else rows[hits], mark, prefetching)
            return positions[~hits[inverse]]

        overlap = out.size >= _OVERLAP_BYTES and is_redis(self.config.ram)
        early = cache.surely_absent(keys) if overlap else NO_KEYS
        absent = fetch_misses(early)
        settled = read_cache() == HIT
        settled[early] = True
        late = np.flatnonzero(~settled)
        if len(late):
            absent = np.append(absent, fetch_misses(late))
        if not prefetching:
            misses = len(early) + len(late)
            self._first.hit += len(keys) - misses
            if misses and read_cache()[0] == STALE:
                self._first.stale += misses
                self._keeper.wake()
            else:
                self._first.missed += misses
        return absent

    def _fetch_distinct(
        self, keys: np.ndarray, repeats: np.ndarray | None, meanwhile: Meanwhile = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows from the RAM tier and the ledger, and which keys exist.

        `repeats` is how often each key was asked for. A prefetch has none, and is not counted.
        """
        ledger = self.ledger
        rows = self._scratch(len(keys))
        ram = self.tiers[-1] if self.tiers and self.tiers[-1].name == "ram" else None
        if ram is None:
            hits = ledger.read(keys, rows)
            if repeats is not None:
                self.counts[ledger.tier].add(hits.view(np.uint8), repeats)
            return rows, hits
        outcomes = ram.read_while(keys, rows, ledger.mark, meanwhile)
        hits = outcomes == HIT
        # A miss in a whole tier is final, so only the stale and down keys go on from there.
        asked = np.flatnonzero(outcomes > HIT if ram.whole else ~hits)
        if len(asked):
            ledger_rows = self._scratch(len(asked))
            in_ledger = ledger.read(keys[asked], ledger_rows)
            hits[asked], rows[asked] = in_ledger, ledger_rows
            wanted = in_ledger & (outcomes[asked] == MISSED)
            if wanted.any():
                ram.offer(keys[asked[wanted]], ledger_rows[wanted], ledger.mark, repeats is None)
            if repeats is not None:
                self.counts[ledger.tier].add(in_ledger.view(np.uint8), repeats[asked])
            if ram.cold:
                self._keeper.wake()
        if repeats is not None:
            self.counts[ram.name].add(outcomes, repeats)
        return rows, hits


def _close_all() -> None:
    """Before the interpreter ends, since a thread may be inside RocksDB."""
    for chain in list(_OPEN):
        chain.close()


_OPEN: weakref.WeakSet[Chain] = weakref.WeakSet()
atexit.register(_close_all)
