"""HSTU for ranking (Zhai et al. 2024, arXiv:2402.17152): what will the user do with this item?"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
from flax import nnx

from recpod.config import with_defaults
from recpod.models.base import DataStats
from recpod.models.sequence.action_encoder import NO_DROPOUT, ActionConfig, ActionEncoder, Tokens
from recpod.models.sequence.encoder import HeadsConfig
from recpod.models.sequence.hstu import Block, choose_time_bias
from recpod.ops.attention import candidate_attention
from recpod.ops.block import around_attention, hstu_block, projections
from recpod.ops.dropout import Dropout
from recpod.schema import Layout


@dataclass(frozen=True)
class HSTURankConfig(HeadsConfig, ActionConfig):
    """The `model.` settings of `hstu-rank`."""

    time_bias: bool | None = None
    """Whether attention uses the time between events. An event's time can give away its actions.
    Default: `false`."""

    def for_data(self, stats: DataStats) -> Self:
        """An event's time can give its actions away: a purchase follows its view by seconds."""
        choose_time_bias(self.time_bias, stats)
        return with_defaults(super().for_data(stats), time_bias=False)


class KeyValueCache(NamedTuple):
    """Each block's keys and values for a history, and the history's times."""

    blocks: list[tuple[jax.Array, jax.Array]]
    times: jax.Array


class HSTURank(ActionEncoder):
    """It scores candidates as the paper's M-FALCON does: over keys and values computed once."""

    def __init__(self, config: HSTURankConfig, actions: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, actions, rngs)
        self.heads = config.heads
        self.reads_time = bool(config.time_bias)
        self.blocks = nnx.List([Block(config, config.time_bias, rngs) for _ in range(self.depth)])

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        for depth, block in enumerate(self.blocks, 1):
            x = hstu_block(x, block.weights, self.heads, layout, drop.at(depth), f"block{depth}")
        return x

    def remember(self, history: Tokens) -> KeyValueCache:
        x, cached = self._embed(history), []
        for block in self.blocks:
            _, values, _, keys = projections(x, block.weights, "")
            cached.append((keys, values))
            x = hstu_block(x, block.weights, self.heads, history.layout, NO_DROPOUT, "")
        return KeyValueCache(cached, history.layout.times)

    def rank(self, memory: KeyValueCache, candidates: Tokens) -> jax.Array:
        x = self._embed(candidates)
        for block, cached in zip(self.blocks, memory.blocks, strict=True):
            biases = block.weights[3:]
            attend = partial(candidate_attention, cached, memory.times, biases, candidates.layout)
            x = around_attention(x, block.weights, self.heads, attend, NO_DROPOUT, "")
        return self._logits(x, candidates)
