"""A model's functions, compiled for a few shapes, and shared by the models of one form."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from recpod.errors import TrainingDivergedError
from recpod.ops import target


class Program:
    """`function(model, *fixed, *arrays)`, called with the arrays alone.

    Models that differ only in their weights share compiled code, so a new version compiles nothing.
    `form` is whatever else decides the arrays' shapes: code for a form out of use is freed in time.
    """

    def __init__(
        self, function: Callable[..., Any], model: Any, *fixed: Hashable, form: Hashable = None
    ) -> None:
        self._weights, structure = jax.tree.flatten(jax.device_put(model))
        shapes = tuple(weight.shape for weight in self._weights)
        self._compiled = _compiled(function, structure, fixed, (shapes, form, target.current()))

    def __call__(self, *arrays: Any) -> Any:
        return self._compiled(self._weights, *arrays)


@functools.lru_cache(32)
def _compiled(function: Any, structure: Any, fixed: tuple[Hashable, ...], form: Hashable) -> Any:
    def program(weights: list[jax.Array], *arrays: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # or an accelerator rounds unlike a CPU
            return function(jax.tree.unflatten(structure, weights), *fixed, *arrays)

    return jax.jit(program)


def check_finite(all_finite: Any) -> None:
    if not all_finite:
        raise TrainingDivergedError("The model gave a score that is not finite.")


def sizes_up_to(largest: int) -> tuple[int, ...]:
    """A few sizes, and then `largest`. Under a light load most batches have one row or two."""
    return (*(size for size in (1, 2, 4, 16, 64, 256) if 2 * size <= largest), largest)


def blocks(count: int, sizes: Sequence[int], slack: int = 0) -> Iterator[tuple[slice, int]]:
    """Spans that cover `count` rows, each with the size to pad it to.

    A span fills over half of its size, or all but `slack` rows, which cost less than another call.
    """
    first = 0
    while (left := count - first) > 0:
        size = next((size for size in sizes if size >= left), sizes[-1])
        if 2 * left <= size and size - left > slack:
            size = max(size for size in sizes if size <= left)
        yield slice(first, min(first + size, count)), size
        first += size
