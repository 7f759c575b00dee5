"""A worker's way to the histories, from its event loop."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from recpod.errors import RecpodError
from recpod.inference.live import Event
from recpod.inference.refusal import RefusedError
from recpod.serving.users.store import HistoryStore

log = logging.getLogger(__name__)
T = TypeVar("T")

_READERS, _MOST_CALLS = 8, 4096
_MOST_WAITING_EVENTS, _EVENTS_A_COMMIT = 200_000, 10_000
_SWEEP_SECONDS = 3600
_BUSY = "The histories are overloaded. Try again."


class _Waiting(NamedTuple):
    events: Sequence[Event]
    added: asyncio.Future[int]


class HistoryService:
    """Events that come while a commit is under way share the next, and so its wait for the disk."""

    def __init__(self, store: HistoryStore) -> None:
        self.store = store
        self._writer = ThreadPoolExecutor(1, "recpod histories")
        self._readers = ThreadPoolExecutor(_READERS, "recpod histories")
        self._room = _MOST_CALLS
        self._waiting: list[_Waiting] = []
        self._waiting_events = 0
        self._committing: asyncio.Task[None] | None = None

    async def read(self, function: Callable[..., T], *arguments: Any) -> T:
        """A quick read."""
        if self.store.database.is_local:
            return function(*arguments)
        return await self.read_slowly(function, *arguments)

    async def read_slowly(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._call(self._readers, function, *arguments)

    async def write(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._call(self._writer, function, *arguments)

    def add(self, events: Sequence[Event]) -> asyncio.Future[int]:
        """The future ends once the events are stored, with how many of them were new."""
        if self._waiting_events + len(events) > _MOST_WAITING_EVENTS:
            raise RefusedError(503, _BUSY)
        added = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(events, added))
        self._waiting_events += len(events)
        self._committing = self._committing or asyncio.create_task(self._commit_all())
        return added

    async def expire_now_and_then(self) -> None:
        """Reads leave old events out. This deletes them, also for users who never return."""
        while True:
            try:
                pages = self.store.database.scan_users()
                while (page := await self.read_slowly(next, pages, None)) is not None:
                    await self.write(self.store.expire, page)
                await self.write(self.store.database.scrub)
            except RecpodError as error:
                log.warning(f"Old events were not deleted: {error}")
            await asyncio.sleep(_SWEEP_SECONDS)

    def close(self) -> None:
        for threads in (self._writer, self._readers):
            threads.shutdown(cancel_futures=True)
        self.store.database.close()

    async def _call(
        self, threads: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any
    ) -> T:
        if self._room <= 0:
            raise RefusedError(503, _BUSY)
        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
        finally:
            self._room += 1

    async def _commit_all(self) -> None:
        try:
            while self._waiting:
                await self._commit()
        finally:
            self._committing = None

    async def _commit(self) -> None:
        events: list[Event] = []
        count = 0
        while count < len(self._waiting) and len(events) < _EVENTS_A_COMMIT:
            events += self._waiting[count].events
            count += 1
        try:
            is_new = await self.write(self.store.add, events)
        except Exception as error:  # those behind fail too, or each would wait for all before it
            failed, self._waiting, self._waiting_events = self._waiting, [], 0
            for waiting in failed:
                if not waiting.added.done():
                    waiting.added.set_exception(error)
            return
        stored, self._waiting = self._waiting[:count], self._waiting[count:]
        self._waiting_events -= len(events)
        first = 0
        for waiting in stored:
            if not waiting.added.done():
                waiting.added.set_result(sum(is_new[first : first + len(waiting.events)]))
            first += len(waiting.events)
