"""SIGTERM: between steps it asks for a checkpoint first, and at other times it stops at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from recpod.errors import TrainingStoppedError
from recpod.sigterm import on_sigterm


class StopRequest:
    def __init__(self) -> None:
        self.requested = self._deferred = False

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        """Handle SIGTERM, but only on the main thread, and if the program has no handler for it."""
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            yield self
            return
        with on_sigterm(self._handle):
            yield self

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """In this block SIGTERM only sets `asked`, so that the caller can save before it stops."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
        if self.requested:
            self._raise()

    def _handle(self) -> None:
        is_first = not self.requested
        self.requested = True
        if is_first and not self._deferred:
            self._raise()

    def _raise(self) -> None:
        raise TrainingStoppedError("Stopped by SIGTERM. Repeat the command to resume.")
