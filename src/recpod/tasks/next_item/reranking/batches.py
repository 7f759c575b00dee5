"""What the reranker trains on: an event, the items before it, and a few rivals of its item."""

from typing import NamedTuple

import numpy as np

from recpod.data.events.log import EventLog
from recpod.data.events.windows import StepRandom
from recpod.data.shuffling import by_epoch, shuffle
from recpod.schema import PADDING, AnyArray
from recpod.tasks.histories.sides import SideInputs, TrainingSides

RIVALS = 7
_LONGEST_LAG = 16
"""Half of the histories end up to so many events early, as they do in lists for the next days."""


class RerankerInputs(NamedTuple):
    weights: AnyArray
    seeds: AnyArray
    is_present: AnyArray  # [rows, length], of the history
    competes: AnyArray  # [rows, 1 + RIVALS]: false for a rival that is the event's own item
    outcomes: AnyArray  # [rows, 1 + goals]: whether the event is a target, and meets each goal
    sides: SideInputs | None


class RerankerBatches:
    """Each of `events` once an epoch. See `Batches`.

    Rivals are the items of random events, so the softmax learns an item's lift over its popularity.
    `item_rows` has the table row of each of the log's items.
    """

    def __init__(
        self,
        log: EventLog,
        events: np.ndarray,
        item_rows: np.ndarray,
        sides: TrainingSides | None,
        *,
        goals: int,
        length: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._log, self._events, self._item_rows, self._sides = log, events, item_rows, sides
        self.goals, self.length, self._seed = goals, length, seed
        self._order = by_epoch(lambda epoch: shuffle(len(events), [seed, epoch]))
        self.rows = min(batch_size, len(events))
        self.steps_per_epoch = -(-len(events) // self.rows)

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], RerankerInputs]:
        log, share = self._log, share or range(self.rows)
        random = StepRandom(np.random.default_rng([self._seed, 1, step]), self.rows, share)
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first, places = step_in_epoch * self.rows, np.arange(share.start, share.stop)
        real = min(self.rows, len(self._events) - first)
        events = self._events[self._order(epoch)(first + places % real)]
        starts, ends = log.starts[log.users_at(events)], log.first_of_second(events)
        lags = (2 * random.uniform(1)[:, 0] - 1).clip(min=0) * np.minimum(
            ends - starts, _LONGEST_LAG
        )
        earlier = (ends - lags.astype(np.int64))[:, None] - 1 - np.arange(self.length)
        is_present = earlier >= starts[:, None]
        rivals = self._events[(random.uniform(RIVALS) * len(self._events)).astype(np.int64)]
        items = log.items[np.column_stack([events, rivals])]
        rows = {
            "history": np.where(
                is_present, self._item_rows[log.items[earlier.clip(min=0)]], PADDING
            ),
            "candidates": self._item_rows[items],
        }
        competes = (items != items[:, :1]) | (np.arange(1 + RIVALS) == 0)
        sides = self._sides.inputs(events[:, None], random) if self._sides else None
        weights = (places < real).astype(np.float32)
        return rows, RerankerInputs(
            weights, random.seeds(), is_present, competes, self._outcomes(events), sides
        )

    def _outcomes(self, events: np.ndarray) -> np.ndarray:
        log, outcomes = self._log, np.ones((len(events), 1 + self.goals), np.float32)
        if log.is_target is not None:
            outcomes[:, 0] = log.is_target[events]
        if log.goals is not None:
            outcomes[:, 1:] = log.goals[events][:, None] >> np.arange(self.goals) & 1
        return outcomes
