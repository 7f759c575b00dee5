"""What the user has had most often and most lately, and then what is popular."""

import numpy as np

from recpod.models.base import Grid, History, Interactions, ModelConfig, Weights
from recpod.models.counting.fading import NO_FADING, FadingConfig, FadingModel, trend_weights
from recpod.models.counting.popularity import tie_breaks


class Again(FadingModel):
    @classmethod
    def fit(cls, config: ModelConfig, events: Interactions) -> Weights:
        return trend_weights(events, tie_scale=1e-3)

    def score(self, history: History) -> np.ndarray:
        return self.history_counts(history) + self.weights["tie_breaks"]


class MostFrequent(Again):
    """Nothing fades, neither in a history nor in the popularity that breaks ties."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(FadingConfig(NO_FADING, NO_FADING), weights)

    @classmethod
    def fit(cls, config: ModelConfig, events: Interactions) -> Weights:
        return {"tie_breaks": tie_breaks(events.counts)}

    @classmethod
    def grids(cls, config: ModelConfig, events: Interactions) -> dict[str, Grid]:
        return {}
