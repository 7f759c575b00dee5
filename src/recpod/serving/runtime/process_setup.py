"""The event loop; and settings for a process that only serves, which a library call never makes."""

import asyncio
import gc
import os
import sys
from collections.abc import Coroutine
from typing import Any

import uvloop

from recpod.hardware.allocator import keep_heap
from recpod.hardware.open_files import allow_open_files
from recpod.hardware.start_up import start_quickly

_SETTLED_THRESHOLD = 10_001
"""New objects between collections, in a process that `settle` has tuned."""


def run(main: Coroutine[Any, Any, None]) -> None:
    """Unlike `asyncio.run`, it does not wait for threads, where a model may still be loading."""
    loop = uvloop.new_event_loop()
    loop.set_exception_handler(_report_error)
    try:
        loop.run_until_complete(main)
        if unfinished := asyncio.all_tasks(loop):
            for task in unfinished:
                task.cancel()
            loop.run_until_complete(asyncio.wait(unfinished, timeout=1))
    finally:
        loop.close()


def _report_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes every event loop of a process for each event, and all but one find nothing.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)


def tune_process() -> None:
    """Call it before JAX is imported."""
    keep_heap()
    start_quickly()
    sys.setswitchinterval(0.0005)  # a thread that loads a model holds requests up for this long
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "false")  # results are awaited at once
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share an accelerator
    allow_open_files()


def settle() -> None:
    """Once the models are loaded, exempt what exists from garbage collection.

    A full collection would otherwise walk all of JAX, for a tenth of a second.
    """
    gc.collect(1)
    gc.freeze()
    gc.set_threshold(_SETTLED_THRESHOLD)


def collect() -> None:
    """Free a retired version's cycles, which a settled process would keep for a long time."""
    if gc.get_threshold()[0] == _SETTLED_THRESHOLD:
        gc.collect()
