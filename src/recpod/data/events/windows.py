"""Which events fill each step's rows. That depends on the data, the seed and the step alone."""

import bisect
import threading
from typing import NamedTuple

import numpy as np

from recpod.data.events.packing import Packing, cut_windows, shorten
from recpod.data.shuffling import by_epoch
from recpod.kernel_cache import kernel

HIDDEN_TIMES = 0.05
"""The share of windows trained without times, and again of single requests without theirs, so
that the model also answers callers who send neither."""


class StepRandom(NamedTuple):
    """A step's random numbers for a `share` of its rows. They equal the whole batch's there."""

    random: np.random.Generator
    rows: int
    share: range

    def uniform(self, columns: int) -> np.ndarray:
        advance = self.random.bit_generator.advance  # type: ignore[attr-defined]
        advance(self.share.start * columns)
        drawn = self.random.random((len(self.share), columns))
        advance((self.rows - self.share.stop) * columns)
        return drawn

    def shown_times(self, positions: np.ndarray) -> np.ndarray:
        """Which slots keep their request time. See `HIDDEN_TIMES`."""
        length = positions.shape[1]
        return _shown_times(positions, self.uniform(length), self.uniform(length))

    def seeds(self) -> np.ndarray:
        """A seed for the dropout of each row."""
        drawn = self.random.integers(0, 2**32, self.rows, np.uint32)
        return drawn[self.share.start : self.share.stop]


@kernel
def _shown_times(positions: np.ndarray, by_window: np.ndarray, by_slot: np.ndarray) -> np.ndarray:
    """A window's random number is that of its first slot."""
    shown = np.empty(positions.shape, np.bool_)
    for row, slot in np.ndindex(positions.shape):
        least = min(by_window[row, slot - positions[row, slot]], by_slot[row, slot])
        shown[row, slot] = least >= HIDDEN_TIMES
    return shown


class Windows:
    """Spans of events, which each epoch cuts, packs and shuffles anew.

    The epochs' rows form one stream, and step `s` takes the `s`-th run of `rows` from it.
    """

    def __init__(
        self,
        firsts: np.ndarray,
        lengths: np.ndarray,
        length: int,
        batch_size: int,
        seed: int,
        alpha: float | None,
    ) -> None:
        """With `alpha`, windows have stochastic length: see `shorten`."""
        self._firsts, self._lengths = firsts, lengths
        self._length, self._seed, self._alpha = length, seed, alpha
        self._epoch, self._planning = by_epoch(self._plan_epoch), threading.Lock()
        self._first_rows = [0, len(self._epoch(0)[0])]  # of each epoch planned so far
        self.rows = min(max(round(batch_size / length), 1), self._first_rows[1])
        self.steps_per_epoch = -(-self._first_rows[1] // self.rows)

    def take(self, step: int, share: range | None) -> tuple[np.ndarray, np.ndarray, StepRandom]:
        """Each slot's event, which is -1 for padding, and its position in its window."""
        share = share or range(self.rows)
        firsts = self._first_rows
        start, stop = step * self.rows + share.start, step * self.rows + share.stop
        with self._planning:
            while firsts[-1] < stop:
                firsts.append(firsts[-1] + len(self._epoch(len(firsts) - 1)[0]))
        parts = []
        for epoch in range(bisect.bisect(firsts, start) - 1, bisect.bisect_left(firsts, stop)):
            packing, order = self._epoch(epoch)
            parts.append(packing.fill(order[max(start - firsts[epoch], 0) : stop - firsts[epoch]]))
        events, _, positions = (
            parts[0] if len(parts) == 1 else map(np.vstack, zip(*parts, strict=True))
        )
        random = np.random.default_rng([self._seed, 1, step])
        return events, positions, StepRandom(random, self.rows, share)

    def _plan_epoch(self, epoch: int) -> tuple[Packing, np.ndarray]:
        random = np.random.default_rng([self._seed, 0, epoch])
        firsts, lengths = cut_windows(self._firsts, self._lengths, self._length, random)
        if self._alpha:
            firsts, lengths = shorten(firsts, lengths, self._length, self._alpha, random)
        packing = Packing.plan(firsts, lengths, self._length)
        return packing, random.permutation(len(packing))
