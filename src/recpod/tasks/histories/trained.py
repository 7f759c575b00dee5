"""Which events of other data a run has trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from recpod.data.events.columns import ITEMS, TIMES
from recpod.data.events.log import EventLog
from recpod.data.holdout.overlap import copied_events
from recpod.tasks.histories.users import stored_histories
from recpod.training.warm_start import watermark


def trained_events(
    log: EventLog, run: Path, warm_state: watermark.WarmState, run_has_times: bool
) -> np.ndarray:
    """A mask over the log. With times, it marks all up to each user's last trained event.

    Without, it marks the start of a history that begins as the trained one did, and the copies of
    trained events in a history that is shorter or in another order.
    """
    if run_has_times and log.times is not None:
        return watermark.learned_events(log, warm_state)
    log = replace(log, columns={n: column for n, column in log.columns.items() if n != TIMES})
    is_trained = np.zeros(len(log.items), bool)
    if not run_has_times:
        is_trained = watermark.learned_events(log, warm_state)
    if histories := _trained_histories(stored_histories(run), warm_state):
        is_trained |= copied_events(log, histories)
    return is_trained


def _trained_histories(users: pa.Table, warm_state: watermark.WarmState) -> EventLog | None:
    """The run's histories without the events that it held out. None if it had only guests."""
    if not len(users):
        return None
    ids, lists = users["user"].combine_chunks(), users["items"].combine_chunks()
    owners, starts = lists.value_parent_indices().to_numpy(), lists.offsets.to_numpy()
    counts, seconds = watermark.last_trained(ids, warm_state)
    if "seconds" in users.column_names:
        is_trained = users["seconds"].combine_chunks().flatten().to_numpy() <= seconds[owners]
    else:
        is_trained = np.arange(len(owners)) - starts[owners] < counts[owners]
    items = lists.flatten().filter(is_trained).dictionary_encode()
    lengths = np.bincount(owners[is_trained], minlength=len(ids))
    starts = np.append(0, lengths[lengths > 0].cumsum())
    columns = {ITEMS: items.indices.to_numpy()}
    return EventLog(ids.filter(lengths > 0), items.dictionary, starts, columns)
