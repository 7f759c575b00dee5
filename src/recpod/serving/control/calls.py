"""The calls between the control, which is in the first process, and the workers.

A call may cross to another process, so each is a coroutine whose arguments and result are pickled.
`Control` and `Worker` describe what each does.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar

from recpod.io.cells.id_normalization import KeysBySpelling
from recpod.serving.runtime.loading import LoadPlan
from recpod.serving.telemetry.statistics import Snapshot

T = TypeVar("T")


class ControlCalls(Protocol):
    """What a worker's routes ask of the control."""

    async def load(self, name: str, parameters: Mapping[str, object]) -> None: ...
    async def unload(self, name: str, parameters: Mapping[str, object]) -> None: ...
    async def rollback(self, name: str, version: int | None) -> dict[str, Any]: ...
    async def withdraw(self, name: str, items: list[str], restore: bool) -> dict[str, Any]: ...
    async def withdrawn(self, name: str) -> list[str]: ...
    async def index(self, ready_only: bool) -> list[dict[str, str]]: ...
    async def statistics(self, name: str, version: str) -> dict[str, Any]: ...
    async def metrics(self) -> str: ...


class WorkerCalls(Protocol):
    """What the control asks of a worker."""

    async def prepare(self, plan: LoadPlan) -> dict[int, str]: ...
    async def commit(self, name: str) -> None: ...
    async def discard(self, name: str) -> None: ...
    async def drop(self, name: str, reason: str | None) -> None: ...
    async def withdraw(self, name: str, keys: KeysBySpelling) -> None: ...
    async def set_unready(self, reason: str) -> None: ...
    async def snapshot(self) -> Snapshot: ...


class WorkerGroup:
    def __init__(self) -> None:
        self.members: list[WorkerCalls] = []

    async def broadcast(self, call: Callable[[WorkerCalls], Awaitable[T]]) -> list[T]:
        """Call every worker at once. One that has died is left out: its successor catches up."""
        results = await asyncio.gather(*map(call, self.members), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ConnectionError):
                raise result
        return [result for result in results if not isinstance(result, BaseException)]
