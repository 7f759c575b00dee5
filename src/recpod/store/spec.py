"""What never changes about a table: its names, and how its rows are held as bytes."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from recpod.errors import RecpodError, quote, suggest

Dtype = Literal["float32", "float16", "int8"]
DTYPES = ("float32", "float16", "int8")
MOST_WIDTH = 1 << 16


def check_name(kind: Literal["model", "table"], name: object) -> str:
    """Only a model's name may hold dots, so that a tag names one table."""
    dots = "." if kind == "model" else ""
    if not isinstance(name, str) or not re.fullmatch(rf"(?!\.)[\w{dots}-]{{1,120}}", name, re.A):
        also = ", dots (not first)" if dots else ""
        raise RecpodError(
            f"A {kind}'s name is 1 to 120 letters, digits{also}, '_' and '-', not {quote(name)}."
        )
    return name


def split_name(name: object) -> tuple[str, str]:
    if not isinstance(name, str) or name.count("/") != 1:
        raise RecpodError(f"A table is named MODEL/TABLE, as in 'shop/items', not {quote(name)}.")
    model, table = name.split("/")
    return check_name("model", model), check_name("table", table)


def tag_of(name: str) -> str:
    """A table's name in Redis, RocksDB and Kafka, as HPS has it."""
    return ".".join(["hps_et", *split_name(name)])


def name_of_tag(tag: str) -> str | None:
    match = re.fullmatch(r"hps_et\.([\w.-]+)\.([\w-]+)", tag, re.ASCII)
    return match and f"{match[1]}/{match[2]}"


@dataclass(frozen=True)
class TableSpec:
    """`default` is the vector for an absent key, and so gives the width.

    An int8 row is a float32 scale and then a byte for each number. `key_bytes` is 4 where Redis,
    RocksDB and Kafka hold keys as uint32, as HPS does without `supportlonglong`.
    """

    model: str
    table: str
    default: tuple[float, ...]
    dtype: Dtype = "float32"
    key_bytes: int = 8

    @classmethod
    def of(
        cls,
        name: str,
        width: int,
        default: ArrayLike = 0.0,
        dtype: Dtype = "float32",
        key_bytes: int = 8,
    ) -> "TableSpec":
        """A checked spec. `default` is a number or a vector."""
        if not 0 < width <= MOST_WIDTH:
            raise RecpodError(f"{name}: a width is from 1 to {MOST_WIDTH:,}, not {width:,}.")
        if dtype not in DTYPES:
            raise RecpodError(f"Unknown dtype {quote(dtype)}. {suggest(str(dtype), DTYPES)}")
        if key_bytes not in (4, 8):
            raise RecpodError(f"key_bytes must be 4 or 8, not {quote(key_bytes)}.")
        try:
            with np.errstate(over="ignore"):
                vector = np.broadcast_to(np.asarray(default, np.float32), width)
        except (ValueError, TypeError):
            vector = np.array([np.nan], np.float32)
        if not np.isfinite(vector).all():
            raise RecpodError(
                f"The default must be a finite number, or {width} of them, not {quote(default)}."
            )
        return cls(*split_name(name), tuple(vector.tolist()), dtype, key_bytes)

    @classmethod
    def sampled(cls, name: str, pair: tuple[bytes, bytes] | None, where: str) -> "TableSpec":
        """The spec of a table that HPS wrote, from one of its keys and that key's row."""
        if pair is None:
            raise RecpodError(f"{where} holds no rows of {name}.")
        key_bytes, row_bytes = map(len, pair)
        if key_bytes not in (4, 8) or row_bytes % 4:
            raise RecpodError(
                f"{where} holds a key of {key_bytes} bytes with a row of {row_bytes} in {name}. "
                "HPS has keys of 4 or 8 bytes, and float32 rows."
            )
        return cls.of(name, row_bytes // 4, key_bytes=key_bytes)

    def to_json(self) -> dict[str, Any]:
        """The arguments of `of`, less the name."""
        default = self.default[0] if len(set(self.default)) == 1 else list(self.default)
        fixed = {"dtype": self.dtype, "key_bytes": self.key_bytes}
        return {"width": self.width, "default": default, **fixed}

    @property
    def name(self) -> str:
        return f"{self.model}/{self.table}"

    @property
    def tag(self) -> str:
        return tag_of(self.name)

    @property
    def width(self) -> int:
        return len(self.default)

    @property
    def row_bytes(self) -> int:
        if self.dtype == "int8":
            return 4 + self.width
        return self.width * (2 if self.dtype == "float16" else 4)

    def encode(self, keys: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """`uint8[n, row_bytes]`. A key or a number that the table cannot hold is an error."""
        too_long = keys[~self.can_hold(keys)]
        if len(too_long):
            raise RecpodError(
                f"{self.name} has 32-bit keys, so it cannot hold the key {too_long[0]}."
            )
        with np.errstate(over="ignore"):
            numbers = np.ascontiguousarray(vectors, "<f2" if self.dtype == "float16" else "<f4")
        if not np.isfinite(numbers).all():
            row, column = np.argwhere(~np.isfinite(numbers))[0]
            raise RecpodError(
                f"The vector of the key {keys[row]} holds {vectors[row, column]}, which is not a "
                f"finite {numbers.dtype.name}."
            )
        if self.dtype != "int8":
            return numbers.view(np.uint8)
        # The floor keeps a scale clear of the subnormal numbers, which are not exact enough.
        scales = np.maximum(
            np.abs(numbers).max(1, keepdims=True) / np.float32(127), np.float32(2**-126)
        )
        scales = np.minimum(scales, np.nextafter(np.finfo(np.float32).max / 127, np.float32(0)))
        return np.hstack([scales.view(np.uint8), np.rint(numbers / scales).astype("i1").view("u1")])

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """The reverse of `encode`, as float32. It is the reference for the lookup kernels."""
        if self.dtype == "int8":
            return rows[:, :4].copy().view("<f4") * rows[:, 4:].view("i1")
        return rows.view("<f2" if self.dtype == "float16" else "<f4").astype(np.float32)

    def canonical(self, keys: np.ndarray) -> np.ndarray:
        """A negative int32 is the uint32 with its bits, where keys have 32 bits."""
        if self.key_bytes == 8:
            return keys
        return np.where(keys >> 31 == -1, keys & 0xFFFFFFFF, keys)

    def can_hold(self, keys: np.ndarray) -> np.ndarray:
        return np.ones(len(keys), bool) if self.key_bytes == 8 else keys >> 32 == 0

    def pack_keys(self, keys: np.ndarray) -> np.ndarray:
        """`uint8[n, key_bytes]`, for keys that the table can hold."""
        return keys.astype(self.key_type).view(np.uint8).reshape(len(keys), self.key_bytes)

    def unpack_keys(self, packed: bytes) -> np.ndarray:
        return np.frombuffer(packed, self.key_type).astype(np.int64)

    @property
    def key_type(self) -> str:
        return "<i8" if self.key_bytes == 8 else "<u4"


def as_bytes(rows: np.ndarray) -> list[bytes]:
    """Each row of a uint8 matrix."""
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel().tolist()


def from_bytes(values: list[bytes], row_bytes: int) -> np.ndarray:
    """The reverse of `as_bytes`. A value of another length is a ValueError."""
    if wrong := set(map(len, values)) - {row_bytes}:
        raise ValueError(f"holds a value of {wrong.pop()} bytes where {row_bytes} are expected")
    return np.frombuffer(b"".join(values), np.uint8).reshape(len(values), row_bytes)
