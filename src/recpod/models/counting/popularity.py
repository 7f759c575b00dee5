"""The model that only counts. Its item table holds one number: the item's training events."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from recpod.models.base import ItemVectors, SequenceModel
from recpod.schema import Layout


@dataclass(frozen=True)
class PopularityConfig:
    """`popularity` has no settings."""


class Popularity(SequenceModel):
    """The same ranking for everyone: an item's score is its count."""

    max_length = 1

    def encode_items(self, vectors: jax.Array) -> ItemVectors:
        return ItemVectors(vectors, vectors, jnp.zeros(vectors.shape[:-1]))

    def encode(
        self, events: ItemVectors, layout: Layout, seeds: jax.Array | None = None
    ) -> jax.Array:
        return jnp.ones_like(events.as_event)
