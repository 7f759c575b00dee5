"""A run, a bundle or a repository on object storage, copied to this disk to be mapped."""

import contextlib
import hashlib
import math
import os
import tempfile
from pathlib import Path

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing, remove
from recpod.fs.folder import DENSE, MANIFEST
from recpod.fs.locks import locked_file
from recpod.fs.objects import Stamp, Url

_Files = dict[str, Stamp]
_ONLY_FOR_TRAINING = ("checkpoints/", "tensorboard/", "selection/")


def cache_folder(name: str) -> Path:
    """A service's account often has no home that it can write, and then gets a temporary folder."""
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen, "recpod", name)
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  # `Path.home` raises for a user without one
    if os.access(home / ".cache" if (home / ".cache").exists() else home, os.W_OK):
        return home / ".cache/recpod" / name
    folder = Path(tempfile.gettempdir(), f"recpod-cache-{os.getuid()}")
    with contextlib.suppress(OSError):  # whoever writes there reports it
        folder.mkdir(0o700)
    if os.path.lexists(folder) and folder.lstat().st_uid != os.getuid():
        raise RecpodError(f"{folder} belongs to another user. Set XDG_CACHE_HOME.")
    return folder / name


def mirror(url: Url) -> Path:
    """Bring the copy up to date, and return it. Only what changed is fetched."""
    home = cache_folder("objects") / hashlib.sha256(str(url).encode()).hexdigest()[:16]
    if not home.exists() and not _wanted_files(url):
        raise RecpodError(f"{url} does not exist. Give what `train --out` or `export --to` wrote.")
    try:
        (home / url.name).mkdir(parents=True, exist_ok=True)
        with locked_file(home / ".lock", math.inf):  # its holder has a deadline on every request
            # A listing from before the wait would undo what the last holder fetched.
            _update(url, _wanted_files(url), home / url.name)
    except OSError as error:
        raise RecpodError(f"Cannot copy {url} to {home}: {error.strerror}.") from None
    return home / url.name


def local_copy(path: Path) -> Path:
    """The path itself, unless it is on object storage."""
    return mirror(url) if (url := Url.of(path)) else path


def _wanted_files(url: Url) -> _Files:
    files = {name: stamp for name, stamp in url.files().items() if _is_plain(name)}
    unwanted = _ONLY_FOR_TRAINING if "run.json" in files else ()
    return {name: stamp for name, stamp in files.items() if not name.startswith(unwanted)}


def _update(url: Url, files: _Files, folder: Path) -> None:
    """A new folder appears whole, so that a server never sees half of a version."""
    subfolders: dict[str, _Files] = {}
    for name, stamp in files.items():
        first, slash, inner_name = name.partition("/")
        if slash:
            subfolders.setdefault(first, {})[inner_name] = stamp
    subfolders = {name: inner for name, inner in subfolders.items() if not _is_uploading(inner)}
    for path in folder.iterdir():
        if path.name not in (subfolders if path.is_dir() else files):
            remove(path)
    for name, inner in subfolders.items():
        if (folder / name).is_dir():
            _update(url / name, inner, folder / name)
            continue
        with publishing(folder / name) as draft:
            draft.mkdir()
            _update(url / name, inner, draft)
    for name, stamp in files.items():
        if "/" not in name and not _is_current(folder / name, stamp):
            with publishing(folder / name) as draft:
                (url / name).download(draft)
                os.utime(draft, ns=(stamp.mtime_ns, stamp.mtime_ns))


def _is_uploading(files: _Files) -> bool:
    return DENSE in files and MANIFEST not in files


def _is_current(copy: Path, stamp: Stamp) -> bool:
    if not copy.exists():
        return False
    status = copy.stat()
    return stamp == Stamp(status.st_size, status.st_mtime_ns)


def _is_plain(name: str) -> bool:
    return not any(part.startswith(".") or not part for part in name.split("/"))
