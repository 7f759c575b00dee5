"""Tensors as they are on the wire, which is the form that every protocol hands to a model."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from recpod.errors import RecpodError, quote, suggest

MAX_ELEMENTS, MAX_RANK = 1 << 24, 8

DTYPES = {
    "BOOL": np.dtype("?"),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
DTYPES["BF16"] = np.dtype("<u2")
"""It is read as float32."""

_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, type(None)},
    "O": {str, bytes},
}
_length = struct.Struct("<I")

Header = tuple[str, str, tuple[int, ...]]
"""A tensor's name, datatype and shape."""


class TensorSpec(NamedTuple):
    """What a model takes or gives. -1 is any size."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool = False
    padded_like: str | None = None
    """The tensor of ids whose empty entries mark this one's padding."""
    default: int | None = None
    """For an input that has one value for the whole request: its value when it is left out."""
    is_shared: bool = False
    """Whether it is a list that must be the same for every row."""


class Tensors(NamedTuple):
    """Unchecked, but for this: `data` is the bytes of each tensor in turn, and has no others."""

    layout: tuple[Header, ...]
    sizes: list[int]
    data: bytes

    @staticmethod
    def of(arrays: Mapping[str, np.ndarray]) -> "Tensors":
        layout = tuple((name, DATATYPES[a.dtype], a.shape) for name, a in arrays.items())
        return Tensors.joined(layout, list(map(to_bytes, arrays.values())))

    @staticmethod
    def joined(layout: tuple[Header, ...], blobs: Sequence[bytes]) -> "Tensors":
        return Tensors(layout, list(map(len, blobs)), b"".join(blobs))

    def blobs(self) -> dict[str, tuple[Header, bytes]]:
        blobs, first = {}, 0
        for header, size in zip(self.layout, self.sizes, strict=True):
            blobs[header[0]] = header, self.data[first : first + size]
            first += size
        return blobs

    def arrays(self) -> dict[str, np.ndarray]:
        """BYTES become object arrays of `str`."""
        return {name: to_array(*blob) for name, blob in self.blobs().items()}


class Preview(NamedTuple):
    """What is known of a request before its large tensors are read."""

    layout: tuple[Header, ...]
    small: Callable[[str], np.ndarray | None] = lambda _: None
    """The tensor of that name, if it is there and is quick to read."""
    filled: Callable[[str], int] = lambda _: 0
    """At least so many of that tensor's elements are not missing or empty."""


Check = Callable[[Preview], None]


def check_layout(layout: Iterable[Header], specs: Sequence[TensorSpec]) -> None:
    """The names are the model's, and each tensor could exist."""
    wanted, seen = {spec.name for spec in specs}, set()
    for header in layout:
        if (name := header[0]) in seen:
            raise RecpodError(f"Input {quote(name)} is given twice.")
        if name not in wanted:
            hint = suggest(name[:256], [spec.name for spec in specs])
            raise RecpodError(f"The model has no input {quote(name)}. {hint}")
        seen.add(name)
        count_of(header)
    if missing := [spec.name for spec in specs if not spec.optional and spec.name not in seen]:
        raise RecpodError(f"The request lacks the input {', '.join(map(repr, missing))}.")


def check_exactly(layout: Sequence[Header], specs: Sequence[TensorSpec]) -> None:
    """The same, and each datatype and shape is the one declared."""
    check_layout(layout, specs)
    wanted = {spec.name: spec for spec in specs}
    for name, datatype, shape in layout:
        spec = wanted[name]
        fits = all(size in (-1, given) for size, given in zip(spec.shape, shape, strict=False))
        if not fits or (datatype, len(shape)) != (spec.datatype, len(spec.shape)):
            given = f"{datatype} {list(shape)}"
            raise _wrong(name, f"it must be {spec.datatype} {list(spec.shape)}, not {given}.")


def count_of(header: Header) -> int:
    name, datatype, shape = header
    if datatype not in DTYPES:
        raise _wrong(name, f"unknown datatype {quote(datatype)}. {suggest(datatype[:64], DTYPES)}")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise _wrong(
            name,
            f"the shape {quote(list(shape[: MAX_RANK + 1]))} is not up to {MAX_RANK} sizes from 0.",
        )
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise _wrong(
            name, f"the shape {quote(list(shape))} has more than {MAX_ELEMENTS:,} elements."
        )
    return math.prod(shape)


