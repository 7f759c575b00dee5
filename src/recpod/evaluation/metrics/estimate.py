"""A metric with its uncertainty."""

import math
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """The value on the cases at hand, and a normal 95% interval for other cases like them."""

    value: float
    low: float
    high: float

    @staticmethod
    def around(
        value: float, variance: float, top: float = math.inf, bottom: float = 0.0
    ) -> "Estimate":
        margin = 1.96 * math.sqrt(variance)
        return Estimate(
            float(value), max(float(value) - margin, bottom), min(float(value) + margin, top)
        )

    @staticmethod
    def of_mean(
        values: np.ndarray,
        groups: np.ndarray | None = None,
        top: float = math.inf,
        bottom: float = 0.0,
    ) -> "Estimate":
        """Cases of one group, such as a user, may be correlated; groups are independent."""
        mean = float(values.mean(dtype=np.float64))
        residuals = values - mean
        if groups is not None:
            residuals = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
        count = len(residuals)
        variance = (residuals**2).sum() / len(values) ** 2 * count / max(count - 1, 1)
        return Estimate.around(mean, variance, top, bottom)
