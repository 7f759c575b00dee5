"""All that the signals know of a log at one moment."""

import enum
from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Histories
from recpod.data.horizon import VISIT_GAP
from recpod.tasks.next_item.batches import TrainingEvents
from recpod.tasks.next_item.signals.items import (
    SHARE_NOW,
    USERS,
    USUAL_SHARE,
    ItemCounts,
    item_signals,
)
from recpod.tasks.next_item.signals.shortlists import (
    PERSONAL_SIGNALS,
    Shortlists,
    shortlists,
)
from recpod.tasks.next_item.signals.together import Together

_LEADERS = 25


class Question(enum.IntEnum):
    """What a list is asked to hold. Each question has a network and weights of its own."""

    NEXT_EVENT = 0
    """Its signals know the order of a history, and not its times."""
    NEXT_DAYS = 1


class Snapshot(NamedTuple):
    now: int
    """Seconds since 1970. Only earlier events were counted."""
    horizon: int
    trend: np.ndarray
    """Each item's visits, the recent ones above all."""
    item_signals: np.ndarray
    leaders: np.ndarray
    together: Together
    counts: ItemCounts
    time_a_visit: float
    """How far each live visit moves the clock of the trends: as far as one did in the log."""

    @staticmethod
    def of(
        events: TrainingEvents, size: int, now: int, horizon: int, together: Together | None = None
    ) -> "Snapshot":
        """`events` are all from before `now`, and `size` is that of the catalogue.

        `together` may be that of an earlier moment.
        """
        assert events.seconds is not None
        is_target = (
            np.ones(len(events.items), bool) if events.is_target is None else events.is_target
        )
        ages = np.maximum(now - events.seconds, 0) / horizon
        counts = ItemCounts.of(
            events.items, ages, events.starts, is_target, size, VISIT_GAP / horizon
        )
        return Snapshot.of_counts(counts, now, horizon, together or Together.of(events, size))

    @staticmethod
    def of_counts(counts: ItemCounts, now: int, horizon: int, together: Together) -> "Snapshot":
        signals = item_signals(counts)
        orders = (
            np.argsort(-signals[:, column], kind="stable") for column in (SHARE_NOW, USUAL_SHARE)
        )
        leaders = np.unique([order[:_LEADERS] for order in orders]).astype(np.int32)
        leaders = leaders[signals[leaders, USERS] > 0]
        pace = counts.time_a_visit
        return Snapshot(now, horizon, counts.trend, signals, leaders, together, counts, pace)

    def with_more_items(self, count: int) -> "Snapshot":
        """They have no events, and leave the signals of the others as they are."""
        counts = self.counts.with_more_items(count)
        return self._replace(
            trend=counts.trend,
            item_signals=item_signals(counts),
            together=self.together.with_more_items(count),
            counts=counts,
        )

    def after_visits(self, items: np.ndarray) -> "Snapshot":
        counts = self.counts.after(items, self.time_a_visit)
        later = Snapshot.of_counts(counts, self.now, self.horizon, self.together)
        return later._replace(time_a_visit=self.time_a_visit)

    @property
    def is_counted(self) -> np.ndarray:
        """Whether each item has been anyone's target."""
        return self.item_signals[:, USERS] > 0

    def shortlists(self, histories: Histories, question: Question, with_own: bool) -> Shortlists:
        return shortlists(
            histories.items,
            histories.times,
            histories.starts,
            histories.ends,
            now=self.now,
            horizon=float(self.horizon) if question == Question.NEXT_DAYS else np.inf,
            visit_gap=VISIT_GAP,
            together=self.together,
            leaders=self.leaders,
            with_own=with_own,
        )

    def signals(self, items: np.ndarray, personal: np.ndarray | None = None) -> np.ndarray:
        """A network's input. The first items have `personal` signals, and others are on no list."""
        signals = np.zeros((len(items), PERSONAL_SIGNALS + self.item_signals.shape[1]), np.float32)
        signals[:, PERSONAL_SIGNALS:] = self.item_signals[items]
        if personal is not None:
            signals[: len(personal), :PERSONAL_SIGNALS] = personal
        return signals
