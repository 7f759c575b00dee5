"""Mamba's two operations along packed rows. Neither looks past the start of an event's window."""

from typing import Any

import jax
import jax.numpy as jnp

from recpod.ops import target
from recpod.ops.cpu import calling as cpu
from recpod.ops.cpu import scan as scan_cpu


def causal_convolution(x: jax.Array, taps: jax.Array, positions: jax.Array) -> jax.Array:
    """For each channel of `[rows, length, channels]`, `taps[n]` times the event `n` back."""
    terms = (
        jnp.where(positions[..., None] >= back, _later(x, back), 0) * taps[back]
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
    floats = tuple(own.astype(jnp.float32) for own in (x, steps, rates, write, read))
    if target.current().on_cpu:
        return _fused(floats, positions.astype(jnp.int32)).astype(x.dtype)
    return plain_scan(*floats, positions).astype(x.dtype)


def plain_scan(*arrays: jax.Array) -> jax.Array:
    """`read · h`, where each event sets `h = exp(-steps * rates) * h + steps * x * write`.

    `x`, `steps` and the result are `[rows, length, channels]`, `write` and `read` are
    `[rows, length, state]`, and `rates` and each `h` are `[state, channels]`. Each round doubles
    the events that an `h` has taken in, so there is no loop to compile or to export.
    """
    x, steps, rates, write, read, positions = arrays
    kept = jnp.where(positions[..., None, None] > 0, jnp.exp(-steps[:, :, None] * rates), 0)
    h = (steps * x)[:, :, None] * write[..., None]
    for back in (1 << power for power in range((x.shape[1] - 1).bit_length())):
        h, kept = h + kept * _later(h, back), kept * _later(kept, back)
    return (h * read[..., None]).sum(2)


def _later(x: jax.Array, events: int) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(x[:, :events]), x[:, :-events]], 1)


@jax.custom_vjp
def _fused(floats: Any, positions: jax.Array) -> jax.Array:
    return cpu.call(scan_cpu.forward, [floats[0].shape], *floats, positions)[0]


def _backward(inputs: Any, d_y: jax.Array) -> Any:
    floats, positions = inputs
    shapes = [own.shape for own in floats]
    shapes[2] = len(d_y), *shapes[2]  # by row
    gradients = cpu.call(scan_cpu.backward, shapes, *floats, positions, d_y)
    return (*gradients[:2], gradients[2].sum(0), *gradients[3:]), None


_fused.defvjp(lambda *inputs: (_fused(*inputs), inputs), _backward)
