"""The thread that does a table's slow work, so that no lookup has to."""

import logging
import threading
import weakref
from collections.abc import Callable

from recpod.errors import RecpodError
from recpod.store.locks import PATIENCE

log = logging.getLogger(__name__)
PERIOD = 1.0


class Keeper:
    """It starts when first woken, and ends with the object whose method `work` is."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name, self._work = name, weakref.WeakMethod(work)
        self.regular = False
        """Whether it works every second, and not only when woken."""
        self.stopping = False
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._thread is None or not self._thread.is_alive():  # as it is after a fork
            self._woken = threading.Event()
            thread = threading.Thread(target=self._run, name=f"recpod {self._name}", daemon=True)
            thread.start()
            self._thread = thread
        self._woken.set()

    def stop(self) -> None:
        self.stopping = True
        self._woken.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(PATIENCE)

    def _run(self) -> None:
        woken = self._woken
        last_error = ""
        while woken is self._woken and self._work() is not None:
            due = woken.wait(PERIOD) or self.regular
            woken.clear()
            if self.stopping:
                return
            try:
                if due and (work := self._work()):
                    work()
                last_error = ""
            except (RecpodError, OSError) as error:
                if str(error) != last_error and not self.stopping:
                    log.warning(f"{self._name}: {error}")
                last_error = str(error)
            work = None  # or this thread would keep the table alive while it waits
