"""What a store or an HPS config holds and would need, and whether it is whole. No tier opens."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recpod.errors import RecpodError
from recpod.store.arrangement import memory_needed
from recpod.store.hps.config import Config, TableConfig, read_config
from recpod.store.hps.importing import folder_of, source_of, spec_of
from recpod.store.ledgers.directory import TableDirectory
from recpod.store.ledgers.disk import DiskLedger
from recpod.store.ledgers.folder import TableFolder
from recpod.store.settings import Tiers, rows_within
from recpod.store.spec import TableSpec

DEFAULT_KEYS = 1024 * 26


def is_config(path: str | os.PathLike[str]) -> bool:
    return Path(path).expanduser().is_file() or str(path).lower().endswith(".json")


def plan(
    path: str | os.PathLike[str] | Mapping[str, Any],
    tiers: Tiers | None = None,
    *,
    keys: int | None = None,
) -> dict[str, Any]:
    """Report the memory that opening a store with `tiers`, or an HPS config, would take.

    It writes nothing. `keys` is the number of keys in one lookup. The result has `tables`, each
    with its `memory` in bytes by place and part. It also has the `total` of each place: `process`,
    `shared`, `redis`, `device` and `disk`.
    """
    if isinstance(path, Mapping) or is_config(path):
        if tiers not in (None, Tiers()):
            raise RecpodError("An HPS config sets its own tiers.")
        config = read_config(path)
        tables = [_of_config(config, table, keys) for table in config.tables]
    else:
        directory = TableDirectory(Path(path).expanduser())
        if not directory.root.exists():
            raise RecpodError(f"The store {path} does not exist.")
        tables = []
        for name in directory.names():
            spec, count, version, disk = _stored(directory, name)
            tables.append(
                _entry(spec, count, version, disk, tiers or Tiers(), keys or DEFAULT_KEYS)
            )
    total: dict[str, int] = {}
    for table in tables:
        for place, parts in table["memory"].items():
            total[place] = total.get(place, 0) + sum(parts.values())
    return {"tables": tables, "total": total}


def _entry(
    spec: TableSpec, count: int, version: int | None, disk: str, tiers: Tiers, keys: int
) -> dict[str, Any]:
    """`version` is None for a table that is not yet imported."""
    memory = memory_needed(spec, count, disk, tiers, keys)
    facts = {"name": spec.name, "rows": count, "version": version, "disk": disk}
    return {**facts, **spec.to_json(), "memory": memory}


def verify(path: str) -> list[str]:
    """Read all of each stored table, and compare it with its checksums. Returns their names."""
    root = folder_of(read_config(path)) if is_config(path) else Path(path).expanduser()
    directory = TableDirectory(root)
    names = directory.names()
    for name in names:
        folder = TableFolder(directory.path(name))
        with contextlib.closing(DiskLedger(folder, folder.spec)) as ledger:
            ledger.verify()
    return names


def _stored(directory: TableDirectory, name: str) -> tuple[TableSpec, int, int, str]:
    """A stored table's spec, rows, version and kind of disk."""
    folder = TableFolder(directory.path(name))
    log = folder.log()
    return folder.spec, log.count, log.mark.version, "rocksdb" if folder.rocksdb else "files"


def _of_config(config: Config, table: TableConfig, keys: int | None) -> dict[str, Any]:
    directory = TableDirectory(folder_of(config))
    source = source_of(config, table, directory)
    version = None
    if source is None or directory.has(table.name):
        spec, count, version, _ = _stored(directory, table.name)
        width = spec.width
    else:
        width = source.width
        count = source.count or sum(len(chunk_keys) for chunk_keys, _ in source.chunks())
    spec = spec_of(config, table, width)
    disk = "rocksdb" if config.rocksdb else "files"
    planned = _entry(spec, count, version, disk, table.tiers, keys or table.batch_keys)
    if table.device_cache:  # only `recpod.layers.jax` on an accelerator makes one
        rows = rows_within("gpucacheper", table.device_cache, count, 4 * spec.width)
        planned["memory"]["device"] = {"cache": rows * 4 * spec.width}
    return planned
