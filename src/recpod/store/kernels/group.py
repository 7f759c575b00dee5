"""Lookups in many tables of one width as one call, which is what a ranking model makes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np

from recpod.kernel_cache import frozen, kernel
from recpod.keys.buckets import AHEAD, LINE, find_one, hashed
from recpod.keys.machine import address_of, prefetch, scale
from recpod.store.kernels.lanes import FLOAT32, decode

_INDEX, _BUCKETS, _ROWS, _COUNT, _ROW_BYTES, _KIND = range(6)
"""The columns of a table's layout. The index and the rows are addresses."""


class FixedArrays(NamedTuple):
    """All that a kernel needs of a table. `kind` is its dtype, as `lanes.py` numbers them."""

    key_index: np.ndarray
    rows: np.ndarray
    kind: int
    default: np.ndarray


class Member(Protocol):
    """A table, as a group uses it."""

    def lookup(
        self, keys: np.ndarray, *, return_found: Literal[True]
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def fixed_arrays(self) -> FixedArrays | None:
        """None if the table can change, or has tiers."""

    def count_with(self, tally: np.ndarray) -> None:
        """Include these two numbers, a group's misses and hits, in the table's counters."""


class Group:
    """Tables that never change and have no tiers are read by one kernel, and others in turn."""

    def __init__(self, tables: Sequence[Member], width: int) -> None:
        self._tables, self._width = tables, width
        self._layouts: np.ndarray | None = None
        fixed = [arrays for table in tables if (arrays := table.fixed_arrays())]
        if len(fixed) < len(tables):
            return
        self._mapped = fixed  # `_layouts` has only their addresses
        layouts = [
            (index.ctypes.data, len(index), rows.ctypes.data, len(rows), rows.shape[1], kind)
            for index, rows, kind, _ in fixed
        ]
        self._layouts = np.array(layouts, np.int64).reshape(-1, 6)
        self._defaults = np.array([arrays.default for arrays in fixed], "f4").reshape(-1, width)
        self._tally = np.zeros((len(tables), 2), np.int64)
        for table, tally in zip(tables, self._tally, strict=True):
            table.count_with(tally)

    def lookup(self, keys: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and which keys exist. Table `t` gets `keys[bounds[t] : bounds[t + 1]]`."""
        out = np.empty((len(keys), self._width), np.float32)
        hits = np.empty(len(keys), bool)
        if self._layouts is not None:
            tally = _gather(self._layouts, self._defaults, frozen(keys), bounds, out, hits)
            self._tally += tally
            return out, hits
        for table, (first, end) in zip(self._tables, pairwise(bounds.tolist()), strict=True):
            out[first:end], hits[first:end] = table.lookup(keys[first:end], return_found=True)
        return out, hits


@kernel
def _gather(
    layouts: np.ndarray,
    defaults: np.ndarray,
    keys: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    hits: np.ndarray,
) -> np.ndarray:
    """Returns each table's misses and hits. One array holds buckets' addresses, and then rows'."""
    addresses = np.zeros(len(keys) + AHEAD, np.int64)
    tally = np.zeros((len(layouts), 2), np.int64)
    width = out.shape[1]
    for table, layout in enumerate(layouts):
        for position in range(bounds[table], bounds[table + 1]):
            addresses[position] = layout[_INDEX] + LINE * scale(
                hashed(keys[position]), layout[_BUCKETS]
            )
    for table, layout in enumerate(layouts):
        for position in range(bounds[table], bounds[table + 1]):
            prefetch(addresses[position + AHEAD])
            row = find_one(layout[_INDEX], layout[_BUCKETS], keys[position])
            hits[position] = 0 <= row < layout[_COUNT]
            tally[table, np.int64(hits[position])] += 1
            default = address_of(defaults) + 4 * width * table
            addresses[position] = (
                layout[_ROWS] + layout[_ROW_BYTES] * row if hits[position] else default
            )
    for table, layout in enumerate(layouts):
        for position in range(bounds[table], bounds[table + 1]):
            prefetch(addresses[position + AHEAD])
            kind = layout[_KIND] if hits[position] else FLOAT32
            decode(address_of(out) + 4 * width * position, addresses[position], kind, width)
    return tally
