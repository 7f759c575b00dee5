"""Telling that files have changed without reading them."""

import hashlib
import os
from pathlib import Path


def stamp_of(*paths: Path) -> str:
    """A digest of the names, sizes and times of these files, and of all in these folders."""
    digest = hashlib.sha256()
    for path in paths:
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in sorted(inside) if path.is_dir() else [path]:
            try:
                stat = file.stat()
            except OSError:
                continue
            identity = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            digest.update(os.fsencode(f"{file} {identity}\n"))
        digest.update(os.fsencode(path))
    return digest.hexdigest()
