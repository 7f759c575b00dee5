"""Mamba4Rec (Liu et al. 2024, arXiv:2403.03900), over Mamba (Gu and Dao 2023, arXiv:2312.00752)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.config import bounded
from recpod.models.sequence.encoder import Encoder, EncoderConfig
from recpod.models.sequence.transformer import FeedForward
from recpod.ops.dropout import Dropout
from recpod.ops.norms import layer_norm
from recpod.ops.scan import causal_convolution, selective_scan
from recpod.schema import Layout

_TAPS = 4


@dataclass(frozen=True)
class Mamba4RecConfig(EncoderConfig):
    """The `model.` settings of `mamba4rec`."""

    expansion: int = bounded(2, 1)
    """The width of a block's inner layers, as a multiple of `model.width`."""
    state: int = bounded(16, 1)
    """The size of the recurrent state of each channel."""


class Block(nnx.Module):
    def __init__(self, config: Mamba4RecConfig, rngs: nnx.Rngs) -> None:
        width, inner = config.width, config.expansion * config.width
        self.rank, small = -(-width // 16), nnx.initializers.normal(0.02)
        self.up = nnx.Linear(width, 2 * inner, use_bias=False, rngs=rngs)
        self.taps = nnx.Param(nnx.initializers.normal(_TAPS**-0.5)(rngs(), (_TAPS, inner)))
        self.select = nnx.Linear(inner, self.rank + 2 * config.state, use_bias=False, rngs=rngs)
        self.step = nnx.Linear(self.rank, inner, rngs=rngs)
        self.step.bias = nnx.Param(jnp.log(jnp.expm1(jnp.geomspace(1e-3, 1e-1, inner))))
        self.log_rates = nnx.Param(jnp.log(jnp.arange(config.state) + jnp.ones((inner, 1))).T)
        self.skip = nnx.Param(jnp.ones(inner))
        self.down = nnx.Linear(inner, width, use_bias=False, kernel_init=small, rngs=rngs)
        self.feed_forward = FeedForward(width, config.expansion, rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, drop: Dropout, name: str) -> jax.Array:
        x = checkpoint_name(x, f"{name}/input")
        u, gate = jnp.split(checkpoint_name(self.up(layer_norm(x)), f"{name}/up"), 2, -1)
        u = jax.nn.silu(causal_convolution(u, self.taps[...], positions))
        low, both = jnp.split(self.select(u), [self.rank], -1)
        write, read = jnp.split(both, 2, -1)
        steps, rates = jax.nn.softplus(self.step(low)), jnp.exp(self.log_rates[...])
        y = checkpoint_name(selective_scan(u, steps, rates, write, read, positions), f"{name}/scan")
        x += drop.at(1)(self.down((y + u * self.skip[...]) * jax.nn.silu(gate)))
        return self.feed_forward(x, drop.at(2), name)


class Mamba4Rec(Encoder):
    """Selective state-space layers, whose cost is linear in the window's length."""

    def __init__(self, config: Mamba4RecConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(self.depth)])

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        x = drop(x)
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, layout.positions, drop.at(depth), f"block{depth}")
        return x
