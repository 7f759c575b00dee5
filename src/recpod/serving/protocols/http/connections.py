"""uvicorn's HTTP connection, with the limits that it lacks, and a way into a model's intake."""

import asyncio
import functools
import socket
import struct
import sys
import time

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from recpod.serving.protocols.http.app import Application
from recpod.serving.protocols.http.infer import LENGTH_HEADER
from recpod.serving.runtime.intake import OVERLOADED

MAX_HEAD = 64 << 10
"""Bytes of a request's line and headers."""
_LONG_HEAD = f"A request's headers may have {MAX_HEAD >> 10} KiB."
MAX_CONNECTIONS = 16_384
TRANSFER_SECONDS = 30
"""For a request to arrive, and for its reply to be taken."""
IDLE_SECONDS = 620
"""Longer than the usual load balancers keep a connection, so that they are the ones to close it."""
_LENGTH_HEADER = LENGTH_HEADER.encode()
_SILENCE = struct.Struct("52xI")
"""In Linux's `tcp_info`, the milliseconds since data last came."""


class Connection(HttpToolsProtocol):
    """One sweep over all connections keeps time, which is cheaper than a timer for each request."""

    _head_bytes: int | None = 0
    """What has come of a request's line and headers, or None once they are complete."""
    _read_deadline = _write_deadline = 0.0
    """By `time.monotonic`, or 0 for none."""
    _skipping = False
    """Whether the request that is being parsed is header_lines from the application."""
    _socket: socket.socket | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_deadline = time.monotonic() + IDLE_SECONDS
        raw = transport.get_extra_info("socket")
        if sys.platform == "linux" and raw:
            self._socket = socket.socket(raw.family, raw.type, raw.proto, raw.fileno())
        if len(self.connections) > MAX_CONNECTIONS:
            self._refuse(503, f"The worker has {MAX_CONNECTIONS:,} connections already.")

    def connection_lost(self, exc: Exception | None) -> None:
        if self._socket:
            self._socket.detach()  # the transport closes the descriptor
            self._socket = None
        super().connection_lost(exc)

    def silence(self) -> float:
        """Seconds since data last came, even if it then waited to be accepted or read."""
        if self._socket is None or self.transport.is_closing():
            return 0.0
        tcp_info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SILENCE.size)
        return float(_SILENCE.unpack(tcp_info)[0]) / 1000

    def start(self, cycle: RequestResponseCycle) -> None:
        super()._start_asgi_task(cycle, self.app)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Application) -> None:  # type: ignore[override]
        if intake := app.intake_for(cycle.scope):  # type: ignore[arg-type]
            intake.add(_Unread(self, cycle))
        else:
            self.start(cycle)

    def data_received(self, data: bytes) -> None:
        before = self._head_bytes
        if before == 0:
            self._read_deadline = time.monotonic() + TRANSFER_SECONDS
        self._head_bytes = None if before is None else before + len(data)
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("")
        except httptools.HttpParserUpgrade as upgrade:
            self._read_without_upgrade(data[upgrade.args[0] :])
        if (self._head_bytes or 0) > MAX_HEAD:
            self._refuse(431, _LONG_HEAD)

    def on_headers_complete(self) -> None:
        self._skipping = self.parser.should_upgrade()
        # `_head_bytes` may include some of the body, so it only says when to measure.
        if (self._head_bytes or 0) > MAX_HEAD and self._measure_head() > MAX_HEAD:
            self._skipping = True
            self._refuse(431, _LONG_HEAD)
        if self._skipping:
            return
        self._head_bytes = None
        self._read_deadline = self._read_deadline or time.monotonic() + TRANSFER_SECONDS
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._read_deadline = 0.0
        if not self._skipping:
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        if not self._skipping:
            super().on_body(body)

    def pause_writing(self) -> None:
        self._write_deadline = time.monotonic() + TRANSFER_SECONDS
        super().pause_writing()

    def resume_writing(self) -> None:
        self._write_deadline = 0.0
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "This is not an HTTP/1.1 request. gRPC has a port of its own.")

    def sweep(self, now: float) -> None:
        if 0 < self._write_deadline < now:
            self.transport.abort()
        elif 0 < self._read_deadline < now:
            self._refuse(408, f"The request did not arrive within {TRANSFER_SECONDS} seconds.")

    def _measure_head(self) -> int:
        return len(self.url) + sum(len(name) + len(value) for name, value in self.headers)

    def _read_without_upgrade(self, unparsed: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips the body."""
        header_lines = [b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
        if len(header_lines) == len(self.headers):
            self.send_400_response("")
            return
        request_line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join([request_line, *header_lines, b"\r\n", unparsed]))

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            self.transport.write(_error_reply(status, message, keep_alive=False))
            self.transport.close()


class _Unread:
    """A request in an intake."""

    def __init__(self, connection: Connection, cycle: RequestResponseCycle) -> None:
        self._connection = connection
        self._cycle = cycle
        self._seen = time.monotonic()

    @property
    def size(self) -> int:
        return len(self._cycle.body)

    def may_have_timeout(self) -> bool:
        cycle = self._cycle
        json_bytes = None
        for name, value in cycle.scope["headers"]:
            if name == b"content-encoding":
                return True
            if name == _LENGTH_HEADER and value.isdigit() and len(value) < 10:
                json_bytes = int(value)
        return cycle.more_body or cycle.body.find(b"timeout", 0, json_bytes) >= 0

    def arrived(self) -> float:
        return min(self._seen, time.monotonic() - self._connection.silence())

    def start(self, arrived: float) -> None:
        if not self._cycle.more_body:  # or its time counts from when the rest has come
            self._cycle.scope["arrived"] = arrived  # type: ignore[typeddict-unknown-key]
        self._connection.start(self._cycle)

    def refuse(self) -> bool:
        """One write and no task, which is a fraction of what the application's refusal costs."""
        cycle = self._cycle
        cycle.response_started = cycle.response_complete = True
        if cycle.transport.is_closing():
            return False
        cycle.transport.write(_error_reply(503, OVERLOADED, cycle.keep_alive))
        if not cycle.keep_alive:
            cycle.transport.close()
        cycle.on_response()
        return True


@functools.cache
def _error_reply(status: int, message: str, keep_alive: bool) -> bytes:
    body = msgspec.json.encode({"error": message})
    head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    closing = b"" if keep_alive else b"connection: close\r\n"
    return STATUS_LINE[status] + head + closing + b"\r\n" + body
