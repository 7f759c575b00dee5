"""Locks between threads, with deadlines. They start afresh in a forked child."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from threading import get_ident

from recpod.fs.locks import BusyError

PATIENCE = 60.0
"""Seconds to wait for something that is normally held for milliseconds."""


class Mutex:
    def __init__(self, name: str) -> None:
        self._name = name
        self.reset()
        _ALL.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def held(self, seconds: float = PATIENCE) -> Iterator[None]:
        lock = self._lock
        if not lock.acquire(timeout=seconds):
            raise BusyError(f"{self._name} was busy for {seconds:g} seconds. Try again.")
        try:
            yield
        finally:
            lock.release()


class Gate(Mutex):
    """Many readers or one writer, at the least cost to readers. A waiting writer goes first."""

    def reset(self) -> None:
        super().reset()
        self._readers: set[int] = set()
        self._closed = False
        self._left = threading.Event()

    def enter(self) -> None:
        """Call it inside a `try` whose `finally` calls `leave`. It is not reentrant."""
        self._readers.add(get_ident())
        while self._closed:
            self.leave()
            with self.held():
                self._readers.add(get_ident())
                return

    def leave(self) -> None:
        self._readers.discard(get_ident())
        if self._closed:
            self._left.set()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        with self.held():
            try:
                self._closed = True
                deadline = time.monotonic() + PATIENCE
                while self._readers:
                    if not self._left.wait(deadline - time.monotonic()):
                        raise BusyError(f"{self._name} was read for {PATIENCE:g} seconds on end.")
                    self._left.clear()
                yield
            finally:
                self._closed = False


def _reset_all() -> None:
    for lock in _ALL:
        lock.reset()


_ALL: weakref.WeakSet[Mutex] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_all)
