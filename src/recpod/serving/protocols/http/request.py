"""An HTTP request, from when its headers have come."""

import asyncio
from collections.abc import Callable

Headers = dict[bytes, bytes]
"""By their names in lower case."""


class CallerGoneError(Exception):
    """The connection closed before the request's body had come."""


class Request:
    __slots__ = (
        "_ask_for_more",
        "_changed",
        "arrived",
        "chunks",
        "headers",
        "is_answered",
        "is_whole",
        "keep_alive",
        "method",
        "path",
        "size",
    )

    def __init__(
        self,
        method: str,
        path: str,
        headers: Headers,
        keep_alive: bool,
        ask_for_more: Callable[[], None],
    ) -> None:
        self.method, self.path, self.headers, self.keep_alive = method, path, headers, keep_alive
        self.chunks: list[bytes] = []
        self.size = 0
        """The bytes of its body that have come."""
        self.is_whole = self.is_answered = False
        self.arrived: float | None = None
        """When it reached this machine, by `time.monotonic`, if it was whole as it was started."""
        self._ask_for_more = ask_for_more
        self._changed: asyncio.Future[None] | None = None

    async def more(self) -> None:
        """Wait until more of the body has come."""
        self._ask_for_more()
        self._changed = asyncio.get_running_loop().create_future()
        await self._changed

    def wake(self, caller_has_gone: bool = False) -> None:
        if self._changed and not self._changed.done():
            if caller_has_gone:
                self._changed.set_exception(CallerGoneError())
            else:
                self._changed.set_result(None)
