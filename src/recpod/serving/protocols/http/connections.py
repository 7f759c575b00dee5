"""HTTP/1.1 connections, on httptools' parser.

An ASGI server would cost twice what scoring a row does. It also cannot refuse a request unread, and
has no limit on the time that one may take to arrive.
"""

import asyncio
import functools
import http
import socket
import ssl
import struct
import sys
import time
import urllib.parse
from collections import deque
from typing import Any

import httptools

from recpod.serving.protocols.http.app import Application, Reply, error_reply
from recpod.serving.protocols.http.infer import LENGTH_HEADER
from recpod.serving.protocols.http.request import CallerGoneError, Headers, Request
from recpod.serving.runtime.intake import OVERLOADED
from recpod.serving.settings import DRAIN_SECONDS

MAX_HEAD = 64 << 10
"""Bytes of a request's line and headers."""
_LONG_HEAD = f"A request's headers may have {MAX_HEAD >> 10} KiB."
_NOT_HTTP = "This is not an HTTP/1.1 request. gRPC has a port of its own."
MAX_CONNECTIONS = 16_384
BACKLOG = 4096
TRANSFER_SECONDS = 30
"""For a request to arrive, and for its reply to be taken."""
IDLE_SECONDS = 620
"""Longer than the usual load balancers keep a connection, so that they are the ones to close it."""
_SWEEP_SECONDS = 0.25
_UNASKED_BYTES = 1 << 16
"""So much of a body is read before the application asks for it."""
_LENGTH_HEADER = LENGTH_HEADER.encode()
_SILENCE = struct.Struct("52xI")
"""In Linux's `tcp_info`, the milliseconds since data last came."""
_PARTING_SECONDS = 2
"""Closing waits for a caller's last word of TLS, which an idle one never sends."""
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in http.HTTPStatus}


