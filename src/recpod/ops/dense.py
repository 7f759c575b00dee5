"""A dense layer with its bias and ReLU."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from recpod.ops import target
from recpod.ops.cpu import calling
from recpod.ops.cpu import dense as dense_cpu

_LEAST_PRODUCTS = 1 << 23
"""With fewer multiplications in a layer, calling the kernel costs more than it saves."""

_Saved = tuple[jax.Array, jax.Array, jax.Array]


def dense_relu(x: jax.Array, weights: jax.Array, bias: jax.Array, name: str) -> jax.Array:
    """`relu(x @ weights + bias)`. Remat knows the result by its `name`."""
    has_kernel = target.current().platform == "cpu" and x.dtype == jnp.float32
    if has_kernel and x.size * len(bias) >= _LEAST_PRODUCTS:
        rows = _with_kernel(x.reshape(-1, len(weights)), weights, bias)
        return checkpoint_name(rows.reshape(*x.shape[:-1], -1), name)
    return jax.nn.relu(checkpoint_name(x @ weights + bias, name))


def _forward(x: jax.Array, weights: jax.Array, bias: jax.Array) -> tuple[jax.Array, _Saved]:
    y = jax.nn.relu(x @ weights + bias)
    return y, (x, weights, y)


def _backward(saved: _Saved, d_y: jax.Array) -> tuple[jax.Array, ...]:
    x, weights, y = saved
    threads = min(calling.cores(), -(-len(x) // dense_cpu.ROWS))
    shapes = [x.shape, (threads, *weights.shape), (threads, y.shape[1])]
    d_x, d_weights, d_bias = calling.call(dense_cpu.backward, shapes, *saved, d_y, threads=threads)
    return d_x, sum(d_weights[1:], d_weights[0]), d_bias.sum(0)


_with_kernel = jax.custom_vjp(lambda *arrays: _forward(*arrays)[0])
_with_kernel.defvjp(_forward, _backward)
