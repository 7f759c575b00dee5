"""A first-order Markov chain: what most often followed the last item, and then what is popular."""

from __future__ import annotations

import numpy as np
import scipy

from recpod.models.base import FittedModel, History, Interactions, ModelConfig, Weights
from recpod.models.counting.popularity import tie_breaks

MOST_TRANSITIONS = 1 << 22
"""Of a longer log, evenly spaced events are counted."""


class Markov(FittedModel):
    @classmethod
    def fit(cls, config: ModelConfig, events: Interactions) -> Weights:
        total = len(events.items)
        later = np.arange(0, total, -(-total // MOST_TRANSITIONS))
        later = later[~np.isin(later, events.starts)]
        counts = count_transitions(events.items[later - 1], events.items[later], len(events.counts))
        return {
            "bounds": counts.indptr,
            "followers": counts.indices,
            "counts": counts.data,
            "tie_breaks": tie_breaks(events.counts),
        }

    def score(self, history: History) -> np.ndarray:
        last, bounds = history.items[-1], self.weights["bounds"]
        transitions = slice(bounds[last], bounds[last + 1])
        scores = self.weights["tie_breaks"].copy()
        scores[self.weights["followers"][transitions]] += self.weights["counts"][transitions]
        return scores


def count_transitions(before: np.ndarray, after: np.ndarray, items: int) -> scipy.sparse.csr_array:
    """How often each item (the column) follows each other item (the row)."""
    return scipy.sparse.csr_array((np.ones(len(before), np.int64), (before, after)), (items, items))