class HttpServer:
    """One sweep over all connections keeps time, which is cheaper than a timer for each request."""

    def __init__(self, app: Application) -> None:
        self.app, self.loop = app, asyncio.get_running_loop()
        self.connections: set[Connection] = set()
        self.answering: set[asyncio.Task[None]] = set()

    async def open(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = await self.loop.create_server(
            lambda: Connection(self), sock=listener, ssl=tls, backlog=BACKLOG
        )
        self._sweeping = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        """Take no more requests, and answer those under way."""
        self._server.close()
        deadline = time.monotonic() + DRAIN_SECONDS
        while (self.connections or self.answering) and time.monotonic() < deadline:
            for connection in list(self.connections):
                connection.wind_down()
            await asyncio.sleep(0.02)
        for task in (self._sweeping, *self.answering):
            task.cancel()
        for connection in list(self.connections):
            connection.transport.abort()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in list(self.connections):
                connection.sweep(time.monotonic())


class Connection(asyncio.Protocol):
    """It answers its requests one at a time, in order. The parser calls the methods named `on_`."""

    transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self._server, self._parser = server, self._new_parser()
        self._socket: socket.socket | None = None
        self._url, self._headers, self._head_size = b"", Headers(), 0
        self._unparsed_head = 0
        """The bytes that have come since the last request's end, until the next has its headers."""
        self._arriving: Request | None = None
        self._current: Request | None = None
        self._waiting: deque[Request] = deque()
        self._read_deadline = self._write_deadline = 0.0
        """By `time.monotonic`, or 0 for none."""
        self._last_answer = time.monotonic()
        self._is_paused = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._server.connections.add(self)
        raw = transport.get_extra_info("socket")
        if sys.platform == "linux" and raw:
            self._socket = socket.socket(raw.family, raw.type, raw.proto, raw.fileno())
        if len(self._server.connections) > MAX_CONNECTIONS:
            self._refuse(503, f"The worker has {MAX_CONNECTIONS:,} connections already.")

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        if self._socket:
            self._socket.detach()  # the transport closes the descriptor
        if self._arriving:
            self._arriving.wake(caller_has_gone=True)
        self._socket = self._parser = self._arriving = None
        self._waiting.clear()

    def data_received(self, data: bytes) -> None:
        if self._arriving is None:
            self._unparsed_head += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(400, _NOT_HTTP)
        except httptools.HttpParserUpgrade as upgrade:
            self._read_without_upgrade(data[upgrade.args[0] :])
        if self._unparsed_head > MAX_HEAD:
            self._refuse(431, _LONG_HEAD)
        elif (self._arriving or self._unparsed_head or self._url) and not self._read_deadline:
            self._read_deadline = time.monotonic() + TRANSFER_SECONDS

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # or it is a trailer
            self._headers[name.lower()] = value.rstrip(b" \t")
            self._head_size += len(name) + len(value)

    def on_headers_complete(self) -> None:
        parser, self._unparsed_head = self._parser, 0
        if self._head_size + len(self._url) > MAX_HEAD:
            self._refuse(431, _LONG_HEAD)
        if parser.should_upgrade() or self.transport.is_closing():
            return
        method, path = parser.get_method().decode(), _path_of(self._url)
        keep_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
        self._arriving = Request(method, path, self._headers, keep_alive, self._ask_for_more)
        self._url, self._headers, self._head_size = b"", {}, 0
        self._waiting.append(self._arriving)
        if self._current or self._write_deadline:
            self._pause_reading()
        else:
            self._take_next()

    def on_body(self, chunk: bytes) -> None:
        request = self._arriving
        if request and not request.is_answered:
            request.chunks.append(chunk)
            request.size += len(chunk)
            if request.size > _UNASKED_BYTES:
                self._pause_reading()
            request.wake()

    def on_message_complete(self) -> None:
        if request := self._arriving:
            self._arriving, self._read_deadline, request.is_whole = None, 0.0, True
            request.wake()

    def pause_writing(self) -> None:
        self._write_deadline = time.monotonic() + TRANSFER_SECONDS

    def resume_writing(self) -> None:
        self._write_deadline, self._last_answer = 0.0, time.monotonic()
        if not self._current:
            self._take_next()

    def silence(self) -> float:
        """Seconds since data last came, even if it then waited to be accepted or read."""
        if self._socket is None or self.transport.is_closing():
            return 0.0
        tcp_info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SILENCE.size)
        return float(_SILENCE.unpack(tcp_info)[0]) / 1000

    def start(self, request: Request) -> None:
        self._server.answering.add(task := self._server.loop.create_task(self._answer(request)))
        task.add_done_callback(self._server.answering.discard)

    def send(self, request: Request, reply: Reply) -> bool:
        """Returns False if the caller has gone."""
        request.is_answered, request.chunks, self._current = True, [], None
        if self.transport.is_closing():
            return False
        # A caller that waits for leave to send its body may now send it, or may not.
        keep_alive = request.keep_alive and (request.is_whole or b"expect" not in request.headers)
        self._write(reply, keep_alive, with_body=request.method != "HEAD")
        self._last_answer = time.monotonic()
        self._take_next()
        return True

    def sweep(self, now: float) -> None:
        if 0 < self._write_deadline < now:
            self.transport.abort()
        elif 0 < self._read_deadline < now:
            self._refuse(408, f"The request did not arrive within {TRANSFER_SECONDS} seconds.")
        elif not (self._current or self._read_deadline) and now > self._last_answer + IDLE_SECONDS:
            self.transport.close()

    def wind_down(self) -> None:
        if self._current:
            self._current.keep_alive = False
        elif not self.transport.is_closing():
            self.transport.close()
        elif self.transport.get_extra_info("sslcontext") and not self._write_deadline:
            self._write_deadline = self._last_answer + _PARTING_SECONDS

    async def _answer(self, request: Request) -> None:
        try:
            self.send(request, await self._server.app.answer(request))
        except CallerGoneError:
            pass
        except BaseException:
            self.transport.abort()
            raise

    def _take_next(self) -> None:
        if self._write_deadline or self.transport.is_closing():
            return
        if self._waiting:
            self._current = request = self._waiting.popleft()
            if intake := self._server.app.intake_for(request):
                intake.add(_Unread(self, request))
            else:
                self.start(request)
        if self._is_paused and not self._waiting:
            self._resume_reading()

    def _ask_for_more(self) -> None:
        if self.transport.is_closing():
            raise CallerGoneError
        headers = self._current.headers if self._current else {}
        if headers.pop(b"expect", b"").lower() == b"100-continue":
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._resume_reading()

    def _pause_reading(self) -> None:
        if not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()

    def _new_parser(self) -> Any:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # what follows is ignored
        return parser

    def _read_without_upgrade(self, unparsed: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips the body."""
        if self._headers.pop(b"upgrade", None) is None:
            self._refuse(400, _NOT_HTTP)
            return
        lines = [b"%b %b HTTP/1.1\r\n" % (self._parser.get_method(), self._url)]
        lines += [b"%b: %b\r\n" % pair for pair in self._headers.items()]
        self._parser, self._url, self._headers, self._head_size = self._new_parser(), b"", {}, 0
        self.data_received(b"".join([*lines, b"\r\n", unparsed]))

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            self._write(error_reply(status, message), keep_alive=False)

    def _write(self, reply: Reply, keep_alive: bool, with_body: bool = True) -> None:
        closing = b"" if keep_alive else b"connection: close\r\n"
        line, body = _STATUS_LINES[reply.status], reply.body if with_body else b""
        parts = line, reply.headers, len(reply.body), closing, body
        self.transport.write(b"%b%bcontent-length: %d\r\n%b\r\n%b" % parts)
        if not keep_alive:
            self.transport.close()


@functools.lru_cache(256)
def _path_of(url: bytes) -> str:
    raw = httptools.parse_url(url).path.decode("ascii")
    ends_in_id = raw.endswith(("%2F", "%2f"))  # a route's own last slash is optional
    return urllib.parse.unquote(raw) + ("/" if ends_in_id else "")


class _Unread:
    """A request in an intake."""

    __slots__ = ("_connection", "_request", "_seen")
    _REFUSAL = error_reply(503, OVERLOADED)

    def __init__(self, connection: Connection, request: Request) -> None:
        self._connection, self._request, self._seen = connection, request, time.monotonic()

    @property
    def size(self) -> int:
        return self._request.size

    def may_have_timeout(self) -> bool:
        request = self._request
        if b"content-encoding" in request.headers or not request.is_whole:
            return True
        length = request.headers.get(_LENGTH_HEADER, b"")
        json_bytes = int(length) if length.isdigit() and len(length) < 10 else None
        return b"".join(request.chunks).find(b"timeout", 0, json_bytes) >= 0

    def arrived(self) -> float:
        return min(self._seen, time.monotonic() - self._connection.silence())

    def start(self, arrived: float) -> None:
        if self._request.is_whole:  # or its time counts from when the rest has come
            self._request.arrived = arrived
        self._connection.start(self._request)

    def refuse(self) -> bool:
        """One write and no task, which is a fraction of what the application's refusal costs."""
        return self._connection.send(self._request, self._REFUSAL)
