"""DLRM with the dot interaction (Naumov et al. 2019, arXiv:1906.00091)."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.config import bounded, with_defaults
from recpod.models.base import DataStats, RankingConfig, RankingModel
from recpod.models.tabular.mlp import MLP, top_and_head
from recpod.ops.interaction import interaction

_WIDE_FEATURES, _WIDE_VECTORS = 128, 64
"""A table with more features than the first has only as many vectors paired as the second."""


@dataclass(frozen=True)
class DLRMConfig(RankingConfig):
    """The `model.` settings of `dlrm`. The bottom MLP ends in `width`, the top one in a logit."""

    bottom: tuple[int, ...] = bounded((64,), 1)
    """The sizes of the hidden layers in the bottom MLP."""
    top: tuple[int, ...] = bounded((256, 64), 1)
    """The sizes of the hidden layers in the top MLP."""
    linear: bool = True
    """Whether to add a linear term over the embeddings."""
    max_vectors: int | None = bounded(None, 2)
    """The most vectors whose [pairs are multiplied](docs/models.md#dlrm-and-dcnv2). Default: all of
    them, or 64 if there are over 128 feature columns."""

    def for_data(self, stats: DataStats) -> Self:
        is_wide = stats.features > _WIDE_FEATURES
        return with_defaults(self, max_vectors=_WIDE_VECTORS) if is_wide else self


class DLRM(RankingModel):
    """An MLP over the dot products of all pairs of vectors, the numbers being one of them.

    `linear` adds a first-order term, which the dot products lack and small data needs.
    Pairs grow with the square of the columns. So a row with over `max_vectors` vectors first has
    them mixed into that many, by a learned linear map.
    """

    def __init__(
        self, config: DLRMConfig, numbers: int, tables: int, rngs: nnx.Rngs, labels: int = 1
    ) -> None:
        width, count = config.width, tables + bool(numbers)
        self.bottom = MLP("bottom", [numbers, *config.bottom, width], rngs) if numbers else None
        paired = min(count, config.max_vectors or count)
        self.mix = nnx.Linear(count, paired, use_bias=False, rngs=rngs) if paired < count else None
        sizes = [width + paired * (paired - 1) // 2, *config.top]
        self.top, self.head = top_and_head(sizes, labels, rngs)
        self.linear = nnx.Linear(count * width, labels, rngs=rngs) if config.linear else None

    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        if self.bottom is not None:
            vectors = jnp.concatenate([self.bottom(dense)[:, None], vectors], 1)
        paired = vectors if self.mix is None else self.mix(vectors.mT).mT
        logits = self.head(self.top(checkpoint_name(interaction(paired), "interaction")))
        if self.linear is not None:
            logits += self.linear(vectors.reshape(vectors.shape[0], -1))
        return logits[:, 0] if logits.shape[1] == 1 else logits
