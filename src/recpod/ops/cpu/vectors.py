"""A vector type for CPU kernels written in Numba: `LANES` numbers that one operator takes at once.

Numba's own loops vectorize only sometimes, and at half the width that the CPU has. A number that
meets a vector is cast to the vector's type. No operation here lets a NaN go unnoticed, and none
checks a bound.
"""

import functools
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
"""The float32 numbers in one."""
LANES = 2 * REGISTER

Vector = Any
_INDEX = ir.IntType(32)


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


def lanes_of(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """In LLVM's terms, like the next two: these lanes of the two vectors, end to end."""
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), order)
    )


def repeated(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INDEX(0))
    return lanes_of(builder, one, one, [0] * LANES)


def built_in(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: _VectorType) -> Any:
    if kind == wanted:
        return value
    return repeated(builder, context.cast(builder, value, kind, wanted.element))


def _shared_type(*kinds: Any) -> _VectorType | None:
    own = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return found if len(own) == 1 and isinstance(found := own.pop(), _VectorType) else None


def _define(function: Callable[..., Any], on_floats: str, on_integers: str) -> None:
    """An operator, from the names of its instructions or else the symbol of its comparison."""
    compares = not on_integers.isalpha() and on_integers not in ("and_", "or_")

    @type_callable(function)
    def typing(context: Any) -> Any:
        return lambda left, right: (kind := _shared_type(left, right)) and [kind, _MASK][compares]

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def lowering(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind: Any = _shared_type(*signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        both = [_as_vector(context, builder, *pair, kind) for pair in pairs]
        if kind == _FLOATS and compares:
            return builder.fcmp_ordered(on_floats, *both)
        if kind == _FLOATS:
            return getattr(builder, on_floats)(*both, flags=("contract",))
        if compares:
            compare = builder.icmp_signed if kind.element.signed else builder.icmp_unsigned
            return compare(on_integers, *both)
        return getattr(builder, on_integers)(*both)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}", _name)
    _define(getattr(operator, f"i{_name}"), f"f{_name}", _name)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define(getattr(operator, _name), _symbol, _symbol)
for _name, _own in {"and_": "and_", "xor": "xor", "lshift": "shl", "rshift": "lshr"}.items():
    _define(getattr(operator, _name), "", _own)
_define(operator.truediv, "fdiv", "sdiv")


@intrinsic
def spread(typer: Any, number: Any) -> Any:
    """A float32 vector that has `number` in each lane."""
    return _FLOATS(number), lambda context, builder, _, values: _as_vector(
        context, builder, values[0], number, _FLOATS
    )


@intrinsic
def lane_numbers(typer: Any) -> Any:
    """0, 1, 2 and so on, as int32."""
    numbers = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    return _VectorType(types.int32)(), lambda *_: numbers


@intrinsic
def where(typer: Any, mask: Any, yes: Any, no: Any) -> Any:
    kind = _shared_type(yes, no) or _FLOATS

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], signature.args[1:], strict=True)
        return builder.select(
            arguments[0], *(_as_vector(context, builder, *p, kind) for p in pairs)
        )

    return kind(mask, yes, no), generate


def _converting(element: Any, instruction: str) -> Any:
    kind = _VectorType(element)

    def typing(typer: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            own = "uitofp" if vector.element == types.uint8 else instruction
            return getattr(builder, own)(arguments[0], context.get_value_type(kind))

        return kind(vector), generate

    return intrinsic(typing)


to_floats, truncated = _converting(types.float32, "sitofp"), _converting(types.int32, "fptosi")
bits_as_floats, bits_of = _converting(types.float32, "bitcast"), _converting(types.int32, "bitcast")


@intrinsic
def sqrt(typer: Any, vector: Any) -> Any:
    name = f"llvm.sqrt.v{LANES}f32"
    return vector(vector), lambda _, builder, __, own: built_in(builder, name, own[0].type, *own)


def _folding(join: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while half := vector.type.count // 2:
            halves = (lanes_of(builder, vector, vector, [*range(n, n + half)]) for n in (0, half))
            vector = join(builder, *halves)
        return builder.extract_element(vector, _INDEX(0))

    return intrinsic(lambda typer, vector: (types.float32(vector), generate))


total = _folding(lambda builder, a, b: builder.fadd(a, b))
largest = _folding(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _access(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, str]:
    """The address, the mask of the lanes before `count`, and the ending of an intrinsic's name."""
    array, at, count = arguments[:3]
    data = context.make_array(signature.args[0])(context, builder, array).data
    kind = context.get_value_type(_VectorType(signature.args[0].dtype))
    count = builder.select(builder.icmp_signed("<", count, at.type(LANES)), count, at.type(LANES))
    lanes = ir.Constant(ir.VectorType(_INDEX, LANES), list(range(LANES)))
    mask = builder.icmp_signed("<", lanes, repeated(builder, builder.trunc(count, _INDEX)))
    address = builder.bitcast(builder.gep(data, [at]), kind.as_pointer())
    return address, mask, f"v{LANES}{kind.element.intrinsic_name}.p0"


@intrinsic
def load(typer: Any, array: Any, at: Any, count: Any) -> Any:
    """From the flat position `at` of a contiguous array. Lanes from `count` on are 0."""
    kind = _VectorType(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, mask, ending = _access(context, builder, signature, arguments)
        own, count = context.get_value_type(kind), arguments[2]
        result = cgutils.alloca_once(builder, own)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as ways:
            with ways[0]:
                builder.store(builder.load(address, align=1), result)
            with ways[1]:
                masked = functools.partial(built_in, builder, f"llvm.masked.load.{ending}", own)
                builder.store(masked(address, _INDEX(1), mask, own(None)), result)
        return builder.load(result)

    return kind(array, types.intp, types.intp), generate


@intrinsic
def store(typer: Any, array: Any, at: Any, count: Any, vector: Any) -> Any:
    """The first `count` lanes, likewise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, mask, ending = _access(context, builder, signature, arguments)
        count, value = arguments[2:]
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as ways:
            with ways[0]:
                builder.store(value, address, align=1)
            with ways[1]:
                name = f"llvm.masked.store.{ending}"
                built_in(builder, name, ir.VoidType(), value, address, _INDEX(1), mask)

    return types.void(array, types.intp, types.intp, _VectorType(array.dtype)), generate


@intrinsic
def gather(typer: Any, table: Any, places: Any) -> Any:
    """`table[places]`, of float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(table)(context, builder, arguments[0]).data
        start = repeated(builder, builder.ptrtoint(data, ir.IntType(64)))
        steps = builder.shl(builder.sext(arguments[1], start.type), start.type([2] * LANES))
        addresses = builder.inttoptr(builder.add(start, steps), ir.VectorType(data.type, LANES))
        own, every = context.get_value_type(_FLOATS), context.get_value_type(_MASK)([1] * LANES)
        name = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0"
        return built_in(builder, name, own, addresses, _INDEX(4), every, own(None))

    return _FLOATS(table, places), generate
