"""Requests to one Redis server or a cluster, all at once and under one deadline."""

import copy
import os
import socket
import ssl
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import numpy as np

from recpod.errors import RecpodError, import_extra, quote, suggest
from recpod.store.settings import hide_password
from recpod.store.tiers.base import Meanwhile

if TYPE_CHECKING:
    import redis
else:
    redis = import_extra("redis", "redis")

Node = tuple[str, int]
Reply = Any
"""Bytes, a number, None or a list of replies. Only the command says which."""
_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_server_name", "ssl_check_hostname")


class DownError(RecpodError):
    """A server did not answer in time, or could not serve the request."""


class RefusedError(DownError):
    """The password or a certificate is wrong, which waiting will not mend."""


class _SlotMovedError(DownError):
    """Another server of the cluster has the key now."""


class RedisRequest(NamedTuple):
    """Commands for the server that has `key`. Only the last one's reply is kept."""

    key: bytes | Node
    packed: bytes
    commands: int = 1


def pack(*words: bytes | str | int) -> bytes:
    parts = (word if isinstance(word, bytes) else str(word).encode() for word in words)
    return b"*%d\r\n" % len(words) + b"".join(
        b"$%d\r\n%b\r\n" % (len(part), part) for part in parts
    )


def pack_hmget(key: bytes, fields: np.ndarray) -> bytes:
    """For a uint8 matrix of fields, without a Python object for each."""
    words = np.empty((len(fields), fields.shape[1] + 6), np.uint8)
    words[:] = np.frombuffer(b"$%d\r\n%b\r\n" % (fields.shape[1], bytes(fields.shape[1])), np.uint8)
    words[:, 4:-2] = fields
    head = b"*%d\r\n$5\r\nHMGET\r\n$%d\r\n%b\r\n" % (len(fields) + 2, len(key), key)
    return head + words.tobytes()


class _Tls(NamedTuple):
    context: ssl.SSLContext
    server_name: str | None


class _Connection(redis.Connection):
    """redis-py's own TLS connection cannot send a server name other than the host's."""

    tls: _Tls | None = None

    def _connect(self) -> socket.socket:
        plain = super()._connect()
        if self.tls is None:
            return plain
        return self.tls.context.wrap_socket(
            plain, server_hostname=self.tls.server_name or self.host
        )


