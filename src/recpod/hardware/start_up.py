"""What lets a command that loads a model start soon. Importing recpod never does this."""

import contextlib
import gc
import os
import sys
import time
import warnings
from pathlib import Path

from recpod.errors import RecpodError
from recpod.fs.mirror import cache_folder

_COMPILED_BYTES = 64_000_000
_COMPILED_SECONDS = 7 * 24 * 3600
"""JAX never writes an entry again, so one that a full disk cut short lasts this long."""
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""Python's default is 700, at which collecting takes a fifth of the time that JAX needs to load."""


def start_quickly() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError, RecpodError):  # each process then compiles for itself
            _keep_compiled()


def _keep_compiled() -> None:
    """JAX names an entry by its program, its own version and the processor's features."""
    folder = cache_folder("compiled")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:  # its entries are machine code
        return
    _prune(folder)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        if jax := sys.modules.get("jax"):
            jax.config.update(name, value)
        else:
            os.environ[name.upper()] = str(value)


def _prune(folder: Path) -> None:
    """JAX's own limit takes a lock, at which every process would wait behind a suspended one."""
    entries = [(file.stat(), file) for file in folder.iterdir()]
    total, oldest = 0, time.time() - _COMPILED_SECONDS
    for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _COMPILED_BYTES or status.st_mtime < oldest:
            file.unlink(missing_ok=True)
