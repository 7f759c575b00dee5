"""Comparing a way to compute attention with the plain one, on made-up inputs.

A CPU's kernel is for HSTU's whole block, so there the block is compared.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recpod.errors import RecpodError, quote
from recpod.ops.attention import attention, plain_attention
from recpod.ops.block import BlockWeights, hstu_block
from recpod.ops.dropout import Dropout
from recpod.ops.target import PORTABLE, Target, targeting
from recpod.schema import LOW_SECONDS, UNTIMED_BUCKET, Layout

TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}
"""For `largest_error`. Hardware may round a logarithm otherwise, and so move a time's bucket."""


def verify_kernel(target: Target, heads: int, width: int, precision: Any) -> float:
    """The kernel's error on the device that JAX runs on. One that is too large is raised."""
    remedy = "Set hardware.attention=blockwise, and report this with what `recpod doctor` prints."
    try:
        error = target_error(target, *made_up((1, 600, heads, width), jnp.dtype(precision)))
    except Exception as cause:  # Pallas and its compilers raise many kinds
        raise RecpodError(
            f"The attention kernel does not run here: {quote(cause, 400)}. {remedy}"
        ) from cause
    if not error <= TOLERANCE[precision]:
        raise RecpodError(f"The attention kernel is off by {error:.2g} here. {remedy}")
    return error


def target_error(target: Target, floats: Any, layout: Layout) -> float:
    """`largest_error` of the target's way, for what `made_up` gives."""
    if not target.on_cpu:
        with targeting(target):
            return largest_error(attention, floats, layout)
    (rows, length, heads, each), random = floats[0].shape, np.random.default_rng(0)
    width, drop = heads * each, Dropout(0.25, np.arange(rows, dtype=np.uint32))  # type: ignore[arg-type]
    shapes = (4, width, width), (width, width), (width,)
    weights = [random.normal(0, width**-0.5, shape).astype(floats[0].dtype) for shape in shapes]

    def block(on: Target, x: jax.Array, *rest: Any) -> jax.Array:
        with targeting(on):
            return hstu_block(x, BlockWeights(*rest[:-1]), heads, rest[-1], drop, "block")

    floats = floats[0].reshape(rows, length, width), *weights, *floats[3:]
    return largest_error(partial(block, target), floats, layout, partial(block, PORTABLE))


def made_up(shape: tuple[int, ...], dtype: Any, timed: bool = True, cuts: float = 0.005) -> Any:
    """`attention`'s floats, and a layout in which a window starts at a share `cuts` of events."""
    random, (rows, length) = np.random.default_rng(shape), shape[:2]
    index = np.arange(length)
    positions = index - np.maximum.accumulate(index * (random.random((rows, length)) < cuts), 1)
    seconds = 2**33 + np.cumsum(random.choice([0, 1, 60, 86400], (rows, length + 1)), 1)
    times = np.stack(np.divmod(seconds, LOW_SECONDS), -1).astype(np.int32)
    known = random.random((rows, length)) < 0.8
    q, k, v = (random.normal(size=(3, *shape)) * shape[-1] ** -0.25).astype(dtype)
    biases = [random.normal(size=n).astype(np.float32) for n in (length + 2, UNTIMED_BUCKET + 1)]
    floats = q, k, v, biases[0], biases[1] if timed else None
    return floats, Layout(positions.astype(np.int32), times[:, :-1], times[:, 1:], known)


def with_gradients(way: Callable[..., jax.Array], floats: Any, layout: Layout) -> list[jax.Array]:
    out, back = jax.vjp(lambda *inputs: way(*inputs, layout), *floats)
    d_out = jnp.cos(jnp.arange(out.size)).astype(jnp.bfloat16).astype(out.dtype)
    return jax.tree.leaves((out, back(d_out.reshape(out.shape))))


def largest_error(way: Any, floats: Any, layout: Layout, plain: Any = plain_attention) -> float:
    """Over the result and each gradient, as a share of its largest value. NaN if there is one."""
    computed = jax.jit(lambda *inputs: with_gradients(way, *inputs))(floats, layout)
    exact = jax.tree.map(lambda array: array.astype(np.float32), floats)
    with jax.default_matmul_precision("highest"):
        wanted = jax.jit(lambda *inputs: with_gradients(plain, *inputs))(exact, layout)
    pairs = zip(*jax.device_get((computed, wanted)), strict=True)
    return float(
        np.max([abs(a.astype(b.dtype) - b).max() / max(abs(b).max(), 1) for a, b in pairs])
    )
