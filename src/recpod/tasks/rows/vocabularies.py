"""The keys that get a row in the tables of a model of labelled rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from recpod.data.rows.labelled import BLOCK, LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.io.spool import Scratch, Spool, moved, parts, thin
from recpod.keys.ids import mix
from recpod.keys.index import KeyIndex, distinct
from recpod.training.warm_start import retiring
from recpod.training.warm_start.source import LAST_SEEN, SourceRun

_CELLS_AT_ONCE = 1 << 23
"""Prepared data with more cells than this is counted in partitions of its keys."""
_MOST_PARTITIONS = 256

_Entries = tuple[int, np.ndarray]
"""A table's number, and `[3, n]`: distinct keys, each with its count and its latest time."""


class Vocabularies(NamedTuple):
    """Each is by table."""

    keys: dict[str, np.ndarray]
    """Those that get a row, the most frequent first."""
    last_seen: dict[str, np.ndarray]
    """For the warm state."""
    all_keys: dict[str, np.ndarray]
    """The rare ones too. Only the `id_columns` have an entry."""


class _Tally:
    """Adds up one table's entries."""

    def __init__(self) -> None:
        self._parts, self._waiting = [np.zeros((3, 0), np.int64)], 0

    def add(self, entries: np.ndarray) -> None:
        self._parts.append(entries)
        self._waiting += entries.shape[1]
        if self._waiting > self._parts[0].shape[1]:
            self.result()

    def result(self) -> np.ndarray:
        self._parts, self._waiting = [_merged(np.hstack(self._parts))], 0
        return self._parts[0]


def _merged(entries: np.ndarray) -> np.ndarray:
    keys, places = distinct(entries[0].copy())
    merged = np.array([keys, np.zeros_like(keys), np.full_like(keys, retiring.NEVER)])
    np.add.at(merged[1], places, entries[1])
    np.maximum.at(merged[2], places, entries[2])
    return merged


def _entries(transforms: Transforms, rows: LabelledRows, train: np.ndarray) -> Iterator[_Entries]:
    for part in parts(train, BLOCK):
        cells = transforms.apply(rows.features.take(part)).cells
        times = None if rows.times is None else rows.times[part]
        for number, table in enumerate(transforms.tables):
            latest = 0 if times is None else times.repeat(cells[table].counts)
            yield number, _merged(np.array(np.broadcast_arrays(cells[table].keys, 1, latest), "i8"))


def _partitioned(
    entries: Iterable[_Entries], partitions: int, scratch: Scratch
) -> Iterator[Iterable[_Entries]]:
    """The entries in groups that have no key in common, which wait on disk for their turn."""
    if partitions == 1:
        yield entries
        return
    spools = [Spool(scratch, np.int64) for _ in range(partitions)]
    for number, block in entries:
        homes = (mix(block[0]) % partitions).astype(np.uint8)
        ordered = np.take(block, np.argsort(homes, kind="stable"), 1)
        ends = np.bincount(homes, minlength=partitions).cumsum()
        for spool, piece in zip(spools, np.split(ordered, ends[:-1], 1), strict=True):
            spool.append(np.append([number, piece.size], piece))
    while spools:
        yield _stored_entries(spools.pop().finish())


def _stored_entries(stored: np.ndarray) -> Iterator[_Entries]:
    while len(stored):
        number, size = stored[:2]
        yield number, stored[2 : 2 + size].reshape(3, -1)
        stored = stored[2 + size :]


def _counted(
    transforms: Transforms, rows: LabelledRows, train: np.ndarray, least: list[int]
) -> list[list[np.ndarray]]:
    """For each table, in pieces: the entries whose count reaches its `least`."""
    cells = len(train) * len(least) if rows.scratch else 0
    partitions = min(cells // _CELLS_AT_ONCE + 1, _MOST_PARTITIONS)
    by_table = [[np.zeros((3, 0), np.int64)] for _ in least]
    for group in _partitioned(_entries(transforms, rows, train), partitions, rows.scratch):
        tallies = defaultdict[int, _Tally](_Tally)
        for number, entries in group:
            tallies[number].add(entries)
        kept = []
        while tallies:
            number, tally = tallies.popitem()
            entries = tally.result()
            kept.append((number, entries[:, entries[1] >= least[number]]))
        flat = moved(rows.scratch, np.hstack([by_table[0][0], *(each for _, each in kept)]))
        ends = np.cumsum([each.shape[1] for _, each in kept])
        for (number, _), piece in zip(kept, np.split(flat, ends, 1), strict=False):
            by_table[number].append(piece)
    return by_table


def fit_vocabularies(
    transforms: Transforms,
    rows: LabelledRows,
    train: np.ndarray,
    min_count: int,
    source: SourceRun | None,
    retire: str | None,
    id_columns: Collection[str | None],
) -> Vocabularies:
    """Buckets, of a hash or of a number, all get a row. Ids need `min_count`, or an earlier row."""
    retiring.check_can_retire(rows.times is not None, retire)
    buckets = {c.name: len(c.edges) + 1 for c in transforms.numeric if c.edges is not None}
    buckets |= {c.name: c.hash_buckets for c in transforms.categorical if c.hash_buckets}
    if not transforms.tables:
        return Vocabularies({}, {}, {})
    needs_rare = {*buckets, *id_columns}
    least = [1 if source or table in needs_rare else min_count for table in transforms.tables]
    pieces = dict(zip(transforms.tables, _counted(transforms, rows, train, least), strict=True))
    sampled_times = None if rows.times is None else rows.times[thin(train)]
    vocabularies, last_seen, all_keys = {}, {}, {}
    for table in transforms.tables:
        keys, counts, latest = np.hstack(pieces.pop(table))
        if table in id_columns:
            all_keys[table] = keys
        if table in buckets:
            hottest = np.argsort(-np.bincount(keys, counts, buckets[table]), kind="stable")
            vocabularies[table] = source.keys(table) if source else hottest
            continue
        frequent, counts = keys[counts >= min_count], counts[counts >= min_count]
        index: KeyIndex = retiring.after_old_keys(
            frequent[np.lexsort((frequent, -counts))], source, table
        )
        kept = index.keys
        if sampled_times is not None:
            seen = retiring.last_seen(index, keys, latest, source, table)
            stays = retiring.staying(seen, sampled_times, retire)
            kept, last_seen[LAST_SEEN + table] = kept[stays], moved(rows.scratch, seen[stays])
        vocabularies[table] = moved(rows.scratch, kept)
    return Vocabularies(vocabularies, last_seen, all_keys)
