"""Requests made beforehand, and a load generator that sends them on schedule, come what may."""

import asyncio
import gc
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import httptools
import numpy as np
import tritonclient.http as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from recpod.inference.tensors import to_bytes

PROTOCOLS = ("binary", "json", "grpc")
Done = Callable[[bool, Any], None]
"""Given whether the request succeeded, and the reply."""


def encode(protocol: str, model: str, arrays: dict[str, np.ndarray]) -> bytes:
    """As the stock client does."""
    kinds = {name: np_to_triton_dtype(array.dtype) for name, array in arrays.items()}
    if protocol == "grpc":
        inputs = [{"name": n, "datatype": kinds[n], "shape": a.shape} for n, a in arrays.items()]
        raw = list(map(to_bytes, arrays.values()))
        request = service_pb2.ModelInferRequest(
            model_name=model, inputs=inputs, raw_input_contents=raw
        )
        return request.SerializeToString()
    inputs = [
        triton.InferInput(name, list(array.shape), kinds[name]).set_data_from_numpy(
            array, protocol == "binary"
        )
        for name, array in arrays.items()
    ]
    names = ["items", "scores"] if "history" in arrays else ["probability"]
    outputs = [triton.InferRequestedOutput(name, binary_data=False) for name in names]
    body, length = triton.InferenceServerClient.generate_request_body(inputs, outputs)
    body = body.replace(b"NaN", b"null") if protocol == "json" else body
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    head += f"Content-Length: {len(body)}\r\n"
    head += (
        f"Inference-Header-Content-Length: {length}" if length else "Content-Type: application/json"
    )
    return f"{head}\r\n\r\n".encode() + body


class _Connection(asyncio.Protocol):
    def __init__(self, sender: "Http") -> None:
        self._sender, self._parser, self._body = sender, httptools.HttpResponseParser(self), b""
        self._done: Done | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, request: bytes, done: Done) -> None:
        self._done, self._body = done, b""
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        done, self._done, body = self._done, None, self._body
        self._sender.release(self)
        done(self._parser.get_status_code() == 200, body)

    def connection_lost(self, error: Exception | None) -> None:
        if self._done:
            self._done(False, b"")


class Http:
    """Connections that are taken in turn. A request that finds none free waits, and that counts."""

    async def open(self, port: int, connections: int = 256) -> "Http":
        connect = asyncio.get_running_loop().create_connection
        self._all = [
            (await connect(lambda: _Connection(self), "127.0.0.1", port))[1]
            for _ in range(connections)
        ]
        self._free, self._waiting = deque(self._all), deque()
        return self

    def send(self, request: bytes, done: Done) -> None:
        if self._free:
            self._free.popleft().send(request, done)
        else:
            self._waiting.append((request, done))

    def release(self, connection: _Connection) -> None:
        if self._waiting:
            connection.send(*self._waiting.popleft())
        else:
            self._free.append(connection)

    async def close(self) -> None:
        for connection in self._all:
            connection.transport.close()


class Impatient(Http):
    """A request that finds no connection free fails at once, as behind a proxy with a full pool."""

    def send(self, request: bytes, done: Done) -> None:
        if self._free:
            super().send(request, done)
        else:
            done(False, b"")


class Grpc:
    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout

    async def open(self, port: int) -> "Grpc":
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channels = [grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) for _ in range(8)]
        await asyncio.gather(*(channel.channel_ready() for channel in self._channels))
        method = "/inference.GRPCInferenceService/ModelInfer"
        self._calls, self._tasks = (
            itertools.cycle([c.unary_unary(method) for c in self._channels]),
            set(),
        )
        return self

    def send(self, request: bytes, done: Done) -> None:
        async def call() -> None:
            try:
                reply = await next(self._calls)(request, timeout=self._timeout)
            except grpc.RpcError as error:
                done(False, error)
            else:
                done(True, reply)

        self._tasks.add(task := asyncio.create_task(call()))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))


@dataclass
class Trial:
    """For each request: seconds from when it was due to its reply, and to its sending."""

    latency: np.ndarray
    lateness: np.ndarray
    succeeded: np.ndarray
    ended: np.ndarray
    """Seconds from when the first request was due."""

    @property
    def p99(self) -> float:
        return float(np.quantile(np.where(self.succeeded, self.latency, 1e9), 0.99))


async def open_loop(
    sender: Any,
    requests: list[bytes],
    rate: float,
    seconds: float,
    check: Any = None,
    going: Any = None,
) -> Trial:
    """Poisson arrivals. It stops early when `going()` is false, or it is hopelessly behind."""
    count = int(rate * seconds)
    due = (
        time.perf_counter()
        + 0.05
        + np.random.default_rng(count).exponential(1 / rate, count).cumsum()
    ).tolist()
    latency, lateness, succeeded, sent, answered = (
        [0.0] * count,
        [0.0] * count,
        [False] * count,
        0,
        0,
    )

    def finisher(at: int) -> Done:
        def done(good: bool, reply: Any) -> None:
            nonlocal answered
            latency[at], answered = time.perf_counter() - due[at], answered + 1
            succeeded[at] = good and (check is None or check(at % len(requests), reply))

        return done

    gc.disable()
    while sent < count and (going() if going else due[sent] - due[min(answered, sent)] < 0.5):
        while sent < count and due[sent] <= (now := time.perf_counter()):
            lateness[sent] = now - due[sent]
            sender.send(requests[sent % len(requests)], finisher(sent))
            sent += 1
        await asyncio.sleep(
            0.001 if isinstance(sender, Grpc) and sent < count and due[sent] - now > 0.001 else 0
        )
    async with asyncio.timeout(60):
        while answered < sent:
            await asyncio.sleep(0.001)
    gc.enable()
    ended = np.add(due, latency) - due[0]
    return Trial(*(np.array(each[:sent]) for each in (latency, lateness, succeeded, ended)))


async def closed_loop(sender: Any, requests: list[bytes], seconds: float, at_once: int) -> float:
    """Successes a second, with this many requests always under way."""
    began, pool, successes = time.perf_counter(), itertools.cycle(requests), 0

    async def client() -> None:
        nonlocal successes
        while time.perf_counter() < began + seconds:
            good = (await call(sender, next(pool)))[0]
            successes += good

    await asyncio.gather(*(client() for _ in range(at_once)))
    return successes / (time.perf_counter() - began)


def call(sender: Any, request: bytes) -> asyncio.Future:
    future = asyncio.get_running_loop().create_future()
    sender.send(request, lambda *outcome: future.set_result(outcome))
    return future
