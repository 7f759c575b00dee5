"""Events with their actions, as a model that ranks by actions trains on them and is asked."""

from typing import NamedTuple

import numpy as np

from recpod.data.events.packing import make_layout
from recpod.data.events.windows import Windows
from recpod.schema import PADDING, AnyArray, Layout


class ActionLog(NamedTuple):
    """Histories end to end. Bit `n` of an event's `actions` says whether it met condition `n`."""

    rows: np.ndarray  # of the item table
    actions: np.ndarray
    seconds: np.ndarray

    def before(
        self, events: np.ndarray, has_one: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row of the event before each, and `[..., count]` 1 or -1 for its actions.

        Where `has_one` is false, they are padding and zeros.
        """
        earlier = np.where(has_one, events - 1, 0)
        signs = (2 * bits(self.actions[earlier], count) - 1) * has_one[..., None]
        return np.where(has_one, self.rows[earlier], PADDING), signs


class ActionInputs(NamedTuple):
    weights: AnyArray  # [rows, length]
    seeds: AnyArray  # [rows], for dropout
    layout: Layout
    signs: AnyArray  # as `ActionLog.before` gives them
    labels: AnyArray  # [rows, length, actions]


def bits(actions: np.ndarray, count: int) -> np.ndarray:
    return (actions[..., None] >> np.arange(count) & 1).astype(np.float32)


class ActionBatches:
    """Each training event's actions are targets once an epoch. See `Batches`."""

    def __init__(
        self, acted: ActionLog, starts: np.ndarray, count: int, has_times: bool, windows: Windows
    ) -> None:
        self._acted, self._starts, self._has_times = acted, starts, has_times
        self.count, self._windows = count, windows
        self.rows, self.steps_per_epoch = windows.rows, windows.steps_per_epoch

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], ActionInputs]:
        acted, (events, positions, chance) = self._acted, self._windows.take(step, share)
        real, seconds = events >= 0, acted.seconds[events]
        firsts = self._starts[np.searchsorted(self._starts, events, "right") - 1]
        earlier, signs = acted.before(events, real & (events > firsts), self.count)
        timed = self._has_times & chance.shown_times(positions)
        rows = {"events": np.where(real, acted.rows[events], PADDING), "earlier": earlier}
        return rows, ActionInputs(
            real.astype(np.float32),
            chance.seeds(),
            make_layout(positions, seconds, seconds, timed),
            signs,
            bits(acted.actions[events], self.count),
        )
