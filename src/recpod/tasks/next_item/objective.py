"""What a step minimises: the next item of a history, an event's actions, or the label of a row."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from recpod.models.base import RankingModel, SequenceModel
from recpod.models.registry import Loss
from recpod.models.sequence.hstu_rank import HSTURank, HSTURankConfig, Tokens
from recpod.ops.scores import SoftmaxInputs, total_softmax_loss
from recpod.schema import RESERVED_ROWS, Feature, Pooling, Seen, TableShape
from recpod.tasks.actions.batches import ActionBatches, ActionInputs
from recpod.tasks.next_item.batches import SequenceBatches, SequenceInputs
from recpod.tasks.next_item.recommender import ITEMS
from recpod.tasks.rows.batches import ONE_HOT, RowBatches, RowInputs


class NextItem:
    """Softmax over the catalogue, sampled or full. See `Objective`."""

    def __init__(
        self,
        create_model: Callable[[nnx.Rngs], Any],
        batches: SequenceBatches,
        items: int,
        width: int,
        seen: Seen,
        loss: Loss | None = None,
    ) -> None:
        self.create_model, self.batches, self._seen, self._loss = create_model, batches, seen, loss
        self.tables: tuple[TableShape, ...] = (TableShape(ITEMS, RESERVED_ROWS + items, width),)
        self.features: tuple[Feature, ...] = (
            Feature("events", (ITEMS,)),
            Feature("targets", (ITEMS,)),
            Feature("candidates", (ITEMS,), shared=not batches.sampling.negatives),
        )
        self.targets_per_row = batches.length
        self.logits_per_row = batches.length * (batches.sampling.negatives or items)

    def loss(
        self, model: SequenceModel, vectors: dict[str, jax.Array], inputs: SequenceInputs
    ) -> jax.Array:
        events = vectors["events"]
        if model.fills_in:
            events = jnp.where(inputs.weights[..., None] > 0, 0, events)
        states = model.encode(model.encode_items(events), inputs.layout, inputs.seeds)
        own = model.encode_items(vectors["targets"][:, :, None])
        target_repeats = jax.tree.map(lambda codes: codes[..., None], inputs.target_repeats)
        rivals, sets = model.encode_items(vectors["candidates"]), len(vectors["candidates"])
        contest = SoftmaxInputs(
            states,
            model.score(states[:, :, None], own, target_repeats)[..., 0, 0],
            model.repeat_weights(states),
            rivals.as_candidate,
            # So the rivals' sum estimates the whole catalogue's (Bengio and Senécal 2008). The
            # target is in every sample, and takes no such correction.
            rivals.bias - inputs.log_expected[:sets],
            inputs.weights * inputs.emphasis,
            inputs.targets,
            inputs.candidates[:sets],
            inputs.repeats,
        )
        excludes = self._seen == "exclude"  # what can never be recommended need not be pushed down
        if self._loss is None:
            return total_softmax_loss(contest, excludes)
        losses = self._loss(contest.target_logits, contest.rival_logits(excludes))
        return (losses * contest.weights).sum()


class Actions:
    """Binary cross-entropy, as a mean over an event's actions. See `Objective`."""

    features: tuple[Feature, ...] = (Feature("events", (ITEMS,)), Feature("earlier", (ITEMS,)))

    def __init__(
        self,
        create_model: Callable[[nnx.Rngs], Any],
        batches: ActionBatches,
        items: int,
        config: HSTURankConfig,
        loss: Loss | None,
    ) -> None:
        self.create_model, self.batches = create_model, batches
        self._loss = loss or optax.sigmoid_binary_cross_entropy
        width = config.width + batches.count
        self.tables: tuple[TableShape, ...] = (TableShape(ITEMS, RESERVED_ROWS + items, width),)
        self.targets_per_row = config.max_length or 1
        self.logits_per_row = self.targets_per_row * 4 * config.width  # a block's activations

    def loss(
        self, model: HSTURank, vectors: dict[str, jax.Array], inputs: ActionInputs
    ) -> jax.Array:
        tokens = Tokens(vectors["events"], vectors["earlier"], inputs.signs, inputs.layout)
        losses = self._loss(model(tokens, inputs.seeds), inputs.labels)
        return (losses.mean(-1) * inputs.weights).sum()


class Label:
    """Binary cross-entropy. See `Objective`. `sizes` counts each table's keys."""

    targets_per_row = logits_per_row = 1

    def __init__(
        self,
        create_model: Callable[[nnx.Rngs], Any],
        batches: RowBatches,
        sizes: Mapping[str, int],
        pooling: Mapping[str, Pooling | None],
        width: int,
        loss: Loss | None = None,
    ) -> None:
        self.create_model, self.batches, self._width = create_model, batches, width
        self._loss = loss or optax.sigmoid_binary_cross_entropy
        self.tables = tuple(
            TableShape(name, RESERVED_ROWS + size, width) for name, size in sizes.items()
        )
        one_hot = tuple(name for name in sizes if not pooling[name])
        self.features = (
            *([Feature(ONE_HOT, one_hot)] if one_hot else []),
            *(Feature(name, (name,), pooling[name]) for name in sizes if pooling[name]),
        )

    def loss(
        self, model: RankingModel, vectors: dict[str, jax.Array], inputs: RowInputs
    ) -> jax.Array:
        rows = len(inputs.labels)
        parts = [vectors[f.name].reshape(rows, -1, self._width) for f in self.features]
        joined = jnp.concatenate(parts or [jnp.zeros((rows, 0, self._width))], 1)
        logits = model(inputs.numbers.astype(joined.dtype), joined).astype(jnp.float32)
        losses = self._loss(logits, inputs.labels)
        if inputs.penalties is not None:
            losses += (inputs.penalties * (parts[0].astype(jnp.float32) ** 2).sum(-1)).sum(-1) / 2
        return (losses * inputs.weights).sum()
