"""An update as a file, which names its table and its version. docs/formats.md has the layout."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import ArrayLike

from recpod.errors import RecpodError, quote
from recpod.fs.atomic import publishing
from recpod.store import updates
from recpod.store.arguments import as_keys, as_vectors, as_version
from recpod.store.chain import Chain
from recpod.store.changes import NO_KEYS, Update
from recpod.store.spec import TableSpec

FORMAT = "recpod-delta/1"
_ARRAYS = ("keys", "vectors", "deleted")


def write_delta(
    path: str | os.PathLike[str],
    table: str,
    version: int,
    keys: ArrayLike = (),
    vectors: ArrayLike | None = None,
    *,
    deleted: ArrayLike = NO_KEYS,
) -> None:
    """Write upserts and deletes to a file, as version `version` of `table`.

    `Store.apply` applies the file.

        write_delta("deltas/7.safetensors", "shop/items", 7, keys, vectors, deleted=[42])
    """
    keys, deleted = as_keys(keys).ravel(), as_keys(deleted).ravel()
    rows = np.zeros((0, 1))
    if len(keys):
        rows = as_vectors([] if vectors is None else vectors, len(keys), None)
    update = updates.checked(TableSpec.of(table, rows.shape[1]), keys, rows, deleted)
    parts = update.keys, update.rows.view(np.float32), update.deleted
    arrays = {name: np.ascontiguousarray(part) for name, part in zip(_ARRAYS, parts, strict=True)}
    facts = {"format": FORMAT, "table": table, "version": str(as_version(version))}
    facts["checksum"] = _checksum(facts, arrays)
    target = Path(path).expanduser()
    if target.is_file() and target.stat().st_size:
        try:
            Delta.of(target)
        except RecpodError as error:
            raise RecpodError(f"{error} It was not replaced: choose another path.") from None
    with publishing(target) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, facts))


@dataclass(frozen=True, order=True)
class Delta:
    table: str
    version: int
    path: Path

    @classmethod
    def of(cls, path: Path) -> "Delta":
        facts, _ = _read(path, ())
        return cls(facts["table"], int(facts["version"]), path)

    def update(self, spec: TableSpec) -> Update:
        facts, arrays = _read(self.path, _ARRAYS)
        if facts["checksum"] != _checksum(facts, arrays):
            raise RecpodError(f"{self.path} does not match its checksum. Copy or write it again.")
        try:
            return updates.checked(spec, arrays["keys"], arrays["vectors"], arrays["deleted"])
        except RecpodError as error:
            raise RecpodError(f"{self.path}: {error}") from None


def check_deltas(chain: Chain, deltas: list[Delta]) -> None:
    """Check that each of a table's sorted deltas is whole, and a replay or the next version."""
    last: tuple[Delta, Update] | None = None
    for delta in deltas:
        update = delta.update(chain.spec)
        if last and last[0].version == delta.version and not update.same_rows(last[1]):
            raise RecpodError(f"{last[0].path} and {delta.path} are both version {delta.version}.")
        with chain.steady() as ledger:
            current = max(ledger.mark.version, last[0].version if last else 0)
            try:
                updates.is_next(ledger, update, delta.version, current)
            except RecpodError as error:
                raise RecpodError(f"{delta.path}: {error}") from None
        last = delta, update


def deltas_in(path: Path) -> list[Delta]:
    """A file, or those in a folder. A hidden one may still be being written."""
    if not path.is_dir():
        return [Delta.of(path)]
    files = [file for file in sorted(path.iterdir()) if not file.name.startswith((".", "_"))]
    return [Delta.of(file) for file in files]


def _read(path: Path, names: tuple[str, ...]) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    if not path.is_file():
        raise RecpodError(f"{path} {'is not a delta file' if path.exists() else 'does not exist'}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            facts = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise RecpodError(f"{path} is not a whole delta file: {error}.") from None
    stored_format = facts.get("format", "")
    if stored_format.startswith("recpod-delta/") and stored_format != FORMAT:
        raise RecpodError(f"{path} has the format {quote(stored_format)}. Upgrade recpod.")
    whole = {"table", "checksum"} <= set(facts) and facts.get("version", "").isdecimal()
    if stored_format != FORMAT or not whole:
        raise RecpodError(f"{path} is not a delta file. recpod.store.write_delta writes them.")
    return facts, arrays


def _checksum(facts: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    shapes = [[array.dtype.name, *array.shape] for array in arrays.values()]
    digest = xxhash.xxh3_64(json.dumps([facts["table"], facts["version"], shapes]).encode())
    for array in arrays.values():
        digest.update(array.ravel().data)
    return digest.hexdigest()
