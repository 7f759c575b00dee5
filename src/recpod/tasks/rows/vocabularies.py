"""The keys that get a row in a ranking model's tables."""

import numpy as np

from recpod.data.rows.labelled import BLOCK, LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.io.spool import parts, thin
from recpod.keys.index import KeyIndex, distinct
from recpod.tasks.rows.batches import Vocabulary
from recpod.training.warm_start.source import LAST_SEEN, NEVER, SourceRun, last_seen, staying


class _Tally:
    """A column's distinct keys, each with its count and its latest time."""

    def __init__(self) -> None:
        self._parts, self._waiting = [np.zeros((3, 0), np.int64)], 0

    def add(self, keys: np.ndarray, times: np.ndarray | int) -> None:
        self._parts.append(_merged(np.array(np.broadcast_arrays(keys, 1, times), np.int64)))
        self._waiting += self._parts[-1].shape[1]
        if self._waiting > self._parts[0].shape[1]:
            self.result()

    def result(self) -> np.ndarray:
        self._parts, self._waiting = [_merged(np.hstack(self._parts))], 0
        return self._parts[0]


def _merged(entries: np.ndarray) -> np.ndarray:
    keys, places = distinct(entries[0].copy())
    merged = np.array([keys, np.zeros_like(keys), np.full_like(keys, NEVER)])
    np.add.at(merged[1], places, entries[1])
    np.maximum.at(merged[2], places, entries[2])
    return merged


def fit_vocabularies(
    transforms: Transforms,
    rows: LabelledRows,
    train: np.ndarray,
    min_count: int,
    previous: SourceRun | None,
    retire: str | None,
) -> tuple[dict[str, Vocabulary], dict[str, np.ndarray]]:
    """Buckets, of a hash or of a number, all get a row. Ids need `min_count`, or an earlier row.

    The second result is what the run carries.
    """
    buckets = {c.name: len(c.edges) + 1 for c in transforms.numeric if c.edges is not None}
    buckets |= {c.name: c.hash_buckets for c in transforms.categorical if c.hash_buckets}
    tallies = {table: _Tally() for table in transforms.tables}
    for part in parts(train, BLOCK):
        at = None if rows.times is None else rows.times[part]
        for table, cells in transforms.apply(rows.features.take(part)).cells.items():
            tallies[table].add(cells.keys, 0 if at is None else at.repeat(cells.counts))
    times = None if rows.times is None else rows.times[thin(train)]
    vocabularies, carried = {}, {}
    for table in transforms.tables:
        keys, counts, latest = tallies.pop(table).result()
        if table in buckets:
            hottest = np.argsort(-np.bincount(keys, counts, buckets[table]), kind="stable")
            vocabularies[table] = Vocabulary(
                KeyIndex(previous.keys(table) if previous else hottest)
            )
            continue
        own, counts = keys[counts >= min_count], counts[counts >= min_count]
        index = KeyIndex(own[np.lexsort((own, -counts))])
        if previous:
            old = previous.keys(table)
            index = KeyIndex(np.append(old, index.keys[~np.isin(index.keys, old)]))
        if times is None:
            staying(None, None, retire)
        else:
            seen = last_seen(index, keys, latest)
            seen = np.maximum(seen, previous.seen(table, index)) if previous else seen
            if not np.all(kept := staying(seen, times, retire)):
                index, seen = KeyIndex(index.keys[kept]), seen[kept]
            carried[LAST_SEEN + table] = seen
        vocabularies[table] = Vocabulary(index)
    return vocabularies, carried
