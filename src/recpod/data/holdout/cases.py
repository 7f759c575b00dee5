"""Splits in which the training data trains and validates, and the file of `--test` is the test."""

from dataclasses import replace
from typing import Any

import numpy as np

from recpod.config import seconds_of
from recpod.data.events.k_core import drop_duplicates_and_rare
from recpod.data.events.log import EventLog
from recpod.data.holdout.joining import IS_CASE, IS_NEW, joined
from recpod.data.holdout.overlap import RowSample, copied_events, copied_rows
from recpod.data.rows.labelled import LabelledRows
from recpod.data.split import Split, scored_users, split_events, split_rows
from recpod.errors import RecpodError
from recpod.io import spool
from recpod.io.settings import DataConfig
from recpod.schema import SECOND

_REMEDY = "Give --test a file that was held out of DATA, or leave --test out."


def split_with_test_events(log: EventLog, tested: EventLog, config: DataConfig) -> Split:
    """Each case follows its user's history in `log`. Without times it follows only that."""
    split = split_events(log, config, with_test=False)
    is_copy = copied_events(tested, log)
    is_case, facts = _cases(tested, is_copy)
    both = joined(log, tested, np.flatnonzero(~is_copy), is_case)
    unfiltered = replace(config, min_user_events=1, min_item_events=1)
    both, _ = drop_duplicates_and_rare(both, unfiltered)
    if both.times is not None and config.visit_gap:
        both = both.in_visits(seconds_of(config.visit_gap, "data.visit_gap") * SECOND)
    test = spool.where(both.scratch, len(both.items), both.columns[IS_CASE].__getitem__)
    if not len(test):
        raise RecpodError(
            "data.duplicates drops every event of the --test file, as one that its user had "
            "already. Leave that setting out."
        )
    history_ends = None
    if both.times is None:
        new = spool.where(both.scratch, len(both.items), both.columns[IS_NEW].__getitem__)
        history_ends = new[new.searchsorted(both.starts[:-1]).clip(max=len(new) - 1)]
        if both.actions is None:  # a user's targets are a set
            pairs = both.users_at(test) * len(both.item_ids) + both.items[test]
            test = test[np.sort(np.unique(pairs, return_index=True)[1])]
    facts["left_out_as_duplicates"] = int(is_case.sum()) - len(test)
    facts["cases_without_order"] = history_ends is not None
    split = replace(split, test=test, test_data=both, history_ends=history_ends)
    return _described(split, log, tested.fingerprint(), is_copy, facts)


def split_with_test_rows(rows: LabelledRows, tested: LabelledRows, config: DataConfig) -> Split:
    split, count = split_rows(rows, config, with_test=False), len(rows.labels)
    sample = RowSample.of(rows, spool.where(rows.scratch, count))
    begins_alike = np.array_equal(tested.labels[:count], rows.labels)
    is_copy = copied_rows(tested, sample, count if begins_alike else 0)
    if is_copy is None:
        raise RecpodError(
            "Far more rows of the --test file equal a row of DATA than chance explains, and the "
            "copies cannot be told from the others. Take them out of one of the two."
        )
    if is_copy.all():
        raise RecpodError(f"Every row of the --test file is also in DATA. {_REMEDY}")
    split = replace(split, test=np.flatnonzero(~is_copy), test_data=tested)
    return _described(split, rows, tested.fingerprint(), is_copy, {})


def _cases(tested: EventLog, is_copy: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """A mask of the events to score, and what the protocol says of guests."""
    if is_copy.all():
        raise RecpodError(f"Every event of the --test file is also in DATA. {_REMEDY}")
    is_target = tested.is_target
    is_new_target = ~is_copy if is_target is None else ~is_copy & is_target
    for is_scored, guests in scored_users(tested):
        is_case = is_new_target & is_scored[tested.users]
        if is_case.any():
            return is_case, dict(guests)
    raise RecpodError(
        "Every new event of the --test file is a return or a dislike, so it has no target. To "
        "score them all the same, add --set data.every_row=true."
    )


def _described(
    split: Split,
    content: EventLog | LabelledRows,
    fingerprint: str,
    is_copy: np.ndarray,
    facts: dict[str, Any],
) -> Split:
    protocol = {name: fact for name, fact in split.protocol.items() if name != "guests"}
    protocol |= {"split": "test file", "validation_split": split.protocol["split"]}
    protocol |= {"test_file": fingerprint, "left_out_as_in_data": int(is_copy.sum()), **facts}
    times, test_times = content.times, split.tested(content).times
    if times is not None and test_times is not None:
        until = max(times[part].max() for part in spool.parts(split.train))
        protocol["cases_before_training_ends"] = int((test_times[split.test] < until).sum())
    return replace(split, protocol=protocol)
