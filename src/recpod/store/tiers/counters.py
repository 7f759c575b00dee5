"""What became of the keys that a table was asked for."""

import numpy as np

from recpod.store.tiers.base import OUTCOMES


class TierCounts:
    """Counts of keys, repeats included. `unique` stays None for a tier that reads every repeat."""

    __slots__ = ("down", "grouped", "hit", "missed", "stale", "unique")

    def __init__(self) -> None:
        self.hit = self.missed = self.stale = self.down = 0
        self.unique: int | None = None
        self.grouped = np.zeros(2, np.int64)
        """Further misses and hits, which a `Group` counts for all its tables at once."""

    def add(self, outcomes: np.ndarray, repeats: np.ndarray) -> None:
        missed, hit, stale, down = map(int, np.bincount(outcomes, repeats, 4))
        unique = len(outcomes)
        # Threads do not switch within these lines, which call nothing.
        self.missed, self.hit = self.missed + missed, self.hit + hit
        self.stale, self.down = self.stale + stale, self.down + down
        self.unique = (self.unique or 0) + unique

    def report(self) -> dict[str, int | None]:
        counts = {name: getattr(self, name) for name in OUTCOMES}
        for name, grouped in zip(OUTCOMES, self.grouped.tolist(), strict=False):
            counts[name] += grouped
        return {"requested": sum(counts.values()), "unique": self.unique, **counts}
