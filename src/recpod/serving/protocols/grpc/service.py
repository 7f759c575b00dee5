"""The gRPC service."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from recpod.errors import RecpodError, quote
from recpod.inference.refusal import RefusedError, explain
from recpod.inference.tensors import (
    DATATYPES,
    MAX_RANK,
    Check,
    Header,
    InferRequest,
    Preview,
    Result,
    Tensors,
    count_of,
    from_values,
    to_array,
    to_bytes,
)
from recpod.serving.control.controller import Control
from recpod.serving.proto.messages import MESSAGES
from recpod.serving.protocols import metadata
from recpod.serving.protocols.access import ADMIN, INFERENCE, OPEN, authorize
from recpod.serving.protocols.grpc.proto_sizes import NOT_PROTOBUF, check_sizes
from recpod.serving.protocols.http.infer import UNSUPPORTED, seconds
from recpod.serving.runtime.brake import GRPC_COST
from recpod.serving.runtime.worker import STOPPING, Worker
from recpod.serving.settings import LARGE_BODY

SERVICE = "inference.GRPCInferenceService"
STREAM_WINDOW = 256
"""Requests of one stream that may be under way. Their replies keep their order."""
_SMALL_TENSOR = 1024
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CONTENTS = {
    **{
        f"{kind}{bits}": f"{kind.lower()}_contents"
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32)
    },
    **{
        name: f"{name.lower()}_contents"
        for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}
_LACKING = [
    *(
        f"{k}SharedMemory{v}"
        for k in ("System", "Cuda")
        for v in ("Status", "Register", "Unregister")
    ),
    "TraceSetting",
    "LogSettings",
]
_Response, _Stream, _Verdict = (MESSAGES[n] for n in ("InferResponse", "StreamResponse", "Verdict"))


class Service:
    """Messages are parsed here and not by gRPC, whose error for a malformed one is INTERNAL."""

    def __init__(self, worker: Worker, control: Control) -> None:
        self._worker, self._control = worker, control
        self._readers: set[asyncio.Task[None]] = set()
        self._guarded = bool(worker.settings.token or worker.settings.admin_token)

    def handler(self) -> Any:
        methods = {
            "ModelInfer": (INFERENCE, "InferRequest", self._infer),
            "ServerLive": (OPEN, "Empty", self._live),
            "ServerReady": (OPEN, "Empty", self._ready),
            "ModelReady": (OPEN, "Model", self._model_ready),
            "ServerMetadata": (INFERENCE, "Empty", self._server_metadata),
            "ModelMetadata": (INFERENCE, "Model", self._model_metadata),
            "ModelConfig": (INFERENCE, "Model", self._config),
            "ModelStatistics": (INFERENCE, "Model", self._statistics),
            "RepositoryIndex": (INFERENCE, "IndexRequest", self._index),
            "RepositoryModelLoad": (ADMIN, "ControlRequest", self._load),
            "RepositoryModelUnload": (ADMIN, "ControlRequest", self._unload),
            **dict.fromkeys(_LACKING, (OPEN, "Empty", self._lacking)),
        }
        handlers = {name: self._unary(*own) for name, own in methods.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def end_streams(self) -> None:
        """Each stream answers what it has read, and ends."""
        for reader in self._readers:
            reader.cancel()

    def _unary(
        self, level: int, kind: str, method: Callable[[Any, int, Any], Awaitable[Any]]
    ) -> Any:
        async def handle(raw: bytes, context: Any) -> bytes:
            try:
                self._worker.hold(len(raw))
                self._authorize(level, context)
                return (await method(_parse(kind, raw), len(raw), context)).SerializeToString()
            except Exception as error:
                status = _refuse(context, error)
            finally:
                self._worker.hold(-len(raw))
            if status == 503 and len(raw) <= LARGE_BODY:  # a waiting call holds its message
                left = context.time_remaining()
                await self._worker.brake.wait(GRPC_COST, left and 0.75 * left)
            return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    def _authorize(self, level: int, context: Any) -> None:
        if self._guarded:
            given = dict(context.invocation_metadata() or ()).get("authorization", "")
            authorize(self._worker.settings, level, given.encode(errors="replace"))

    async def _infer(self, message: Any, size: int, context: Any) -> Any:
        served = self._worker.find(message.model_name, message.model_version)
        left = context and context.time_remaining()

        def encode(request: InferRequest, result: Result) -> Any:
            reply = _Response(id=request.id, **served.head)
            for name, value in result.parameters.items():
                setattr(
                    reply.parameters[name],
                    "int64_param" if type(value) is int else "string_param",
                    value,
                )
            for name in request.outputs or result.outputs:
                array = result.outputs[name]
                reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
                reply.raw_output_contents.append(to_bytes(array))
            return reply

        deadline = None if left is None else time.monotonic() + left
        check = served.check if size > LARGE_BODY else None
        return await served.answer(lambda: _decode(message, check), encode, size, deadline)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        answers: asyncio.Queue[Any] = asyncio.Queue()
        window = asyncio.Semaphore(STREAM_WINDOW)

        def widen() -> bool:
            window.release()
            return not reader.done()

        async def read() -> None:
            async for raw in requests:
                answers.put_nowait(asyncio.create_task(self._answer_streamed(raw)))
                await window.acquire()

        try:
            self._authorize(INFERENCE, context)
        except RecpodError as error:
            _refuse(context, error)
            return
        self._readers.add(reader := asyncio.create_task(read()))
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        try:
            while answer := await answers.get():
                reply, overloaded = await answer
                await context.write(reply)
                if overloaded:  # delaying the refusal itself would delay the answers behind it
                    self._worker.brake.add(GRPC_COST, widen)
                else:
                    widen()
            if reader.cancelled():
                _refuse(context, RefusedError(503, STOPPING))
        except grpc.aio.BaseError:  # the client has gone
            pass
        finally:
            self._readers.discard(reader)
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # which is the client's going too

    async def _answer_streamed(self, raw: bytes) -> tuple[bytes, bool]:
        """The reply, and whether it is a refusal for overload."""
        reply, message, status = _Stream(), None, 200
        try:
            self._worker.hold(len(raw))
            message = _parse("InferRequest", raw)
            reply.infer_response.CopyFrom(await self._infer(message, len(raw), None))
        except Exception as error:
            status, cause = explain(error)
            reply.error_message = _text(cause)
            reply.infer_response.id = message.id if message else ""
        finally:
            self._worker.hold(-len(raw))
        reply.infer_response.parameters["triton_final_response"].bool_param = True
        return reply.SerializeToString(), status == 503

    async def _live(self, *_: Any) -> Any:
        return _Verdict(value=True)

    async def _ready(self, *_: Any) -> Any:
        return _Verdict(value=not self._worker.unready)

    async def _model_ready(self, model: Any, *_: Any) -> Any:
        with contextlib.suppress(RefusedError):
            return _Verdict(value=bool(self._worker.find(model.name, model.version)))
        return _Verdict()

    async def _server_metadata(self, *_: Any) -> Any:
        return MESSAGES["ServerMetadata"](**metadata.of_server())

    async def _model_metadata(self, model: Any, *_: Any) -> Any:
        return MESSAGES["ModelMetadata"](
            **metadata.of_model(self._worker, model.name, model.version)
        )

    async def _config(self, model: Any, *_: Any) -> Any:
        return MESSAGES["ConfigResponse"](
            config=self._worker.find(model.name, model.version).config
        )

    async def _statistics(self, model: Any, *_: Any) -> Any:
        return MESSAGES["Statistics"](**await self._control.statistics(model.name, model.version))

    async def _index(self, asked: Any, *_: Any) -> Any:
        return MESSAGES["Index"](models=await self._control.index(asked.ready))

    async def _load(self, asked: Any, *_: Any) -> Any:
        # A load goes on if its caller gives up, or workers could be left apart.
        await asyncio.shield(self._control.load(asked.model_name, _values(asked.parameters)))
        return MESSAGES["Empty"]()

    async def _unload(self, asked: Any, *_: Any) -> Any:
        await asyncio.shield(self._control.unload(asked.model_name, _values(asked.parameters)))
        return MESSAGES["Empty"]()

    async def _lacking(self, *_: Any) -> Any:
        raise RefusedError(501, f"This is not supported: {metadata.LACKING}")


def _parse(kind: str, raw: bytes) -> Any:
    if len(raw) > LARGE_BODY:
        check_sizes(raw, MESSAGES[kind])
    try:
        return MESSAGES[kind].FromString(raw)
    except DecodeError:
        raise RecpodError(NOT_PROTOBUF) from None


def _text(message: str) -> str:
    return message[:1000].encode(errors="replace").decode()  # gRPC limits a status to 8 KiB


def _refuse(context: Any, error: Exception) -> int:
    status, message = explain(error)
    context.set_code(_CODES[status])
    context.set_details(_text(message))
    return status


def _values(parameters: Any) -> dict[str, Any]:
    kinds = {name: parameters[name].WhichOneof("choice") for name in parameters}
    return {name: getattr(parameters[name], kind) for name, kind in kinds.items() if kind}


def _supported(parameters: Any) -> dict[str, Any]:
    values = _values(parameters) if parameters else {}
    for name in filter(values.get, UNSUPPORTED):
        raise RecpodError(f"The parameter {name!r} is not supported.")
    return values


def _typed(tensor: Any) -> Any:
    return getattr(tensor.contents, _CONTENTS.get(tensor.datatype, "int_contents"))


def _preview(message: Any, layout: tuple[Header, ...]) -> Preview:
    places, raw = {header[0]: at for at, header in enumerate(layout)}, message.raw_input_contents

    def small(name: str) -> np.ndarray | None:
        if (at := places.get(name)) is None or count_of(layout[at]) > _SMALL_TENSOR:
            return None
        blob = raw[at] if raw else from_values(layout[at], _typed(message.inputs[at])[:])
        return to_array(layout[at], blob)

    def filled(name: str) -> int:
        values = _typed(tensor := message.inputs[places[name]])
        if tensor.datatype == "BYTES":
            return sum(map(bool, values))
        return 0 if tensor.datatype.startswith("FP") else len(values)

    return Preview(layout, small, filled)


def _decode(message: Any, check: Check | None) -> InferRequest:
    inputs, raw = list(message.inputs), message.raw_input_contents
    layout = tuple([(t.name, t.datatype, tuple(t.shape[: MAX_RANK + 1])) for t in inputs])
    if len(raw) != len(inputs):
        for each in inputs:
            _supported(each.parameters)
        if raw:
            raise RecpodError(f"There are {len(inputs)} inputs and {len(raw)} raw_input_contents.")
    if check:
        check(_preview(message, layout))
    blobs = raw[:]
    for each, header in () if raw else zip(inputs, layout, strict=True):
        if each.datatype in ("FP16", "BF16"):
            raise RecpodError(f"Input {quote(each.name)}: {each.datatype} needs raw contents.")
        blobs.append(from_values(header, _typed(each)[:]))
    for output in message.outputs:
        _supported(output.parameters)
    timeout = _supported(message.parameters).get("timeout")
    if not isinstance(timeout, int | None):
        raise RecpodError(f"The parameter 'timeout' is microseconds, not {quote(timeout)}.")
    outputs = {output.name: True for output in message.outputs}
    return InferRequest(Tensors.joined(layout, blobs), message.id, outputs, True, seconds(timeout))
