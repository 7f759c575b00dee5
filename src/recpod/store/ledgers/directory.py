"""The tables in a store's folder: `MODEL/TABLE/`, each made and removed in one step."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from recpod.errors import RecpodError
from recpod.fs.atomic import DRAFTS, draft_in, publishing, remove
from recpod.fs.locks import locked_file
from recpod.store.ledgers import rocks
from recpod.store.ledgers.base import WRITER_PATIENCE
from recpod.store.ledgers.disk import database_of
from recpod.store.ledgers.folder import (
    HEAD,
    LOCK,
    TABLE,
    Generation,
    RocksLocation,
    TableFolder,
    check_removable,
)
from recpod.store.spec import TableSpec, split_name


class TableDirectory:
    """Its own files have hidden names, which no model can take."""

    def __init__(self, root: Path) -> None:
        self.root = root
        if root.exists() and not root.is_dir():
            raise RecpodError(f"{root} is a file. A store is a folder, or an HPS config in .json.")

    def names(self) -> list[str]:
        paths = (path.parent for name in (TABLE, HEAD) for path in self.root.glob(f"*/*/{name}"))
        names = {f"{path.parent.name}/{path.name}" for path in paths}
        return sorted(name for name in names if "/." not in f"/{name}")

    def has(self, name: str) -> bool:
        return any((self.path(name) / file).exists() for file in (TABLE, HEAD))

    def path(self, name: str) -> Path:
        return self.root.joinpath(*split_name(name))

    def rocksdb(self, path: Path | None = None, read_only: bool = False) -> RocksLocation:
        """What a table records of its database. By default that is the store's own."""
        path = (path or self.root / ".rocksdb").resolve()
        near = self.root.resolve() == path.parent or path == self.root.resolve().parent
        stored = os.path.relpath(path, self.root.resolve()) if near else str(path)
        return {"path": stored, "read_only": read_only}

    def create(
        self, spec: TableSpec, rocksdb: RocksLocation | None, first: Callable[[Path], Generation]
    ) -> bool:
        """`first` makes its first generation in a folder. False if the table exists."""
        with self._alone(spec.name) as path:
            if self.has(spec.name):
                return False
            if path.exists():
                raise RecpodError(f"{path} exists and is not a table. Choose another name.")
            with publishing(path) as draft:
                TableFolder.describe(draft, spec, rocksdb, first(draft / "0"))
        return True

    def check_removable(self, name: str) -> None:
        try:
            if self.has(name):
                check_removable(self.path(name))
        except OSError as error:
            raise RecpodError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def remove(self, name: str, only_if: Callable[[TableFolder], bool] | None = None) -> None:
        """A damaged table can be removed too. `only_if` is asked while no writer can change it."""
        with self._alone(name) as path:
            if not self.has(name):
                return
            self.check_removable(name)
            with locked_file(path / LOCK, WRITER_PATIENCE):
                if only_if and not only_if(TableFolder(path)):
                    return
                folder, adopted = None, True
                with contextlib.suppress(RecpodError):
                    folder = TableFolder(path)
                    with contextlib.suppress(RecpodError):
                        adopted = "adopted" in folder.state()[0].origin
                    folder.mark_removed()
                trash = path.rename(draft_in(path.parent))
            remove(trash)
            if folder and folder.rocksdb and not folder.rocksdb["read_only"]:
                _give_up_rows(folder, keep_rows=adopted)

    @contextlib.contextmanager
    def _alone(self, name: str) -> Iterator[Path]:
        """Tables of one model come and go one at a time, so any draft is a killed process's."""
        path = self.path(name)
        model = path.parent
        is_new_root = not self.root.exists()
        lock = self.root / f".{model.name}.lock"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with locked_file(lock, WRITER_PATIENCE):
                try:
                    for draft in model.glob(DRAFTS):
                        remove(draft)
                    yield path
                finally:
                    if not lock.stat().st_size:  # or it is another program's file
                        lock.unlink()
                    with contextlib.suppress(OSError):
                        model.rmdir()
                        if is_new_root:
                            self.root.rmdir()
        except OSError as error:
            raise RecpodError(f"Cannot write {path}: {error.strerror or error}.") from error


def _give_up_rows(folder: TableFolder, keep_rows: bool) -> None:
    """If another process holds the database, it does this when it notices the removal."""
    database = database_of(folder)
    if rocks.is_database(database):
        holder = rocks.Holder.claim(database, folder.spec, folder.identity)
        if holder:
            holder.give_up(keep_rows)
            holder.release()
