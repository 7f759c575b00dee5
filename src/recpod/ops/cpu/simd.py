"""Building blocks for CPU kernels. A tile is a float32 matrix whose rows are each one vector."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recpod.kernel_cache import cached_njit
from recpod.ops.cpu.vectors import (
    LANES,
    REGISTER,
    Vector,
    bits_as_floats,
    bits_of,
    call_llvm,
    load,
    repeated,
    shuffle,
    spread,
    store,
    to_floats,
    where,
)

Array = np.ndarray

kernel = cached_njit(nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
"""A kernel allocates nothing, so its slices need not count references."""
_INNER: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INNER |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
subroutine = numba.njit(**_INNER)
"""For a function that only kernels call."""
inlined = numba.njit(**_INNER, forceinline=True)

_BLOCK_ROWS = (8, 4, 2, 1) if REGISTER == 16 else (6, 4, 2, 1)
"""The heights of the blocks of a product that are summed in registers, largest first."""
_LOG2_E = 1.4426950408889634
_ROUNDER = 12582912.0
"""Adding this to a float32 leaves the nearest whole number in its last bits."""
_FLOAT, _SIZE = ir.FloatType(), ir.IntType(64)


def scratch(*shape: int, dtype: Any = np.float32) -> Array:
    """Zeros that start at a cache line, for a kernel to work in."""
    size = math.prod(shape)
    room = np.zeros(size + 16, dtype)
    return room[-room.ctypes.data % 64 // 4 :][:size].reshape(shape)


def thread_share(count: int, thread: int, threads: int) -> slice:
    """The part of `range(count)` that one thread takes."""
    return slice(thread * count // threads, (thread + 1) * count // threads)


def round_up(count: int) -> int:
    """`count`, rounded up to a whole number of vectors."""
    return -(-count // LANES) * LANES


@inlined
def get(tile: Array, row: int) -> Vector:
    return load(tile, row * LANES, LANES)


@inlined
def put(tile: Array, row: int, vector: Vector) -> None:
    store(tile, row * LANES, LANES, vector)


@inlined
def add(tile: Array, row: int, vector: Vector) -> None:
    put(tile, row, get(tile, row) + vector)


@inlined
def at_least(x: Vector, low: Any) -> Vector:
    return where(x < low, low, x)


@inlined
def exp(x: Vector) -> Vector:
    """It has float32 accuracy between -80 and 80, and is wrong beyond."""
    shifted = x * _LOG2_E + _ROUNDER
    whole = shifted - _ROUNDER
    f = x - whole * 0.693359375 + whole * 2.12194440e-4
    series = 1 / 6 + f * (1 / 24 + f * (1 / 120 + f * (1 / 720)))
    return (1 + f * (1 + f * (0.5 + f * series))) * bits_as_floats((bits_of(shifted) + 127) << 23)


@inlined
def sigmoid(x: Vector) -> Vector:
    """Its relative error is under 1e-6. It stops at e**-40, since denormal numbers are slow.

    With `-x / log(2)` as a whole number and a rest `f`, `2**f` is about `(even + odd) / (even -
    odd)`. That fraction shares the sigmoid's own division.
    """
    x = at_least(where(x > 40, 40, x), -40)
    shifted = x * -_LOG2_E + (_ROUNDER + 127)
    f = x * -_LOG2_E - (shifted - (_ROUNDER + 127))
    even = f * f + 25.039107
    below, above = even - f * 8.6778388, even + f * 8.6778388
    return below / (below + above * bits_as_floats(bits_of(shifted) << 23))


@inlined
def log(x: Vector) -> Vector:
    """It has float32 accuracy for numbers from 1 up."""
    exponent = (bits_of(x) - 0x3F3504F3) >> 23  # leaves a mantissa within sqrt(2) of 1
    mantissa = bits_as_floats(bits_of(x) - (exponent << 23))
    z = (mantissa - 1) / (mantissa + 1)
    square = z * z
    series = 2 / 3 + square * (2 / 5 + square * (2 / 7))
    return to_floats(exponent) * 0.6931471805599453 + z * (2 + square * series)


class _Matrix:
    """A two-dimensional view, in LLVM's terms. Its strides count numbers, not bytes."""

    def __init__(self, builder: Any, fields: Any) -> None:
        self._builder = builder
        self._data, self.rows, self.columns, self._row_stride, self._column_stride = fields

    def address(self, row: Any, column: Any, kind: Any = _FLOAT) -> Any:
        builder = self._builder
        down, across = builder.mul(row, self._row_stride), builder.mul(column, self._column_stride)
        pointer = builder.gep(self._data, [builder.add(down, across)])
        return builder.bitcast(pointer, kind.as_pointer())


