"""Calls between the server's own processes, both ways, over a socket pair that only they have.

`multiprocessing`'s pipes are not used, because they block. A large message would stall the event
loop that answers requests, and two processes that sent one at once would wait for each other.
"""

import asyncio
import contextlib
import functools
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from recpod.inference.refusal import RefusedError, explain

_LENGTH_BYTES = 8
_REPLY = ""
"""What a reply has in place of a method's name."""
_GONE = "the other process has ended"


class Channel:
    """`remote.method(...)` awaits that coroutine of the other side's `target`.

    It raises `RefusedError` for the other side's error, and `ConnectionError` if that side is gone.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, target: object
    ) -> None:
        self._reader, self._writer = reader, writer
        self._target = target
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[object]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.remote: Any = _Proxy(self)
        self.reading = asyncio.create_task(self._read())
        """It ends when the other side does."""

    @classmethod
    async def over(cls, end: socket.socket, target: object) -> "Channel":
        reader, writer = await asyncio.open_connection(sock=end)
        return cls(reader, writer, target)

    async def call(self, method: str, *arguments: object) -> object:
        if self.reading.done():
            raise ConnectionError(_GONE)
        call_id = next(self._call_ids)
        self._replies[call_id] = reply = asyncio.get_running_loop().create_future()
        self._send(call_id, method, arguments)
        return await reply

    def close(self) -> None:
        self._writer.close()

    def _send(self, call_id: int, method: str, payload: object) -> None:
        if not self._writer.is_closing():
            body = pickle.dumps((call_id, method, payload))
            self._writer.write(len(body).to_bytes(_LENGTH_BYTES, "little") + body)

    async def _read(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "little")
                call_id, method, payload = pickle.loads(await self._reader.readexactly(size))
                if method == _REPLY:
                    _resolve(self._replies.pop(call_id), payload)
                else:
                    task = asyncio.create_task(self._answer(call_id, method, payload))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
        self.close()
        for reply in self._replies.values():
            _resolve(reply, ConnectionError(_GONE))

    async def _answer(self, call_id: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            outcome = await getattr(self._target, method)(*arguments)
        except Exception as error:
            status, message = explain(error)
            outcome = RefusedError(status, message)
        self._send(call_id, _REPLY, outcome)


class _Proxy:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Callable[..., Awaitable[object]]:
        return functools.partial(self._channel.call, method)


def _resolve(reply: asyncio.Future[object], outcome: object) -> None:
    if reply.done():  # its caller has given up
        return
    if isinstance(outcome, Exception):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)
