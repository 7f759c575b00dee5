"""HSTU (Zhai et al. 2024, arXiv:2402.17152)."""

from dataclasses import dataclass
from typing import Self

import jax
from flax import nnx

from recpod.config import bounded, with_defaults
from recpod.errors import RecpodError
from recpod.models.base import DataStats
from recpod.models.sequence.encoder import AttentionConfig, Encoder, Positions, Recent, StackConfig
from recpod.ops.block import BlockWeights, hstu_block
from recpod.ops.dropout import Dropout
from recpod.schema import UNTIMED_BUCKET, Layout

_small = nnx.initializers.normal(0.02)


@dataclass(frozen=True)
class HSTUConfig(AttentionConfig):
    """The `model.` settings of `hstu`."""

    time_bias: bool | None = None
    """Whether attention uses the time between events. Default: true if the log has times."""
    shortcut: int | None = bounded(None, 0, below=64)
    """The number of latest events whose learned, decaying sum is added to the state. Default: 9 if
    the log is sparse and seen items are excluded, and otherwise 0."""

    def for_data(self, stats: DataStats) -> Self:
        # Where items repeat, the shortcut would compete with the repeat term.
        shortcut = 9 if stats.is_sparse and stats.seen == "exclude" else 0
        time_bias = choose_time_bias(self.time_bias, stats)
        return with_defaults(super().for_data(stats), time_bias=time_bias, shortcut=shortcut)


def choose_time_bias(setting: bool | None, stats: DataStats) -> bool:
    if setting and not stats.has_times:
        raise RecpodError("model.time_bias needs a time column. Name one with --time-col.")
    return stats.has_times


class Block(nnx.Module):
    """The weights of one sequential transduction unit."""

    def __init__(self, config: StackConfig, time_bias: bool | None, rngs: nnx.Rngs) -> None:
        assert config.max_length
        width, xavier = config.width, nnx.initializers.xavier_uniform()
        self.uvqk = nnx.Param(_small(rngs(), (4, width, width)))
        self.out = nnx.Param(xavier(rngs(), (width, width)))
        self.out_bias = nnx.Param(nnx.initializers.zeros(rngs(), (width,)))
        self.position_bias = nnx.Param(_small(rngs(), (config.max_length,)))
        self.time_bias = nnx.Param(_small(rngs(), (UNTIMED_BUCKET + 1,))) if time_bias else None

    @property
    def weights(self) -> BlockWeights:
        time_bias = None if self.time_bias is None else self.time_bias[...]
        return BlockWeights(
            self.uvqk[...], self.out[...], self.out_bias[...], self.position_bias[...], time_bias
        )


class HSTU(Encoder):
    """Gated pointwise attention, with biases for the distance in events and in time.

    The `shortcut` adds a fading sum of the latest events to the state, which on a sparse log the
    gates would be slow to learn.
    """

    def __init__(self, config: HSTUConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.heads = config.heads
        self.reads_time |= bool(config.time_bias)
        self.positions = Positions(config, rngs)
        self.blocks = nnx.List([Block(config, config.time_bias, rngs) for _ in range(self.depth)])
        self.shortcut = Recent(config.shortcut, config.width) if config.shortcut else None

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        events, x = x, drop(self.positions(x, layout.positions))
        for depth, block in enumerate(self.blocks, 1):
            x = hstu_block(x, block.weights, self.heads, layout, drop.at(depth), f"block{depth}")
        return x if self.shortcut is None else x + self.shortcut(drop(events), layout)
