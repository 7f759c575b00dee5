"""A set of tables, as users call it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from numpy.typing import ArrayLike

from recpod.errors import RecpodError, import_extra, quote, suggest
from recpod.python_errors import naming_arguments
from recpod.store import updates
from recpod.store.arguments import as_keys
from recpod.store.arrangement import check_without_disk
from recpod.store.chain import Chain
from recpod.store.changes import NO_KEYS
from recpod.store.delta import Delta, check_deltas, deltas_in
from recpod.store.hps import importing
from recpod.store.hps.config import Config, read_config
from recpod.store.ledgers.base import WRITER_PATIENCE, Ledger, RemovedError
from recpod.store.ledgers.directory import TableDirectory
from recpod.store.ledgers.disk import DiskLedger
from recpod.store.ledgers.folder import Generation, TableFolder
from recpod.store.ledgers.memory import MemoryLedger
from recpod.store.ledgers.source import RowSource
from recpod.store.locks import Mutex
from recpod.store.settings import Tiers, is_redis, lasting
from recpod.store.sources.importing import Source, open_source
from recpod.store.spec import Dtype, TableSpec, split_name
from recpod.store.table import Table

if TYPE_CHECKING:
    from recpod.store.hps.kafka import Feed

PathLike = str | os.PathLike[str]
DISKS = ("files", "rocksdb")


class TableSettings(NamedTuple):
    """What an HPS config gives one table, in place of the store's tiers and the stored default."""

    tiers: Tiers
    default: float | None = None
    followed: bool = True
    """Whether the config's `update_filters` let it follow Kafka."""


