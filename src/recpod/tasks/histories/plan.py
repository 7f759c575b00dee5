"""What every plan over an event log does: the split, and what a warm start counts as new."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from recpod.bundle.format import HISTORIES
from recpod.bundle.heldout import LABEL, TARGET, TIME
from recpod.config import with_defaults
from recpod.data.events.log import EventLog
from recpod.data.holdout.cases import split_with_test_events
from recpod.data.shuffling import shuffle
from recpod.data.split import by_time_if_possible, split_events
from recpod.io import spool
from recpod.keys.index import KeyIndex
from recpod.models.sequence.encoder import StackConfig
from recpod.tasks.histories import users
from recpod.tasks.histories.task import ITEMS
from recpod.tasks.plan import Setup, TrainingPlan
from recpod.training.warm_start import retiring, watermark
from recpod.training.warm_start.source import LAST_SEEN

_MOST_HELD_OUT_HISTORIES, _MOST_HELD_OUT_EVENTS = 5000, 1 << 21


class HistoryPlan(TrainingPlan):
    model: StackConfig
    prefers_time = False
    """Whether a log with times is split by time, unless the user says otherwise."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, ITEMS)
        log, source = setup.dataset.content, setup.source
        assert isinstance(log, EventLog)
        retiring.check_can_retire(log.times is not None, self.train.retire)
        before = source.warm_state if source else {}
        is_fresh = source.fresh(watermark.learned_events(log, before)) if source else None
        self._log = log
        if self.prefers_time or self.data.horizon:
            self.data = by_time_if_possible(log, self.data, is_fresh, with_test=not setup.test_file)
        if setup.selection:
            self.split = setup.selection.split
        elif setup.test_file:
            assert isinstance(setup.test_file.content, EventLog)
            self.split = split_with_test_events(log, setup.test_file.content, self.data)
        else:
            self.split = split_events(log, self.data, is_fresh)
        self.data = with_defaults(self.data, split="last")
        self.heldout = _held_out_cases(log, self.split.validation)
        self._events = self.split.train
        """The events that may train, in rising order."""
        if setup.holds_out_nothing:
            self._events = spool.where(log.scratch, len(log.items))
        elif setup.spec.fit:  # validation only tunes it, and then it is fitted once more
            self._events = self.split.before_test(log)
        self._new_events: np.ndarray | None = None
        """Those of them that no earlier run has learned. None if all count as new."""
        if is_fresh is not None:
            new_events = spool.among(log.scratch, self._events, lambda events: is_fresh[events])
            self._new_events = new_events if len(new_events) else None
        if source and source.learned_everything:
            self._warm_state = watermark.unchanged(before)
        else:
            self._warm_state = watermark.record_events(log, self._events, before)
        self._note_split()

    def write_run_files(self, run: Path) -> list[str]:
        users.write_users(run, self._log)
        return [HISTORIES]

    def _trained_until(self) -> int | None:
        """Only a cut in time ends all users' training at one moment."""
        times = self._log.times
        if times is None or not (self.setup.holds_out_nothing or self.data.split == "time"):
            return None
        return max(int(times[part].max()) for part in spool.parts(self._events))

    def _retire(self, index: KeyIndex, events: np.ndarray) -> np.ndarray:
        """Which items of `index` stay, given `events`. It records when those were last seen."""
        log = self._log
        if log.times is None:
            return np.ones(len(index), bool)
        latest = np.full(len(log.item_ids), retiring.NEVER)
        for part in spool.parts(events):
            np.maximum.at(latest, log.items[part], log.times[part])
        seen = retiring.last_seen(index, log.item_keys, latest, self.setup.source, ITEMS)
        stays = retiring.staying(seen, log.times[spool.thin(events)], self.train.retire)
        self._warm_state[LAST_SEEN + ITEMS] = seen[stays]
        return stays

    def _spans(self, lengths: np.ndarray, new_lengths: np.ndarray | None) -> np.ndarray:
        """How many of each user's latest events train: the new ones, and half a window before."""
        if new_lengths is None:
            return lengths
        assert self.model.max_length, "a warm start has the earlier run's"
        return np.minimum(lengths, new_lengths + self.model.max_length // 2) * (new_lengths > 0)

    def _note_split(self) -> None:
        split, source = self.split, self.setup.source
        if self._new_events is None:
            training = f"{len(split.train):,} events"
        else:
            training = f"{len(self._new_events):,} new events"
        periods = f", in periods of {self.data.horizon}" if self.data.horizon else ""
        self.notes.append(
            f"Split {self.data.split}{periods}: {training} train, "
            f"{len(split.validation):,} validate, {len(split.test):,} test."
        )
        if source is None:
            return
        if absent := watermark.absent_users(self._log, source.warm_state):
            self.notes.append(
                f"DATA lacks {absent:,} earlier users. Training, --user and --all know only the "
                "histories in it."
            )
        if self.data.visit_gap and source.bundle.manifest["trained_until"] is None:
            self.notes.append(
                f"{source.name} held out the end of each visit, and only that of a user's latest "
                "counts as new. Start a chain of warm starts with --refit or --split time."
            )


def _held_out_cases(log: EventLog, targets: np.ndarray) -> pa.Table:
    """A sample of the targets, each with all that its user did before it."""
    count = min(len(targets), _MOST_HELD_OUT_HISTORIES)
    targets = targets[shuffle(len(targets), [0])(np.arange(count))]
    return _requests(log, targets, targets)


def latest_cases(
    log: EventLog, targets: np.ndarray, history_ends: np.ndarray, most: int
) -> tuple[pa.Table, np.ndarray]:
    """Requests for the latest of the targets, with their times. Also returns which those are."""
    order = shuffle(len(targets), [0])(np.arange(len(targets)))
    if log.times is not None:
        order = order[np.argsort(-log.times[targets[order]], kind="stable")]
    table = _requests(log, targets[order[:most]], history_ends[order[:most]])
    kept = order[: len(table)]
    return table if log.times is None else table.append_column(
        TIME, [log.times[targets[kept]]]
    ), kept


def _requests(log: EventLog, targets: np.ndarray, history_ends: np.ndarray) -> pa.Table:
    """For as many of the first targets as there is room for."""
    lengths = history_ends - log.starts[log.users_at(targets)]
    count = max(int((lengths.cumsum() <= _MOST_HELD_OUT_EVENTS).sum()), 1)
    targets, lengths = targets[:count], lengths[:count]
    bounds = np.append(0, lengths.cumsum())
    events = np.arange(bounds[-1]) + np.repeat(history_ends[:count] - bounds[1:], lengths)
    columns = {
        "history": pa.LargeListArray.from_arrays(bounds, log.item_ids.take(log.items[events])),
        TARGET: log.item_ids.take(log.items[targets]),
    }
    if log.actions is not None:
        columns["actions"] = pa.LargeListArray.from_arrays(bounds, log.actions[events])
        columns[LABEL] = log.actions[targets]
    if log.times is not None:
        columns["timestamps"] = pa.LargeListArray.from_arrays(bounds, log.seconds_at(events))
        columns["request_time"] = log.seconds_at(targets)
    return pa.table(columns)
