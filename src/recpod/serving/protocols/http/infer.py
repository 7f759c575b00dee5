"""Inference requests and replies over HTTP: JSON, with or without binary tensors after it."""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from recpod.errors import RecpodError, quote
from recpod.inference.json_outline import Outline, outline_of, stub_of
from recpod.inference.tensors import (
    DATATYPES,
    MAX_RANK,
    Check,
    Header,
    InferRequest,
    Preview,
    Result,
    Tensors,
    from_values,
    to_array,
    to_bytes,
)
from recpod.serving.protocols.parameters import LONGEST_CACHED_HEAD, UNSUPPORTED, timeout_seconds
from recpod.serving.settings import LARGE_BODY

T = TypeVar("T")
LENGTH_HEADER = "inference-header-content-length"


class _Parameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    timeout: int | None = None
    shared_memory_region: str | None = None
    classification: int | None = None
    sequence_id: int | str | None = None


class _Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters | None = None


class _RequestJson(msgspec.Struct, gc=False):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


class _Head(NamedTuple):
    """What a request's JSON says."""

    inputs: list[_Input]
    layout: tuple[Header, ...]
    sizes: list[int]
    """Each input's `binary_data_size`, or -1 if its values are in the JSON."""
    binary_bytes: int | None
    """The sum of those, if every input is binary."""
    id: str
    outputs: dict[str, bool]
    binary_outputs: bool
    timeout: float | None


_NO_PARAMETERS = _Parameters()
_header = operator.attrgetter("name", "datatype", "shape")
_decoder: Any = functools.cache(msgspec.json.Decoder)


def decode_json(
    text: bytes, kind: type[T], check: Callable[[list[Outline]], None] | None = None
) -> T:
    """A large text is measured first, and `check` is given its members before any is decoded."""
    if len(text) > LARGE_BODY:
        text = _as_utf8(text)
        members = outline_of(text)
        _decode(stub_of(members), kind)  # a mistake in a short member costs nothing of the rest
        if check:
            check(members)
    return _decode(text, kind)


def _as_utf8(text: bytes) -> bytes:
    try:
        encoding = json.detect_encoding(text)
        return text if encoding == "utf-8" else text.decode(encoding).encode()
    except UnicodeError as error:
        raise RecpodError(f"The request is not valid JSON: {error}.") from None


def _decode(text: bytes, kind: type[T]) -> T:
    try:
        try:
            return _decoder(kind).decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python's clients write NaN for a missing number, and Windows' tools other encodings.
            value = json.loads(text)
            json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair is no text
            return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RecpodError(f"The request does not fit: {str(error)[:500]}.") from None
    except (ValueError, RecursionError) as error:
        raise RecpodError(f"The request is not valid JSON: {error}.") from None


def decode_request(body: bytes, header_length: bytes | None, check: Check) -> InferRequest:
    """`header_length` is the value of `LENGTH_HEADER`. `check` may refuse large JSON unread."""
    length = len(body)
    if header_length is not None:
        is_number = header_length.isdigit() and len(header_length) < 20
        if not is_number or int(header_length) > length:
            raise RecpodError(
                f"Inference-Header-Content-Length is {quote(header_length.decode('latin-1'))}, "
                f"and the body has {length} bytes."
            )
        length = int(header_length)
    text, binary = body[:length], body[length:]
    if binary and length <= LONGEST_CACHED_HEAD:
        head = _read_cached_head(text)
    else:
        head = _read_head(text, check)
    if head.binary_bytes == len(binary):
        tensors = Tensors(head.layout, head.sizes, binary)
    else:
        tensors = _gather_tensors(head, binary)
    return InferRequest(tensors, head.id, head.outputs, head.binary_outputs, head.timeout)


