"""When each id was last seen, so that a warm start can drop those that are gone."""

import numpy as np

from recpod.config import seconds_of
from recpod.errors import RecpodError
from recpod.keys.index import KeyIndex
from recpod.schema import SECOND
from recpod.training.warm_start.source import LAST_SEEN, SourceRun

NEVER = np.iinfo(np.int64).min


def last_seen(
    index: KeyIndex, keys: np.ndarray, times: np.ndarray, source: SourceRun | None, table: str
) -> np.ndarray:
    """For each key of `index`: its latest of the `times` of `keys`, and of the earlier runs'."""
    latest = np.full(len(index) + 1, NEVER)  # the last entry takes the keys that it lacks
    np.maximum.at(latest, index.find(keys), times)
    if source and LAST_SEEN + table in source.warm_state:
        old_times = source.warm_state[LAST_SEEN + table]
        np.maximum.at(latest, index.find(source.keys(table)[: len(old_times)]), old_times)
    return latest[:-1]


def check_can_retire(has_times: bool, retire: str | None) -> None:
    if retire is not None and not has_times:
        raise RecpodError("train.retire needs a time column. Name one with --time-col.")


def staying(seen: np.ndarray, times: np.ndarray, retire: str | None) -> np.ndarray:
    """Which ids were `seen` within `retire` of the end of the training `times`."""
    if retire is None:
        return np.ones(len(seen), bool)
    now = int(np.quantile(times, 0.99, method="lower"))  # a few wrong dates must not retire all
    return seen >= max(now - seconds_of(retire, "train.retire") * SECOND, NEVER + 1)


def after_old_keys(keys: np.ndarray, source: SourceRun | None, table: str) -> KeyIndex:
    """The earlier run's keys in their order, and then those of `keys` that it lacked."""
    if source is None:
        return KeyIndex(keys)
    old_keys = source.keys(table)
    return KeyIndex(np.append(old_keys, keys[~np.isin(keys, old_keys)]))