def _over_matrices(
    name: str, body: Any, context: Any, builder: Any, kinds: Any, matrices: Any
) -> None:
    """Call the function that `body(builder, *matrices)` writes. A kernel has it just once."""
    arguments = []
    for kind, matrix in zip(kinds, matrices, strict=True):
        array = context.make_array(kind)(context, builder, matrix)
        strides = (builder.ashr(n, _SIZE(2)) for n in cgutils.unpack_tuple(builder, array.strides))
        arguments += [array.data, *cgutils.unpack_tuple(builder, array.shape), *strides]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"recpod_{name}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        starts = range(0, len(arguments), 5)
        body(inner, *(_Matrix(inner, function.args[start : start + 5]) for start in starts))
        inner.ret_void()
    builder.call(function, arguments)


def _product(adds: bool) -> Any:
    vector = ir.VectorType(_FLOAT, LANES)

    def block(builder: Any, c: _Matrix, a: _Matrix, b: _Matrix, rows: Any, column: Any) -> None:
        outputs = [c.address(row, column, vector) for row in rows]
        initial = [builder.load(output, align=4) if adds else vector(None) for output in outputs]
        totals = [cgutils.alloca_once_value(builder, value) for value in initial]
        multiply_add = f"llvm.fmuladd.v{LANES}f32"
        with cgutils.for_range(builder, a.columns) as loop:
            right = builder.load(b.address(loop.index, column, vector), align=4)
            for row, total in zip(rows, totals, strict=True):
                left = repeated(builder, builder.load(a.address(row, loop.index)))
                added = call_llvm(builder, multiply_add, vector, left, right, builder.load(total))
                builder.store(added, total)
        for total, output in zip(totals, outputs, strict=True):
            builder.store(builder.load(total), output, align=4)

    def body(builder: Any, c: _Matrix, a: _Matrix, b: _Matrix) -> None:
        start = _SIZE(0)
        for height in _BLOCK_ROWS:
            end = builder.sub(a.rows, builder.urem(builder.sub(a.rows, start), _SIZE(height)))
            with cgutils.for_range_slice(builder, start, end, _SIZE(height)) as (row, _):
                rows = [builder.add(row, _SIZE(n)) for n in range(height)]
                columns = cgutils.for_range_slice(builder, _SIZE(0), b.columns, _SIZE(LANES))
                with columns as (column, _):
                    block(builder, c, a, b, rows, column)
            start = end

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _over_matrices(f"product_{adds}", body, context, builder, signature.args, arguments)

    return intrinsic(lambda typer, c, a, b: (types.void(c, a, b), generate))


product, add_product = _product(False), _product(True)
"""`c = a @ b` and `c += a @ b`, as called with `c, a, b`. `a` is any view, and decides the rows and
the depth. The rows of the other two are contiguous, and a whole number of vectors."""


def _transpose_square(builder: Any, target: _Matrix, source: _Matrix, top: Any, left: Any) -> None:
    """Transpose one square in registers, by swapping ever smaller blocks across the diagonal."""
    vector, lanes = ir.VectorType(_FLOAT, REGISTER), range(REGISTER)
    rows = [
        builder.load(source.address(builder.add(top, _SIZE(n)), left, vector), align=4)
        for n in lanes
    ]
    for size in (1 << power for power in range(REGISTER.bit_length() - 1)):
        upper = [n - size + REGISTER if n & size else n for n in lanes]
        lower = [n + REGISTER if n & size else n + size for n in lanes]
        rows = [
            shuffle(builder, rows[n & ~size], rows[n | size], lower if n & size else upper)
            for n in lanes
        ]
    for n, row in enumerate(rows):
        builder.store(row, target.address(builder.add(left, _SIZE(n)), top, vector), align=4)


def _transpose(builder: Any, target: _Matrix, source: _Matrix) -> None:
    sizes, step = (source.rows, source.columns), _SIZE(REGISTER)
    large = builder.and_(*(builder.icmp_signed(">=", size, step) for size in sizes))
    with builder.if_else(large) as (by_squares, by_numbers):
        with (
            by_squares,
            cgutils.for_range_slice(builder, _SIZE(0), source.rows, step) as (row, _),
            cgutils.for_range_slice(builder, _SIZE(0), source.columns, step) as (column, _),
        ):
            corner = []  # the last square overlaps the one before it
            for start, size in zip((row, column), sizes, strict=True):
                last = builder.sub(size, step)
                corner.append(builder.select(builder.icmp_signed("<", start, last), start, last))
            _transpose_square(builder, target, source, *corner)
        with by_numbers, cgutils.loop_nest(builder, sizes, _SIZE) as (row, column):
            builder.store(builder.load(source.address(row, column)), target.address(column, row))


@intrinsic
def transpose(typer: Any, target: Any, source: Any) -> Any:
    """Write `source.T` into the corner of `target`. The rows of both are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _over_matrices("transpose", _transpose, context, builder, signature.args, arguments)

    return types.void(target, source), generate


@inlined
def copy(target: Array, target_offset: int, source: Array, source_offset: int, count: int) -> None:
    """Copy `count` numbers between flat offsets in contiguous arrays."""
    for copied in range(0, count, LANES):
        vector = load(source, source_offset + copied, count - copied)
        store(target, target_offset + copied, count - copied, vector)


@subroutine
def clear(array: Array) -> None:
    for offset in range(0, array.size, LANES):
        store(array, offset, array.size - offset, spread(0))
