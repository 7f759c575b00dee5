"""Raw rows in three arrays, and the kernels that take them to a ranking model's inputs.

The kernels cost the same for one table as for a hundred, which is what small requests need.
`Transforms.apply` is their reference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recpod.data.rows.labelled import Features
from recpod.data.rows.transforms import LIMIT, Transforms
from recpod.kernel_cache import inlined, kernel


class Packed(NamedTuple):
    """Columns are in the order of `Transforms`."""

    numbers: np.ndarray
    """float32 `[rows, numeric columns]`, with NaN for a missing one."""
    cells: np.ndarray
    """int64 `[rows, id columns, 2]`: where a cell's keys start, and how many it has."""
    keys: np.ndarray

    @staticmethod
    def of(features: Features) -> "Packed":
        cells, start = np.empty((len(features), len(features.cells), 2), np.int64), 0
        for column, column_cells in enumerate(features.cells.values()):
            cells[:, column, 0], cells[:, column, 1] = (
                start + column_cells.firsts,
                column_cells.counts,
            )
            start += len(column_cells.keys)
        keys = [
            np.zeros(0, np.int64),
            *(column_cells.keys for column_cells in features.cells.values()),
        ]
        return Packed(np.array(features.numbers, order="C"), cells, np.concatenate(keys))

    @staticmethod
    def join(parts: Sequence["Packed"]) -> "Packed":
        if len(parts) == 1:
            return parts[0]
        numbers, cells, keys = zip(*parts, strict=True)
        joined, lengths = np.concatenate(cells), np.array(list(map(len, keys)))
        joined[..., 0] += np.repeat(lengths.cumsum() - lengths, list(map(len, cells)))[:, None]
        return Packed(np.concatenate(numbers), joined, np.concatenate(keys))

    def first_keys(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have an id in this id column, and the first key of each."""
        starts, counts = self.cells[:, column].T
        rows = np.flatnonzero(counts)
        return rows, self.keys[starts[rows]]

    def take(self, rows: slice) -> "Packed":
        return Packed(self.numbers[rows], self.cells[rows], self.keys)


def as_arrays(transforms: Transforms) -> tuple[np.ndarray, ...]:
    """The arguments of `transform` that follow the rows. -1 edges means no buckets."""
    numeric = transforms.numeric
    lengths = np.array([-1 if c.edges is None else len(c.edges) for c in numeric], np.int64)
    edges = np.zeros((len(numeric), lengths.max(initial=0)), np.float32)
    for row, column in zip(edges, numeric, strict=True):
        row[: len(column.edges or ())] = column.edges or ()
    moments = np.array([(column.mean, column.scale) for column in numeric]).reshape(-1, 2)
    hashed = np.array([column.hash_buckets or 0 for column in transforms.categorical], np.uint64)
    return moments, edges, lengths, hashed


@kernel
def transform(
    numbers: np.ndarray,
    cells: np.ndarray,
    keys: np.ndarray,
    moments: np.ndarray,
    edges: np.ndarray,
    lengths: np.ndarray,
    hashed: np.ndarray,
    standard: np.ndarray,
    counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `standard`, and `counts[table, row]`. Returns all tables' keys, and their bounds."""
    wanted = np.empty(numbers.size + cells[:, :, 1].sum(), np.int64)
    bounds, table, end = np.zeros(len(counts) + 1, np.int64), 0, 0
    for column in range(numbers.shape[1]):
        for row in range(len(numbers)):
            value = numbers[row, column]
            signed = np.sign(value) * np.log1p(np.float64(abs(value)))
            scaled = (signed - moments[column, 0]) / moments[column, 1]
            standard[row, column] = min(max(scaled, -LIMIT), LIMIT) if value == value else 0
            if lengths[column] >= 0:
                counts[table, row] = value == value
                wanted[end] = 0
                for edge in range(lengths[column]):
                    wanted[end] += edges[column, edge] < value
                end += counts[table, row]
        table += lengths[column] >= 0
        bounds[table] = end
    for column in range(cells.shape[1]):
        for row in range(len(cells)):
            first, counts[table, row] = cells[row, column, 0], cells[row, column, 1]
            for key in range(first, first + counts[table, row]):
                wanted[end] = _bucket(keys[key], hashed[column]) if hashed[column] else keys[key]
                end += 1
        table += 1
        bounds[table] = end
    return wanted[:end], bounds


@inlined
def _bucket(key: int, buckets: np.uint64) -> np.int64:
    mixed = np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((mixed ^ (mixed >> np.uint64(31))) % buckets)


@kernel
def assemble(
    looked_up: np.ndarray,
    known: np.ndarray,
    counts: np.ndarray,
    missing: np.ndarray,
    averaged: np.ndarray,
    vectors: np.ndarray,
) -> np.ndarray:
    """Pool the vectors of `transform`'s keys into `vectors`. Returns each row's unknown ids."""
    unknown, first_key, width = np.zeros(counts.shape[1], np.int64), 0, vectors.shape[2]
    for table in range(len(counts)):
        for row in range(counts.shape[1]):
            count, out = counts[table, row], vectors[row, table]
            first = looked_up[first_key] if count else missing[table]
            for column in range(width):
                out[column] = first[column]
            for other in range(first_key + 1, first_key + count):
                for column in range(width):
                    out[column] += looked_up[other, column]
            for column in range(width if count > 1 and averaged[table] else 0):
                out[column] /= np.float32(count)
            for key in range(first_key, first_key + count):
                unknown[row] += not known[key]
            first_key += count
    return unknown
