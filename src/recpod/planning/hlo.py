"""Reading a compiled program's text."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

_COLLECTIVES = ("all-to-all", "all-reduce", "all-gather", "reduce-scatter", "collective-permute")
_IN_PLACE = (
    *("parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"),
    *("fusion", "scatter", "dynamic-update-slice", "opt-barrier", "custom-call"),
)
"""Operations that may return a table and not copy it. A fusion is judged by what is inside it."""
_WRAPPERS = tuple(
    f"{kind}-{end}" for kind in ("async", "call", "fusion") for end in ("start", "update", "done")
)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def collectives(text: str) -> dict[str, dict[str, int]]:
    """For each kind, how many there are and the bytes of their results. A loop counts once."""
    by_kind: dict[str, dict[str, int]] = {}
    for _, result, operation, operands in _INSTRUCTION.findall(text):
        kind = operation.removesuffix("-start")
        if operation == "send" and "megascale" in operands:
            kind = "between slices"
        elif kind not in _COLLECTIVES:
            continue
        sizes = [bits * math.prod(shape) // 8 for bits, shape in _arrays(result)]
        totals = by_kind.setdefault(kind, {"count": 0, "bytes": 0})
        totals["count"] += 1
        totals["bytes"] += sum(sizes) if kind == operation else max(sizes)
    return by_kind


def whole_copies(text: str, tables: Iterable[Shaped], devices: int) -> list[str]:
    """The instructions that make an array as large as a table, or as one device's shard."""
    shapes = {
        (table.shape[0] // shards, *table.shape[1:]) for table in tables for shards in (1, devices)
    }
    return [
        name
        for name, result, operation, _ in _INSTRUCTION.findall(text)
        if operation not in _IN_PLACE
        and not operation.endswith(_WRAPPERS)
        and any(shape in shapes or shape[::-1] in shapes for _, shape in _arrays(result))
    ]


def _arrays(result: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The bits of an element and the shape, for each array in an instruction's result."""
    for bits, shape in _ARRAY.findall(result):
        yield int(bits or 8), tuple(int(size) for size in shape.split(",") if size)
