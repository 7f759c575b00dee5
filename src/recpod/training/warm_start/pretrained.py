"""Tables from a store, as the start of a run's own."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from recpod.embedding.backend import InitialRows
from recpod.errors import RecpodError, quote, suggest
from recpod.schema import RESERVED_ROWS
from recpod.store import Store, Table
from recpod.training.settings import TrainConfig

_KEYS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class InitialWeights:
    """By table of the run: the rows that start from a store or a run, and a checksum."""

    starts: dict[str, InitialRows]
    checksums: dict[str, str]
    notes: list[str]
    dense: Mapping[str, np.ndarray] = field(default_factory=dict)
    """First values of the dense state, by their names in a checkpoint."""


def model_width(config: TrainConfig, only: str | None = None) -> int | None:
    """That of the first pretrained table, which a model takes unless it is given its own."""
    for path in _paths(config, only).values():
        with contextlib.closing(_open(path)) as table:
            return table.width
    return None


def load_pretrained(
    config: TrainConfig, keys: Mapping[str, np.ndarray], widths: set[int], only: str | None = None
) -> InitialWeights:
    """`keys` are those of each table that holds ids, in the order of its rows.

    `only` names the table of a model that has one. An id that the store lacks starts at random.
    """
    loaded = InitialWeights({}, {}, [])
    for name, path in _paths(config, only).items():
        if name not in keys:
            hint = suggest(name, keys) if keys else "It has none."
            raise RecpodError(
                f"train.pretrained names {quote(name)}, which is not one of the model's columns of "
                f"ids with a vocabulary. {hint}"
            )
        with contextlib.closing(_open(path)) as table:
            if (width := table.width) not in widths:
                raise RecpodError(f"{path} has width {width}, and model.width is {min(widths)}.")
            is_stored, checksum = _survey(table, keys[name])
        if not is_stored.any():
            raise RecpodError(
                f"{path} has none of the {len(is_stored):,} training ids of {name}. Its keys must "
                "be the ids, as integers or as text."
            )
        rows = np.flatnonzero(is_stored) + RESERVED_ROWS
        vectors = functools.partial(_vectors, path, keys[name][is_stored])
        loaded.starts[name] = InitialRows(rows, width, config.frozen, vectors)
        loaded.checksums[name] = checksum
        state = "are frozen at" if config.frozen else "start from"
        loaded.notes.append(f"{len(rows):,} of {len(is_stored):,} ids of {name} {state} {path}.")
    return loaded


def _survey(table: Table, keys: np.ndarray) -> tuple[np.ndarray, str]:
    """Which keys it has, and a checksum. In parts, since the vectors may not fit on one host."""
    is_stored, digest = np.empty(len(keys), bool), xxhash.xxh3_64()
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        part = slice(first, first + _KEYS_AT_ONCE)
        vectors, is_stored[part] = table.lookup(keys[part], return_found=True)
        digest.update(is_stored[part].tobytes() + vectors[is_stored[part]].tobytes())
    return is_stored, digest.hexdigest()


def _vectors(path: Path, keys: np.ndarray, part: slice) -> np.ndarray:
    with contextlib.closing(_open(path)) as table:
        return table.lookup(keys[part])


def _paths(config: TrainConfig, only: str | None) -> dict[str, Path]:
    if config.frozen and not config.pretrained:
        raise RecpodError("train.frozen needs train.pretrained.")
    paths = {}
    for entry in config.pretrained:
        name, equals, path = entry.partition("=")
        if only and not (equals and name == only):
            name, path = only, entry
        if not path or name in paths:
            form = "one STORE/MODEL/TABLE" if only else "COLUMN=STORE/MODEL/TABLE, each column once"
            raise RecpodError(f"train.pretrained takes {form}, not {quote(entry)}.")
        paths[name] = Path(path).expanduser().resolve()
    return paths


def _open(path: Path) -> Table:
    return Store(path.parent.parent).table(f"{path.parent.name}/{path.name}")
