"""The parts of the ASGI interface that the application uses."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NotRequired, TypedDict


class Scope(TypedDict):
    method: str
    path: str
    raw_path: bytes
    headers: list[tuple[bytes, bytes]]
    arrived: NotRequired[float]
    """When the request reached this machine, by `time.monotonic`. `connections` adds it."""


class Received(TypedDict):
    """A piece of a request's body. If the caller has gone, there is only the `type`."""

    type: str
    body: bytes
    more_body: bool


Receive = Callable[[], Awaitable[Received]]
Send = Callable[[Mapping[str, object]], Awaitable[None]]
