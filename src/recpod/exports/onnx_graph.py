"""A JAX function as an ONNX graph, operation by operation, so that no model is written twice.

It is written by hand because JAX has no ONNX exporter of its own, and the usual detour
through TensorFlow would make every export depend on that whole framework.
"""

import itertools
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Literal
from jax.typing import DTypeLike

from recpod.errors import RecpodError, import_extra

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

onnx = import_extra("onnx", "onnx")

OPSET, _IR_VERSION = 17, 8
"""TensorRT has read these versions since its release 8.5."""
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
"""The primitives that only call an inner program."""
_SAME_NAME = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Sign", "Floor", "Ceil"),
    *("And", "Or", "Xor", "Not", "Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Erf"),
)
_ELEMENTWISE = {name.lower(): name for name in _SAME_NAME} | {
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "copy": "Identity",
    "name": "Identity",
    "stop_gradient": "Identity",
}
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_prod": "ReduceProd"}
_EMPTY = ""
"""Stands for an array without elements, which only `concatenate` can be given."""

Value = str | np.ndarray
"""A tensor's name in the graph, or a constant that is not in the graph yet."""
Size = Any
"""The length of an axis: an int, or one of JAX's symbolic sizes, whose class is private."""


def to_onnx(
    function: Callable[..., jax.Array], inputs: Mapping[str, jax.ShapeDtypeStruct], output: str
) -> "ModelProto":
    """`inputs` are the shapes of the function's keyword arguments. A size may be a plain symbol."""

    def by_position(*arrays: jax.Array) -> jax.Array:
        return function(**dict(zip(inputs, arrays, strict=True)))

    traced = jax.make_jaxpr(by_position)(*inputs.values())
    graph = _Graph(inputs)
    (result,) = graph.run(traced, list(inputs))
    graph.nodes.append(onnx.helper.make_node("Identity", [graph.name(result)], [output]))
    declared_inputs = [_declare(name, array) for name, array in inputs.items()]
    declared_outputs = [_declare(output, traced.out_avals[0])]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            graph.nodes, "recpod", declared_inputs, declared_outputs, graph.constants
        ),
        producer_name="recpod",
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
    )
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError as error:
        raise _unsupported(f"an operation on a type that ONNX refuses ({error})") from None
    return model


def _unsupported(what: str) -> RecpodError:
    return RecpodError(
        f"The model uses {what}, which recpod cannot write as ONNX. Write that part with other "
        "operations, or export the model without --format onnx."
    )


def _element_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declare(name: str, array: Any) -> "ValueInfoProto":
    shape = [str(size) if is_symbolic_dim(size) else size for size in array.shape]
    return onnx.helper.make_tensor_value_info(name, _element_type(array.dtype), shape)


def _integers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def _type_of(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)


def _result(equation: JaxprEqn) -> jax.ShapeDtypeStruct:
    return _type_of(equation.outvars[0])


def _scalar(equation: JaxprEqn, number: float) -> np.ndarray:
    return np.array(number, _result(equation).dtype)


