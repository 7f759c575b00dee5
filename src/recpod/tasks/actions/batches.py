"""Events with their actions, as a model that ranks by actions trains on them and is asked."""

from typing import NamedTuple

import numpy as np

from recpod.data.events.log import EventLog
from recpod.data.events.packing import make_layout
from recpod.data.events.windows import Windows
from recpod.schema import PADDING, AnyArray, Layout


def labels_of(actions: np.ndarray, count: int) -> np.ndarray:
    """`[..., count]` ones and zeros, from a bit for each action."""
    return (actions[..., None] >> np.arange(count) & 1).astype(np.float32)


class ActionLog(NamedTuple):
    """Histories end to end. Bit `n` of an event's `actions` says whether it met condition `n`."""

    rows: np.ndarray  # of the item table
    actions: np.ndarray
    seconds: np.ndarray  # zeros, if there are no times

    @staticmethod
    def of(log: EventLog, events: np.ndarray, item_rows: np.ndarray) -> "ActionLog":
        """`item_rows` has the table row of each of the log's items."""
        assert log.actions is not None
        seconds = log.seconds_at(events)
        seconds = np.zeros(len(events), np.int64) if seconds is None else seconds
        return ActionLog(item_rows[log.items[events]], log.actions[events], seconds)

    def with_event(self, row: int, seconds: int) -> "ActionLog":
        """With one more event, whose actions are not known."""
        return ActionLog(
            np.append(self.rows, row), np.append(self.actions, 0), np.append(self.seconds, seconds)
        )

    def before(
        self, events: np.ndarray, has_earlier: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row of the event before each, and `[..., count]` 1 or -1 for its actions.

        Where `has_earlier` is false, they are padding and zeros.
        """
        earlier = np.where(has_earlier, events - 1, 0)
        signs = (2 * labels_of(self.actions[earlier], count) - 1) * has_earlier[..., None]
        return np.where(has_earlier, self.rows[earlier], PADDING), signs


class ActionInputs(NamedTuple):
    weights: AnyArray  # [rows, length]
    seeds: AnyArray  # [rows], for dropout
    layout: Layout
    signs: AnyArray  # as `ActionLog.before` gives them
    labels: AnyArray  # [rows, length, actions]


class ActionBatches:
    """Each training event's actions are targets once an epoch. See `Batches`."""

    def __init__(
        self, log: ActionLog, starts: np.ndarray, actions: int, has_times: bool, windows: Windows
    ) -> None:
        self._log, self._starts, self._windows = log, starts, windows
        self.actions, self._has_times = actions, has_times
        self.rows, self.steps_per_epoch = windows.rows, windows.steps_per_epoch

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], ActionInputs]:
        log = self._log
        events, positions, random = self._windows.take(step, share)
        is_real, seconds = events >= 0, log.seconds[events]
        firsts = self._starts[np.searchsorted(self._starts, events, "right") - 1]
        earlier, signs = log.before(events, is_real & (events > firsts), self.actions)
        timed = self._has_times & random.shown_times(positions)
        rows = {"events": np.where(is_real, log.rows[events], PADDING), "earlier": earlier}
        return rows, ActionInputs(
            is_real.astype(np.float32),
            random.seeds(),
            make_layout(positions, seconds, seconds, timed),
            signs,
            labels_of(log.actions[events], self.actions),
        )
