"""A model repository, laid out as Triton's is: `REPOSITORY/NAME/VERSION` holds a version."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from recpod.errors import RecpodError, WriteError, quote
from recpod.fs.atomic import json_bytes, sync, sync_all
from recpod.fs.drafts import held_draft
from recpod.fs.folder import MANIFEST, Folder, ObjectFolder, open_folder
from recpod.fs.locks import try_lock
from recpod.fs.objects import Url
from recpod.fs.versions import NUMBER, upload_version

CONFIG, STATE, ONNX = "config.pbtxt", "serving.json", "model.onnx"
STATE_FORMAT = 1
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> str:
    """A model's name goes into paths and URLs, so it is kept plain."""
    if not _NAME.fullmatch(name):
        raise RecpodError(
            f"{quote(name)} cannot be a model's name. Use up to 128 letters, digits, '_', '-' "
            "and '.', and start with none of the last two."
        )
    return name


def models(repository: Path) -> list[str]:
    """The folders that have a config or a version."""
    try:
        folders = [path for path in repository.iterdir() if _NAME.fullmatch(path.name)]
    except OSError as error:
        raise RecpodError(f"Cannot read the repository {repository}: {error.strerror}.") from None
    return sorted(path.name for path in folders if os.path.lexists(path / CONFIG) or versions(path))


def versions(model: Path) -> list[int]:
    """The numbered folders of a model, in rising order."""
    try:
        numbered = [path for path in model.iterdir() if NUMBER.fullmatch(path.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(int(path.name) for path in numbered if path.is_dir())


def add_version(model: Folder, write: Callable[[Path], None], admit: Callable[[Path], None]) -> int:
    """`write` fills a new folder, which then takes the next number, whole or not at all.

    `admit` may still refuse it. On a disk, no other version can arrive after that call.
    """
    try:
        with held_draft(model.local) as draft:
            write(draft)
            if isinstance(model, ObjectFolder):
                admit(draft)
                return upload_version(model.url, draft)
            sync_all(draft)
            with model.locked():  # two exports at once get a number each
                admit(draft)
                number = max(versions(model.local), default=0) + 1
                draft.rename(model.local / str(number))
            sync(model.local)
            return number
    except OSError as error:
        raise WriteError(f"Cannot write {model}: {error.strerror or error}.") from None


def hold(version: Path) -> int:
    """Mark a version as in use, until the descriptor is closed or the process ends."""
    descriptor = os.open(version, os.O_RDONLY)
    with contextlib.suppress(OSError):  # a file system without locks, where `unused` fails too
        if not try_lock(descriptor, shared=True):
            os.close(descriptor)
            raise RecpodError(f"{version} is being pruned.")
    return descriptor


@contextlib.contextmanager
def unused(version: Path) -> Iterator[bool]:
    """Gives False if a server holds it. Otherwise none can start to until the block ends."""
    descriptor = os.open(version, os.O_RDONLY)
    try:
        yield try_lock(descriptor)
    finally:
        os.close(descriptor)


def remove_version(version: Path) -> None:
    """It is hidden first, so that nobody sees a part of it."""
    with held_draft(version.parent) as hidden:
        version.rename(hidden)


def lone_state_file(model: Path, is_run: bool) -> Path | None:
    """Where a server of one run or bundle saves decisions. `model` may be on object storage.

    A bundle never changes, so its file lies beside it.
    """
    if is_run:
        return model / STATE
    url = Url.of(model)
    if url and "/" not in url.path:  # nothing lies beside a bucket
        return None
    # A link is not followed, so that the decisions stay when it is switched to another bundle.
    bundle = model if url else Path(os.path.normpath(model.absolute()))
    return bundle.with_name(f"{bundle.name}.{STATE}")


def withdrawn_from(model: Path, is_run: bool) -> frozenset[str]:
    """The items that servers have withdrawn from a run, a bundle or a repository's version."""
    file = lone_state_file(model, is_run)
    if file is None:
        return frozenset()
    withdrawn = RepositoryState.read(file.parent, file.name).withdrawn
    if not is_run and NUMBER.fullmatch(file.name.removesuffix(f".{STATE}")):
        withdrawn |= RepositoryState.read(file.parent).withdrawn
    return withdrawn


@dataclass(frozen=True)
class RepositoryState:
    """What operators decided about a model through a server."""

    withdrawn: frozenset[str] = frozenset()
    rolled_back: Mapping[int, str] = field(default_factory=dict)
    """Versions not to serve, with their checksums: another bundle under that number is served."""

    @staticmethod
    def read(home: Path, name: str = STATE) -> "RepositoryState":
        """`home` may be on object storage."""
        folder = open_folder(home)
        if not folder.has(name):
            return RepositoryState()
        try:
            stored = json.loads(folder.read(name))
            if stored["format"] != STATE_FORMAT:
                raise RecpodError(
                    f"{folder}/{name} has format {quote(stored['format'])}. Upgrade recpod."
                )
            if not isinstance(stored["withdrawn"], list):
                raise TypeError("withdrawn is not a list")
            seals = {int(version): seal for version, seal in stored["rolled_back"].items()}
            return RepositoryState(
                frozenset(str(id_).strip() for id_ in stored["withdrawn"]), seals
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RecpodError(
                f"{folder}/{name} is damaged ({error!r}). Mend or delete it."
            ) from None

    def to_bytes(self) -> bytes:
        stored = {"withdrawn": sorted(self.withdrawn), "rolled_back": dict(self.rolled_back)}
        return json_bytes({"format": STATE_FORMAT, **stored})

    def is_rolled_back(self, version: int, manifest: bytes) -> bool:
        return self.rolled_back.get(version) == _seal(manifest)

    def usable(self, folders: Mapping[int, Path | None]) -> list[int]:
        """The versions that are not rolled back."""
        return [
            number
            for number, folder in folders.items()
            if not (number in self.rolled_back and self.is_rolled_back(number, _manifest(folder)))
        ]

    def rolled_back_to(self, version: int, folders: Mapping[int, Path | None]) -> dict[int, str]:
        """What `rolled_back` becomes when the model is rolled back to `version`."""
        unwanted = (n for n in folders if n > version or (n != version and n in self.rolled_back))
        return {number: _seal(_manifest(folders[number])) for number in unwanted}


def _manifest(folder: Path | None) -> bytes:
    with contextlib.suppress(OSError):
        return (folder / MANIFEST).read_bytes() if folder else b""
    return b""


def _seal(manifest: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(manifest)["sha256"])
    return ""