class Store:
    """A set of tables named `MODEL/TABLE` in the folder `path`. Many processes may open it at once.

    Without a path, tables live in this process's memory, or are read from the Redis of `tiers`. The
    attribute `feeds` lists the Kafka feeds that were started. A store is also a context manager.

        with Store("stores/main", Tiers(cache="10%")) as store:
            table = store.add("shop/items", (keys, vectors))
    """

    def __init__(self, path: PathLike | None = None, tiers: Tiers | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser().resolve()
        self.tiers = _checked(tiers or Tiers())
        self.directory = None if self.path is None else TableDirectory(self.path)
        if self.path is None:
            check_without_disk(self.tiers)
        self.settings: dict[str, TableSettings] = {}
        self.kafka_options: Mapping[str, Any] = {}
        self.feeds: list[Feed] = []
        self._open: dict[str, Table] = {}
        self._opening = Mutex("Opening a table")

    @classmethod
    def from_hps(cls, config: PathLike | Mapping[str, Any]) -> "Store":
        """Open an HPS `ps_config`: import its tables if needed, warm them, and follow its Kafka."""
        return open_config(config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def names(self) -> list[str]:
        """Return the name of every table, whether or not it is open."""
        if self.directory:
            return self.directory.names()
        if is_redis(self.tiers.ram):
            from recpod.store.redis.ledger import tables_in

            return tables_in(self.tiers)
        return sorted(name for name, table in list(self._open.items()) if not table.chain.closed)

    def table(
        self, name: str, *, tiers: Tiers | None = None, hot_keys: ArrayLike | None = None
    ) -> Table:
        """Open a table, or return the open one. It returns once the tiers are warm.

        `tiers` replaces the store's for this table. They are warmed with `hot_keys`, and then with
        the first rows of the import. Both apply only on opening.
        """
        table = self._live(name)
        if table is None:
            with self._opening.held(WRITER_PATIENCE):
                table = self._live(name)
                if table is None:
                    return self._start(self._ledger(name), tiers, hot_keys)
        if hot_keys is not None or tiers not in (None, table.chain.config):
            raise RecpodError(f"{name} is open already. Close it before giving tiers or hot keys.")
        return table

    @naming_arguments()
    def add(
        self,
        name: str,
        source: Source = None,
        *,
        width: int | None = None,
        dtype: Dtype | None = None,
        default: ArrayLike | None = None,
        disk: Literal["files", "rocksdb"] | None = None,
        key_bytes: int | None = None,
        from_table: str | None = None,
        replace: bool = False,
        tiers: Tiers | None = None,
    ) -> Table:
        """Import a table atomically, and open it.

        - `source` is a pair of keys and vectors, a folder that HPS or SOK wrote, a RocksDB folder,
          a Redis URL, or None for an empty table. `from_table` picks one of a source's tables.
        - `width` is checked against the source. An empty table needs it.
        - `dtype`, `disk` and `key_bytes` say how [the rows are stored](docs/store.md#tables).
        - `default` fills the vector of a key that does not exist.
        - `replace` makes these rows the next version of an existing table, in every process that
          has it open.
        """
        split_name(name)
        if disk not in (None, *DISKS):
            raise RecpodError(f"Unknown disk {quote(disk)}. {suggest(str(disk), DISKS)}")
        if self.directory is None and (disk or is_redis(self.tiers.ram)):
            raise RecpodError("To import to a disk or into Redis, give the store a path.")
        rows = open_source(source, name, from_table, width, key_bytes)
        options: dict[str, Any] = {
            "dtype": dtype,
            "default": default,
            "key_bytes": key_bytes or rows.key_bytes,
        }
        options = {field: value for field, value in options.items() if value is not None}
        spec = TableSpec.of(name, rows.width if width is None else width, **options)
        if self._create(spec, rows, disk, tiers):
            return self.table(name, tiers=tiers)
        if not replace:
            raise RecpodError(f"{name} exists. Replace it (--replace), or choose another name.")
        with self._writer(name) as chain:
            _check_same(chain, spec, [*options, "width"], disk)
            updates.replace_rows(chain, rows)
        return self.table(name, tiers=tiers)

    def remove(self, name: str) -> None:
        """Delete a table, or all tables of a model, from every tier. Other processes release it."""
        known = sorted({*self.names(), *self._open})
        names = [full for full in known if name in (full, full.partition("/")[0])]
        if not names:
            raise self._unknown(name, known)
        if self.directory is None and is_redis(self.tiers.ram):
            raise RecpodError(f"Remove {name} through the store that keeps it in Redis.")
        if self.directory:
            for doomed in names:
                self.directory.check_removable(doomed)
        for doomed in names:
            table = self._open.pop(doomed, None)
            if self.directory:
                if table is None and is_redis(self._settings(doomed).tiers.ram):
                    table = self._for_removal(doomed)
                self.directory.remove(doomed)
            if table:
                table.chain.close(f"The table {doomed} was removed.", removed=True)

    def apply(self, deltas: PathLike | Sequence[PathLike]) -> dict[str, int]:
        """Apply delta files, or folders of them, in the order of their versions.

        All are checked before any is applied. Returns the version of each table that they name.
        """
        paths = [deltas] if isinstance(deltas, str | os.PathLike) else deltas
        by_table: dict[str, list[Delta]] = {}
        for path in paths:
            for delta in deltas_in(Path(path).expanduser()):
                by_table.setdefault(delta.table, []).append(delta)
        tables = {name: self.table(name) for name in by_table}
        for name, table in tables.items():
            by_table[name].sort()
            check_deltas(table.chain, by_table[name])
        for name, table in tables.items():
            for delta in by_table[name]:
                updates.commit(table.chain, delta.update(table.chain.spec), delta.version)
        return {name: table.version for name, table in tables.items()}

    def follow(
        self,
        brokers: str,
        tables: Sequence[str] | None = None,
        *,
        skip_bad: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> "Feed":
        """Apply HPS's Kafka messages to these tables, or to all, from a thread.

        A torn message or a gap stops the feed, unless `skip_bad`. `options` go to librdkafka.
        In a store from an HPS config, the tables are by default those of its `update_filters`, and
        `options` are added to those of its `update_source`.
        """
        from recpod.store.hps.kafka import Feed

        names = [tables] if isinstance(tables, str) else tables
        if names is None and self.settings:
            names = _followed_tables(self)
            if not names:
                raise RecpodError("The config's update_filters match no table. Name one to update.")
        feed = Feed(self, brokers, names, skip_bad, {**self.kafka_options, **(options or {})})
        feed.connect()
        self.feeds.append(feed.start())
        return feed

    def close(self) -> None:
        """Stop the store's feeds and close its tables. You can open the tables again."""
        while self.feeds:
            self.feeds.pop().stop()
        while self._open:
            self._open.popitem()[1].close()

    def _live(self, name: str) -> Table | None:
        table = self._open.get(name) if isinstance(name, str) else None
        if table is None or table.chain.closed:
            return None
        try:
            if self.directory and table.chain.ledger.behind():
                table.version  # noqa: B018 (catching up shows whether it was removed)
        except RemovedError:
            return None
        return table

    def _settings(self, name: str) -> TableSettings:
        return self.settings.get(name, TableSettings(self.tiers))

    def _ledger(self, name: str) -> Ledger:
        split_name(name)
        if self.directory is None and is_redis(self.tiers.ram):
            from recpod.store.redis.ledger import RedisLedger

            return RedisLedger(name, self.tiers)
        if self.directory is None or not self.directory.has(name):
            raise self._unknown(name, self.names())
        folder = TableFolder(self.directory.path(name))
        spec, default = folder.spec, self._settings(name).default
        if default is not None:
            spec = TableSpec.of(name, spec.width, default, spec.dtype, spec.key_bytes)
        return DiskLedger(folder, spec)

    def _start(
        self, ledger: Ledger, tiers: Tiers | None, hot_keys: ArrayLike | None = None
    ) -> Table:
        spec = ledger.spec
        config = _checked(tiers or self._settings(ledger.spec.name).tiers)
        if self.directory is None:
            check_without_disk(config)
            if config.ram != self.tiers.ram and (is_redis(config.ram) or is_redis(self.tiers.ram)):
                raise RecpodError(
                    "Without a path, a table cannot have another Redis than its store."
                )
        hot = NO_KEYS if hot_keys is None else spec.canonical(as_keys(hot_keys).ravel())
        self._open[spec.name] = table = Table(Chain(ledger, config, hot))
        return table

    def _create(
        self, spec: TableSpec, rows: RowSource, disk: str | None, tiers: Tiers | None
    ) -> bool:
        """False if the table exists."""
        if self.directory is None:
            with self._opening.held(WRITER_PATIENCE):
                is_new = self._live(spec.name) is None
                if is_new:
                    self._start(MemoryLedger(spec, rows), tiers)
                return is_new
        if disk == "rocksdb":
            import_extra("rocksdict", "rocksdb")
        rocksdb = self.directory.rocksdb() if disk == "rocksdb" else None
        return self.directory.create(
            spec, rocksdb, lambda draft: Generation.imported(draft, spec, rows, 0, {})
        )

    def _writer(self, name: str) -> AbstractContextManager[Chain]:
        """The open table's chain, or one without tiers, which is not worth warming."""
        if table := self._live(name):
            return contextlib.nullcontext(table.chain)
        return contextlib.closing(Chain(self._ledger(name), Tiers()))

    def _for_removal(self, name: str) -> Table | None:
        """The table with only its Redis tier, which knows what to delete there."""
        try:
            return Table(Chain(self._ledger(name), lasting(self._settings(name).tiers), keep=False))
        except RecpodError:
            return None

    def _unknown(self, name: str, known: list[str]) -> RecpodError:
        where = f"The store {self.path}" if self.path else "The store"
        if not known:
            state = "does not exist" if self.path and not self.path.exists() else "is empty"
            return RecpodError(f"{where} {state}, so it has no {quote(name)}. Import it first.")
        model = str(name).partition("/")[0]
        kind = "table" if any(table.startswith(f"{model}/") for table in known) else "model"
        missing = quote(name if kind == "table" else model)
        return RecpodError(f"{where} has no {kind} {missing}. {suggest(str(name), known)}")


def open_config(
    config: PathLike | Mapping[str, Any] | Config,
    warm: bool = True,
    frozen: bool = False,
    discard_updates: bool = False,
) -> Store:
    """The store of an HPS config. `import_tables` explains `frozen` and `discard_updates`.

    Without `warm`, tables open when they are asked for, and Kafka is not followed.
    """
    config = config if isinstance(config, Config) else read_config(config)
    store = store_of(config)
    assert store.directory
    importing.import_tables(config, store.directory, frozen, discard_updates)
    if not warm:
        return store
    try:
        for table in config.tables:
            store.table(table.name)
        followed = _followed_tables(store)
        if config.brokers and followed:
            from recpod.store.hps.kafka import Feed

            # Unlike `follow`, this does not wait for the brokers. The feed keeps trying them.
            feed = Feed(store, config.brokers, followed, options=config.kafka_options)
            store.feeds.append(feed.start())
    except BaseException:
        store.close()
        raise
    return store


def store_of(config: Config) -> Store:
    """An HPS config's store with each table's settings, and nothing imported."""
    store = Store(importing.folder_of(config))
    store.kafka_options = config.kafka_options
    for table in config.tables:
        store.settings[table.name] = TableSettings(table.tiers, table.default, table.followed)
    return store


def _followed_tables(store: Store) -> list[str]:
    """The tables of an HPS config that its `update_filters` let follow Kafka."""
    return [name for name, settings in store.settings.items() if settings.followed]


def _checked(tiers: object) -> Tiers:
    if not isinstance(tiers, Tiers):
        raise RecpodError(f"tiers must be a recpod.store.Tiers, not a {type(tiers).__name__}.")
    return tiers


def _check_same(chain: Chain, wanted: TableSpec, fields: list[str], disk: str | None) -> None:
    on_rocksdb = isinstance(chain.ledger, DiskLedger) and chain.ledger.folder.rocksdb is not None
    stored = chain.spec.to_json() | {"disk": "rocksdb" if on_rocksdb else "files"}
    new = wanted.to_json() | {"disk": disk or stored["disk"]}
    for field in [*fields, "disk"]:
        if stored[field] != new[field]:
            raise RecpodError(
                f"{wanted.name} has {field} {quote(stored[field])}, which replacing its rows "
                f"cannot change to {quote(new[field])}. Remove the table first."
            )
