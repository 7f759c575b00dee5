"""BERT4Rec (Sun et al. 2019, arXiv:1904.06690)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from recpod.config import bounded
from recpod.models.sequence.encoder import AttentionConfig, Encoder, Positions, Recent
from recpod.models.sequence.transformer import Layer, same_window
from recpod.ops.dropout import Dropout
from recpod.schema import Layout


@dataclass(frozen=True)
class BERT4RecConfig(AttentionConfig):
    """The `model.` settings of `bert4rec`. The mask takes one of `max_length` slots."""

    max_length: int | None = bounded(None, 2, below=2**20)
    """The number of slots for a history, of which the mask takes one. Default: enough for 99% of
    the histories, up to 200."""
    expansion: int = bounded(2, 1)
    """The width of a block's inner layers, as a multiple of `model.width`."""
    masked: float = bounded(0.3, above=0, below=1)
    """The share of events that are masked in training."""

    @property
    def masked_share(self) -> float:
        return self.masked


class BERT4Rec(Encoder):
    """A Transformer that looks both ways, and fills in masked events.

    A mask says nothing itself, so each slot also starts with the events just before it.
    """

    fills_in = True

    def __init__(self, config: BERT4RecConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.positions, self.recent = Positions(config, rngs), Recent(4, config.width)
        self.blocks = nnx.List([Layer(config, config.expansion, rngs) for _ in range(self.depth)])

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        slots, visible = jnp.arange(x.shape[1]), same_window(layout)
        from_end = (visible & (slots > slots[:, None])).astype(jnp.int32).sum(-1)
        x = drop(self.positions(x + self.recent(x, layout), from_end))
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, visible, drop.at(depth), f"block{depth}")
        return x
