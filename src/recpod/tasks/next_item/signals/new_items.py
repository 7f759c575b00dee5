"""What to expect of an item that nobody has chosen yet, by how earlier new items did.

Such an item has no signals. Its score is a prior plus the whole of its personal score, which the
sequence model works out from its attributes.
"""

from typing import NamedTuple

import numpy as np
import scipy

from recpod.tasks.next_item.batches import TrainingEvents

_PERIODS = 4


class NewItemOdds(NamedTuple):
    first: int
    """The items from this position on have no trained row."""
    log_odds: float
    """Of a choice going to any new item, less what personal scores add on average."""
    per_period: float
    """How many new items shared those choices."""

    @staticmethod
    def of(
        events: TrainingEvents, now: int, horizon: int, first: int, personal_scores: np.ndarray
    ) -> "NewItemOdds":
        """`personal_scores` are of some users, for some items by their attributes alone."""
        assert events.seconds is not None
        periods = (now - 1 - events.seconds) // horizon
        debuts = np.zeros(events.items.max() + 1, np.int64)
        np.maximum.at(debuts, events.items, periods)
        is_recent = periods < _PERIODS
        is_debut = is_recent & (periods == debuts[events.items])
        share = (is_debut.sum() + 1) / (is_recent.sum() + 100)
        gain = scipy.special.logsumexp(personal_scores, b=1 / personal_scores.size)
        per_period = max(len(np.unique(events.items[is_debut])) / _PERIODS, 1)
        return NewItemOdds(first, float(np.log(share) - gain), per_period)

    def priors(self, counted_priors: np.ndarray, count: int) -> np.ndarray:
        """For each question, of each of `count` new items. If they are many, most never sell."""
        total = scipy.special.logsumexp(counted_priors, axis=1, keepdims=True)
        return (total + self.log_odds - np.log(max(count, self.per_period))).astype(np.float32)