def _read_head(text: bytes, check: Check | None = None) -> _Head:
    request = decode_json(text, _RequestJson, check and functools.partial(_preview, check))
    parameters = _supported(request.parameters)
    outputs = {}
    for output in request.outputs or ():
        binary = _supported(output.parameters).binary_data
        outputs[output.name] = parameters.binary_data_output if binary is None else binary
    sizes = []
    for tensor in request.inputs:
        size = _supported(tensor.parameters).binary_data_size
        if (size is None) == (tensor.data is None):
            raise RecpodError(f"Input {quote(tensor.name)} needs one of data and binary_data_size.")
        sizes.append(-1 if size is None else size)
    return _Head(
        request.inputs,
        tuple(map(_header, request.inputs)),
        sizes,
        sum(sizes) if min(sizes, default=0) >= 0 else None,
        request.id or "",
        outputs,
        parameters.binary_data_output,
        timeout_seconds(parameters.timeout),
    )


_read_cached_head = functools.lru_cache(256)(_read_head)
"""Before binary tensors, a client's JSON is often the same from one request to the next."""


def _preview(check: Check, members: list[Outline]) -> None:
    """Check a large request by the outline of its JSON."""
    tensors = []
    for member in members:
        if member.name == "inputs":
            tensors += member.members()
        elif member.name == "outputs":
            member.members()  # it raises if there are too many
    headers, data = [], {}
    for tensor in tensors:
        fields = tensor.members()
        for field in fields:
            if field.name == "shape" and field.length > MAX_RANK:
                raise RecpodError(f"A shape may have {MAX_RANK} sizes, not {field.length:,}.")
        without_data = stub_of([field for field in fields if field.name != "data"])
        described = _decode(without_data, _Input)
        header = _header(described)
        headers.append(header)
        for field in fields:
            if field.name == "data":
                data[described.name] = header, field

    def small(name: str) -> np.ndarray | None:
        if name not in data:
            return None
        header, field = data[name]
        if not field.is_short():
            return None
        return to_array(header, from_values(header, _decode(field.whole(), list)))

    def filled(name: str) -> int:
        return data[name][1].filled if name in data else 0

    check(Preview(tuple(headers), small, filled))


def encode_reply(
    model: str, version: str, request: InferRequest, result: Result
) -> tuple[bytes, int]:
    """The body; and the length of its JSON if binary tensors follow that, or else 0."""
    tensors, blobs = [], []
    for name in request.outputs or result.outputs:
        array = result.outputs[name]
        datatype = DATATYPES[array.dtype]
        tensor: dict[str, object] = {"name": name, "datatype": datatype, "shape": array.shape}
        if request.outputs.get(name, request.binary):
            blobs.append(to_bytes(array))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = array.ravel().tolist()
        tensors.append(tensor)
    reply = {
        "model_name": model,
        "model_version": version,
        "parameters": result.parameters,
        "outputs": tensors,
    }
    text = msgspec.json.encode({"id": request.id, **reply} if request.id else reply)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, 0)


def _supported(parameters: _Parameters | None) -> _Parameters:
    if parameters is None:
        return _NO_PARAMETERS
    for name in UNSUPPORTED:
        if getattr(parameters, name):
            raise RecpodError(f"The parameter {name!r} is not supported.")
    return parameters


def _gather_tensors(head: _Head, binary: bytes) -> Tensors:
    """Take each input from the JSON or the binary data, and refuse sizes that do not add up."""
    blobs = []
    offset = 0
    for tensor, header, size in zip(head.inputs, head.layout, head.sizes, strict=True):
        if tensor.data is not None:
            blobs.append(from_values(header, tensor.data))
        elif 0 <= size <= len(binary) - offset:
            blobs.append(binary[offset : offset + size])
            offset += size
        else:
            raise RecpodError(
                f"Input {quote(tensor.name)}: binary_data_size is {quote(size)}, and "
                f"{len(binary) - offset} bytes are left."
            )
    if offset < len(binary):
        raise RecpodError(f"{len(binary) - offset} bytes follow the last binary input.")
    return Tensors.joined(head.layout, blobs)