def from_values(header: Header, values: Sequence[Any]) -> bytes:
    """The bytes of a tensor that came as a list, flat or nested. A null number is NaN."""
    (name, datatype, shape), count = header, count_of(header)
    kinds, dtype = set(map(type, values)), DTYPES[datatype]
    for _ in shape:
        if kinds == {list} and len(set(map(len, values))) == 1:
            values = [value for row in values for value in row]
            kinds = set(map(type, values))
    if datatype == "BF16":
        raise _wrong(name, "BF16 can only be sent as binary data.")
    if not kinds <= _TYPES[dtype.kind]:
        value = next(value for value in values if type(value) not in _TYPES[dtype.kind])
        raise _wrong(name, f"{quote(value)} is not a {datatype} value.")
    if len(values) != count:
        raise _wrong(
            name, f"the shape {list(shape)} needs {count} values, and {len(values)} are given."
        )
    try:
        if datatype == "BYTES":
            return join_texts(values)
        if type(None) in kinds:
            values = [math.nan if value is None else value for value in values]
        return struct.pack(f"<{count}{_CODES.get(datatype, dtype.char)}", *values)
    except (OverflowError, struct.error, UnicodeEncodeError):
        raise _wrong(name, f"a value is out of range for {datatype}.") from None


_CODES = {"INT64": "q", "UINT64": "Q"}  # NumPy's own codes for these are four bytes to `struct`


def to_bytes(array: np.ndarray) -> bytes:
    return join_texts(array.ravel().tolist()) if array.dtype.hasobject else array.tobytes()


def to_array(header: Header, blob: bytes) -> np.ndarray:
    (name, datatype, shape), count = header, count_of(header)
    if datatype == "BYTES":
        return _split(name, blob, count).reshape(shape)
    if len(blob) != count * DTYPES[datatype].itemsize:
        raise _wrong(name, f"{len(blob)} bytes are not {count} {datatype} values.")
    if datatype == "BOOL":
        return np.frombuffer(blob, np.uint8).astype(bool).reshape(shape)
    array = np.frombuffer(blob, DTYPES[datatype]).reshape(shape)
    return (array.astype(np.uint32) << 16).view(np.float32) if datatype == "BF16" else array


def join_texts(values: Iterable[str | bytes]) -> bytes:
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    return b"".join([_length.pack(len(text)) + text for text in encoded])


def _split(name: str, blob: bytes, count: int) -> np.ndarray:
    texts: list[str] = []
    end = 0
    try:
        for _ in range(count):
            start = end + 4
            end = start + _length.unpack_from(blob, end)[0]
            texts.append(blob[start:end].decode())
    except UnicodeDecodeError:
        raise _wrong(name, f"element {len(texts)} is not UTF-8 text.") from None
    except struct.error:
        end = -1
    if end != len(blob):
        raise _wrong(name, f"the bytes are not {count} elements of a 4-byte length and its text.")
    return np.array(texts, object)


def _wrong(name: str, problem: str) -> RecpodError:
    return RecpodError(f"Input {quote(name)}: {problem}")


class InferRequest(NamedTuple):
    inputs: Tensors
    id: str = ""
    outputs: Mapping[str, bool] = {}
    """Those asked for, and whether each is wanted as binary. Empty means all of them."""
    binary: bool = False
    timeout: float | None = None
    """Seconds."""
    body: Any = None
    """That of a plain JSON request, which has a say in its reply."""


Content = TypeVar("Content")


class Query(NamedTuple, Generic[Content]):
    """A request that has been read and checked. Its time should follow its `cost`."""

    rows: int
    cost: float
    content: Content
    """Only the model that read the request knows its form."""


class Result(NamedTuple):
    outputs: Mapping[str, np.ndarray]
    parameters: Mapping[str, int | str]
    titles: np.ndarray | None = None
    """Those of any items that it lists, for a plain JSON reply."""
