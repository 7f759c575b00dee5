"""A random order of any length, any part of which can be computed alone."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from recpod.kernel_cache import kernel

_LISTED = 1 << 22
"""An order up to this long is kept as a list."""
_ROUNDS = 8
Plan = TypeVar("Plan")


def by_epoch(plan: Callable[[int], Plan]) -> Callable[[int], Plan]:
    """`plan`, called once for an epoch however many threads make its batches."""
    kept, lock = functools.lru_cache(2)(plan), threading.Lock()

    def planned(epoch: int) -> Plan:
        with lock:
            return kept(epoch)

    return planned


def shuffle(count: int, seed: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives the entries at any places of a permutation of `range(count)`."""
    random = np.random.default_rng(seed)
    if count <= _LISTED:
        permutation = random.permutation(count)
        return lambda places: permutation[places]
    keys = random.integers(0, 2**64, _ROUNDS, np.uint64)
    half = ((count - 1).bit_length() + 1) // 2
    return lambda places: _permuted(places, np.uint64(count), np.uint64(half), keys)


@kernel
def _permuted(
    places: np.ndarray, count: np.uint64, half: np.uint64, keys: np.ndarray
) -> np.ndarray:
    """A Feistel network permutes all numbers of `2 * half` bits. It runs until one is in range."""
    entries = np.empty(len(places), np.int64)
    low = (np.uint64(1) << half) - np.uint64(1)
    for index, place in enumerate(places):
        value = np.uint64(place)
        while True:
            left, right = value >> half, value & low
            for key in keys:
                mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
                mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x94D049BB133111EB)
                left, right = right, left ^ mixed >> (np.uint64(64) - half)
            value = left << half | right
            if value < count:
                break
        entries[index] = value
    return entries
