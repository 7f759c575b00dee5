"""Calls between the server's own processes, both ways, over a socket pair that only they have."""

import asyncio
import contextlib
import functools
import itertools
import pickle
import socket
from typing import Any

from recpod.inference.refusal import RefusedError, explain


class Channel:
    """`remote.method(...)` awaits that coroutine of the other side's `target`.

    It raises `RefusedError` for the other side's error, and `ConnectionError` if that side is gone.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, target: Any
    ) -> None:
        self._reader, self._writer, self._target = reader, writer, target
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._numbers, self._tasks = itertools.count(), set[asyncio.Task[None]]()
        self.remote: Any = _Remote(self)
        self.reading = asyncio.create_task(self._read())
        """It ends when the other side does."""

    @classmethod
    async def over(cls, end: socket.socket, target: Any) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end), target)

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.reading.done():
            raise ConnectionError("the other process has ended")
        number = next(self._numbers)
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        self._send(number, method, arguments)
        return await future

    def close(self) -> None:
        self._writer.close()

    def _send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            body = pickle.dumps(message)
            self._writer.write(len(body).to_bytes(8, "little") + body)

    async def _read(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8), "little")
                number, method, value = pickle.loads(await self._reader.readexactly(size))
                if method:
                    self._tasks.add(task := asyncio.create_task(self._serve(number, method, value)))
                    task.add_done_callback(self._tasks.discard)
                elif not (future := self._waiting.pop(number)).done():
                    (future.set_exception if isinstance(value, Exception) else future.set_result)(
                        value
                    )
        self.close()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(ConnectionError("the other process has ended"))

    async def _serve(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await getattr(self._target, method)(*arguments)
        except Exception as error:
            result = RefusedError(*explain(error))
        self._send(number, "", result)


class _Remote:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._channel.call, method)
