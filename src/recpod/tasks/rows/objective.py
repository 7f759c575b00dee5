"""The loss of predicting a row's label."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from recpod.models.base import RankingModel
from recpod.models.registry import Loss
from recpod.schema import RESERVED_ROWS, AnyArray, Feature, Pooling, TableShape
from recpod.tasks.rows.batches import ONE_HOT, RowBatches, RowInputs


def amount_loss(logits: jax.Array, amounts: AnyArray) -> jax.Array:
    """A row counts once as a negative and by its amount as a positive, so the best odds are the
    expected amount. Unlike Poisson's loss, it has no exponential that could overflow."""
    return (amounts * jax.nn.softplus(-logits) + jax.nn.softplus(logits)) / 2


class RowObjective:
    """Binary cross-entropy, summed over the labels. See `Objective`.

    `sizes` counts each table's keys. With several labels, `is_amount` has an entry for each.
    """

    targets_per_row = logits_per_row = 1

    def __init__(
        self,
        create_model: Callable[[nnx.Rngs], RankingModel],
        batches: RowBatches,
        sizes: Mapping[str, int],
        pooling: Mapping[str, Pooling | None],
        width: int,
        loss: Loss | None = None,
        is_amount: np.ndarray | None = None,
    ) -> None:
        self.create_model, self.batches = create_model, batches
        self._width, self._is_amount = width, is_amount
        self._loss = loss or optax.sigmoid_binary_cross_entropy
        self.tables = tuple(
            TableShape(name, RESERVED_ROWS + size, width) for name, size in sizes.items()
        )
        one_hot = tuple(name for name in sizes if not pooling[name])
        bags = tuple(Feature(name, (name,), pooling[name]) for name in sizes if pooling[name])
        self.features = (Feature(ONE_HOT, one_hot), *bags) if one_hot else bags

    def loss(
        self, model: RankingModel, vectors: dict[str, jax.Array], inputs: RowInputs
    ) -> jax.Array:
        rows = len(inputs.labels)
        parts = [vectors[f.name].reshape(rows, -1, self._width) for f in self.features]
        joined = jnp.concatenate(parts or [jnp.zeros((rows, 0, self._width))], 1)
        logits = model(inputs.numbers.astype(joined.dtype), joined).astype(jnp.float32)
        losses = self._loss(logits, inputs.labels)
        if self._is_amount is not None and len(self._is_amount) > 1:
            losses = jnp.where(self._is_amount, amount_loss(logits, inputs.labels), losses).sum(-1)
        if inputs.penalties is not None:
            losses += (inputs.penalties * (parts[0].astype(jnp.float32) ** 2).sum(-1)).sum(-1) / 2
        return (losses * inputs.weights).sum()
