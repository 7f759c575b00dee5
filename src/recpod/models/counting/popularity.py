"""The same ranking for everyone: an item's score is its number of training events."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recpod.models.base import (
    Fitted,
    Interactions,
    ItemVectors,
    ModelConfig,
    SequenceModel,
    Weights,
)
from recpod.schema import Layout


class Popularity(SequenceModel, Fitted):
    """The item table of a fitted model holds each item's count, so this one needs no weights."""

    max_length = 1

    def __init__(self, config: ModelConfig | None = None, rngs: nnx.Rngs | None = None) -> None:
        pass

    @classmethod
    def fit(cls, config: ModelConfig, events: Interactions) -> Weights:
        return {}

    def encode_items(self, vectors: jax.Array) -> ItemVectors:
        return ItemVectors(vectors, vectors, jnp.zeros(vectors.shape[:-1]))

    def encode(
        self, events: ItemVectors, layout: Layout, seeds: jax.Array | None = None
    ) -> jax.Array:
        return jnp.ones_like(events.as_event)


def tie_breaks(counts: np.ndarray) -> np.ndarray:
    """Fractions that order items by popularity where their whole-number scores are equal."""
    return counts / (2 * counts.max())
