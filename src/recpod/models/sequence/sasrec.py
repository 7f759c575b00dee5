"""SASRec (Kang and McAuley 2018, arXiv:1808.09781), trained by softmax as in arXiv:2309.07602."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from recpod.config import bounded
from recpod.models.sequence.encoder import AttentionConfig, Encoder, Positions
from recpod.models.sequence.transformer import Layer, same_window
from recpod.ops.dropout import Dropout
from recpod.schema import Layout


@dataclass(frozen=True)
class SASRecConfig(AttentionConfig):
    """The `model.` settings of `sasrec`."""

    expansion: int = bounded(2, 1)
    """The width of a block's inner layers, as a multiple of `model.width`."""


class SASRec(Encoder):
    """A causal Transformer."""

    def __init__(self, config: SASRecConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.positions = Positions(config, rngs)
        self.blocks = nnx.List([Layer(config, config.expansion, rngs) for _ in range(self.depth)])

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        slots = jnp.arange(x.shape[1])
        visible = same_window(layout) & (slots <= slots[:, None])
        x = drop(self.positions(x, layout.positions))
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, visible, drop.at(depth), f"block{depth}")
        return x
