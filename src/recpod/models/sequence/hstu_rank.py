"""HSTU for ranking (Zhai et al. 2024, arXiv:2402.17152): what will the user do with this item?

The paper gives an item and its actions a token each. Here an event's token holds its item, and the
item and the actions of the event before, so a window is half as long.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.models.sequence.encoder import HeadsConfig, Positions
from recpod.models.sequence.hstu import Block
from recpod.ops.attention import candidate_attention
from recpod.ops.block import around_attention, hstu_block, projections
from recpod.ops.dropout import Dropout
from recpod.ops.norms import layer_norm
from recpod.schema import AnyArray, Layout

Memory = list[tuple[jax.Array, jax.Array]]
"""Each block's keys and values for a history."""


@dataclass(frozen=True)
class HSTURankConfig(HeadsConfig):
    """The `model.` settings of `hstu-rank`."""

    time_bias: bool | None = None


class Tokens(NamedTuple):
    """Over `[rows, length]`. A row of the item table is a vector, then a bias for each action."""

    items: AnyArray
    earlier: AnyArray
    signs: AnyArray  # of the earlier event's actions; 0 where there is none
    layout: Layout


class HSTURank(nnx.Module):
    def __init__(self, config: HSTURankConfig, actions: int, rngs: nnx.Rngs) -> None:
        assert config.blocks and config.max_length, "not yet chosen"
        self.width, self.heads, self.actions = config.width, config.heads, actions
        self.max_length, self.rate = config.max_length, config.dropout or 0.0
        self.positions = Positions(config, rngs)
        self.gate = nnx.Linear(actions + 1, config.width, use_bias=False, rngs=rngs)
        small = nnx.initializers.normal(0.1)
        self.action = nnx.Linear(actions + 1, config.width, kernel_init=small, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.blocks)])
        self.head = nnx.Linear(config.width, actions, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, tokens: Tokens, seeds: jax.Array | None = None) -> jax.Array:
        """The logits `[rows, length, actions]` of each event, from its window's earlier ones."""
        return self._logits(self._levels(tokens, Dropout(self.rate, seeds))[-1], tokens)

    def remember(self, history: Tokens) -> Memory:
        levels = zip(self._levels(history, Dropout(0, None)), self.blocks, strict=False)
        own = (projections(x, block.weights, "") for x, block in levels)
        return [(k, v) for _, v, _, k in own]

    def rank(self, memory: Memory, times: jax.Array, candidates: Tokens) -> jax.Array:
        """M-FALCON: each candidate's logits as if it alone came next, after the row's history.

        `times` are the history's, and the candidates' position is its length.
        """
        x = self._embed(candidates)
        for block, kept in zip(self.blocks, memory, strict=True):
            attend = partial(candidate_attention, kept, times, block.weights[3:], candidates.layout)
            x = around_attention(x, block.weights, self.heads, attend, Dropout(0, None), "")
        return self._logits(x, candidates)

    def _levels(self, tokens: Tokens, drop: Dropout) -> list[jax.Array]:
        """Each block's input, and then the last one's output."""
        levels, layout = [drop(self._embed(tokens))], tokens.layout
        for depth, block in enumerate(self.blocks, 1):
            own = block.weights, self.heads, layout, drop.at(depth)
            levels.append(hstu_block(levels[-1], *own, f"block{depth}"))
        return levels

    def _embed(self, tokens: Tokens) -> jax.Array:
        items, earlier = (own[..., : self.width] * self.width**0.5 for own in tokens[:2])
        signs = jnp.concatenate([tokens.signs, abs(tokens.signs[..., :1])], -1).astype(items.dtype)
        x = items + self.gate(signs) * earlier + self.action(signs)
        return self.positions(x, tokens.layout.positions)

    def _logits(self, x: jax.Array, tokens: Tokens) -> jax.Array:
        logits = self.head(layer_norm(checkpoint_name(x, "states")))
        return (logits + tokens.items[..., self.width :]).astype(jnp.float32)
