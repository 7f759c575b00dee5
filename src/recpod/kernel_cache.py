"""Numba kernels whose cached machine code follows the source.

Numba's own cache watches only the file that defines a kernel. It misses a change to a function
that the kernel calls, or to a constant that it reads, in any other file.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import xxhash
from numba.core import caching
from numba.core.runtime import rtsys
from numba.cpython import hashing  # noqa: F401  # it names symbols that cached code may need

_PACKAGE = Path(__file__).parent
# Python's own parser would be several times slower, in every process that starts.
_IMPORT = re.compile(r"^(?:from|import) (recpod[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with a cache. Every cached kernel of the package is made by this."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        # Numba raises this if it can write to no folder. Each process then compiles for itself.
        with contextlib.suppress(RuntimeError):
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


kernel = cached_njit(nogil=True, error_model="numpy")
uncounted = cached_njit(nogil=True, error_model="numpy", _nrt=False)
"""A kernel that makes no array, and so passes arrays on without counting references."""
inlined = numba.njit(inline="always", error_model="numpy")


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view, so that files and arrays share one compiled version of each kernel."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


def imported_files(file: Path) -> set[Path]:
    """`file`, and the package's files that its top-level imports reach, directly or not."""
    reached, waiting = {file}, [file]
    while waiting:
        new = _read(waiting.pop()).imports - reached
        reached |= new
        waiting += new
    return reached


class _Source(NamedTuple):
    digest: bytes
    imports: set[Path]


@functools.cache
def _read(file: Path) -> _Source:
    """Read once, since a process keeps the code that it imported when the file changes."""
    content = file.read_bytes()
    imports = set()
    for module, names in _IMPORT.findall(content.decode()):
        path = _PACKAGE.joinpath(*module.split(".")[1:])
        if path.is_dir():
            files = [path / f"{name}.py" for name in ("__init__", *re.findall(r"\w+", names))]
            imports |= {module_file for module_file in files if module_file.exists()}
        else:
            imports.add(path.with_suffix(".py"))
    return _Source(xxhash.xxh3_64_digest(content), imports)


@functools.cache
def _digest_with_imports(file: Path) -> str:
    digests = sorted(_read(imported).digest for imported in imported_files(file))
    return xxhash.xxh3_64_hexdigest(b"".join(digests))


class _NamedBySource(caching.CompileResultCacheImpl):
    """The digest is in the files' names, so that old and new code never write to the same file."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._digest = _digest_with_imports(Path(function.__code__.co_filename))
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self._digest}"


class _Cache(caching.FunctionCache):
    _impl_class = _NamedBySource

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first loads all of its compiler, which takes longer than a command."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not fail the kernel's caller
            super().save_overload(signature, compiled)
