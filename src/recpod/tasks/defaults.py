"""Settings that the user left unset, chosen from the training data."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recpod.config import with_defaults
from recpod.errors import RecpodError
from recpod.io.roles import Roles
from recpod.schema import Seen
from recpod.training.settings import TrainConfig

REPEAT_SHARE = 0.01
"""People count as repeating items when at least this share of training events are repeats."""
_WARM_EPOCHS = 2
_WIDE_COLUMNS, _WIDE_VECTORS = 128, 64
"""Beyond so many features, DLRM pairs only so many vectors."""
_OF_NEXT_ITEMS = ("loss", "negatives", "recency")


@dataclass(frozen=True)
class LogShape:
    """The facts about the training events that defaults depend on."""

    lengths: np.ndarray
    items: int
    has_times: bool
    seen: Seen

    @property
    def targets(self) -> int:
        return int(np.maximum(self.lengths - 1, 0).sum())


def model_defaults(config: Any, shape: LogShape) -> Any:
    """Of those settings that this model of histories has."""
    if getattr(config, "time_bias", None) and not shape.has_times:
        raise RecpodError("model.time_bias needs a time column. Name one with --time-col.")
    # Long enough to hold nearly every history whole, and no longer.
    longest = int(np.quantile(shape.lengths, 0.99)) + 1
    sparse = shape.targets < 50 * shape.items
    chosen = {
        "blocks": 2 if sparse else 4,
        "max_length": min(math.ceil(longest / 32) * 32, 200),
        "dropout": 0.35 if sparse else 0.2,
        "temperature": 0.1 if sparse or shape.seen == "allow" else 0.05,
        "repeat_term": shape.seen == "allow",
        "tied": sparse,
        "time_bias": shape.has_times,
        "shortcut": 9 if sparse and shape.seen == "exclude" else 0,  # it vies with the repeat term
    }
    return with_defaults(config, **{n: own for n, own in chosen.items() if hasattr(config, n)})


def sequence_defaults(config: TrainConfig, shape: LogShape) -> TrainConfig:
    _refuse(config, "an event log", "table_penalty")
    config = with_defaults(
        config,
        epochs=_WARM_EPOCHS if config.warm_start else _clip(10e6 / shape.targets, 3, 40),
        batch_size=_clip(shape.targets / 100, 128, 3200),
        weight_decay=0.0,
        table_optimizer="adam",
        schedule="cosine",
        negatives=256,
        recency=0.5,
        validation_size=10_000,
        patience=5,
    )
    assert config.negatives and config.batch_size
    rate = round(6e-3 * math.sqrt(_clip(config.batch_size, 800, 3200) / 3200), 4)
    return with_defaults(
        config,
        learning_rate=rate,
        table_learning_rate=config.learning_rate or rate,
        loss="full" if shape.items <= config.negatives else "sampled",
    )


def sequence_pace(config: TrainConfig, steps_per_epoch: int, validation_cost: float) -> TrainConfig:
    """`validation_cost` is the events that a validation reads, in epochs."""
    assert config.epochs
    # Reading an event costs a third of training on it, so this holds validation to about a tenth.
    epochs = max(round(3 * validation_cost), 1)
    return with_defaults(
        config,
        validate_every=max(epochs * steps_per_epoch, 40),
        average=_average_over(config.epochs * steps_per_epoch / 20),
    )


def action_defaults(model: Any, train: TrainConfig, shape: LogShape) -> tuple[Any, TrainConfig]:
    """A label says less than a next item does, so such a model soon learns its data by heart."""
    _refuse(train, "actions", *_OF_NEXT_ITEMS)
    epochs = _clip(3e5 / int(shape.lengths.sum()), 2, 20)
    train = with_defaults(train, epochs=epochs, learning_rate=2e-3, validation_size=5000)
    return (
        model_defaults(with_defaults(model, blocks=2, dropout=0.2), shape),
        replace(sequence_defaults(train, shape), loss=None, negatives=None, recency=None),
    )


def ranking_defaults(config: TrainConfig, rows: int) -> TrainConfig:
    _refuse(config, "labelled rows", *_OF_NEXT_ITEMS, "stochastic_length")
    config = with_defaults(
        config,
        epochs=_WARM_EPOCHS if config.warm_start else _clip(2e6 / rows, 3, 100),
        batch_size=1 << _clip(math.log2(rows / 400), 5, 11),
        learning_rate=1e-3 if config.optimizer == "adamw" else 1e-2,
        weight_decay=0.0,
        table_optimizer="adagrad",
        schedule="constant",
        validation_size=200_000,
        patience=6,
    )
    rates = {"sgd": 1.0, "adagrad": 0.02, "rowwise_adagrad": 0.02, "adam": 1e-3}
    return with_defaults(config, table_learning_rate=rates[config.table_optimizer or ""])


def wide_defaults(name: str, roles: Roles) -> dict[str, Any]:
    """The `model.` settings that keep a model's size in proportion to a wide table's columns."""
    wide = name == "dlrm" and len(roles.features) > _WIDE_COLUMNS
    return {"max_vectors": _WIDE_VECTORS} if wide else {}


def ranking_pace(config: TrainConfig, steps_per_epoch: int) -> TrainConfig:
    """These models peak within an epoch or two, so they are validated several times in each."""
    return with_defaults(
        config,
        validate_every=max(steps_per_epoch // 8, 20),
        average=_average_over(steps_per_epoch / 4),
    )


def min_count_for(rows: int) -> int:
    """At least 2, so that some training rows teach the vector for an unknown id."""
    return _clip(rows / 10_000, 2, 5)


def _refuse(config: TrainConfig, data: str, *names: str) -> None:
    for name in names:
        if getattr(config, name) is not None:
            raise RecpodError(f"train.{name} does nothing for {data}. Leave it out.")


def _average_over(steps: float) -> float:
    return 1 - 1 / _clip(steps, 5, 100)


def _clip(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)
