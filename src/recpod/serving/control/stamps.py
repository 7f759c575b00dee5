"""Telling that files have changed without reading them."""

import hashlib
import os
from pathlib import Path


def stamp_of(*paths: Path) -> str:
    """From the names, sizes and times of these files, and of all in these folders."""
    digest = hashlib.sha256()
    for path in paths:
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in sorted(inside) if path.is_dir() else [path]:
            try:
                found = file.stat()
                facts = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            except OSError:
                continue
            digest.update(os.fsencode(f"{file} {facts}\n"))
        digest.update(os.fsencode(path))
    return digest.hexdigest()
