"""Telling what kind of source the user gave, and reading HPS's databases as sources."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from recpod.errors import RecpodError, quote, suggest
from recpod.store.changes import Chunk
from recpod.store.ledgers import rocks
from recpod.store.ledgers.layered import Base
from recpod.store.ledgers.source import RowSource, from_arrays
from recpod.store.settings import Tiers, is_redis
from recpod.store.sources.dumps import from_dump
from recpod.store.spec import TableSpec, name_of_tag, tag_of

Source = Sequence[ArrayLike] | str | os.PathLike[str] | None
"""A pair of keys and vectors, a folder, a Redis URL, or None for an empty table."""


def open_source(
    source: Source, name: str, wanted: str | None, width: int | None, key_bytes: int | None
) -> RowSource:
    """`wanted` picks among a source's tables. In a database it defaults to `name`."""
    if source is None and width is not None:
        return RowSource("No rows", width, 0, tuple)
    if isinstance(source, tuple | list) and len(source) == 2:
        return from_arrays(source[0], source[1], width)
    if is_redis(source):
        return _from_redis(str(source), name, wanted)
    if not isinstance(source, str | os.PathLike):
        raise RecpodError(
            "A table's source is a pair of keys and vectors, a folder or a Redis URL; or None, "
            f"with a width, for an empty table. It is not {quote(source)}."
        )
    path = Path(source).expanduser()
    if rocks.is_database(path):
        return from_rocksdb(path, name, wanted)
    return from_dump(path, wanted, width, key_bytes)


def from_rocksdb(path: Path, name: str, wanted: str | None, any_writer: bool = False) -> RowSource:
    """Rows that another recpod store keeps there are refused, unless `any_writer`."""
    try:
        tables = filter(None, map(name_of_tag, rocks.families(path)))
        chosen = _choose(str(path), tables, name, wanted)
        pair = rocks.first_pair(path, tag_of(chosen))
        spec = TableSpec.sampled(chosen, pair, str(path))
        family = rocks.snapshot(path, spec)
    except OSError as error:
        raise RecpodError(f"Cannot read {error}.") from None
    if family.watermark and not any_writer:
        raise RecpodError(
            f"recpod keeps {chosen} in {path}, and may have later updates in its store. Copy that "
            "store's folder with the database instead."
        )
    return _as_source(f"{chosen} in {path}", spec, family)


def _from_redis(url: str, name: str, wanted: str | None) -> RowSource:
    from recpod.store.redis.ledger import RedisLedger, tables_in

    tiers = Tiers(ram=url, deadline=10.0)
    ledger = RedisLedger(_choose("Redis", tables_in(tiers), name, wanted), tiers)
    return _as_source(f"{ledger.spec.name} in Redis", ledger.spec, ledger)


def _choose(where: str, tables: Iterable[str], name: str, wanted: str | None) -> str:
    known = sorted(tables)
    if not known:
        raise RecpodError(f"{where} holds no table in HPS's layout.")
    if wanted is None and len(known) == 1:
        return known[0]
    chosen = name_of_tag(wanted or "") or wanted or name
    if chosen not in known:
        hint = suggest(chosen, known)
        raise RecpodError(f"{where} has no table {quote(chosen)} (see --from-table). {hint}")
    return chosen


def _as_source(label: str, spec: TableSpec, rows: Base) -> RowSource:
    if spec.dtype != "float32":
        raise RecpodError(f"{label} holds {spec.dtype} rows, and only float32 can be imported.")

    def chunks() -> Iterator[Chunk]:
        return ((keys, packed.view(np.float32)) for keys, packed in rows.scan())

    return RowSource(label, spec.width, None, chunks, key_bytes=spec.key_bytes)
