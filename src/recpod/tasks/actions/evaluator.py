"""Scoring the actions of held-out events, beside baselines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
import scipy.special

from recpod.data.events.log import EventLog
from recpod.data.split import Split
from recpod.evaluation.metrics.clicks import click_metrics
from recpod.io.settings import DataConfig
from recpod.keys.index import KeyIndex
from recpod.schema import RESERVED_ROWS, UNKNOWN
from recpod.tasks.actions.batches import ActionLog, bits
from recpod.tasks.actions.ranker import item_rows
from recpod.tasks.actions.scorer import ActionScorer
from recpod.tasks.next_item.baselines import LOGISTIC_ROWS, logistic_regression
from recpod.tasks.next_item.evaluator import Scores, check_both_labels, sample, time_protocol

_PRIOR_EVENTS = 3
"""A user's rate of an action starts as so many events at everyone's."""


class ActionCases:
    """A log's events, each to be predicted from all that its user did before it."""

    def __init__(self, log: EventLog, names: Sequence[str], items: KeyIndex) -> None:
        assert log.actions is not None
        self._log, self._names, self._rows = log, list(names), RESERVED_ROWS + len(items)
        rows, seconds = (
            item_rows(items.find(log.item_keys))[log.items],
            log.seconds_at(slice(None)),
        )
        seconds = np.zeros(len(rows), np.int64) if seconds is None else seconds
        self.acted = ActionLog(rows, log.actions, seconds)

    def firsts(self, events: np.ndarray) -> np.ndarray:
        return self._log.starts[self._log.users_at(events)]

    def checked(self, events: np.ndarray, part: str) -> np.ndarray:
        """Their labels, which must have both values for each action."""
        labels = self._labels(events)
        for name, own in zip(self._names, labels.T, strict=True):
            found = int(np.count_nonzero(own)), len(own)
            check_both_labels(*found, name, f"the {part} events", "--action")
        return labels

    def score(self, scorer: ActionScorer, events: np.ndarray) -> Scores:
        return _metrics(self._logits(scorer, events), self._labels(events))

    def evaluate(
        self, scorer: ActionScorer, split: Split, rates: Sequence[float], config: DataConfig
    ) -> tuple[Scores, dict[str, Scores], dict[str, Any], pa.Table]:
        """On test: the model's scores, the baselines', their protocol, and each case."""
        labels, logits = self.checked(split.test, "test"), self._logits(scorer, split.test)
        constant = np.broadcast_to(scipy.special.logit(rates), labels.shape)
        baselines = {"logistic_regression": self._logistic(split, rates), "base_rate": constant}
        protocol = {**split.protocol, "actions": self._names, "test_cases": len(labels)}
        protocol["unknown_ids"] = int((self.acted.rows[split.test] == UNKNOWN).sum())
        timed = scorer.model.blocks[0].time_bias is not None
        protocol |= time_protocol(self._log, split, config, timed)
        cases = {"position": split.test}
        for at in range(len(self._names)):
            own = {"label": labels[:, at].astype(np.uint8), "logit": logits[:, at]}
            cases |= {_numbered(name, at): column for name, column in own.items()}
        scores = {name: _metrics(own, labels) for name, own in baselines.items()}
        return _metrics(logits, labels), scores, protocol, pa.table(cases)

    def _labels(self, events: np.ndarray) -> np.ndarray:
        return bits(self.acted.actions[events], len(self._names))

    def _logits(self, scorer: ActionScorer, events: np.ndarray) -> np.ndarray:
        timed = self._log.times is not None
        return scorer.of_events(self.acted, self.firsts(events), events, timed)

    def _logistic(self, split: Split, rates: Sequence[float]) -> np.ndarray:
        """On the item, the user's rate of each action so far, their last actions, and how long
        ago those were."""
        parts = [sample(own, LOGISTIC_ROWS) for own in (split.train, split.validation)]
        sums = [
            np.append(0, (self.acted.actions >> at & 1).cumsum(dtype=np.int64))
            for at in range(len(rates))
        ]

        def design(events: np.ndarray) -> scipy.sparse.csr_array:
            firsts = self.firsts(events)
            done = np.stack([own[events] - own[firsts] for own in sums], 1)
            own = (done + _PRIOR_EVENTS * np.array(rates)) / (events - firsts + _PRIOR_EVENTS)[
                :, None
            ]
            signs = self.acted.before(events, events > firsts, len(rates))[1]
            gaps = self.acted.seconds[events] - self.acted.seconds[np.maximum(events - 1, firsts)]
            odds = scipy.special.logit(own) - scipy.special.logit(rates)
            numbers = np.column_stack([odds, signs, np.log1p(gaps) / 4])
            ones = np.ones(len(events)), (np.arange(len(events)), self.acted.rows[events])
            items = scipy.sparse.csr_array(ones, shape=(len(events), self._rows))
            return scipy.sparse.hstack([scipy.sparse.csr_array(numbers), items], format="csr")

        train, validation, test = map(design, [*parts, split.test])
        labels = zip(*(self._labels(own).T for own in parts), strict=True)
        return np.stack([logistic_regression(train, a, validation, b)(test) for a, b in labels], 1)


def _metrics(logits: np.ndarray, labels: np.ndarray) -> Scores:
    return {
        _numbered(name, at): estimate
        for at, pair in enumerate(zip(logits.T, labels.T, strict=True))
        for name, estimate in click_metrics(*pair).items()
    }


def _numbered(name: str, action: int) -> str:
    return f"{name}_{action + 1}" if action else name
