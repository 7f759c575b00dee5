"""One model's score against another's, and whether it is clearly worse."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from recpod.evaluation.lists import NDCG
from recpod.evaluation.metrics.estimate import Estimate

AUC = "auc"
BY_GUESSING = {NDCG: 0.0, AUC: 0.5}
"""The metrics by which models are judged, and what guessing scores."""
SINGLE_CASES = "test"
"""Beside the questions of `lists`, as `metrics.json` names it: single events or rows."""
FEWEST_USERS, ENOUGH_USERS = 10, 100
_SMALL_LOSS, _LARGE_LOSS = 0.01, 0.2
"""Shares of what the rival scores above guessing. Two equal models differ beyond a 95% interval on
one night in 40, so the whole interval must show at least a small loss. With few users the interval
itself is rough, and it must show a large one."""
_HUGE_LOSS = 0.5
"""More than two tests on different periods of one log differ by."""


class Comparison(NamedTuple):
    metric: str
    score: float
    rival_score: float
    difference: Estimate
    users: int
    """Of labelled cases, the number that have the rarer label."""

    @staticmethod
    def of_lead(lead: Mapping[str, Any]) -> "Comparison":
        """From a paired difference, as `metrics.json` has it."""
        difference = Estimate(lead["difference"], *lead["interval"])
        scores = lead["score"], lead["rival_score"]
        return Comparison(lead["metric"], *scores, difference, lead["users"])

    @staticmethod
    def unpaired(metric: str, score: Estimate, rival: Estimate, users: int) -> "Comparison":
        """From two scores' own intervals. On the same cases, a paired one would be narrower."""
        difference = score.value - rival.value
        margin = math.hypot(score.high - score.value, rival.value - rival.low)
        interval = Estimate(difference, difference - margin, difference + margin)
        return Comparison(metric, score.value, rival.value, interval, users)

    @property
    def is_clearly_worse(self) -> bool:
        return self._loses(_SMALL_LOSS if self.users >= ENOUGH_USERS else _LARGE_LOSS)

    @property
    def is_far_worse(self) -> bool:
        return self._loses(_HUGE_LOSS)

    def _loses(self, share: float) -> bool:
        tolerated = share * max(self.rival_score - BY_GUESSING[self.metric], 0)
        return self.users >= FEWEST_USERS and self.difference.high < -tolerated

    def __str__(self) -> str:
        difference, low, high = self.difference
        cases = "cases of the rarer label" if self.metric == AUC else "users"
        return (
            f"{self.metric} is {self.score:.4f} against {self.rival_score:.4f}, a difference of "
            f"{difference:+.4f} [{low:+.4f}, {high:+.4f}] on {self.users:,} {cases}"
        )
