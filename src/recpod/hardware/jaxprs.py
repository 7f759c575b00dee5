"""Reading a traced program, and cutting it into stages."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

Atom = Var | Literal


def product_flops(jaxpr: Jaxpr) -> int:
    """The operations of the matrix products. XLA's count takes a loop's body only once."""
    total = 0
    for equation, times in _walk(jaxpr.eqns):
        if estimate := equation.params.get("cost_estimate"):
            total += times * estimate.flops
        elif equation.primitive.name == "dot_general":
            left: Any = equation.invars[0].aval
            result: Any = equation.outvars[0].aval
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(left.shape[axis] for axis in contracted)
            total += times * 2 * depth * result.size
    return total


def activation_names(jaxpr: Jaxpr) -> list[str]:
    """The names that `jax.ad_checkpoint.checkpoint_name` gave, in order."""
    return list(dict.fromkeys(_names(jaxpr.eqns)))


def stages(jaxpr: Jaxpr, names: Container[str]) -> list[Jaxpr]:
    """The program, cut before each of `names` that is the only way from earlier names to its end.

    A stage reads some of the program's inputs, and the one result of the stage before it. What
    depends on no name is repeated in each stage that needs it.
    """
    later_stages: list[Jaxpr] = []
    outputs = list(jaxpr.outvars)
    named = {id(equation) for equation in jaxpr.eqns if _names([equation])}
    for cut in reversed(jaxpr.eqns):
        if jaxpr.effects or cut.primitive.name != "name" or cut.params["name"] not in names:
            continue
        before = _leading_to(jaxpr, cut.invars)
        after = _leading_to(jaxpr, outputs, known=cut.invars[0])
        named_before = named.intersection(map(id, before))
        named_after = named.intersection(map(id, after))
        if named_before and id(cut) in named_after and named_before.isdisjoint(named_after):
            later_stages.insert(0, _stage(jaxpr, after, outputs))
            outputs = list(cut.invars)
    first = _leading_to(jaxpr, outputs) if later_stages else jaxpr.eqns
    return [_stage(jaxpr, first, outputs), *later_stages]


def _walk(equations: Iterable[JaxprEqn], times: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation, however deep, with how often it runs. A `while` loop counts once."""
    for equation in equations:
        yield equation, times
        if equation.primitive.name == "pallas_call":
            continue
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _walk(inner.eqns, times * repeats)


def _names(equations: Iterable[JaxprEqn]) -> list[str]:
    return [eqn.params["name"] for eqn, _ in _walk(equations) if eqn.primitive.name == "name"]


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _leading_to(jaxpr: Jaxpr, outputs: Sequence[Atom], known: Atom | None = None) -> list[JaxprEqn]:
    """The equations that computing `outputs` needs, if the value of `known` is at hand."""
    needed = {variable for variable in _variables(outputs) if variable is not known}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed |= {
                variable for variable in _variables(equation.invars) if variable is not known
            }
    return equations[::-1]


def _stage(jaxpr: Jaxpr, equations: list[JaxprEqn], outputs: list[Atom]) -> Jaxpr:
    """A program of these equations, whose inputs are what they read and do not compute."""
    read = _variables(atom for equation in equations for atom in equation.invars)
    computed = {variable for equation in equations for variable in equation.outvars}
    used = dict.fromkeys([*read, *_variables(outputs)])
    inputs = [variable for variable in used if variable not in computed]
    unnamed = jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], inputs, outputs, equations, jaxpr.effects, unnamed)
