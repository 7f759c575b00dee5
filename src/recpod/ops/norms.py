"""Norms without weights. They compute in float32, and return the type that they were given."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.cpu import calling as cpu
from recpod.ops.cpu import norms as norms_cpu


class _Norm(NamedTuple):
    centres: bool
    epsilon: float  # added to the sum of squares
    length: float


def layer_norm(x: jax.Array) -> jax.Array:
    return _apply(_Norm(True, 1e-6 * x.shape[-1], x.shape[-1] ** 0.5), x)


def unit(x: jax.Array, divisor: float = 1) -> jax.Array:
    """Each vector at the length `1 / divisor`."""
    return _apply(_Norm(False, 1e-12, 1 / divisor), x)


def _apply(norm: _Norm, x: jax.Array) -> jax.Array:
    way = _with_kernels if target.current().on_cpu else _plain
    return way(norm, x.astype(jnp.float32)).astype(x.dtype)


def _plain(norm: _Norm, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True) if norm.centres else x
    return x * (norm.length * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + norm.epsilon))


def _forward(norm: _Norm, x: jax.Array) -> Any:
    flat, kernel = x.reshape(-1, x.shape[-1]), functools.partial(norms_cpu.forward, *norm)
    y, factors = cpu.call(kernel, [flat.shape, flat.shape[:1]], flat, threads=_threads(x))
    return y.reshape(x.shape), (y, factors)


def _backward(norm: _Norm, kept: Any, d_y: jax.Array) -> tuple[jax.Array]:
    shape, kernel = kept[0].shape, functools.partial(norms_cpu.backward, *norm)
    (d_x,) = cpu.call(kernel, [shape], *kept, d_y.reshape(shape), threads=_threads(d_y))
    return (d_x.reshape(d_y.shape),)


def _threads(x: jax.Array) -> int:
    return min(cpu.cores(), 1 + math.prod(x.shape) // 2**18)


# Only training takes the kernels: a call costs more than the norms of a small request.
_with_kernels = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_with_kernels.defvjp(_forward, _backward)
