"""The rules for an update: what it may hold, and how its version orders it."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from recpod.errors import RecpodError
from recpod.keys.index import first_repeat
from recpod.store.arguments import as_keys, as_vectors, as_version
from recpod.store.chain import Chain
from recpod.store.changes import NO_KEYS, Update
from recpod.store.ledgers.base import Ledger
from recpod.store.ledgers.source import RowSource
from recpod.store.sources.dumps import from_dump
from recpod.store.spec import TableSpec

MOST_BYTES = 1 << 30


def checked(
    spec: TableSpec, keys: ArrayLike, vectors: ArrayLike, deleted: ArrayLike = NO_KEYS
) -> Update:
    keys = spec.canonical(as_keys(keys).ravel())
    deleted = spec.canonical(as_keys(deleted).ravel())
    vectors = as_vectors(vectors, len(keys), spec.width)
    _check_size(len(keys) * (8 + spec.row_bytes) + deleted.nbytes)
    all_keys = np.concatenate([keys, deleted])
    repeat = first_repeat(all_keys)
    if repeat is not None:
        raise RecpodError(f"The key {all_keys[repeat]} occurs twice in an update of {spec.name}.")
    return Update(keys, spec.encode(keys, vectors), deleted)


def from_files(spec: TableSpec, path: Path | None, deleted: ArrayLike) -> Update:
    """The rows of an HPS or SOK dump, if any, with these deletions."""
    if path is None:
        return checked(spec, NO_KEYS, (), deleted)
    source = from_dump(path, None, spec.width, spec.key_bytes)
    _check_size((source.count or 0) * (8 + spec.row_bytes))
    keys, vectors = map(np.concatenate, zip(*source.chunks(), strict=True))
    return checked(spec, keys, vectors, deleted)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise RecpodError(
            f"An update holds at most {MOST_BYTES:,} bytes, and this one has {size:,}. Send it in "
            "parts, or import the table again with --replace."
        )


def commit(chain: Chain, update: Update, version: int | None = None) -> int:
    """Returns the table's version afterwards."""
    with chain.writing() as ledger:
        current = ledger.mark.version
        if version is not None and not is_next(ledger, update, as_version(version), current):
            return current
        append(ledger, update)
    return current + 1


def replace_rows(chain: Chain, source: RowSource) -> None:
    with chain.writing() as ledger:
        ledger.replace(source)
    chain.keep()


def append(ledger: Ledger, update: Update) -> None:
    """Call it only within `Chain.writing`."""
    all_keys = np.concatenate([update.keys, update.deleted])
    existing = ledger.exist(all_keys)
    ledger.append(update, ledger.count + len(update.keys) - int(np.count_nonzero(existing)))


def is_next(ledger: Ledger, update: Update, version: int, current: int) -> bool:
    """False for a replay. A gap, or other rows under a version that is taken, is an error."""
    name = ledger.spec.name
    if version > current + 1:
        if version == current + 2:
            missing = f"version {current + 1} is"
        else:
            missing = f"versions {current + 1} to {version - 1} are"
        raise RecpodError(
            f"{name} is at version {current}, so before version {version}, {missing} missing."
        )
    if version <= ledger.mark.version:
        earlier = ledger.between(version - 1, version)
        imported = version == ledger.origin["version"]
        if imported or (earlier is not None and not earlier.same_rows(update)):
            raise RecpodError(
                f"{name} already has a version {version}, with other rows. Give this update the "
                f"version {current + 1}."
            )
    return version > current
