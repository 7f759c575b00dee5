"""A fixed number of rows in one block of memory. `kernels/slots.py` says how it works."""

import math

import numpy as np
from numpy.typing import DTypeLike

from recpod.kernel_cache import frozen
from recpod.keys.buckets import LINE
from recpod.store.changes import Update
from recpod.store.kernels import slots as slot_kernels
from recpod.store.kernels.slots import CAPACITY, FREED, OWNER, STATE_WORDS, USED
from recpod.store.ledgers import mapping
from recpod.store.settings import POLICIES

OVERHEAD = 52
"""Bytes beside each row."""
FIXED_BYTES = 8 * STATE_WORDS + 6 * LINE
"""The most bytes that it takes besides, whatever its capacity."""


def _layout(capacity: int, row_bytes: int) -> list[tuple[tuple[int, ...], DTypeLike, int]]:
    """Each array's shape, type and bytes, in the order of the kernels' arguments."""
    arrays: list[tuple[tuple[int, ...], DTypeLike]] = [
        ((STATE_WORDS,), np.int64),
        ((2 * capacity + 1,), np.int64),
        ((capacity,), OWNER),
        ((capacity, row_bytes), np.uint8),
        ((capacity,), np.uint32),
        ((capacity // 4 + 1, LINE), np.uint8),
    ]
    return [
        (shape, dtype, -(-math.prod(shape) * np.dtype(dtype).itemsize // LINE) * LINE)
        for shape, dtype in arrays
    ]


def bytes_for(capacity: int, row_bytes: int) -> int:
    return sum(size for *_, size in _layout(capacity, row_bytes))


class Slots:
    """Any thread may `read` at any time. The other calls are for one writer."""

    def __init__(
        self, capacity: int, row_bytes: int, eviction: str, block: np.ndarray | None = None
    ) -> None:
        self.capacity, self.bytes = capacity, bytes_for(capacity, row_bytes)
        block = mapping.zeros((self.bytes,), np.uint8) if block is None else block
        arrays = []
        offset = 0
        for shape, dtype, size in _layout(capacity, row_bytes):
            arrays.append(np.ndarray(shape, dtype, block, offset))
            offset += size
        self.state, self._slots, self._owners, self._rows, self._free, self._sketch = arrays
        self._arrays = arrays
        self._policy = POLICIES.index(eviction)
        self.state[CAPACITY] = capacity

    def __len__(self) -> int:
        return int(self.state[USED] - self.state[FREED])

    def read(self, keys: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy the rows that are here into `out`. Returns their places, and -1 for the others."""
        places = np.empty(len(keys), np.int64)
        slot_kernels.read(
            self.state,
            self._slots,
            self._owners,
            self._rows,
            self._policy,
            frozen(keys),
            out,
            places,
        )
        return places

    def surely_absent(self, keys: np.ndarray) -> np.ndarray:
        return slot_kernels.surely_absent(self._slots, frozen(keys))

    def admit(self, keys: np.ndarray, rows: np.ndarray, insist: bool) -> np.ndarray:
        """Returns where each row went, or -1. A later one may have displaced it since."""
        places = np.empty(len(keys), np.int64)
        rows = frozen(np.ascontiguousarray(rows))
        slot_kernels.admit(*self._arrays, self._policy, frozen(keys), rows, insist, places)
        return places

    def fill(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Admit those that are not here yet, in order, while there is room."""
        places = np.full(len(keys), -1)
        first = 0
        while first < len(keys) and (room := self.capacity - len(self)):
            batch = slice(first, first + room)
            places[batch] = self.admit(keys[batch], rows[batch], insist=True)
            first += room
        return places

    def apply(self, update: Update) -> None:
        keys, rows = frozen(update.keys), frozen(np.ascontiguousarray(update.rows))
        self.drop(update.deleted)
        slot_kernels.overwrite(self._slots, self._owners, self._rows, keys, rows)
        self.fill(keys, rows)

    def drop(self, keys: np.ndarray) -> None:
        slot_kernels.drop(self.state, self._slots, self._owners, self._free, frozen(keys))

    def clear(self) -> None:
        """Drop every row. That also mends whatever a killed writer left."""
        if self.state[USED]:
            sequences = self._owners["sequence"][: self.state[USED]]
            sequences[:] = (sequences | 3) + 1
            self._slots[:] = 0
        self.state[USED] = self.state[FREED] = 0
