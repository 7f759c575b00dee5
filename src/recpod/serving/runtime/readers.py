"""Threads for reading the requests that would hold the event loop up. They shed load too."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from recpod.inference.refusal import RefusedError

T = TypeVar("T")
_THREADS = 4
_OVERLOADED = "The server is overloaded with large or compressed requests. Try again."


class Readers:
    """Only the event loop calls it."""

    def __init__(self, limit: int) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "recpod reader")
        self._limit = limit
        self._waiting = 0
        self._mean_seconds = 0.0

    async def read(self, deadline: float, function: Callable[..., T], *arguments: object) -> T:
        """Call the function on a thread.

        If all threads are busy, the request is refused unless half of its time should be enough.
        """
        queued = self._waiting >= _THREADS
        wait = self._mean_seconds * (self._waiting / _THREADS + 1)
        if queued and (self._waiting >= self._limit or 2 * wait > deadline - time.monotonic()):
            raise RefusedError(503, _OVERLOADED)

        def timed() -> T:
            began = time.monotonic()
            if queued and began > deadline:
                raise RefusedError(503, _OVERLOADED)
            result = function(*arguments)
            self._mean_seconds += (time.monotonic() - began - self._mean_seconds) / 4
            return result

        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, timed)
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False)
