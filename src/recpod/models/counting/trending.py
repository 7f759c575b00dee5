"""The same ranking for everyone: `popularity`, with old events counting less."""

import numpy as np

from recpod.models.base import FittedModel, Grid, History, Interactions, Weights
from recpod.models.counting.fading import TrendingConfig, faded_counts, half_lives_in_days


class Trending(FittedModel):
    @classmethod
    def fit(cls, config: TrendingConfig, events: Interactions) -> Weights:
        return {"trend": faded_counts(events, config.half_life_days)}

    @classmethod
    def grids(cls, config: TrendingConfig, events: Interactions) -> dict[str, Grid]:
        days = half_lives_in_days(config, events, [4, 12, 36, 108, 324, 972, 2916])
        return {"half_life_days": Grid(days, min(3, len(days) - 1))}

    def score(self, history: History) -> np.ndarray:
        return self.score_empty()

    def score_empty(self) -> np.ndarray:
        return self.weights["trend"]
