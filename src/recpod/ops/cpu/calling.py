"""Calling a Numba kernel from inside a compiled JAX function, on every core and without copies."""

import contextlib
import ctypes
import functools
import json
import math
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from recpod.ops.cpu import ffi

TARGET = "recpod_kernel"


def call(
    kernel: Callable[..., None],
    shapes: Sequence[tuple[int, ...]],
    *inputs: jax.Array,
    dtype: DTypeLike = jnp.float32,
    threads: int | None = None,
) -> Sequence[jax.Array]:
    """The arrays of `shapes`, as `kernel(thread, threads, *inputs, *outputs)` fills them.

    One call runs on each thread, and does that thread's share of the batch's rows. The program
    holds the kernel's name, so that must be a function of a module, or a partial one with numbers.
    """
    function: Any = getattr(kernel, "func", kernel)
    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    arrays: list[Any] = [*inputs, *results]
    description = [
        f"{function.__module__}:{function.__name__}",
        getattr(kernel, "args", ()),
        threads or max(1, min(cores(), len(inputs[0]))),
        [(array.shape, array.dtype.name) for array in arrays],
    ]
    return jax.ffi.ffi_call(TARGET, results)(*inputs, call=json.dumps(description))


@functools.lru_cache(1024)
def _described(description: bytes) -> tuple[Callable[..., None], int, list[Any]]:
    name, numbers, threads, arrays = json.loads(description)
    layouts = [
        (shape, np.dtype(kind), ctypes.c_char * (math.prod(shape) * np.dtype(kind).itemsize))
        for shape, kind in arrays
    ]
    return functools.partial(pkgutil.resolve_name(name), *numbers), threads, layouts


def _run(description: bytes, addresses: list[int | None]) -> None:
    kernel, threads, layouts = _described(description)
    arrays = [
        np.ndarray(shape, dtype, memory.from_address(address) if address else None)
        for (shape, dtype, memory), address in zip(layouts, addresses, strict=True)
    ]
    others = {n: _pool().start(kernel, n, threads, *arrays) for n in range(1, threads)}
    try:
        kernel(0, threads, *arrays)
        for thread, other in reversed(others.items()):
            if other.cancel():  # its core is busy, as with the next batch
                kernel(thread, threads, *arrays)
    finally:
        for other in others.values():  # XLA frees the buffers as soon as this returns
            if not other.cancel():
                other.result()


ffi.register(TARGET, _run)


@functools.cache
def cores() -> int:
    """The cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Pool:
    """Threads that keep off their caller's core.

    Linux tends to wake a thread where its waker runs, and a kernel ends before it would be moved.
    """

    def __init__(self) -> None:
        self._avoided_core: dict[int, int] = {}  # by thread
        self._threads = ThreadPoolExecutor(max(cores() - 1, 1), "recpod-kernel", self._enrol)
        self._current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None

    def start(self, kernel: Callable[..., None], *arguments: object) -> Future[None]:
        core = self._current_core() if self._current_core else -1
        for thread, avoided in list(self._avoided_core.items()):
            if avoided != core:
                self._avoided_core[thread] = core
                with contextlib.suppress(OSError):  # no other core is left
                    os.sched_setaffinity(thread, os.sched_getaffinity(0) - {core})
        return self._threads.submit(kernel, *arguments)

    def _enrol(self) -> None:
        self._avoided_core[threading.get_native_id()] = -1


_pool = functools.cache(_Pool)
