"""Calling a Numba kernel from inside a compiled JAX function, on every core and without copies."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import DTypeLike


def call(
    kernel: Callable[..., None],
    shapes: Sequence[tuple[int, ...]],
    *inputs: jax.Array,
    dtype: DTypeLike = jnp.float32,
    threads: int | None = None,
) -> list[jax.Array]:
    """The arrays of `shapes`, as `kernel(thread, threads, *inputs, *outputs)` fills them.

    One call runs on each thread, and does that thread's share of the batch's rows.
    """

    def run(context: Any, outputs: Any, *buffers: Any) -> None:
        arrays = [np.asarray(buffer) for buffer in (*buffers, *outputs)]
        count = threads or max(1, min(cores(), len(arrays[0])))
        others = [_pool().start(kernel, thread, count, *arrays) for thread in range(1, count)]
        try:
            kernel(0, count, *arrays)
        finally:
            for other in others:  # XLA frees the buffers as soon as this returns
                other.result()

    results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return buffer_callback(run, results)(*inputs)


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
