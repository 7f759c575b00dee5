"""Dropping an event log's duplicates, and its rare items and users."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from recpod.data.events.columns import ITEMS
from recpod.data.events.log import EventLog
from recpod.errors import RecpodError
from recpod.io.filters import Dropped
from recpod.io.settings import DataConfig
from recpod.io.spool import Spool, parts, spooled

EventTest = Callable[[EventLog], np.ndarray]
"""Marks the events of a block that are to stay."""


def drop_duplicates_and_rare(log: EventLog, config: DataConfig) -> tuple[EventLog, Dropped]:
    """Users and items that stay keep their order."""
    dropped = {"duplicate": 0, "rare item": 0, "rare user": 0}

    def keep(reason: str, test: EventTest) -> None:
        nonlocal log
        before = len(log.items)
        log = _select(log, test)
        dropped[reason] += before - len(log.items)

    if config.duplicates != "keep":
        keep("duplicate", partial(_is_first_copy, config.duplicates))
    previous_size = None
    while previous_size != len(log.items):  # each drop can make others rare
        previous_size = len(log.items)
        if config.min_item_events > 1:
            counts = item_counts(log)
            is_frequent = counts >= config.min_item_events
            if counts[~is_frequent].any():
                keep("rare item", partial(_has_marked_item, is_frequent))
        if config.min_user_events > 1 and np.diff(log.starts).min() < config.min_user_events:
            keep("rare user", partial(_has_long_history, config.min_user_events))
    if any(dropped.values()):
        log = _without_unused_items(log)
    return log, dropped


def _is_first_copy(duplicates: str, block: EventLog) -> np.ndarray:
    keys = [block.users, block.items]
    if duplicates == "same_time" and block.times is not None:
        keys.append(block.times)
    order = np.arange(len(block.items)) if duplicates == "consecutive" else np.lexsort(keys[::-1])
    is_first = np.ones(len(order), bool)
    is_first[order[1:]] = np.any([np.diff(key[order]) != 0 for key in keys], 0)
    return is_first


def _has_marked_item(marked: np.ndarray, block: EventLog) -> np.ndarray:
    return marked[block.items]


def _has_long_history(least: int, block: EventLog) -> np.ndarray:
    return np.diff(block.starts)[block.users] >= least


def _select(log: EventLog, test: EventTest) -> EventLog:
    spools = {name: Spool(log.scratch, column.dtype) for name, column in log.columns.items()}
    block_lengths = []
    for _, block in log.blocks():
        stays = test(block)
        for name, column in block.columns.items():
            spools[name].append(column[stays])
        block_lengths.append(np.add.reduceat(stays, block.starts[:-1], dtype=np.int64))
    columns = {name: spool.finish() for name, spool in spools.items()}
    lengths = np.concatenate(block_lengths)
    if not lengths.any():
        raise RecpodError("No event is left. Lower data.min_user_events or data.min_item_events.")
    starts = np.append(0, lengths[lengths > 0].cumsum())
    return replace(log, user_ids=log.user_ids.filter(lengths > 0), starts=starts, columns=columns)


def item_counts(log: EventLog) -> np.ndarray:
    counts = np.zeros(len(log.item_ids), np.int64)
    for part in parts(log.items):
        np.add.at(counts, part, 1)
    return counts


def _without_unused_items(log: EventLog) -> EventLog:
    is_used = item_counts(log) > 0
    new_numbers = is_used.cumsum() - 1
    items = spooled(log.scratch, np.int32, (new_numbers[part] for part in parts(log.items)))
    return replace(
        log, item_ids=log.item_ids.filter(is_used), columns={**log.columns, ITEMS: items}
    )
