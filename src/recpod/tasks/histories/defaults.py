"""The `train.` settings of a model of histories, where the user left them open."""

import math

from recpod.config import with_defaults
from recpod.models.base import DataStats
from recpod.tasks.defaults import WARM_EPOCHS, average_over, clip, refuse_unused
from recpod.training.settings import TrainConfig


def history_defaults(config: TrainConfig, stats: DataStats) -> TrainConfig:
    refuse_unused(config, "an event log", "table_penalty")
    if config.signals:
        # They do much of the work, and most of it where items repeat, so the sequence model gets
        # fewer passes. It is validated on few cases, so that it can be validated often.
        targets = 1.5e6 if stats.seen == "allow" else 5e6
        passes = clip(targets / max(stats.targets, 1), 3, 20)
        epochs = WARM_EPOCHS if config.warm_start else passes
        config = with_defaults(config, epochs=epochs, validation_size=1000)
    config = with_defaults(
        config,
        epochs=WARM_EPOCHS if config.warm_start else clip(10e6 / max(stats.targets, 1), 3, 40),
        batch_size=clip(stats.targets / 100, 128, 3200),
        weight_decay=0.0,
        table_optimizer="adam",
        schedule="cosine",
        validation_size=10_000,
        patience=5,
    )
    assert config.batch_size
    rate = round(6e-3 * math.sqrt(clip(config.batch_size, 800, 3200) / 3200), 4)
    table_rate = config.learning_rate or rate
    return with_defaults(config, learning_rate=rate, table_learning_rate=table_rate)


def history_pace(config: TrainConfig, steps_per_epoch: int, validation_cost: float) -> TrainConfig:
    """`validation_cost` is the events that a validation reads, in epochs."""
    assert config.epochs
    # Reading an event costs a third of training on it, so this holds validation to about a tenth.
    # A short run spends more, or it would end before it could stop early.
    steps = max(round(3 * validation_cost), 1) * steps_per_epoch
    if config.signals:
        steps = min(steps, config.epochs * steps_per_epoch // 10)
    return with_defaults(
        config,
        validate_every=max(steps, 40),
        average=average_over(config.epochs * steps_per_epoch / 20),
    )
