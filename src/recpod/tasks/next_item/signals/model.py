"""The fitted signals: a logit for any item after any history."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from recpod.data.events.histories import Histories
from recpod.data.horizon import VISIT_GAP
from recpod.io.spool import slices
from recpod.tasks.next_item.signals.items import ItemCounts
from recpod.tasks.next_item.signals.network import Network
from recpod.tasks.next_item.signals.new_items import NewItemOdds
from recpod.tasks.next_item.signals.snapshot import Question, Snapshot
from recpod.tasks.next_item.signals.together import Together

_HISTORIES_AT_ONCE, _ITEMS_AT_ONCE = 64, 1 << 16
_UNCOUNTED_QUANTILE = 0.1
"""An item without counts or attributes gets the prior of a rare one. The network would expect too
much of it, since in a replay every such item is chosen sooner or later."""


class Lifts(NamedTuple):
    """By how much each history moves the items of its shortlist from their priors."""

    starts: np.ndarray
    ends: np.ndarray
    items: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Signals:
    """An item's logit is its prior, which is the same for everyone, plus any lift."""

    snapshot: Snapshot
    networks: Mapping[Question, Network]
    """There is always one for the next event."""
    with_own: bool
    """Whether a user's own items may be recommended."""
    new_items: NewItemOdds | None = None
    """If the sequence model reads attributes."""

    @functools.cached_property
    def is_new(self) -> np.ndarray:
        """The items that are known by their attributes alone."""
        is_new = ~self.snapshot.is_counted
        is_new[: self.new_items.first if self.new_items else len(is_new)] = False
        return is_new

    def questions(self, histories: Histories) -> np.ndarray:
        """A history with times asks about the next days, unless its request is in mid-visit."""
        questions = np.full(len(histories), Question.NEXT_EVENT)
        if Question.NEXT_DAYS in self.networks:
            rows = np.flatnonzero(histories.has_times & (histories.lengths > 0))
            pauses = histories.request_times[rows] - histories.times[histories.ends[rows] - 1]
            in_visit = histories.has_request_time[rows] & (pauses <= VISIT_GAP)
            questions[rows[~in_visit]] = Question.NEXT_DAYS
        return questions

    @functools.cached_property
    def priors(self) -> np.ndarray:
        """`[questions, items]`: the logits of items that are not on a history's shortlist."""
        size = len(self.snapshot.trend)
        priors = np.zeros((len(self.networks), size), np.float32)
        for part in slices(size, _ITEMS_AT_ONCE):
            signals = self.snapshot.signals(np.arange(part.start, part.stop))
            for question, network in self.networks.items():
                priors[question, part] = network.logits(signals)
        is_counted = self.snapshot.is_counted
        rare = np.quantile(priors[:, is_counted], _UNCOUNTED_QUANTILE, axis=1, keepdims=True)
        priors[:, ~is_counted] = rare
        if self.new_items:
            priors[:, self.is_new] = self.new_items.priors(priors[:, is_counted], self.is_new.sum())
        return priors

    def lifts(self, histories: Histories, questions: np.ndarray) -> Lifts:
        starts, ends = np.zeros((2, len(histories)), np.int64)
        items, values, filled = [np.zeros(0, np.int32)], [np.zeros(0, np.float32)], 0
        for question, network in self.networks.items():
            asking = np.flatnonzero(questions == question)
            for part in slices(len(asking), _HISTORIES_AT_ONCE):
                rows = asking[part]
                listed = self.snapshot.shortlists(histories[rows], question, self.with_own)
                scores = network.logits(self.snapshot.signals(listed.items, listed.signals))
                starts[rows], ends[rows] = filled + listed.bounds[:-1], filled + listed.bounds[1:]
                items.append(listed.items.copy())
                values.append(scores - self.priors[question, listed.items])
                filled += len(listed.items)
        return Lifts(starts, ends, np.concatenate(items), np.concatenate(values))

    def to_arrays(self) -> dict[str, np.ndarray]:
        snapshot = self.snapshot
        arrays = {"times": np.array([snapshot.now, snapshot.horizon])}
        arrays |= {f"counts.{name}": array for name, array in snapshot.counts._asdict().items()}
        arrays |= {f"together.{name}": array for name, array in snapshot.together._asdict().items()}
        for question, network in self.networks.items():
            arrays |= {_name(question, part): array for part, array in network._asdict().items()}
        return arrays | ({"new_items": np.array(self.new_items)} if self.new_items else {})

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], with_own: bool) -> "Signals":
        now, horizon = arrays["times"].tolist()
        together = Together(*(arrays[f"together.{name}"] for name in Together._fields))
        counts = ItemCounts(*(arrays[f"counts.{name}"] for name in ItemCounts._fields))
        networks = {
            question: Network(*(arrays[_name(question, part)] for part in Network._fields))
            for question in Question
            if _name(question, "linear") in arrays
        }
        signals = Signals(Snapshot.of_counts(counts, now, horizon, together), networks, with_own)
        if "new_items" not in arrays:
            return signals
        first, log_odds, per_period = arrays["new_items"].tolist()
        return replace(signals, new_items=NewItemOdds(int(first), log_odds, per_period))


def _name(question: Question, part: str) -> str:
    return f"{question.name.lower()}.{part}"
