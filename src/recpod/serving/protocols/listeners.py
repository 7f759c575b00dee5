"""One worker's ports. Workers share each port, and the kernel deals connections out among them."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import grpc

from recpod.errors import RecpodError
from recpod.inference.json_outline import outline_of
from recpod.inference.limits import MAX_BODY
from recpod.serving.control.calls import ControlCalls
from recpod.serving.proto import messages
from recpod.serving.protocols.grpc.proto_sizes import check_sizes
from recpod.serving.protocols.grpc.service import Service
from recpod.serving.protocols.http import connections
from recpod.serving.protocols.http.app import Application
from recpod.serving.runtime.worker import STOPPING, Worker
from recpod.serving.settings import DRAIN_SECONDS, Settings

_GRPC_CALL_SECONDS = 0.002
"""The time that each unread gRPC call is assumed to add to the wait of those behind it."""


def with_free_ports(settings: Settings) -> Settings:
    """The settings, with a free port in place of each 0.

    It also raises if another server has one of the ports, which sharing them would hide.
    """
    ports = {}
    with contextlib.ExitStack() as held:
        for kind in ("http", "grpc", "metrics"):
            port = getattr(settings, f"{kind}_port")
            if port is not None:
                probe = held.enter_context(_listen(settings.host, port, kind, shared=False))
                ports[f"{kind}_port"] = probe.getsockname()[1]
    return replace(settings, **ports)


class Listeners:
    def __init__(self, worker: Worker, control: ControlCalls) -> None:
        self._worker = worker
        self._control = control
        self._service = Service(worker, control)
        self._http: list[connections.HttpServer] = []
        self._grpc: grpc.aio.Server | None = None

    async def open(self, with_metrics: bool) -> None:
        settings = self._worker.settings
        await self._open_http("http", settings.http_port)
        if with_metrics and settings.metrics_port:
            await self._open_http("metrics", settings.metrics_port, only="metrics")
        await self._open_grpc()
        await asyncio.to_thread(_compile_kernels)

    async def close(self) -> None:
        """Take no more requests, and answer those under way."""
        self._worker.unready = STOPPING
        self._service.end_streams()
        stopping = [self._grpc.stop(DRAIN_SECONDS)] if self._grpc else []
        await asyncio.gather(*(server.close() for server in self._http), *stopping)

    async def _open_grpc(self) -> None:
        settings = self._worker.settings
        # Calls wait inside gRPC until Python takes them. In a longer line they would all expire.
        unread = int(
            min(max(settings.deadline / _GRPC_CALL_SECONDS, 64), connections.MAX_CONNECTIONS)
        )
        options = {
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.max_receive_message_length": MAX_BODY,
            "grpc.max_send_message_length": 2**31 - 1,
            "grpc.server.max_pending_requests": unread,
            "grpc.server.max_pending_requests_hard_limit": unread,
        }
        server = grpc.aio.server(
            handlers=self._service.handlers(),
            options=list(options.items()),
            maximum_concurrent_rpcs=connections.MAX_CONNECTIONS,
        )
        address = settings.address(settings.grpc_port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                client_ca = settings.tls_client_ca and settings.tls_client_ca.read_bytes()
                server.add_secure_port(
                    address, grpc.ssl_server_credentials([pair], client_ca, bool(client_ca))
                )
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise RecpodError(
                f"gRPC cannot listen on {address}. Check --grpc-port and the TLS files."
            ) from None
        await server.start()
        self._grpc = server

    async def _open_http(self, kind: str, port: int, only: str | None = None) -> None:
        settings = self._worker.settings
        server = connections.HttpServer(Application(self._worker, self._control, only))
        tls = settings.tls()
        await server.open(_listen(settings.host, port, kind, shared=settings.workers > 1), tls)
        self._http.append(server)


def _compile_kernels() -> None:
    """So that the first large request does not wait for them."""
    outline_of(b"{}")
    check_sizes(b"", messages.InferRequest)


def _listen(host: str, port: int, kind: str, shared: bool) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=connections.BACKLOG, reuse_port=shared
        )
    except OSError as error:
        raise RecpodError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            f"Choose another --host or --{kind}-port."
        ) from None
    # Accepted sockets inherit this. Without it, the end of a long reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
