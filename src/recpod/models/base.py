"""What the tasks ask of a model. A model is pure math: it knows no table, device or file.

In training, a neural model's weights and inputs may be bfloat16. It names the results of its
matrix products with `checkpoint_name`, for remat.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, final

import jax
import numpy as np
from flax import nnx

from recpod.config import bounded
from recpod.ops.scores import logits_of
from recpod.schema import AnyArray, Layout, Repeats, Seen

Weights = Mapping[str, np.ndarray]
"""A model's arrays by name, as a bundle stores them."""


@dataclass(frozen=True)
class DataStats:
    """The facts about the training data that default settings depend on."""

    has_times: bool
    """Whether the data has times."""
    features: int = 0
    """For labelled rows, the number of feature columns."""
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For an event log, the number of training events in each history."""
    items: int = 0
    """For an event log, the number of items."""
    seen: Seen = "exclude"
    """For an event log, the rule for seen items: `exclude` or `allow`."""

    @property
    def targets(self) -> int:
        """The events that follow another event of their history."""
        return int(np.maximum(self.lengths - 1, 0).sum())

    @property
    def is_sparse(self) -> bool:
        return self.targets < 50 * self.items


@dataclass(frozen=True)
class ModelConfig:
    """The base class of all `model.` settings. Add yours as the fields of a frozen dataclass."""

    def for_data(self, stats: DataStats) -> Self:
        """Override it to return a copy with defaults that depend on the data."""
        return self


@dataclass(frozen=True)
class RankingConfig(ModelConfig):
    """The `model.` settings of every `RankingModel`. Any other dataclass works too, if it has a
    `width` with a default."""

    width: int = bounded(16, 1)
    """The width of every embedding table. Default: 32 for 20,000 to 2M training rows with up to 128
    columns, and otherwise 16."""


class ItemVectors(NamedTuple):
    """Items as a sequence model sees them. All three share their leading axes."""

    as_event: AnyArray
    as_candidate: AnyArray
    bias: AnyArray


class SequenceModel(nnx.Module, abc.ABC):
    """Scores the item after each event of a history, by a dot product that an index can search."""

    max_length: int
    """The most events it reads."""

    reads_time = False
    """Whether its scores depend on times. For a plugin, recpod also tries it out."""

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
    """The base class of a model that gives the probability of a labelled row.

    Implement `__init__(config, numbers, tables, rngs)` and `__call__`. If the constructor also
    takes `labels`, the model can learn that many labels, and returns `[batch, labels]`.
    """

    history_attention: Callable[[Any], tuple[jax.Array, jax.Array]]
    """recpod sets it where rows have a history, and counts its results among the inputs."""

    @abc.abstractmethod
    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        """Map numbers `[batch, n]` and embeddings `[batch, tables, width]` to logits `[batch]`."""


class Interactions(NamedTuple):
    """The training targets that `FittedModel.fit` receives, by user and oldest first.

    Returns and dislikes are left out.
    """

    items: np.ndarray
    """Each event's item, numbered from 0."""
    seconds: np.ndarray | None
    """Each event's time in seconds, or None if the log has no times."""
    starts: np.ndarray
    """User `u` has the events from `starts[u]` to `starts[u + 1]`."""
    counts: np.ndarray
    """Each item's number of events, in falling order. An item that was only disliked has 0."""


class History(NamedTuple):
    """The history that `FittedModel.score` receives. It has at least one event."""

    items: np.ndarray
    """The user's items, oldest first."""
    seconds: np.ndarray | None
    """Each event's time in seconds, or None."""
    request_time: int | None
    """The time of the request in seconds, or None."""


class Grid(NamedTuple):
    """The values of a setting that tuning may try, in rising or falling order of their effect."""

    values: Sequence[float]
    first: int = 0
    """The index of the value that is tried first, and that is kept unless another scores better."""
    needs_fit: bool = True
    """False if only `score` reads the setting."""


class Fitted(abc.ABC):
    """A model that is fitted in one call, with no gradients."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, config: Any, events: Interactions) -> Weights:
        """Learn from the events, and return all that `score` needs as a dict of NumPy arrays."""

    @classmethod
    def grids(cls, config: Any, events: Interactions) -> dict[str, Grid]:
        """The settings that are tuned if they are left as None, in the order of tuning."""
        return {}

    @classmethod
    def fitter(cls, config: Any, events: Interactions) -> Callable[[Any], Weights]:
        """`fit` for configs that differ from `config` only in `grids`, and so may share work."""
        return lambda candidate: cls.fit(candidate, events)


class FittedModel(Fitted):
    """The base class of a next-item model without gradients. Implement `fit` and `score` in NumPy.

    `score` finds the arrays that `fit` returned in `self.weights`. Set the class attribute
    `reads_time = True` to receive a history's times.
    """

    reads_time = False
    """A history is given its times only if this is true."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.config = config
        self.weights = weights

    @abc.abstractmethod
    def score(self, history: History) -> np.ndarray:
        """Return a finite score for each item. Higher is better. It must be thread-safe."""

    def score_empty(self) -> np.ndarray | None:
        """Override it to score an empty history. With None, items are scored by their counts."""
        return None
