"""The event loop; and settings for a process that only serves, which a library call never makes."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
from collections.abc import Coroutine
from typing import Any

import uvloop

from recpod.hardware.allocator import keep_heap

_SETTLED = 10_001
"""New objects between collections, in a process that `settle` has tuned."""


def run(main: Coroutine[Any, Any, None]) -> None:
    """Unlike `asyncio.run`, it does not wait for threads, where a model may still be loading."""
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(_report)
    try:
        loop.run_until_complete(main)
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
    finally:
        loop.close()


def _report(loop: Any, context: dict[str, Any]) -> None:
    # gRPC wakes every event loop of a process for each event, and all but one find nothing.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)


def tune_process() -> None:
    """Before JAX is imported."""
    keep_heap()
    sys.setswitchinterval(0.0005)  # a thread that loads a model holds requests up for this long
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")  # results are awaited at once
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share an accelerator
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )


def settle() -> None:
    """Once loaded. A full collection would otherwise walk all of JAX, for a tenth of a second."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_SETTLED)


def collect() -> None:
    """After a swap. A settled process would keep a retired version's cycles for a long time."""
    if gc.get_threshold()[0] == _SETTLED:
        gc.collect()
