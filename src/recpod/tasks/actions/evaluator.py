"""Scoring the actions of held-out events, beside baselines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
import scipy

from recpod.data.events.log import EventLog
from recpod.data.split import Split, history_ends_of
from recpod.distributed.devices import Devices
from recpod.evaluation.evaluate import Evaluator, Scores, SplitResults, sample
from recpod.evaluation.labels import (
    LOGISTIC_ROWS,
    check_both_labels,
    label_cases,
    label_lead,
    label_metrics,
    logistic_regression,
)
from recpod.io import spool
from recpod.io.settings import DataConfig
from recpod.keys.index import KeyIndex
from recpod.models.sequence.action_encoder import ActionEncoder, Tokens
from recpod.models.spec import ModelSpec
from recpod.schema import PADDING, RESERVED_ROWS, UNKNOWN, Layout
from recpod.tasks.actions.batches import ActionLog, labels_of
from recpod.tasks.actions.scorer import ActionScorer
from recpod.tasks.histories.probing import Probe, time_protocol
from recpod.tasks.histories.sides import Sides
from recpod.tasks.vocabulary import table_rows

_PRIOR_EVENTS = 3
"""A user's rate of an action starts as so many events at everyone's."""
_EVENTS_AT_ONCE = 1 << 20
"""In the windows that a host scores together."""


def action_rates(
    log: EventLog, actions: Sequence[str], events: np.ndarray, part: str
) -> list[float]:
    """The share of these events that met each action. Each action must have both values."""
    assert log.actions is not None
    positives = np.zeros(len(actions), np.int64)
    for block in spool.parts(events):
        positives += np.count_nonzero(labels_of(log.actions[block], len(actions)), 0)
    for action, count in zip(actions, positives.tolist(), strict=True):
        check_both_labels(count, len(events), action, f"the {part} events", "--action")
    return (positives / len(events)).tolist()


def ends_of_histories(log: EventLog, events: np.ndarray, by_user: np.ndarray | None) -> np.ndarray:
    """No case sees the actions on the items that were shown with it."""
    return log.first_of_second(history_ends_of(log, events, by_user))


@dataclass(frozen=True)
class ActionEvaluator(Evaluator):
    """Each event is predicted from its user's earlier seconds, or from before `history_ends`."""

    log: EventLog
    config: DataConfig
    spec: ModelSpec
    model: ActionEncoder
    items: KeyIndex
    read_rows: Callable[[np.ndarray], np.ndarray]
    """The vectors of table rows. If the hosts share the work, all of them must call it together."""
    rates: Sequence[float]
    sides: Sides | None = None
    trained_with_times: bool = True
    devices: Devices | None = None
    history_ends: np.ndarray | None = None

    def score(self, positions: np.ndarray) -> Scores:
        return label_metrics(self._logits(positions), self._labels(positions))

    def test(self, split: Split) -> SplitResults:
        log = split.tested(self.log)
        tested = replace(self, log=log, history_ends=split.history_ends)
        action_rates(log, self.config.actions, split.test, "test")
        logits, labels = tested._logits(split.test), tested._labels(split.test)
        baselines, lead = {}, None
        if not (self.devices and self.devices.hosts.rank):
            constant = np.broadcast_to(scipy.special.logit(self.rates), labels.shape)
            rivals = {"logistic_regression": self._logistic(split, tested), "base_rate": constant}
            baselines = {name: label_metrics(rival, labels) for name, rival in rivals.items()}
            lead = label_lead(logits[:, 0], {n: r[:, 0] for n, r in rivals.items()}, labels[:, 0])
        protocol = {
            "actions": list(self.config.actions),
            "unknown_ids": int((tested._item_rows[log.items[split.test]] == UNKNOWN).sum()),
            **time_protocol(log, split, self.config, self._reads_time()),
        }
        del protocol["tied_target_share"]
        protocol["shown_together_share"] = float(
            (log.first_of_second(split.test) < split.test).mean()
        )
        cases = label_cases(split.test, logits, labels.astype(np.uint8))
        return SplitResults(
            {"test": label_metrics(logits, labels)}, baselines, protocol, cases, lead
        )

    @functools.cached_property
    def _item_rows(self) -> np.ndarray:
        return table_rows(self.items, self.log.item_keys)

    @property
    def _has_times(self) -> bool:
        return self.trained_with_times and self.log.times is not None

    def _firsts(self, events: np.ndarray) -> np.ndarray:
        return self.log.starts[self.log.users_at(events)]

    def _labels(self, events: np.ndarray) -> np.ndarray:
        assert self.log.actions is not None
        return labels_of(self.log.actions[events], len(self.rates))

    def _logits(self, events: np.ndarray) -> np.ndarray:
        hosts = self.devices.hosts.count if self.devices else 1
        size = hosts * (_EVENTS_AT_ONCE // self.model.max_length + 1)
        return np.concatenate([self._shared_logits(part) for part in spool.parts(events, size)])

    def _shared_logits(self, events: np.ndarray) -> np.ndarray:
        if self.devices is None:
            return self._window_logits(events)
        (logits,) = self.devices.share_out(
            len(events), lambda share: [self._window_logits(events[share])]
        )
        return logits

    def _window_logits(self, events: np.ndarray) -> np.ndarray:
        """The events' windows are gathered first, so that their vectors take a single read."""
        # A window's oldest token also holds the event before it.
        history_ends = ends_of_histories(self.log, events, self.history_ends)
        lengths = np.minimum(history_ends - self._firsts(events), self.model.max_length) + 1
        ends = lengths.cumsum()
        gathered = np.arange(ends[-1]) + np.repeat(history_ends + 1 - ends, lengths)
        gathered[ends - 1] = events
        windows = ActionLog.of(self.log, gathered, self._item_rows)
        rows = np.unique(np.append(windows.rows, PADDING))
        vectors = self.read_rows(rows)
        scorer = ActionScorer(self.model, lambda wanted: vectors[rows.searchsorted(wanted)])
        sides = None
        if self.sides:
            sides = self.sides.vectors(self.log.side_keys(events, with_context=True), len(events))
        return scorer.of_events(windows, ends - lengths, ends - 1, self._has_times, sides)

    def _logistic(self, split: Split, tested: ActionEvaluator) -> np.ndarray:
        """The test logits of a logistic regression for each action."""
        train = sample(split.train, LOGISTIC_ROWS)
        validation = sample(split.validation, LOGISTIC_ROWS)
        totals = self._running_totals()
        train_rows, validation_rows = self._design(train, totals), self._design(validation, totals)
        test_totals = totals if tested.log is self.log else tested._running_totals()
        test_rows = tested._design(split.test, test_totals)
        logits = [
            logistic_regression(train_rows, labels, validation_rows, validation_labels)(test_rows)
            for labels, validation_labels in zip(
                self._labels(train).T, self._labels(validation).T, strict=True
            )
        ]
        return np.stack(logits, 1)

    def _running_totals(self) -> list[np.ndarray]:
        return [self._running_total(action) for action in range(len(self.rates))]

    def _running_total(self, action: int) -> np.ndarray:
        """For each event of the log, how many events before it met the action."""
        assert self.log.actions is not None
        totals, total = spool.Spool(self.log.scratch, np.int64), 0
        for actions in spool.parts(self.log.actions):
            met = (actions >> action & 1).astype(np.int64)
            totals.append(total + met.cumsum() - met)
            total += int(met.sum())
        return totals.finish()

    def _design(self, events: np.ndarray, totals: list[np.ndarray]) -> scipy.sparse.csr_array:
        """The item, the user's rate of each action so far, and their last actions. For a model
        that is told the case's time, also how long ago those were."""
        firsts, rates = self._firsts(events), np.array(self.rates)
        ends = ends_of_histories(self.log, events, self.history_ends)
        met = np.stack([total[ends] - total[firsts] for total in totals], 1)
        user_rates = (met + _PRIOR_EVENTS * rates) / (ends - firsts + _PRIOR_EVENTS)[:, None]
        odds = scipy.special.logit(user_rates) - scipy.special.logit(rates)
        now = ActionLog.of(self.log, events, self._item_rows)
        last = ActionLog.of(self.log, np.maximum(ends - 1, firsts), self._item_rows)
        signs = (2 * labels_of(last.actions, len(rates)) - 1) * (ends > firsts)[:, None]
        pauses = np.log1p(now.seconds - last.seconds) / 4 * self.model.reads_time
        numbers = np.column_stack([odds, signs, pauses])
        ones = np.ones(len(events)), (np.arange(len(events)), now.rows)
        items = scipy.sparse.csr_array(ones, shape=(len(events), RESERVED_ROWS + len(self.items)))
        return scipy.sparse.hstack([scipy.sparse.csr_array(numbers), items], format="csr")

    def _reads_time(self) -> bool:
        if not self._has_times:
            return False
        return self.model.reads_time or (self.spec.is_plugin and probe_of(self.model).reads_time())


def probe_of(model: ActionEncoder) -> Probe:
    return Probe(model, _logits, model.max_length, model.width + model.actions)


def _logits(
    model: ActionEncoder, vectors: jax.Array, layout: Layout, seeds: jax.Array | None
) -> jax.Array:
    signs = jax.numpy.sign(vectors[..., : model.actions])
    return model(Tokens(vectors, vectors[..., ::-1], signs, layout), seeds)
