"""HSTU (Zhai et al. 2024, arXiv:2402.17152)."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from recpod.config import bounded
from recpod.models.sequence.encoder import AttentionConfig, Encoder, Positions, Recent
from recpod.ops.block import Weights, hstu_block
from recpod.ops.dropout import Dropout
from recpod.schema import UNTIMED_BUCKET, Layout

_small = nnx.initializers.normal(0.02)


@dataclass(frozen=True)
class HSTUConfig(AttentionConfig):
    """The `model.` settings of `hstu`."""

    time_bias: bool | None = None
    shortcut: int | None = bounded(None, 0, below=64)


class Block(nnx.Module):
    """The weights of one sequential transduction unit."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, xavier = config.width, nnx.initializers.xavier_uniform()
        self.uvqk = nnx.Param(_small(rngs(), (4, width, width)))
        self.out = nnx.Param(xavier(rngs(), (width, width)))
        self.out_bias = nnx.Param(nnx.initializers.zeros(rngs(), (width,)))
        self.position_bias = nnx.Param(_small(rngs(), (config.max_length,)))
        self.time_bias = (
            nnx.Param(_small(rngs(), (UNTIMED_BUCKET + 1,))) if config.time_bias else None
        )

    @property
    def weights(self) -> Weights:
        own = self.uvqk, self.out, self.out_bias, self.position_bias
        by_time = None if self.time_bias is None else self.time_bias[...]
        return Weights(*(weight[...] for weight in own), by_time)  # type: ignore[call-arg]


class HSTU(Encoder):
    """Gated pointwise attention, with biases for the distance in events and in time.

    The `shortcut` adds a fading sum of the latest events to the state, which on a sparse log the
    gates would be slow to learn.
    """

    def __init__(self, config: HSTUConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.heads, self.positions = config.heads, Positions(config, rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(self.depth)])
        self.shortcut = Recent(config.shortcut, config.width) if config.shortcut else None

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        events, x = x, drop(self.positions(x, layout.positions))
        for depth, block in enumerate(self.blocks, 1):
            x = hstu_block(x, block.weights, self.heads, layout, drop.at(depth), f"block{depth}")
        return x if self.shortcut is None else x + self.shortcut(drop(events), layout)
