"""The keys of whole columns of ids, and their hash buckets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError, quote
from recpod.keys.scheme import key_of

_SHORT_CANONICAL = r"^(0|-?[1-9][0-9]{0,17})$"  # 18 digits always fit
_MANY = 1 << 14
"""Ids that are worth loading a kernel for."""


def keys_of(ids: pa.Array, more: bool = False) -> np.ndarray:
    """`key_of` for each id of an array without nulls. `more` says that many others will follow."""
    if more or len(ids) >= _MANY:
        from recpod.keys.numbering import Hashed

        return Hashed.of(ids).keys
    keys = np.empty(len(ids), np.int64)
    numeric = pc.match_substring_regex(ids, _SHORT_CANONICAL)
    is_numeric = numeric.to_numpy(zero_copy_only=False)
    keys[is_numeric] = ids.filter(numeric).cast(pa.int64()).to_numpy()
    keys[~is_numeric] = [key_of(id_) for id_ in ids.filter(pc.invert(numeric)).to_pylist()]
    return keys


def check_no_collision(ids: pa.Array, keys: np.ndarray, column: str) -> None:
    """Refuse two of these distinct ids that share a key."""
    order = np.argsort(keys)
    ordered = keys[order]
    clashes = np.flatnonzero(ordered[1:] == ordered[:-1])
    if len(clashes):
        first, second = order[clashes[0] : clashes[0] + 2]
        raise collision(column, ids[first].as_py(), ids[second].as_py())


def collision(column: str, first: str, second: str) -> RecpodError:
    return RecpodError(
        f"Column {column!r}: the ids {quote(first)} and {quote(second)} share the key "
        f"{key_of(first)}, so they would share a vector. Rename one of them."
    )


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, as uint64."""
    mixed = keys.astype(np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def buckets_of(keys: np.ndarray, buckets: int) -> np.ndarray:
    """Each key's hash bucket."""
    return (mix(keys) % np.uint64(buckets)).astype(np.int64)
