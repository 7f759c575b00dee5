"""What the models of actions share. They differ only in how they mix a window's events.

HSTU's paper gives an item and its actions a token each. Here an event's token holds its item, and
the item and the actions of the event before, so a window is half as long.
"""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.config import with_defaults
from recpod.models.base import DataStats
from recpod.models.sequence.encoder import Positions, StackConfig
from recpod.ops.dropout import Dropout
from recpod.ops.norms import layer_norm
from recpod.schema import AnyArray, Layout

NO_DROPOUT = Dropout(0, None)


@dataclass(frozen=True)
class ActionConfig(StackConfig):
    """The `model.` settings of every `ActionEncoder`."""

    def for_data(self, stats: DataStats) -> Self:
        """A label says less than a next item does, so a deeper model would learn it by heart."""
        shallow = with_defaults(self, blocks=2, dropout=0.2)
        return super(ActionConfig, shallow).for_data(stats)


class Tokens(NamedTuple):
    """Over `[rows, length]`. A row of the item table is a vector, then a bias for each action."""

    items: AnyArray
    earlier: AnyArray
    signs: AnyArray  # of the earlier event's actions; 0 where there is none
    layout: Layout
    sides: AnyArray | None = None  # a vector of the user's attributes and the event's context


class ActionEncoder(nnx.Module, abc.ABC):
    """The base class of a model that predicts each action on an item. Implement `mix`."""

    reads_time = False
    """Whether its scores depend on times. For a plugin, recpod also tries it out."""

    def __init__(self, config: ActionConfig, actions: int, rngs: nnx.Rngs) -> None:
        assert config.blocks and config.max_length, "not yet chosen"
        self.width, self.depth = config.width, config.blocks
        self.actions = actions
        self.max_length = config.max_length
        self.rate = config.dropout or 0.0
        self.positions = Positions(config, rngs)
        self.gate = nnx.Linear(actions + 1, config.width, use_bias=False, rngs=rngs)
        small, zeros = nnx.initializers.normal(0.1), nnx.initializers.zeros
        self.action = nnx.Linear(actions + 1, config.width, kernel_init=small, rngs=rngs)
        # The head starts at zero, so it takes nothing from the run's random stream.
        self.head = nnx.Linear(config.width, actions, kernel_init=zeros, rngs=nnx.Rngs(0))

    @abc.abstractmethod
    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        """Map tokens to states, both `[rows, length, width]`. The rules of `Encoder.mix` apply."""

    def __call__(self, tokens: Tokens, seeds: jax.Array | None = None) -> jax.Array:
        """The logits `[rows, length, actions]` of each event, from its window's earlier ones."""
        drop = Dropout(self.rate, seeds)
        return self._logits(self.mix(drop(self._embed(tokens)), tokens.layout, drop), tokens)

    def remember(self, history: Tokens) -> Any:
        """The arrays that `rank` needs of one history."""
        return self._embed(history), history.layout

    def rank(self, memory: Any, candidates: Tokens) -> jax.Array:
        """The logits `[1, n, actions]` of each candidate, as if it alone came after the history.

        This takes a pass over the window for each candidate. A subclass may know a faster way.
        """
        history, history_layout = memory
        count, length = candidates.items.shape[1], history.shape[1]
        is_candidate = jnp.arange(length) == candidates.layout.positions

        def appended(past: jax.Array, candidate: jax.Array) -> jax.Array:
            mask = is_candidate.reshape(1, length, *[1] * (past.ndim - 2))
            return jnp.broadcast_to(jnp.where(mask, candidate, past), (count, *past.shape[1:]))

        x = appended(history, self._embed(candidates).swapaxes(0, 1))
        layout = jax.tree.map(appended, history_layout, candidates.layout)
        states = jnp.where(is_candidate[..., None], self.mix(x, layout, NO_DROPOUT), 0).sum(1)
        return self._logits(states[None], candidates)

    def _embed(self, tokens: Tokens) -> jax.Array:
        items = tokens.items[..., : self.width] * self.width**0.5
        earlier = tokens.earlier[..., : self.width] * self.width**0.5
        has_earlier = abs(tokens.signs[..., :1])
        signs = jnp.concatenate([tokens.signs, has_earlier], -1).astype(items.dtype)
        x = items + self.gate(signs) * earlier + self.action(signs)
        return self.positions(x, tokens.layout.positions)

    def _logits(self, states: jax.Array, tokens: Tokens) -> jax.Array:
        states = layer_norm(checkpoint_name(states, "states"))
        if tokens.sides is not None:
            states += tokens.sides * (1 + tokens.items[..., : self.width] * self.width**0.5)
        logits = self.head(states)
        return (logits + tokens.items[..., self.width :]).astype(jnp.float32)
