"""Mamba's two operations along packed rows. Neither looks past the start of an event's window."""

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.cpu import calling
from recpod.ops.cpu import scan as scan_cpu

_Arrays = tuple[jax.Array, ...]


def causal_convolution(x: jax.Array, taps: jax.Array, positions: jax.Array) -> jax.Array:
    """For each channel of `[rows, length, channels]`, `taps[n]` times the event `n` back."""
    terms = (
        jnp.where(positions[..., None] >= back, _delayed(x, back), 0) * taps[back]
        for back in range(1, min(len(taps), x.shape[1]))
    )
    return sum(terms, x * taps[0])


def selective_scan(
    x: jax.Array,
    steps: jax.Array,
    rates: jax.Array,
    write: jax.Array,
    read: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """`plain_scan` in float32, by the fused kernel on a CPU."""
    floats = tuple(array.astype(jnp.float32) for array in (x, steps, rates, write, read))
    scan = _fused if target.current().on_cpu else plain_scan
    return scan(floats, positions.astype(jnp.int32)).astype(x.dtype)


def plain_scan(floats: _Arrays, positions: jax.Array) -> jax.Array:
    """`read · h`, where each event sets `h = exp(-steps * rates) * h + steps * x * write`.

    `x`, `steps` and the result are `[rows, length, channels]`, `write` and `read` are
    `[rows, length, state]`, and `rates` and each `h` are `[state, channels]`. Each round doubles
    the events that an `h` has taken in, so there is no loop to compile or to export.
    """
    x, steps, rates, write, read = floats
    retention = jnp.where(positions[..., None, None] > 0, jnp.exp(-steps[:, :, None] * rates), 0)
    h = (steps * x)[:, :, None] * write[..., None]
    for back in (1 << power for power in range((x.shape[1] - 1).bit_length())):
        h = h + retention * _delayed(h, back)
        retention = retention * _delayed(retention, back)
    return (h * read[..., None]).sum(2)


def _delayed(x: jax.Array, events: int) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(x[:, :events]), x[:, :-events]], 1)


@jax.custom_vjp
def _fused(floats: _Arrays, positions: jax.Array) -> jax.Array:
    return calling.call(scan_cpu.forward, [floats[0].shape], *floats, positions)[0]


def _backward(inputs: tuple[_Arrays, jax.Array], d_y: jax.Array) -> tuple[_Arrays, None]:
    floats, positions = inputs
    x, steps, rates, write, read = floats
    shapes = [x.shape, steps.shape, (len(x), *rates.shape), write.shape, read.shape]
    gradients = calling.call(scan_cpu.backward, shapes, *floats, positions, d_y)
    d_x, d_steps, d_rates_by_row, d_write, d_read = gradients
    return (d_x, d_steps, d_rates_by_row.sum(0), d_write, d_read), None


_fused.defvjp(lambda *inputs: (_fused(*inputs), inputs), _backward)
