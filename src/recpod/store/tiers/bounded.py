"""A tier of a fixed size: the cache, or RAM with a capacity, private or shared."""

import contextlib
from collections.abc import Iterator

import numpy as np

from recpod.fs.locks import BusyError
from recpod.store.changes import Mark
from recpod.store.kernels.slots import BUSY, STAMP, VERSION
from recpod.store.ledgers.base import Ledger
from recpod.store.locks import Mutex
from recpod.store.tiers.base import STALE, KeptTable, Tier
from recpod.store.tiers.segment import Segment
from recpod.store.tiers.slots import Slots

_WAIT = 1.0
"""Seconds for another writer. One that was stopped in mid-change must not hold up lookups."""


class BoundedTier(Tier):
    """The watermark is in the slots' own memory, so processes that share them share it."""

    def __init__(self, name: str, slots: Slots, lock: Mutex | Segment) -> None:
        self.name, self._slots, self._lock = name, slots, lock
        self._state = slots.state.data.cast("B").cast("Q")

    def read(self, keys: np.ndarray, out: np.ndarray, mark: Mark) -> np.ndarray:
        if self._state[STAMP] == mark.stamp:
            hit = self._slots.read(keys, out) >= 0
            if self._state[STAMP] == mark.stamp:
                return hit.view(np.uint8)
        self.cold = True
        return np.full(len(keys), STALE, np.uint8)

    def surely_absent(self, keys: np.ndarray) -> np.ndarray:
        return self._slots.surely_absent(keys)

    def offer(self, keys: np.ndarray, rows: np.ndarray, mark: Mark, insist: bool) -> None:
        with contextlib.suppress(BusyError), self._changing(_WAIT if insist else 0):
            if self._state[STAMP] == mark.stamp:
                self._slots.admit(keys, rows, insist)

    def follow(self, ledger: Ledger) -> None:
        try:
            with self._changing(_WAIT):
                self._catch_up(ledger)
        except BusyError:
            self.cold = True

    def keep(self, table: KeptTable) -> None:
        if not self.cold:
            return
        with table.steady() as ledger:
            self.follow(ledger)
        self.cold = False

        def room() -> int:
            return min(self._slots.capacity, ledger.count) - len(self._slots)

        if room() <= 0:
            return
        for keys in table.hottest():
            while len(keys):
                if room() <= 0:
                    return
                batch, keys = np.split(keys, [max(room(), 4096)])
                if table.stopping or not self._warm(table, batch):
                    return

    def describe(self) -> dict[str, int | None]:
        slots = self._slots
        return {"rows": len(slots), "capacity": slots.capacity, "bytes": slots.bytes}

    def close(self, removed: bool) -> None:
        if isinstance(self._lock, Segment):
            self._lock.leave()

    def _warm(self, table: KeptTable, keys: np.ndarray) -> bool:
        with contextlib.suppress(BusyError), table.steady() as ledger:
            rows = np.empty((len(keys), ledger.spec.row_bytes), np.uint8)
            hits = ledger.read(keys, rows)
            with self._changing(_WAIT):
                if self._state[STAMP] == ledger.mark.stamp:
                    self._slots.fill(keys[hits], rows if hits.all() else rows[hits])
            return True
        return False

    def _catch_up(self, ledger: Ledger) -> None:
        state = self._state
        watermark = Mark(state[VERSION], state[STAMP])
        if watermark == ledger.mark:
            return
        update = ledger.since(watermark)
        if update is None and ledger.behind():  # another process has taken it further
            return
        state[STAMP] = 0
        if update is None:
            self._slots.clear()
            self.cold = True
        else:
            self._slots.apply(update)
        state[VERSION], state[STAMP] = ledger.mark

    @contextlib.contextmanager
    def _changing(self, seconds: float) -> Iterator[None]:
        state = self._state
        with self._lock.held(seconds):
            if state[BUSY]:  # the last writer never finished
                state[STAMP] = 0
                self._slots.clear()
                self.cold = True
            state[BUSY] = 1
            yield
            state[BUSY] = 0
