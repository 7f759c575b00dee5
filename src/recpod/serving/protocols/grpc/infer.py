"""Inference requests and replies over gRPC, with raw or typed contents."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from recpod.errors import RecpodError, quote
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
from recpod.serving.proto import messages
from recpod.serving.protocols.parameters import LONGEST_CACHED_HEAD, UNSUPPORTED, timeout_seconds

_SMALL_TENSOR = 1024
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_Parameters = Mapping[str, messages.Parameter | messages.ControlParameter]
_Head = tuple[tuple[Header, ...], dict[str, bool], float | None]
"""A request's layout, outputs and timeout."""


def decode_request(message: messages.InferRequest, check: Check | None) -> InferRequest:
    """`check` may refuse a large request before its typed contents are read."""
    inputs, raw, request_id = message.inputs, message.raw_input_contents, message.id
    if len(raw) != len(inputs):
        for tensor in inputs:
            _supported(tensor.parameters)
        if raw:
            raise RecpodError(f"There are {len(inputs)} inputs and {len(raw)} raw_input_contents.")
    if raw and not check:
        blobs = raw[:]
        layout, outputs, timeout = _take_head(message)
    else:
        layout, outputs, timeout = _read_head(message)
        if check:
            check(_preview(message, layout))
        blobs = raw[:] if raw else list(map(_typed_bytes, inputs, layout))
    return InferRequest(Tensors.joined(layout, blobs), request_id, outputs, True, timeout)


def _take_head(message: messages.InferRequest) -> _Head:
    """The head, from the cache if it is short. The message loses its raw contents."""
    request_id = message.id
    message.ClearField("raw_input_contents")
    message.ClearField("id")
    head = message.SerializeToString()
    message.id = request_id
    return _read_cached_head(head) if len(head) <= LONGEST_CACHED_HEAD else _read_head(message)


def _read_head(message: messages.InferRequest) -> _Head:
    layout = tuple([(t.name, t.datatype, tuple(t.shape[: MAX_RANK + 1])) for t in message.inputs])
    for output in message.outputs:
        _supported(output.parameters)
    outputs = {output.name: True for output in message.outputs}
    return layout, outputs, timeout_seconds(_supported(message.parameters).get("timeout"))


@functools.lru_cache(256)
def _read_cached_head(text: bytes) -> _Head:
    return _read_head(messages.InferRequest.FromString(text))


def encode_reply(
    model: str, version: str, request: InferRequest, result: Result
) -> messages.InferResponse:
    reply = messages.InferResponse(id=request.id, model_name=model, model_version=version)
    for name, value in result.parameters.items():
        if type(value) is int:
            reply.parameters[name].int64_param = value
        else:
            reply.parameters[name].string_param = value
    for name in request.outputs or result.outputs:
        array = result.outputs[name]
        reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        reply.raw_output_contents.append(to_bytes(array))
    return reply


def values_of(parameters: _Parameters) -> dict[str, object]:
    values = {}
    for name in parameters:
        if field := parameters[name].WhichOneof("choice"):
            values[name] = getattr(parameters[name], field)
    return values


def _supported(parameters: _Parameters) -> dict[str, object]:
    if not parameters:
        return {}
    values = values_of(parameters)
    for name in UNSUPPORTED:
        if values.get(name):
            raise RecpodError(f"The parameter {name!r} is not supported.")
    return values


def _typed_values(tensor: messages.Tensor) -> Sequence[object]:
    return getattr(tensor.contents, _CONTENTS_FIELDS.get(tensor.datatype, "int_contents"))


def _typed_bytes(tensor: messages.Tensor, header: Header) -> bytes:
    if tensor.datatype in ("FP16", "BF16"):
        raise RecpodError(f"Input {quote(tensor.name)}: {tensor.datatype} needs raw contents.")
    return from_values(header, _typed_values(tensor)[:])


def _preview(message: messages.InferRequest, layout: tuple[Header, ...]) -> Preview:
    index_of = {name: index for index, (name, _, _) in enumerate(layout)}
    raw = message.raw_input_contents

    def small(name: str) -> np.ndarray | None:
        index = index_of.get(name)
        if index is None or count_of(layout[index]) > _SMALL_TENSOR:
            return None
        blob = raw[index] if raw else _typed_bytes(message.inputs[index], layout[index])
        return to_array(layout[index], blob)

    def filled(name: str) -> int:
        tensor = message.inputs[index_of[name]]
        values = _typed_values(tensor)
        if tensor.datatype == "BYTES":
            return sum(map(bool, values))
        return 0 if tensor.datatype.startswith("FP") else len(values)

    return Preview(layout, small, filled)
