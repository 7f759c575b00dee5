"""The dense weights' optimizer, and the schedule of both learning rates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from recpod.embedding.optimizers import BETAS, EPSILON
from recpod.training.settings import TrainConfig


def dense_optimizer(config: TrainConfig, decays: dict[str, bool]) -> optax.GradientTransformation:
    """What to subtract at a learning rate of 1. It treats each number alone, so it shards."""
    direction = (
        optax.scale_by_adam(*BETAS, EPSILON)
        if config.optimizer == "adamw"
        else optax.scale_by_rss(0.0, EPSILON**2)
    )
    return optax.chain(direction, optax.add_decayed_weights(config.weight_decay or 0.0, decays))


def schedule(config: TrainConfig, total_steps: int) -> Callable[[jax.Array], jax.Array]:
    """The share of the learning rates in force at each step."""
    if config.schedule == "constant":
        return lambda step: jnp.float32(1)
    warmup = min(100, total_steps // 20)
    return optax.warmup_cosine_decay_schedule(0.05, 1.0, warmup, total_steps, 0.02)
