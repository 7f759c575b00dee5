"""What the learned sequence models share. They differ only in how they mix a window's events."""

import abc
import math
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.config import bounded, with_defaults
from recpod.errors import RecpodError
from recpod.models.base import DataStats, ItemVectors, ModelConfig, SequenceModel
from recpod.ops.dropout import Dropout
from recpod.ops.norms import l2_normalize
from recpod.ops.scan import causal_convolution
from recpod.schema import REPEAT_SIGNALS, Layout


@dataclass(frozen=True)
class StackConfig(ModelConfig):
    """The `model.` settings of every model of histories. None is chosen from the data."""

    blocks: int | None = bounded(None, 1)
    """The number of blocks. Default: 4, or 2 for a sparse log. `hstu-rank` has 2 and `reranker` has
    1."""
    width: int = bounded(64, 1)
    """The width of the embeddings and the hidden states."""
    max_length: int | None = bounded(None, 1, below=2**20)
    """The most events of a history that the model reads. Default: enough for 99% of the histories,
    up to 200. `reranker` reads up to 24."""
    dropout: float | None = bounded(None, 0, below=1)
    """The dropout rate. Default: 0.2, or 0.35 for a sparse log. For `hstu-rank` and `reranker` it
    is 0.2 on any log."""

    def for_data(self, stats: DataStats) -> Self:
        # Long enough to hold nearly every history whole, and no longer.
        longest = int(np.quantile(stats.lengths, 0.99)) + 1
        return with_defaults(
            self,
            blocks=2 if stats.is_sparse else 4,
            max_length=min(math.ceil(longest / 32) * 32, 200),
            dropout=0.35 if stats.is_sparse else 0.2,
        )


@dataclass(frozen=True)
class EncoderConfig(StackConfig):
    """The `model.` settings of every `Encoder`. Give them by name."""

    temperature: float | None = bounded(None, above=0)
    """The softmax temperature. Default: 0.05, or 0.1 if the log is sparse or seen items are
    allowed."""
    repeat_term: bool | None = None
    """Whether to add a learned term to the scores of items that the user has had. Default: true if
    seen items are allowed."""
    tied: bool | None = None
    """Whether an item has the same embedding as an event and as a candidate. Default: true if the
    log is sparse or the table is pretrained."""

    def for_data(self, stats: DataStats) -> Self:
        return with_defaults(
            super().for_data(stats),
            temperature=0.1 if stats.is_sparse or stats.seen == "allow" else 0.05,
            repeat_term=stats.seen == "allow",
            tied=stats.is_sparse,
        )

    @property
    def masked_share(self) -> float:
        """The share of events that training hides, for a model that fills them in."""
        return 0.0

    @property
    def table_width(self) -> int:
        """An item's vector; unless `tied`, what it adds to that as a candidate; and its bias."""
        return self.width * (1 if self.tied else 2) + 1


@dataclass(frozen=True)
class HeadsConfig(StackConfig):
    heads: int = bounded(2, 1)
    """The number of attention heads. It must divide `model.width`."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise RecpodError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})."
            )


@dataclass(frozen=True)
class AttentionConfig(HeadsConfig, EncoderConfig):
    pass


class Encoder(SequenceModel):
    """The base class of a sequence model that predicts the next item. Implement `mix`.

    An item's score is its bias plus the scaled cosine between its embedding and the state that
    `mix` returns. With `repeat_term`, the state also weighs the user's earlier events with that
    item, so the model can tell a user who restocks from one who explores. The attribute `depth` is
    `config.blocks`.
    """

    def __init__(self, config: EncoderConfig, rngs: nnx.Rngs) -> None:
        assert config.blocks and config.max_length and config.temperature, "not yet chosen"
        self.max_length = config.max_length
        self.reads_recency = self.reads_time = bool(config.repeat_term)
        self.width, self.depth = config.width, config.blocks
        self.tied = config.tied
        self.rate = config.dropout or 0.0
        self.temperature = config.temperature
        self.repeat_term = (
            nnx.Linear(config.width, REPEAT_SIGNALS, kernel_init=nnx.initializers.zeros, rngs=rngs)
            if config.repeat_term
            else None
        )

    @abc.abstractmethod
    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        """Map the events' vectors to their states. Both have the shape `[rows, length, width]`.

        A row holds several users' windows, and each starts where `layout.positions` is 0. A state
        must not depend on another window or on a later event. For dropout, call `drop.at(n)(x)`,
        with a different `n` from 1 to 63 for each use.
        """

    def encode_items(self, vectors: jax.Array) -> ItemVectors:
        vector, bias = vectors[..., : self.width], vectors[..., -1]
        candidate = vector if self.tied else vector + vectors[..., self.width : -1]
        return ItemVectors(
            vector * self.width**0.5, l2_normalize(candidate, self.temperature), bias
        )

    def encode(
        self, events: ItemVectors, layout: Layout, seeds: jax.Array | None = None
    ) -> jax.Array:
        states = self.mix(events.as_event, layout, Dropout(self.rate, seeds))
        return l2_normalize(checkpoint_name(states, "states"))

    def repeat_weights(self, states: jax.Array) -> jax.Array | None:
        if self.repeat_term is None:
            return None
        return self.repeat_term(states * states.shape[-1] ** 0.5)


class Recent(nnx.Module):
    """For each event, a learned sum of so many `events` before it. At first they fade with age."""

    def __init__(self, events: int, width: int) -> None:
        back = jnp.arange(events + 1)[:, None]
        self.taps = nnx.Param(0.6 * 0.75**back * (back > 0) * jnp.ones(width))

    def __call__(self, x: jax.Array, layout: Layout) -> jax.Array:
        return causal_convolution(x, self.taps[...], layout.positions)


class Positions(nnx.Module):
    """Adds a learned vector for each place in a window."""

    def __init__(self, config: StackConfig, rngs: nnx.Rngs) -> None:
        assert config.max_length
        shape = config.max_length, config.width
        self.vectors = nnx.Param(nnx.initializers.xavier_normal()(rngs(), shape))

    def __call__(self, x: jax.Array, places: jax.Array) -> jax.Array:
        # In float32, because the gradient of each place adds up many windows.
        return (x + self.vectors[...].astype(jnp.float32)[places]).astype(x.dtype)
