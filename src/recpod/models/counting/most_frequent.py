"""What the user has had most often, and then what is popular."""

import numpy as np

from recpod.models.base import FittedModel, History, Interactions, ModelConfig, Weights
from recpod.models.counting.popularity import tie_breaks


class MostFrequent(FittedModel):
    @classmethod
    def fit(cls, config: ModelConfig, events: Interactions) -> Weights:
        return {"tie_breaks": tie_breaks(events.counts)}

    def score(self, history: History) -> np.ndarray:
        ties = self.weights["tie_breaks"]
        return np.bincount(history.items, minlength=len(ties)) + ties
