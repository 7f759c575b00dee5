"""Machine instructions that Numba has no name for. Addresses are int64."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def pointer_to(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, lanes), None))


@intrinsic
def address_of(typer: Any, array: Any) -> Any:
    """Valid while the caller holds the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(
            context.make_array(array)(context, builder, arguments[0]).data, _I64
        )

    return types.int64(array), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = pointer_to(builder, address, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    """Start loading a cache line. No address can make it fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.int64), generate


def _loader(kind: Any) -> Any:
    @intrinsic
    def load(typer: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = pointer_to(builder, arguments[0], context.get_value_type(kind))
            return builder.load(pointer, align=1)

        return kind(types.int64), generate

    return load


load_uint8 = _loader(types.uint8)
load_uint32 = _loader(types.uint32)
load_int64 = _loader(types.int64)
load_float32 = _loader(types.float32)
load_float64 = _loader(types.float64)


@intrinsic
def copy_bytes(typer: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (pointer_to(builder, address, ir.IntType(8)) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def fence(typer: Any) -> Any:
    """An acquire-release fence: earlier loads and later stores are not moved across it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), generate


@intrinsic
def scale(typer: Any, hashed: Any, count: Any) -> Any:
    """A number below `count`, from the high bits of a uint64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), _I64)

    return types.int64(types.uint64, types.int64), generate


@intrinsic
def first_equal(typer: Any, address: Any, value: Any) -> Any:
    """The first of the eight int64s at `address` that equals `value`, or 8. It has no branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.load(pointer_to(builder, arguments[0], ir.VectorType(_I64, 8)), align=8)
        equal = builder.icmp_signed("==", words, splat(builder, arguments[1], 8))
        bits = builder.zext(builder.bitcast(equal, ir.IntType(8)), _I64)
        return builder.cttz(builder.or_(bits, _I64(256)), ir.IntType(1)(1))

    return types.int64(types.int64, types.int64), generate
