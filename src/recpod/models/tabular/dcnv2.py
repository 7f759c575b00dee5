"""DCNv2, stacked, with low-rank cross layers (Wang et al. 2021, arXiv:2008.13535)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.config import bounded
from recpod.models.base import RankingConfig, RankingModel
from recpod.models.tabular.mlp import MLP, top_and_head


@dataclass(frozen=True)
class DCNv2Config(RankingConfig):
    """The `model.` settings of `dcnv2`. The bottom MLP ends in `width`, the top one in a logit."""

    bottom: tuple[int, ...] = bounded((64,), 1)
    """The sizes of the hidden layers in the bottom MLP."""
    top: tuple[int, ...] = bounded((256, 64), 1)
    """The sizes of the hidden layers in the top MLP."""
    cross_layers: int = bounded(2, 0)
    """The number of cross layers."""
    rank: int = bounded(32, 1)
    """The rank of each cross layer."""
    linear: bool = True
    """Whether to add a linear term over the embeddings."""


class Cross(nnx.Module):
    """`x0 * (V U x + b) + x`."""

    def __init__(self, size: int, rank: int, rngs: nnx.Rngs) -> None:
        self.down = nnx.Linear(size, rank, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(rank, size, rngs=rngs)

    def __call__(self, x0: jax.Array, x: jax.Array, depth: int) -> jax.Array:
        down = checkpoint_name(self.down(x), f"cross{depth}/down")
        return x0 * checkpoint_name(self.up(down), f"cross{depth}/up") + x


class DCNv2(RankingModel):
    """Cross layers and then an MLP over all vectors side by side, plus a first-order term."""

    def __init__(
        self, config: DCNv2Config, numbers: int, tables: int, rngs: nnx.Rngs, labels: int = 1
    ) -> None:
        size = (tables + bool(numbers)) * config.width
        self.bottom = (
            MLP("bottom", [numbers, *config.bottom, config.width], rngs) if numbers else None
        )
        self.cross = nnx.List([Cross(size, config.rank, rngs) for _ in range(config.cross_layers)])
        self.top, self.head = top_and_head([size, *config.top], labels, rngs)
        self.linear = nnx.Linear(size, labels, rngs=rngs) if config.linear else None

    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        if self.bottom is not None:
            vectors = jnp.concatenate([self.bottom(dense)[:, None], vectors], 1)
        x = x0 = vectors.reshape(vectors.shape[0], -1)
        for depth, layer in enumerate(self.cross, 1):
            x = layer(x0, x, depth)
        logits = self.head(self.top(x))
        if self.linear is not None:
            logits += self.linear(x0)
        return logits[:, 0] if logits.shape[1] == 1 else logits