class Link:
    """`url` is `redis[s]://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB][?OPTIONS]`."""

    def __init__(self, url: str, deadline: float) -> None:
        self.name = hide_password(url).partition("?")[0]
        self.deadline = deadline
        scheme, _, remainder = url.partition("://")
        login, _, remainder = remainder.rpartition("@")
        remainder, _, query = remainder.partition("?")
        hosts, _, database = remainder.partition("/")
        user, _, password = map(unquote, login.partition(":"))
        try:
            self._seeds = [_node(host.strip()) for host in hosts.split(",")]
            self._login: dict[str, Any] = {"db": int(database or 0), "password": password or None}
        except ValueError:
            raise RecpodError(f"{self.name} is not like redis://HOST:PORT/0.") from None
        self._login["username"] = user if user not in ("", "default") else None
        self._tls = _tls(scheme, dict(parse_qsl(query)))
        self._idle: dict[Node, list[_Connection]] = defaultdict(list)
        self._process = os.getpid()
        self._slots: list[tuple[int, int, Node]] = []
        self._failed: dict[Node, DownError] = {}
        """Only copies are raised. A traceback would keep its callers' tables alive from here."""
        self._lost = False
        """Whether a failure may have moved slots, so that they should be asked for again."""

    @property
    def failing(self) -> bool:
        """Whether the last request to one of its servers failed."""
        in_use = {node for *_, node in self._slots} or self._seeds
        return any(node in self._failed for node in in_use)

    def call(self, key: bytes | Node, *words: bytes | str | int) -> Reply:
        return self.send([RedisRequest(key, pack(*words))])[0]

    def send(self, requests: Sequence[RedisRequest]) -> list[Reply]:
        """Every reply, or a `DownError`. Housekeeping has more time than a lookup."""
        replies = self.try_send(requests, max(self.deadline, 2.0), probe=True)
        for reply in replies:
            if isinstance(reply, DownError):
                raise reply
        return replies

    def try_send(
        self,
        requests: Sequence[RedisRequest],
        seconds: float,
        probe: bool,
        meanwhile: Meanwhile = None,
    ) -> list[Reply]:
        """A reply or a `DownError` for each request.

        Without `probe`, a server whose last request failed is not asked, so that only one lookup
        waits for it. `meanwhile` runs between sending the requests and reading their replies.
        """
        if self._process != os.getpid():
            self._idle, self._process = defaultdict(list), os.getpid()
        try:
            if not self._slots or (probe and self._lost):
                self._discover(probe)
        except DownError as error:
            # With its traceback it would form a cycle with the callers' frames, which hold it.
            return [error.with_traceback(None)] * len(requests)
        until = time.monotonic() + seconds
        replies = self._route(requests, until, probe, meanwhile)
        moved = [
            position for position, reply in enumerate(replies) if isinstance(reply, _SlotMovedError)
        ]
        if moved:
            self._discover(probe)
            again = self._route([requests[position] for position in moved], until, probe)
            for position, reply in zip(moved, again, strict=True):
                replies[position] = reply
        return replies

    def _route(
        self,
        requests: Sequence[RedisRequest],
        until: float,
        probe: bool,
        meanwhile: Meanwhile = None,
    ) -> list[Reply]:
        by_node = defaultdict(list)
        for position, request in enumerate(requests):
            by_node[self._node_of(request.key)].append(position)
        work = {
            node: [requests[position] for position in positions]
            for node, positions in by_node.items()
        }
        replies: list[Reply] = [None] * len(requests)
        for node, node_replies in self._exchange(work, until, probe, meanwhile).items():
            for position, reply in zip(by_node[node], node_replies, strict=True):
                replies[position] = reply
        return replies

    def nodes(self) -> list[Node]:
        self._discover(True)
        return sorted({node for *_, node in self._slots})

    def close(self) -> None:
        for connections in list(self._idle.values()):
            while connections:
                connections.pop().disconnect()

    def _node_of(self, key: bytes | Node) -> Node:
        if not isinstance(key, bytes):
            return key
        slots = self._slots
        slot = redis.crc.key_slot(key) if len(slots) > 1 else 0
        return next((node for first, last, node in slots if first <= slot <= last), slots[0][2])

    def _discover(self, probe: bool) -> None:
        """Ask any server which one has each slot. Those that failed last are asked last."""
        known = dict.fromkeys([*self._seeds, *(node for *_, node in self._slots)])
        for node in sorted(known, key=lambda candidate: candidate in self._failed):
            work = {node: [RedisRequest(node, pack("CLUSTER", "SLOTS"))]}
            (reply,) = self._exchange(work, time.monotonic() + self.deadline, probe)[node]
            if isinstance(reply, DownError) and node in self._failed:
                continue
            if isinstance(reply, DownError) or not reply:  # it is alone, or does not let us ask
                self._slots = [(0, 16383, node)]
            else:
                self._slots = [
                    (first, last, ((host or b"").decode() or node[0], port))
                    for first, last, (host, port, *_), *_ in reply
                ]
            self._lost = False
            return
        if not self._slots:
            raise reply

    def _exchange(
        self,
        work: dict[Node, list[RedisRequest]],
        until: float,
        probe: bool,
        meanwhile: Meanwhile = None,
        again: bool = True,
    ) -> dict[Node, list[Reply]]:
        """Send to every server before reading from any."""
        sent, replies, broken = {}, {}, {}
        for node, requests in work.items():
            if not probe and (failure := self._failed.get(node)):
                replies[node] = [copy.copy(failure)] * len(requests)
                continue
            try:
                sent[node] = self._send(node, requests)
            except (redis.RedisError, OSError) as error:
                broken[node] = error
        if meanwhile is not None:
            left = until - time.monotonic()
            meanwhile()
            until = time.monotonic() + left
        for node, connection in sent.items():
            try:
                replies[node] = [
                    self._receive(connection, request, until) for request in work[node]
                ]
                self._failed.pop(node, None)
                self._idle[node].append(connection)
            except (redis.RedisError, OSError) as error:
                connection.disconnect()
                broken[node] = error
        for node, cause in broken.items():
            self._idle[node] = []
            if again and type(cause) is redis.ConnectionError:  # it may have closed while idle
                replies |= self._exchange({node: work[node]}, until, probe, again=False)
            else:
                self._lost = True
                self._failed[node] = _failure(node, cause)
                replies[node] = [copy.copy(self._failed[node])] * len(work[node])
        return replies

    def _send(self, node: Node, requests: list[RedisRequest]) -> _Connection:
        try:
            connection = self._idle[node].pop()
        except IndexError:
            connection = _Connection(
                host=node[0],
                port=node[1],
                protocol=2,
                socket_timeout=self.deadline,
                socket_connect_timeout=self.deadline,
                **self._login,
            )
            connection.tls = self._tls
        connection.send_packed_command([b"".join(request.packed for request in requests)], False)
        return connection

    def _receive(self, connection: _Connection, request: RedisRequest, until: float) -> Reply:
        failure: Exception | None = None
        for _ in range(request.commands):
            try:
                reply = connection.read_response(timeout=max(until - time.monotonic(), 0.005))
            except redis.ResponseError as error:
                failure = failure or error
                reply = None
        inner = reply if request.commands > 1 and isinstance(reply, list) else ()
        failure = failure or next((item for item in inner if isinstance(item, Exception)), None)
        if failure is None:
            return reply
        kind = _SlotMovedError if isinstance(failure, redis.exceptions.MovedError) else DownError
        self._lost = True
        return kind(f"Redis at {connection.host}:{connection.port} says: {failure}")


def _failure(node: Node, error: Exception) -> DownError:
    text = str(error).rstrip(".")
    refused = isinstance(error, redis.AuthenticationError) or "certificate" in text.lower()
    if refused:
        return RefusedError(f"Redis at {node[0]}:{node[1]} refused the connection: {text}.")
    return DownError(f"Redis at {node[0]}:{node[1]} is down: {text}.")


def _node(text: str) -> Node:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, "6379"
    if not host or not 0 < int(port) < 65536:
        raise ValueError(text)
    return host.strip("[]"), int(port)


def _tls(scheme: str, options: dict[str, str]) -> _Tls | None:
    for name in options:
        if name not in _OPTIONS:
            raise RecpodError(f"Unknown Redis option {quote(name)}. {suggest(name, _OPTIONS)}")
    if scheme != "rediss":
        if options:
            raise RecpodError("The ssl_ options need a URL that starts with rediss://.")
        return None
    files = {name: options[name] for name in _OPTIONS[:3] if name in options}
    try:
        trusted = files.get("ssl_ca_certs")
        if trusted and Path(trusted).is_dir():
            context = ssl.create_default_context(capath=trusted)
        else:
            context = ssl.create_default_context(cafile=trusted)
        if "ssl_certfile" in files:
            context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password="")
    except OSError as error:
        raise RecpodError(f"Cannot load {', '.join(files.values())}: {error}.") from None
    context.check_hostname = options.get("ssl_check_hostname", "").lower() not in ("false", "0")
    return _Tls(context, options.get("ssl_server_name"))
