"""A vector type for CPU kernels written in Numba: `LANES` numbers that one operator takes at once.

Numba's own loops vectorize only sometimes, and at half the width that the CPU has. A number that
meets a vector is cast to the vector's type. No operation here lets a NaN go unnoticed, and none
checks a bound.
"""

import operator
import os
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
REGISTER = 16 if "+avx512f" in _FEATURES else 8
"""How many float32 numbers one of the CPU's registers holds."""
LANES = 2 * REGISTER

Vector = Any
_INDEX = ir.IntType(32)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BIT_OPERATIONS = {"and_": "and_", "xor": "xor", "lshift": "shl", "rshift": "lshr"}


class _VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


_FLOATS, _MASK = _VectorType(types.float32), _VectorType(types.boolean)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """The LLVM vector that has these lanes of `first` and `second`, counted end to end."""
    lanes = ir.Constant(ir.VectorType(_INDEX, len(order)), order)
    return builder.shuffle_vector(first, second, lanes)


def repeated(builder: Any, value: Any) -> Any:
    """The LLVM vector that has `value` in every lane."""
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INDEX(0))
    return shuffle(builder, one, one, [0] * LANES)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, whose result has the type `result`."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: _VectorType) -> Any:
    if kind == wanted:
        return value
    return repeated(builder, context.cast(builder, value, kind, wanted.element))


def _shared_type(*kinds: Any) -> _VectorType | None:
    """The one vector type among operands that are otherwise numbers, if there is one."""
    others = {kind for kind in kinds if not isinstance(kind, types.Number)}
    kind = others.pop() if len(others) == 1 else None
    return kind if isinstance(kind, _VectorType) else None


def _define(function: Callable[..., Any], on_floats: str, on_integers: str) -> None:
    """Give vectors an operator, from the names of its LLVM instructions or a comparison's sign."""
    compares = on_integers in _COMPARISONS.values()

    @type_callable(function)
    def typing(context: Any) -> Any:
        def result_type(left: Any, right: Any) -> _VectorType | None:
            kind = _shared_type(left, right)
            return _MASK if kind and compares else kind

        return result_type

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def lowering(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind: Any = _shared_type(*signature.args)
        left = _as_vector(context, builder, arguments[0], signature.args[0], kind)
        right = _as_vector(context, builder, arguments[1], signature.args[1], kind)
        if kind == _FLOATS and compares:
            return builder.fcmp_ordered(on_floats, left, right)
        if kind == _FLOATS:
            return getattr(builder, on_floats)(left, right, flags=("contract",))
        if compares:
            compare = builder.icmp_signed if kind.element.signed else builder.icmp_unsigned
            return compare(on_integers, left, right)
        return getattr(builder, on_integers)(left, right)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}", _name)
    _define(getattr(operator, f"i{_name}"), f"f{_name}", _name)
for _name, _symbol in _COMPARISONS.items():
    _define(getattr(operator, _name), _symbol, _symbol)
for _name, _instruction in _BIT_OPERATIONS.items():
    _define(getattr(operator, _name), "", _instruction)
_define(operator.truediv, "fdiv", "sdiv")


