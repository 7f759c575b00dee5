"""Lookups in many tables of one width as one call, which is what a ranking model makes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from recpod.kernel_cache import frozen, kernel
from recpod.keys.buckets import AHEAD, LINE, find_one, hashed
from recpod.keys.machine import address_of, prefetch, scale
from recpod.store.kernels.lanes import FLOAT32, decode
from recpod.store.ledgers.memory import FixedLedger
from recpod.store.spec import DTYPES
from recpod.store.table import Table

_INDEX, _BUCKETS, _ROWS, _COUNT, _ROW_BYTES, _KIND = range(6)


class Group:
    """Tables that never change and have no tiers are read by one kernel, and others in turn."""

    def __init__(self, tables: Sequence[Table], width: int) -> None:
        self._tables, self._width, self._places = tables, width, None
        chains = [table.chain for table in tables]
        if all(isinstance(chain.ledger, FixedLedger) and not chain.tiers for chain in chains):
            # `_places` has only their addresses, so this keeps them mapped.
            self._arrays: list[Any] = [(chain.ledger.direct() or ())[:2] for chain in chains]
            places = [
                (index.ctypes.data, len(index), rows.ctypes.data, *rows.shape, kind)
                for (index, rows), kind in zip(
                    self._arrays, (DTYPES.index(c.spec.dtype) for c in chains), strict=True
                )
            ]
            self._places = np.array(places, np.int64).reshape(-1, 6)
            self._defaults = np.array([c.spec.default for c in chains], "f4").reshape(-1, width)
            self._tally = np.zeros((len(tables), 2), np.int64)
            for chain, own in zip(chains, self._tally, strict=True):
                chain.counts[chain.ledger.tier].grouped = own

    def lookup(self, keys: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Vectors and a found mask. Table `t` is asked for `keys[bounds[t] : bounds[t + 1]]`."""
        out, found = np.empty((len(keys), self._width), np.float32), np.empty(len(keys), bool)
        if self._places is not None:
            tally = _gather(self._places, self._defaults, frozen(keys), bounds, out, found)
            self._tally += tally
            return out, found
        for table, (first, end) in zip(self._tables, pairwise(bounds.tolist()), strict=True):
            out[first:end], found[first:end] = table.lookup(keys[first:end], return_found=True)
        return out, found


@kernel
def _gather(
    places: np.ndarray,
    defaults: np.ndarray,
    keys: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    found: np.ndarray,
) -> np.ndarray:
    """Returns each table's misses and hits. One array holds buckets' addresses, and then rows'."""
    addresses, tally = np.zeros(len(keys) + AHEAD, np.int64), np.zeros((len(places), 2), np.int64)
    width = out.shape[1]
    for table, own in enumerate(places):
        for at in range(bounds[table], bounds[table + 1]):
            addresses[at] = own[_INDEX] + LINE * scale(hashed(keys[at]), own[_BUCKETS])
    for table, own in enumerate(places):
        for at in range(bounds[table], bounds[table + 1]):
            prefetch(addresses[at + AHEAD])
            row = find_one(own[_INDEX], own[_BUCKETS], keys[at])
            found[at] = 0 <= row < own[_COUNT]
            tally[table, np.int64(found[at])] += 1
            default = address_of(defaults) + 4 * width * table
            addresses[at] = own[_ROWS] + own[_ROW_BYTES] * row if found[at] else default
    for table, own in enumerate(places):
        for at in range(bounds[table], bounds[table + 1]):
            prefetch(addresses[at + AHEAD])
            kind = own[_KIND] if found[at] else FLOAT32
            decode(address_of(out) + 4 * width * at, addresses[at], kind, width)
    return tally
