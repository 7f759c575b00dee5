"""Which events or rows train, validate and test."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import LabelledRows
from recpod.errors import RecpodError
from recpod.io import spool
from recpod.io.cells.times import isoformat
from recpod.io.settings import DataConfig


@dataclass(frozen=True)
class Split:
    """The positions in each part, which never overlap, and a description of the protocol."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    protocol: dict[str, Any]


def split_events(log: EventLog, config: DataConfig, fresh: np.ndarray | None = None) -> Split:
    """Each user's training events are the start of their history under either split.

    Only `fresh` events are held out, if that mask is given: a warm start has learned the others.
    """
    if config.split == "time":
        return _split_at_moments(log, config, fresh)
    lengths = np.diff(log.starts)
    test = log.starts[1:][lengths >= 3] - 1
    if fresh is not None:
        test = test[fresh[test - 1]]
    if not len(test):
        new = "" if fresh is None else ", two of them new"
        raise RecpodError(
            f"No user has the 3 events that training, validation and test need{new}. "
            "Check --user-col, or give more data."
        )
    held = spool.zeros(log.scratch, bool, len(log.items))
    held[test] = held[test - 1] = True
    protocol = {"split": "last", "users_too_short_to_hold_out": int((lengths < 3).sum())}
    train = spool.where(log.scratch, len(held), lambda span: ~held[span])
    return Split(train, test - 1, test, protocol)


def _split_at_moments(log: EventLog, config: DataConfig, fresh: np.ndarray | None) -> Split:
    times = log.times
    if times is None:
        raise RecpodError(
            "--split time needs a time column. Name one with --time-col, or use --split last."
        )
    is_new = np.broadcast_to(True, len(times)) if fresh is None else fresh
    new_parts = (times[span][is_new[span]] for span in spool.slices(len(times)))
    new_times = spool.spooled(log.scratch, np.int64, new_parts)
    cuts = _cuts(len(new_times), config)
    new_times.partition(cuts)
    validation_from, test_from = new_times[cuts]
    del new_times

    def in_validation(span: slice) -> np.ndarray:
        return is_new[span] & (times[span] >= validation_from) & (times[span] < test_from)

    where = functools.partial(spool.where, log.scratch, len(times))
    train = where(lambda span: times[span] < validation_from)
    validation = where(in_validation)
    test = where(lambda span: is_new[span] & (times[span] >= test_from))
    if not (len(train) and len(validation) and len(test)):
        raise RecpodError(
            "The log has too few distinct times to cut into training, validation and test. "
            "Use --split last."
        )
    protocol = {
        "split": "time",
        "validation_from": isoformat(validation_from),
        "test_from": isoformat(test_from),
    }
    return Split(train, validation, test, protocol)


def split_rows(rows: LabelledRows, config: DataConfig, fresh: np.ndarray | None = None) -> Split:
    """Labelled rows, in time order or else in file order. With `fresh`, only those."""
    if config.split == "last":
        raise RecpodError("--split last is for event logs. Labelled rows split in time order.")
    order = rows.order
    if order is None and rows.times is not None and not rows.scratch:
        order = np.argsort(rows.times, kind="stable")
    elif order is None:
        order = spool.where(rows.scratch, len(rows.labels))
    if fresh is not None:
        order = spool.among(rows.scratch, order, lambda positions: fresh[positions])
    train, validation, test = np.split(order, _cuts(len(order), config))
    return Split(train, validation, test, {"split": "file order" if rows.times is None else "time"})


def _cuts(count: int, config: DataConfig) -> list[int]:
    """Where validation and test begin, among so many in order."""
    shares = (1 - config.validation_share - config.test_share, 1 - config.test_share)
    return [min(int(count * share + 1e-6), count - 1) for share in shares]
