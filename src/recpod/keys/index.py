"""The position of a key in an array, and the distinct values of a batch."""

from collections.abc import Callable

import numpy as np

from recpod.kernel_cache import frozen, kernel
from recpod.keys import buckets
from recpod.keys.buckets import hashed
from recpod.keys.machine import scale


class KeyIndex:
    """The position of each key in an array. Every int64 is a valid key."""

    def __init__(self, keys: np.ndarray, index: np.ndarray | None = None) -> None:
        """`index` is one that was stored with these keys."""
        self.keys = _as_keys(keys)
        if index is None:
            index = np.zeros((buckets.buckets_for(len(keys)), 8), np.int64)
            repeated = buckets.assign(index, self.keys, np.arange(len(keys)))
            if repeated >= 0:
                raise ValueError(f"the key {keys[repeated]} occurs twice")
        self._index = frozen(index)

    def __len__(self) -> int:
        return len(self.keys)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "KeyIndex":
        """The same index, with its arrays where `move` puts them."""
        return KeyIndex(move(self.keys), move(self._index))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """int32 positions in the shape of `keys`; -1 for a key that is absent."""
        rows = buckets.find(self._index, _as_keys(keys.ravel()))
        return np.maximum(rows, -1).astype(np.int32).reshape(keys.shape)


def _as_keys(keys: np.ndarray) -> np.ndarray:
    return frozen(np.ascontiguousarray(keys, np.int64))


@kernel
def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order of first appearance, and each value's position among them."""
    slots = np.full(3 * len(values) + 1, -1, np.int32)
    unique = np.empty(len(values), values.dtype)
    inverse = np.empty(len(values), np.int32)
    count = 0
    for position in range(len(values)):
        slot = scale(hashed(values[position]), len(slots))
        while slots[slot] >= 0 and unique[slots[slot]] != values[position]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if slots[slot] < 0:
            slots[slot] = count
            unique[count] = values[position]
            count += 1
        inverse[position] = slots[slot]
    return unique[:count], inverse


def first_repeat(keys: np.ndarray) -> int | None:
    """The first position whose key occurred before it."""
    unique, inverse = distinct(np.array(keys, np.int64))
    return None if len(unique) == len(keys) else int(np.argmax(inverse != np.arange(len(keys))))
