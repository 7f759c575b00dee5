"""A server's private copies of the versions that it serves.

Tables are mapped from files, so a write to one changes scores, and a truncation ends the process
with SIGBUS. Anyone may write to a repository, so workers map a copy in the cache instead.
"""

import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from recpod.bundle import deltas
from recpod.bundle.cache import CachedFolder
from recpod.bundle.format import MANIFEST, find_bundle, read_manifest
from recpod.errors import RecpodError
from recpod.serving.control.stamps import stamp_of


def copy_bundle(folder: Path) -> CachedFolder:
    """Copy a run's bundle, a bundle or a delta. Whoever opens the copy verifies its checksums."""
    bundle = find_bundle(folder)
    manifest = read_manifest(bundle)
    if (bundle / deltas.FILE).exists():
        return deltas.assemble(bundle, manifest)
    return _copy(bundle, [*manifest["files"], MANIFEST])


def copy_folder(folder: Path) -> CachedFolder:
    """Copy all its files, since an ONNX model may name others that hold its weights."""
    paths = [
        Path(top, name) for top, _, names in os.walk(folder, followlinks=True) for name in names
    ]
    return _copy(folder, [str(path.relative_to(folder)) for path in paths if path.is_file()])


def _copy(folder: Path, names: Iterable[str]) -> CachedFolder:
    files = {name: folder / name for name in names}
    stamp = stamp_of(*files.values())
    return CachedFolder(stamp, functools.partial(_fill, folder, files, stamp))


def _fill(folder: Path, files: dict[str, Path], stamp: str, draft: Path) -> None:
    for name, file in files.items():
        if not (file.is_file() and os.access(file, os.R_OK)):
            raise RecpodError(f"{file} is missing or cannot be read. Copy or export it again.")
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, draft / name)
    if stamp_of(*files.values()) != stamp:
        raise RecpodError(f"{folder} changed while it was being read. Load it again.")
