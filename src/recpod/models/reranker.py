"""The second stage of a two-stage model: a look at each candidate beside the user's history.

Unlike a retriever, it attends from the candidate over the history (DIN: Zhou et al. 2018,
arXiv:1706.06978). That says more than one dot product can, and is too dear for a whole catalogue.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx

from recpod.config import bounded, with_defaults
from recpod.models.base import DataStats
from recpod.models.sequence.encoder import StackConfig
from recpod.models.tabular.mlp import MLP
from recpod.ops.dropout import Dropout

AFFINITY, IS_TARGET, FIRST_GOAL = range(3)
"""The places of its outputs. Without goals it has only the first."""


@dataclass(frozen=True)
class RerankerConfig(StackConfig):
    """The `model.` settings of `reranker`."""

    width: int = bounded(32, 1)
    """The width of the embeddings and the hidden states."""
    candidates: int = bounded(200, 1, below=10_001)
    """The number of the retriever's candidates that are ranked."""

    def for_data(self, stats: DataStats) -> Self:
        length = min(int(stats.lengths.max()), 24)
        return with_defaults(self, blocks=1, max_length=length, dropout=0.2)


class Reranker(nnx.Module):
    """A row of its table is a vector, and then a bias for each output."""

    def __init__(self, config: RerankerConfig, goals: int, rngs: nnx.Rngs) -> None:
        assert config.blocks and config.max_length, "not yet chosen"
        self.width, self.max_length = config.width, config.max_length
        self.outputs, self.rate = count_outputs(goals), config.dropout or 0.0
        self.query = nnx.Param(jnp.eye(self.width))
        self.by_place = nnx.Param(jnp.linspace(0, -1.5, self.max_length))
        self.hidden = MLP("hidden", [4 * self.width, *[self.width] * config.blocks], rngs)
        self.head = nnx.Linear(self.width, self.outputs, rngs=rngs)

    def __call__(
        self,
        history: jax.Array,
        is_present: jax.Array,
        candidates: jax.Array,
        sides: jax.Array | None = None,
        seeds: jax.Array | None = None,
    ) -> jax.Array:
        """Logits `[rows, n, outputs]`, from `[rows, length]` events with the latest first, and
        `[rows, n]` candidates. `sides` is `[rows, width]`: the user's attributes and the context.
        """
        scale, drop = self.width**0.5, Dropout(self.rate, seeds)
        events = drop(history[..., : self.width] * scale)
        items = candidates[..., : self.width] * scale
        by_place = jnp.where(is_present, self.by_place[...], -30)[:, None]
        matches = items @ (events @ self.query[...]).mT / scale
        attended, recent = (_pooled(logits, events) for logits in (matches + by_place, by_place))
        sides = jnp.zeros_like(recent) if sides is None else sides[:, None]
        products = [items * other for other in (attended, recent, sides)]
        logits = self.head(self.hidden(jnp.concatenate([items, *products], -1)))
        affinity = sum(products[1:], products[0]).sum(-1, keepdims=True) / scale
        is_affinity = jnp.arange(self.outputs) == AFFINITY
        return (logits + candidates[..., self.width :] + affinity * is_affinity).astype(jnp.float32)


def count_outputs(goals: int) -> int:
    return FIRST_GOAL + goals if goals else 1


def _pooled(logits: jax.Array, events: jax.Array) -> jax.Array:
    """An empty slot also gets a share, and all of it where there is no event."""
    return jax.nn.softmax(jnp.pad(logits, [(0, 0), (0, 0), (0, 1)]))[..., :-1] @ events
