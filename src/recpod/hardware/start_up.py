"""What lets a command that loads a model start soon. Importing recpod never does this."""

import contextlib
import gc
import os
import sys

from recpod.errors import RecpodError
from recpod.fs.mirror import cache_folder

_COMPILED_BYTES = 64_000_000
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
    if not os.access(folder, os.W_OK):
        return
    options = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _COMPILED_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        if jax := sys.modules.get("jax"):
            jax.config.update(name, value)
        else:
            os.environ[name.upper()] = str(value)