@intrinsic
def spread(typer: Any, number: Any) -> Any:
    """A float32 vector that has `number` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[0], number, _FLOATS)

    return _FLOATS(number), generate


@intrinsic
def lane_numbers(typer: Any) -> Any:
    """0, 1, 2 and so on, as int32."""
    numbers = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    return _VectorType(types.int32)(), lambda *_: numbers


@intrinsic
def where(typer: Any, mask: Any, yes: Any, no: Any) -> Any:
    kind = _shared_type(yes, no) or _FLOATS

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if_true = _as_vector(context, builder, arguments[1], signature.args[1], kind)
        if_false = _as_vector(context, builder, arguments[2], signature.args[2], kind)
        return builder.select(arguments[0], if_true, if_false)

    return kind(mask, yes, no), generate


def _converting(element: Any, instruction: str) -> Any:
    kind = _VectorType(element)

    def typing(typer: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            conversion = "uitofp" if vector.element == types.uint8 else instruction
            return getattr(builder, conversion)(arguments[0], context.get_value_type(kind))

        return kind(vector), generate

    return intrinsic(typing)


to_floats = _converting(types.float32, "sitofp")
truncated = _converting(types.int32, "fptosi")
bits_as_floats = _converting(types.float32, "bitcast")
bits_of = _converting(types.int32, "bitcast")


@intrinsic
def sqrt(typer: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", arguments[0].type, arguments[0])

    return vector(vector), generate


def _reducing(join: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while half := vector.type.count // 2:
            halves = (shuffle(builder, vector, vector, [*range(n, n + half)]) for n in (0, half))
            vector = join(builder, *halves)
        return builder.extract_element(vector, _INDEX(0))

    return intrinsic(lambda typer, vector: (types.float32(vector), generate))


total = _reducing(lambda builder, a, b: builder.fadd(a, b))
largest = _reducing(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _access(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, str]:
    """The address, the mask of the lanes before `count`, and the ending of an intrinsic's name."""
    array, offset, count = arguments[:3]
    data = context.make_array(signature.args[0])(context, builder, array).data
    kind = context.get_value_type(_VectorType(signature.args[0].dtype))
    every_lane = count.type(LANES)
    count = builder.select(builder.icmp_signed("<", count, every_lane), count, every_lane)
    lanes = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, repeated(builder, builder.trunc(count, _INDEX)))
    address = builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())
    return address, mask, f"v{LANES}{kind.element.intrinsic_name}.p0"


@intrinsic
def load(typer: Any, array: Any, offset: Any, count: Any) -> Any:
    """The vector at a flat `offset` in a contiguous array. Lanes from `count` on are 0."""
    kind = _VectorType(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, mask, ending = _access(context, builder, signature, arguments)
        llvm_type, count = context.get_value_type(kind), arguments[2]
        result = cgutils.alloca_once(builder, llvm_type)
        is_whole = builder.icmp_signed(">=", count, count.type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, masked):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with masked:
                name, zeros = f"llvm.masked.load.{ending}", llvm_type(None)
                loaded = call_llvm(builder, name, llvm_type, address, _INDEX(1), mask, zeros)
                builder.store(loaded, result)
        return builder.load(result)

    return kind(array, types.intp, types.intp), generate


def _store_in_pieces(builder: Any, address: Any, count: Any, vector: Any) -> None:
    """A store for each bit of `count`. AVX2's masked store takes dozens of cycles on AMD."""
    element = vector.type.element
    address = builder.bitcast(address, element.as_pointer())
    count = builder.select(builder.icmp_signed("<", count, count.type(0)), count.type(0), count)
    while half := vector.type.count // 2:
        low, high = (shuffle(builder, vector, vector, [*range(n, n + half)]) for n in (0, half))
        step = builder.and_(count, count.type(half))
        is_stored = builder.icmp_signed("!=", step, count.type(0))
        with builder.if_then(is_stored):
            builder.store(low, builder.bitcast(address, low.type.as_pointer()), align=1)
        address, vector = builder.gep(address, [step]), builder.select(is_stored, high, low)


@intrinsic
def store(typer: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes of `vector` at a flat `offset` in a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, mask, ending = _access(context, builder, signature, arguments)
        count, value = arguments[2:]
        is_whole = builder.icmp_signed(">=", count, count.type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, masked):
            with whole:
                builder.store(value, address, align=1)
            with masked:
                if REGISTER == 16:
                    name = f"llvm.masked.store.{ending}"
                    call_llvm(builder, name, ir.VoidType(), value, address, _INDEX(1), mask)
                else:
                    _store_in_pieces(builder, address, count, value)

    return types.void(array, types.intp, types.intp, _VectorType(array.dtype)), generate


@intrinsic
def gather(typer: Any, table: Any, indices: Any) -> Any:
    """`table[indices]`, for a table of float32 and an array of `LANES` indices."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, places = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args, arguments, strict=True)
        )
        vector = context.get_value_type(_FLOATS)(None)
        for lane in map(_INDEX, range(LANES)):
            place = builder.load(builder.gep(places, [lane]))
            vector = builder.insert_element(
                vector, builder.load(builder.gep(values, [place])), lane
            )
        return vector

    return _FLOATS(table, indices), generate
