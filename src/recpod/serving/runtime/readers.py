"""Threads for reading the requests that would hold the event loop up. They shed load too."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from recpod.inference.refusal import RefusedError

T = TypeVar("T")
_THREADS = 4
_OVERLOADED = "The server is overloaded with large or compressed requests. Try again."


class Readers:
    """Only the event loop calls it."""

    def __init__(self, limit: int) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "recpod reader")
        self._limit, self._waiting, self._seconds = limit, 0, 0.0

    async def read(self, deadline: float, work: Callable[..., T], *arguments: Any) -> T:
        """If all threads are busy, it must be done in half of the time that is left."""
        queued = self._waiting >= _THREADS
        wait = self._seconds * (self._waiting / _THREADS + 1)
        if queued and (self._waiting >= self._limit or 2 * wait > deadline - time.monotonic()):
            raise RefusedError(503, _OVERLOADED)

        def timed() -> T:
            if (began := time.monotonic()) > deadline and queued:
                raise RefusedError(503, _OVERLOADED)
            result = work(*arguments)
            self._seconds += (time.monotonic() - began - self._seconds) / 4
            return result

        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, timed)
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False)
