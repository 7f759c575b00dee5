"""Inference requests and replies over HTTP: JSON, with or without binary tensors after it."""

import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from recpod.errors import RecpodError, quote
from recpod.inference.json_outline import Outline, outline_of, stub_of
from recpod.inference.tensors import (
    DATATYPES,
    MAX_RANK,
    Check,
    InferRequest,
    Preview,
    Result,
    Tensors,
    from_values,
    to_array,
    to_bytes,
)
from recpod.serving.settings import LARGE_BODY

T = TypeVar("T")
LENGTH_HEADER = "inference-header-content-length"
UNSUPPORTED = ("shared_memory_region", "classification", "sequence_id")
"""Parameters that ask for an extension which this server lacks."""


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


class _Head(msgspec.Struct, gc=False):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


_NONE, _SHORT_HEAD = _Parameters(), 1 << 14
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
        if not (
            header_length.isdigit() and len(header_length) < 20 and int(header_length) <= length
        ):
            raise RecpodError(
                f"Inference-Header-Content-Length is {quote(header_length.decode('latin-1'))}, "
                f"and the body has {length} bytes."
            )
        length = int(header_length)
    text, rest = body[:length], body[length:]
    inputs, layout, sizes, total, others = (
        _read_known(text) if rest and length <= _SHORT_HEAD else _read(text, check)
    )
    return InferRequest(
        Tensors(layout, sizes, rest)
        if total == len(rest)
        else _tensors(inputs, layout, sizes, rest),
        *others,
    )


def _read(
    text: bytes, check: Check | None = None
) -> tuple[list[_Input], Any, Any, int | None, tuple[Any, ...]]:
    """The inputs, their layout, their binary sizes and any sum, and the rest of a `InferRequest`."""
    head = decode_json(text, _Head, check and functools.partial(_preview, check))
    top, outputs = _supported(head.parameters), {}
    for output in head.outputs or ():
        binary = _supported(output.parameters).binary_data
        outputs[output.name] = top.binary_data_output if binary is None else binary
    sizes: Any = [_supported(each.parameters).binary_data_size for each in head.inputs]
    for each, size in zip(head.inputs, sizes, strict=True):
        if (size is None) == (each.data is None):
            raise RecpodError(f"Input {quote(each.name)} needs one of data and binary_data_size.")
    total = sum(sizes) if None not in sizes and min(sizes, default=0) >= 0 else None
    others = head.id or "", outputs, top.binary_data_output, seconds(top.timeout)
    return head.inputs, tuple(map(_header, head.inputs)), sizes, total, others


def _preview(check: Check, members: list[Outline]) -> None:
    headers, data = [], {}
    for member in members:
        tensors = member.members() if member.name in ("inputs", "outputs") else []
        for tensor in tensors if member.name == "inputs" else ():
            fields = tensor.members()
            for field in fields:
                if field.name == "shape" and field.length > MAX_RANK:
                    raise RecpodError(f"A shape may have {MAX_RANK} sizes, not {field.length:,}.")
            described = stub_of([field for field in fields if field.name != "data"])
            headers.append(header := _header(_decode(described, _Input)))
            for field in fields:
                if field.name == "data":
                    data[header[0]] = header, field

    def small(name: str) -> np.ndarray | None:
        if name not in data or not data[name][1].is_short():
            return None
        header, field = data[name]
        return to_array(header, from_values(header, _decode(field.whole(), list)))

    check(Preview(tuple(headers), small, lambda name: data[name][1].filled if name in data else 0))


_read_known = functools.lru_cache(256)(_read)
"""Before binary tensors, a client's JSON is often the same from one request to the next."""


def seconds(microseconds: int | None) -> float | None:
    """Of Triton's `timeout` parameter, where 0 is none."""
    if not 0 <= (microseconds or 0) < 2**64:
        raise RecpodError(f"The parameter 'timeout' is microseconds, not {quote(microseconds)}.")
    return microseconds / 1e6 if microseconds else None


def encode_reply(
    request: InferRequest, head: Mapping[str, Any], result: Result
) -> tuple[bytes, int]:
    """The body; and the length of its JSON if binary tensors follow that, or else 0."""
    tensors, blobs = [], []
    for name in request.outputs or result.outputs:
        array = result.outputs[name]
        tensor: Any = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if request.outputs.get(name, request.binary):
            blobs.append(to_bytes(array))
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = array.ravel().tolist()
        tensors.append(tensor)
    echoed = {"id": request.id} if request.id else {}
    text = msgspec.json.encode(
        {**echoed, **head, "parameters": result.parameters, "outputs": tensors}
    )
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, 0)


def _supported(parameters: _Parameters | None) -> _Parameters:
    for name in UNSUPPORTED if parameters else ():
        if getattr(parameters, name):
            raise RecpodError(f"The parameter {name!r} is not supported.")
    return parameters or _NONE


def _tensors(inputs: list[_Input], layout: Any, sizes: Any, rest: bytes) -> Tensors:
    blobs, first = [], 0
    for each, header, size in zip(inputs, layout, sizes, strict=True):
        if each.data is not None:
            blobs.append(from_values(header, each.data))
        elif 0 <= size <= len(rest) - first:
            blobs.append(rest[first : first + size])
            first += size
        else:
            raise RecpodError(
                f"Input {quote(each.name)}: binary_data_size is {quote(size)}, and "
                f"{len(rest) - first} bytes are left."
            )
    if first < len(rest):
        raise RecpodError(f"{len(rest) - first} bytes follow the last binary input.")
    return Tensors.joined(layout, blobs)
