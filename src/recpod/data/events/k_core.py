"""Dropping an event log's duplicates, and its rare items and users."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from recpod.data.events.log import EventLog
from recpod.errors import RecpodError
from recpod.io.filters import Dropped
from recpod.io.settings import DataConfig
from recpod.io.spool import Spool, parts, spooled


def thinned(log: EventLog, config: DataConfig) -> tuple[EventLog, Dropped]:
    """Users and items that stay keep their order."""
    dropped, given = {"duplicate": 0, "rare item": 0, "rare user": 0}, len(log.items)

    def keep(reason: str, test: Callable[[EventLog], np.ndarray]) -> None:
        nonlocal log
        before, log = len(log.items), _only(log, test)
        dropped[reason] += before - len(log.items)

    if config.duplicates != "keep":
        keep("duplicate", functools.partial(_first_of_its_kind, config.duplicates))
    before, items, users = None, config.min_item_events, config.min_user_events
    while before != len(log.items):  # each drop can make others rare
        before = len(log.items)
        if items > 1 and (((counts := _item_counts(log)) > 0) & (counts < items)).any():
            keep("rare item", lambda block, counts=counts: counts[block.items] >= items)  # type: ignore[misc]
        if users > 1 and np.diff(log.starts).min() < users:
            keep("rare user", lambda block: np.diff(block.starts)[block.users] >= users)
    return (log if given == len(log.items) else _without_unused_items(log)), dropped


def _first_of_its_kind(duplicates: str, block: EventLog) -> np.ndarray:
    keys = [block.users, block.items]
    if duplicates == "same_time" and block.times is not None:
        keys.append(block.times)
    order = np.arange(len(block.items)) if duplicates == "consecutive" else np.lexsort(keys[::-1])
    first = np.ones(len(order), bool)
    first[order[1:]] = np.any([np.diff(key[order]) != 0 for key in keys], 0)
    return first


def _only(log: EventLog, test: Callable[[EventLog], np.ndarray]) -> EventLog:
    items, times, found = Spool(log.scratch, np.int32), Spool(log.scratch, np.int64), []
    actions = Spool(log.scratch, np.uint8)
    for _, block in log.blocks():
        items.append(block.items[kept := test(block)])
        if block.actions is not None:
            actions.append(block.actions[kept])
        if block.times is not None:
            times.append(block.times[kept])
        found.append(np.add.reduceat(kept, block.starts[:-1], dtype=np.int64))
    if not (lengths := np.concatenate(found)).any():
        raise RecpodError("No event is left. Lower data.min_user_events or data.min_item_events.")
    ids, starts = log.user_ids.filter(lengths > 0), np.append(0, lengths[lengths > 0].cumsum())
    timed, acted = (own if len(own) else None for own in (times.finish(), actions.finish()))
    return EventLog(ids, log.item_ids, starts, items.finish(), timed, log.scratch, acted)


def _item_counts(log: EventLog) -> np.ndarray:
    counts = np.zeros(len(log.item_ids), np.int64)
    for part in parts(log.items):
        np.add.at(counts, part, 1)
    return counts


def _without_unused_items(log: EventLog) -> EventLog:
    codes = (used := _item_counts(log) > 0).cumsum() - 1
    items = spooled(log.scratch, np.int32, map(codes.__getitem__, parts(log.items)))
    return replace(log, item_ids=log.item_ids.filter(used), items=items)
