"""The two kinds of model. Both are pure math over vectors: no table, mesh, optimizer or file.

In training, their weights and inputs may be bfloat16. They name the results of their matrix
products with `checkpoint_name`, for remat.
"""

import abc
from typing import NamedTuple, final

import jax
from flax import nnx

from recpod.ops.scores import logits_of
from recpod.schema import AnyArray, Layout, Repeats


class ItemVectors(NamedTuple):
    """Items as a sequence model sees them. All three share their leading axes."""

    as_event: AnyArray
    as_candidate: AnyArray
    bias: AnyArray


class SequenceModel(nnx.Module, abc.ABC):
    """Scores the item after each event of a history, by a dot product that an index can search."""

    max_length: int
    """The most events it reads."""

    reads_recency = False
    """Whether it has `repeat_weights`, for which `score` needs `Repeats.age` and `Repeats.gap`."""

    fills_in = False
    """If true, a state scores its own event's item and not the next. Such events are given with a
    vector of zeros, and a history to recommend for gets one more at its end."""

    @abc.abstractmethod
    def encode_items(self, vectors: jax.Array) -> ItemVectors:
        """From rows of the item table, `[..., table width]`."""

    @abc.abstractmethod
    def encode(
        self, events: ItemVectors, layout: Layout, seeds: jax.Array | None = None
    ) -> jax.Array:
        """The user's state after each event, `[rows, length, width]`.

        `seeds`, one uint32 for each row, turns dropout on.
        """

    def repeat_weights(self, states: jax.Array) -> jax.Array | None:
        """What each state adds to a logit for each of `repeat_signals`."""
        return None

    @final
    def score(self, states: jax.Array, candidates: ItemVectors, repeats: Repeats) -> jax.Array:
        """States `[..., t, width]` against candidates `[..., n]`: logits `[..., t, n]`."""
        by_signal = self.repeat_weights(states)
        return logits_of(states, candidates.as_candidate, candidates.bias, by_signal, repeats)


class RankingModel(nnx.Module, abc.ABC):
    """Gives the probability of one labelled row."""

    @abc.abstractmethod
    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        """Logits `[batch]`, from numbers `[batch, n]` and vectors `[batch, tables, width]`."""
