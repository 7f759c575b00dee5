"""Choosing the settings of a model without gradients, by their scores on validation."""

from collections.abc import Callable
from dataclasses import replace

from recpod.config import with_defaults
from recpod.models.base import DataStats, FittedModel, Interactions, ModelConfig
from recpod.models.spec import ModelSpec


def suitable_baselines(stats: DataStats) -> list[str]:
    """The models with settings to tune that can say more about this data than `popularity`."""
    has_pairs = stats.targets > 0 and stats.items > 1
    suits = {"trending": stats.has_times, "again": stats.seen == "allow"}
    suits |= dict.fromkeys(("itemknn", "ease", "als"), has_pairs)
    return [name for name, is_suitable in suits.items() if is_suitable]


def tune(
    spec: ModelSpec,
    config: ModelConfig,
    stats: DataStats,
    events: Interactions,
    score: Callable[[FittedModel], float],
) -> ModelConfig:
    """`config` with nothing left open. `score` judges a model of `events`, and higher is better.

    One setting at a time moves along its grid for as long as the score rises.
    """
    config, model = spec.defaults(config, stats), spec.model
    if not issubclass(model, FittedModel):
        return config
    grids = {n: grid for n, grid in model.grids(config, events).items() if vars(config)[n] is None}
    best = with_defaults(config, **{name: grid.values[grid.first] for name, grid in grids.items()})
    if all(len(grid.values) == 1 for grid in grids.values()):
        return best
    fit = model.fitter(best, events)
    best_weights = fit(best)
    best_score = score(model(best, best_weights))
    for name, grid in grids.items():
        for values in (grid.values[grid.first + 1 :], grid.values[: grid.first][::-1]):
            for value in values:
                candidate = replace(best, **{name: value})
                weights = fit(candidate) if grid.needs_fit else best_weights
                candidate_score = score(model(candidate, weights))
                if not candidate_score > best_score:
                    break
                best, best_weights, best_score = candidate, weights, candidate_score
            if getattr(best, name) != grid.values[grid.first]:
                break
    return best
