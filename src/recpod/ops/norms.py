"""Norms without weights. They compute in float32, and return the type that they were given."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.cpu import calling
from recpod.ops.cpu import norms as norms_cpu


class _Norm(NamedTuple):
    centres: bool
    epsilon: float  # added to the sum of squares
    length: float


def layer_norm(x: jax.Array) -> jax.Array:
    return _apply(_Norm(True, 1e-6 * x.shape[-1], x.shape[-1] ** 0.5), x)


def l2_normalize(x: jax.Array, divisor: float = 1) -> jax.Array:
    """Each vector, scaled to the length `1 / divisor`."""
    return _apply(_Norm(False, 1e-12, 1 / divisor), x)


def _apply(norm: _Norm, x: jax.Array) -> jax.Array:
    normalize = _with_kernels if target.current().on_cpu else _plain
    return normalize(norm, x.astype(jnp.float32)).astype(x.dtype)


def _plain(norm: _Norm, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True) if norm.centres else x
    return x * (norm.length * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + norm.epsilon))


def _forward(norm: _Norm, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    flat = x.reshape(-1, x.shape[-1])
    kernel = functools.partial(norms_cpu.forward, *norm)
    y, factors = calling.call(kernel, [flat.shape, flat.shape[:1]], flat, threads=_threads(x))
    return y.reshape(x.shape), (y, factors)


def _backward(norm: _Norm, saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array]:
    y, factors = saved
    kernel = functools.partial(norms_cpu.backward, *norm)
    flat_d_y = d_y.reshape(y.shape)
    (d_x,) = calling.call(kernel, [y.shape], y, factors, flat_d_y, threads=_threads(d_y))
    return (d_x.reshape(d_y.shape),)


def _threads(x: jax.Array) -> int:
    return min(calling.cores(), 1 + math.prod(x.shape) // 2**18)


# Only training takes the kernels: a call costs more than the norms of a small request.
_with_kernels = jax.custom_vjp(_plain, nondiff_argnums=(0,))
_with_kernels.defvjp(_forward, _backward)
