"""A folder to write in, wherever it is. A file in it appears whole or not at all."""

import contextlib
import functools
import os
import tempfile
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing
from recpod.fs.drafts import held_draft
from recpod.fs.locks import locked_folder
from recpod.fs.object_locks import WAIT_SECONDS, locked_prefix
from recpod.fs.objects import Url

MANIFEST, DENSE = "manifest.json", "dense.safetensors"
"""Two of a bundle's files. `DENSE` is uploaded first and `MANIFEST` last, so a folder that has only
the former is still being uploaded."""


class Folder:
    """A folder on a disk. What a library writes is made under `local`, and then published."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    @property
    def local(self) -> Path:
        return self._path

    def has(self, name: str) -> bool:
        """Whether there is such a file. The name "" asks whether the folder is a file instead."""
        path = self._path / name
        return os.path.lexists(path) and not path.is_dir()

    def names(self, inside: str = "") -> list[str]:
        folder = self._path / inside
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []

    def files(self, inside: str = "") -> list[str]:
        """The files at any depth, by their names relative to `inside`."""
        return files_in(self._path / inside)

    def read(self, name: str) -> bytes:
        try:
            return (self._path / name).read_bytes()
        except OSError as error:
            raise RecpodError(f"Cannot read {self}/{name}: {error.strerror}.") from None

    def write(self, name: str, content: bytes) -> None:
        with publishing(self._path / name) as draft:
            draft.write_bytes(content)

    def rewrite(self, name: str, content: bytes) -> None:
        """As `write`, for a file that others watch: its time of writing is sure to change."""
        self.write(name, content)

    def remove(self, names: Iterable[str], inside: str = "") -> None:
        """Only files, and each by its name, so that nothing else goes with them."""
        for name in names:
            with contextlib.suppress(OSError):
                (self._path / inside / name).unlink()

    def remove_if_empty(self, inside: str) -> None:
        for folder, _, _ in os.walk(self._path / inside, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()

    def publish(self, name: str) -> None:
        """Store a file or a folder that was made under `local`. On a disk it is there already."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """For reading a small file and writing it again, with no other writer in between."""
        self._path.mkdir(exist_ok=True)
        return locked_folder(self._path, WAIT_SECONDS)


class ObjectFolder(Folder):
    """A folder on object storage. Its `local` is a temporary folder."""

    def __init__(self, url: Url) -> None:
        self.url = url

    def __str__(self) -> str:
        return str(self.url)

    @functools.cached_property
    def local(self) -> Path:
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        folder = cleanup.enter_context(held_draft(Path(tempfile.gettempdir())))
        folder.mkdir(0o700)
        return folder

    def has(self, name: str) -> bool:
        return (self.url / name).is_file()

    def names(self, inside: str = "") -> list[str]:
        return (self.url / inside).children()

    def files(self, inside: str = "") -> list[str]:
        return sorted((self.url / inside).files())

    def read(self, name: str) -> bytes:
        return (self.url / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        (self.url / name).write_bytes(content)

    def rewrite(self, name: str, content: bytes) -> None:
        before = (self.url / name).stamp()
        self.write(name, content)
        with contextlib.suppress(RecpodError):  # it is written, whatever happens next
            if (self.url / name).stamp().mtime_ns == before.mtime_ns:  # S3 counts whole seconds
                time.sleep(1)
                self.write(name, content)

    def remove(self, names: Iterable[str], inside: str = "") -> None:
        (self.url / inside).remove_files(names)

    def remove_if_empty(self, inside: str) -> None:
        (self.url / inside).remove_if_empty()

    def publish(self, name: str) -> None:
        made = self.local / name
        if made.is_file():
            (self.url / name).upload(made)
        for file in upload_order(files_in(made)):
            (self.url / name / file).upload(made / file)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return locked_prefix(self.url)


def open_folder(path: Path) -> Folder:
    url = Url.of(path)
    return ObjectFolder(url) if url else Folder(path)


def files_in(folder: Path) -> list[str]:
    """The relative names of all but the folders below it. A link is not followed."""
    paths = []
    for top, folders, files in os.walk(folder):  # unlike `rglob`, it bears a folder that vanishes
        links = [name for name in folders if Path(top, name).is_symlink()]
        paths += [Path(top, name) for name in (*files, *links)]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def upload_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != DENSE, name == MANIFEST, name))