def _count_of_equal_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _needed_equations(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the results depend on, in their order."""
    needed = {variable for variable in jaxpr.outvars if not isinstance(variable, Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(v for v in equation.invars if not isinstance(v, Literal))
            equations.append(equation)
    return equations[::-1]


class _Graph:
    """An ONNX graph in the making. A method `_on_NAME` translates the JAX primitive `NAME`."""

    def __init__(self, inputs: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._counter = itertools.count()
        # For each symbolic size, a tensor and an axis from which the graph can read it.
        self._size_sources: dict[str, tuple[str, int]] = {}
        for name, array in inputs.items():
            self._note_sizes(name, array.shape)

    def run(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        """Add the nodes of a jaxpr, with or without constants, and return its results."""
        jaxpr = getattr(program, "jaxpr", program)
        constants = [np.asarray(constant) for constant in getattr(program, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return np.asarray(variable.val, _type_of(variable).dtype)
            return values[variable]

        for equation in _needed_equations(jaxpr):
            translated = self._translate(equation, [read(v) for v in equation.invars])
            results = [translated] if isinstance(translated, str | np.ndarray) else translated
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = result
                self._note_sizes(result, _type_of(variable).shape)
        return [read(variable) for variable in jaxpr.outvars]

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        self.constants.append(onnx.numpy_helper.from_array(value, f"_{next(self._counter)}"))
        return self.constants[-1].name

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        names = [self.name(value) for value in inputs]
        result = f"_{next(self._counter)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def shape(self, sizes: Sequence[Size]) -> Value:
        if not any(map(is_symbolic_dim, sizes)):
            return _integers(sizes)
        return self.node("Concat", *map(self._size, sizes), axis=0)

    def _size(self, size: Size) -> Value:
        if not is_symbolic_dim(size):
            return _integers([size])
        if str(size) not in self._size_sources:
            raise _unsupported(f"an axis of size {size}")
        name, axis = self._size_sources[str(size)]
        return self.node("Gather", self.node("Shape", name), _integers([axis]))

    def _note_sizes(self, value: Value, shape: Sequence[Size]) -> None:
        if isinstance(value, str) and value != _EMPTY:
            for axis, size in enumerate(shape):
                self._size_sources.setdefault(str(size), (value, axis))

    def _cast(self, x: Value, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=_element_type(dtype))

    def _translate(self, equation: JaxprEqn, inputs: list[Value]) -> Value | Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        sizes = [size for variable in equation.outvars for size in _type_of(variable).shape]
        fixed_sizes = [size for size in sizes if not is_symbolic_dim(size)]
        is_constant = name != "dim_as_value" and not any(isinstance(x, str) for x in inputs)
        if is_constant and len(fixed_sizes) == len(sizes):
            return jax.tree.map(np.asarray, equation.primitive.bind(*inputs, **params))
        if 0 in fixed_sizes:
            return _EMPTY
        if name in _ELEMENTWISE:
            return self.node(_ELEMENTWISE[name], *inputs)
        if name in _REDUCTIONS:
            return self.node(_REDUCTIONS[name], *inputs, axes=params["axes"], keepdims=0)
        if not hasattr(self, f"_on_{name}"):
            raise _unsupported(f"JAX's {name}")
        return getattr(self, f"_on_{name}")(equation, *inputs)

    def _on_scan(self, equation: JaxprEqn, *inputs: Value) -> list[Value]:
        """Unrolled. What is scanned over, or stacked, has one more axis than the body sees."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        if is_symbolic_dim(length):
            raise _unsupported("a scan over an axis whose size is not fixed")
        inner = getattr(body, "jaxpr", body)
        fixed = _count_of_equal_rank(equation.invars, inner.invars)
        carried = _count_of_equal_rank(equation.outvars, inner.outvars)
        named: list[Value] = [self.name(value) for value in inputs]  # so a weight is stored once
        constants, carry = named[: fixed - carried], named[fixed - carried : fixed]
        outputs = {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            slices = [self.node("Gather", x, np.array(step, np.int64)) for x in named[fixed:]]
            results = self.run(body, [*constants, *carry, *slices])
            carry = results[:carried]
            outputs[step] = [self.node("Unsqueeze", y, _integers([0])) for y in results[carried:]]
        by_output = zip(*(outputs[step] for step in range(length)), strict=True)
        return [*carry, *(self.node("Concat", *steps, axis=0) for steps in by_output)]

    def _on_rsqrt(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Reciprocal", self.node("Sqrt", x))

    def _on_square(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Mul", x, x)

    def _on_integer_pow(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Pow", x, _scalar(equation, equation.params["y"]))

    def _on_log1p(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Log", self.node("Add", x, _scalar(equation, 1)))

    def _on_expm1(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Sub", self.node("Exp", x), _scalar(equation, 1))

    def _on_erfc(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Sub", _scalar(equation, 1), self.node("Erf", x))

    def _on_rem(self, equation: JaxprEqn, x: Value, y: Value) -> str:
        return self.node("Mod", x, y, fmod=1)

    def _on_ne(self, equation: JaxprEqn, x: Value, y: Value) -> str:
        return self.node("Not", self.node("Equal", x, y))

    def _on_select_n(self, equation: JaxprEqn, condition: Value, *cases: Value) -> str:
        if _type_of(equation.invars[0]).dtype != bool:
            raise _unsupported("JAX's select_n with a number as its condition")
        if_false, if_true = cases
        if _result(equation).dtype != bool:
            return self.node("Where", condition, if_true, if_false)
        # ONNX Runtime has no Where for booleans.
        otherwise = self.node("And", self.node("Not", condition), if_false)
        return self.node("Or", self.node("And", condition, if_true), otherwise)

    def _on_convert_element_type(self, equation: JaxprEqn, x: Value) -> str:
        return self._cast(x, equation.params["new_dtype"])

    def _on_dim_as_value(self, equation: JaxprEqn) -> str:
        size = self.node("Squeeze", self._size(equation.params["dim"]))
        return self._cast(size, _result(equation).dtype)

    def _on_reduce_sum(self, equation: JaxprEqn, x: Value) -> str:
        axes = _integers(equation.params["axes"])
        return self.node("ReduceSum", x, axes, keepdims=0, noop_with_empty_axes=1)

    def _on_cumsum(self, equation: JaxprEqn, x: Value) -> str:
        axis = np.array(equation.params["axis"], np.int64)
        return self.node("CumSum", x, axis, reverse=int(equation.params["reverse"]))

    def _on_split(self, equation: JaxprEqn, x: Value) -> list[str]:
        axis = _integers([equation.params["axis"]])
        bounds = itertools.accumulate(equation.params["sizes"], initial=0)
        return [
            self.node("Slice", x, self.shape([start]), self.shape([end]), axis)
            for start, end in itertools.pairwise(bounds)
        ]

    def _on_stack(self, equation: JaxprEqn, *arrays: Value) -> str:
        return self._stack(arrays, equation.params["axis"])

    def _stack(self, arrays: Sequence[Value], axis: int) -> str:
        widened = [self.node("Unsqueeze", array, _integers([axis])) for array in arrays]
        return self.node("Concat", *widened, axis=axis)

    def _on_unstack(self, equation: JaxprEqn, x: Value) -> list[str]:
        axis = equation.params["axis"]
        return [self._take(x, index, axis) for index in range(len(equation.outvars))]

    def _take(self, x: Value, index: int, axis: int) -> str:
        return self.node("Gather", x, np.array(index, np.int64), axis=axis)

    def _on_reshape(self, equation: JaxprEqn, x: Value) -> str:
        sizes = list(_result(equation).shape)
        for axis, size in enumerate(sizes):
            if is_symbolic_dim(size) and str(size) not in self._size_sources:
                sizes[axis] = -1  # ONNX works out one size, such as a multiple of the batch's
                break
        return self.node("Reshape", x, self.shape(sizes))

    _on_squeeze = _on_reshape

    def _on_transpose(self, equation: JaxprEqn, x: Value) -> str:
        return self.node("Transpose", x, perm=equation.params["permutation"])

    def _on_concatenate(self, equation: JaxprEqn, *arrays: Value) -> str:
        filled = [array for array in arrays if not isinstance(array, str) or array != _EMPTY]
        return self.node("Concat", *filled, axis=equation.params["dimension"])

    def _on_broadcast_in_dim(self, equation: JaxprEqn, x: Value) -> str:
        shape, old_axes = _result(equation).shape, equation.params["broadcast_dimensions"]
        new_axes = [axis for axis in range(len(shape)) if axis not in old_axes]
        if new_axes:
            x = self.node("Unsqueeze", x, _integers(new_axes))
        return self.node("Expand", x, self.shape(shape))

    def _on_pad(self, equation: JaxprEqn, x: Value, filler: Value) -> str:
        before, after, between = zip(*equation.params["padding_config"], strict=True)
        if any(between):
            raise _unsupported("JAX's pad between elements")
        return self.node("Pad", x, self.shape([*before, *after]), filler)

    def _on_slice(self, equation: JaxprEqn, x: Value) -> str:
        params = equation.params
        starts, ends = self.shape(params["start_indices"]), self.shape(params["limit_indices"])
        axes = range(len(params["start_indices"]))
        strides = params["strides"] or [1] * len(axes)
        return self.node("Slice", x, starts, ends, _integers(axes), _integers(strides))

    def _on_dynamic_slice(self, equation: JaxprEqn, x: Value, *start_indices: Value) -> str:
        starts = self._stack([self._cast(index, np.int64) for index in start_indices], 0)
        ends = self.node("Add", starts, self.shape(equation.params["slice_sizes"]))
        return self.node("Slice", x, starts, ends)

    def _on_dot_general(self, equation: JaxprEqn, x: Value, y: Value) -> str:
        summed, batched = equation.params["dimension_numbers"]
        x_rank, y_rank = (_type_of(variable).ndim for variable in equation.invars)
        if y_rank == 2 and not batched[0] and summed == ((x_rank - 1,), (0,)):
            return self.node("MatMul", x, y)
        left = list(string.ascii_lowercase[:x_rank])
        right = list(string.ascii_lowercase[13 : 13 + y_rank])
        for left_axis, right_axis in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
            right[right_axis] = left[left_axis]
        free = [letter for letter in left + right if (letter in left) != (letter in right)]
        result = [left[axis] for axis in batched[0]] + free
        subscripts = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
        return self.node("Einsum", x, y, equation=subscripts)

    def _on_gather(self, equation: JaxprEqn, x: Value, indices: Value) -> str:
        """A slice, or NumPy's indexing by arrays along neighbouring axes, which become one."""
        numbers, slice_sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        shape, axes = _type_of(equation.invars[0]).shape, numbers.start_index_map
        first, end = axes[0], axes[-1] + 1
        indices = self._cast(indices, np.int64)
        if _type_of(equation.invars[1]).ndim == 1:
            ends = self.node("Add", indices, self.shape([slice_sizes[axis] for axis in axes]))
            return self._on_reshape(equation, self.node("Slice", x, indices, ends, _integers(axes)))
        neighbouring = axes == numbers.collapsed_slice_dims == tuple(range(first, end))
        takes_the_rest_whole = slice_sizes == (*shape[:first], *[1] * len(axes), *shape[end:])
        if not neighbouring or not takes_the_rest_whole or numbers.operand_batching_dims:
            raise _unsupported("JAX's gather in a form other than a slice or plain indexing")
        strides = _integers([math.prod(shape[axis + 1 : end]) for axis in axes])
        scaled = self.node("Mul", indices, strides)
        flat_indices = self.node("ReduceSum", scaled, _integers([-1]), keepdims=0)
        merged_shape = self.shape([*shape[:first], math.prod(shape[first:end]), *shape[end:]])
        taken = self.node("Gather", self.node("Reshape", x, merged_shape), flat_indices, axis=first)
        offset_axes = numbers.offset_dims
        index_axes = [axis for axis in range(_result(equation).ndim) if axis not in offset_axes]
        result_axes = [*offset_axes[:first], *index_axes, *offset_axes[first:]]
        if result_axes == sorted(result_axes):
            return taken
        return self.node("Transpose", taken, perm=np.argsort(result_axes).tolist())
