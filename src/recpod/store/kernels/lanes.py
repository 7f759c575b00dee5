"""Vector arithmetic on one stored row, for the lookup kernels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recpod.kernel_cache import inlined
from recpod.keys.buckets import LINE
from recpod.keys.machine import emit_prefetch, load_float32, pointer_to, splat

FLOAT32, FLOAT16, INT8 = range(3)
ROWS_AHEAD = 24
"""How many rows ahead a loop prefetches."""
_FLOAT = ir.FloatType()


def _row_operation(element: Any, size: int, add: bool) -> Any:
    """`target = weight * source`, or `+=`, for a float32 target and a source of `element`s."""

    @intrinsic
    def operate(typer: Any, target: Any, source: Any, weight: Any, width: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            target, source, weight, width = arguments
            int64, start = width.type, width.type(0)
            for lanes in (16, 4, 1):
                floats, weights = ir.VectorType(_FLOAT, lanes), splat(builder, weight, lanes)
                end = builder.and_(width, int64(-lanes))
                with cgutils.for_range_slice(builder, start, end, int64(lanes)) as (column, _):
                    read = builder.add(source, builder.mul(column, int64(size)))
                    value = builder.load(
                        pointer_to(builder, read, ir.VectorType(element, lanes)), align=1
                    )
                    if element != _FLOAT:
                        widen = builder.sitofp if size == 1 else builder.fpext
                        value = widen(value, floats)
                    value = builder.fmul(value, weights)
                    write = builder.add(target, builder.mul(column, int64(4)))
                    pointer = pointer_to(builder, write, floats)
                    if add:
                        value = builder.fadd(builder.load(pointer, align=1), value)
                    builder.store(value, pointer, align=1)
                start = end

        return types.void(types.int64, types.int64, types.float32, types.int64), generate

    return operate


set_float32 = _row_operation(_FLOAT, 4, add=False)
_set_float16 = _row_operation(ir.HalfType(), 2, add=False)
_set_int8 = _row_operation(ir.IntType(8), 1, add=False)
add_float32 = _row_operation(_FLOAT, 4, add=True)


@intrinsic
def sum_rows(
    typer: Any, target: Any, rows: Any, count: Any, weights: Any, step: Any, width: Any
) -> Any:
    """The weighted sum of `count` float32 rows, in registers.

    `rows` points at their addresses, and `ROWS_AHEAD` more must follow those. The weights are
    `step` bytes apart.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, rows, count, weights, step, width = arguments
        int64, start = width.type, width.type(0)
        addresses = pointer_to(builder, rows, int64)
        for lanes in (128 if _has_wide_registers(context) else 64, 32, 16, 4, 1):
            floats, end = ir.VectorType(_FLOAT, lanes), builder.and_(width, int64(-lanes))
            total = cgutils.alloca_once(builder, floats)
            with cgutils.for_range_slice(builder, start, end, int64(lanes)) as (column, _):
                offset = builder.mul(column, int64(4))
                builder.store(ir.Constant(floats, None), total)
                with cgutils.for_range(builder, count) as loop:
                    later = builder.add(loop.index, int64(ROWS_AHEAD))
                    row, coming = (
                        builder.add(builder.load(builder.gep(addresses, [position])), offset)
                        for position in (loop.index, later)
                    )
                    for line in range(0, 4 * lanes, LINE):
                        emit_prefetch(builder, builder.add(coming, int64(line)))
                    factor = builder.add(weights, builder.mul(loop.index, step))
                    weight = splat(
                        builder, builder.load(pointer_to(builder, factor, _FLOAT)), lanes
                    )
                    value = builder.load(pointer_to(builder, row, floats), align=1)
                    builder.store(
                        builder.fadd(builder.load(total), builder.fmul(value, weight)), total
                    )
                write = pointer_to(builder, builder.add(target, offset), floats)
                builder.store(builder.load(total), write, align=1)
            start = end

    return types.void(*[types.int64] * 6), generate


def _has_wide_registers(context: Any) -> bool:
    return "+avx512f" in context.codegen().magic_tuple()[2]


@inlined
def decode(target: int, row: int, kind: int, width: int) -> None:
    """Write the stored row at the address `row` as float32."""
    if kind == FLOAT32:
        set_float32(target, row, np.float32(1), width)
    elif kind == FLOAT16:
        _set_float16(target, row, np.float32(1), width)
    else:
        _set_int8(target, row + 4, load_float32(row), width)
