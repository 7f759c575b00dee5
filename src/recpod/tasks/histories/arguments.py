"""The ids and times that a caller gives a model of histories, checked and read."""

import functools
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.bundle.format import Bundle
from recpod.bundle.restoring import reading_config
from recpod.errors import RecpodError, quote
from recpod.io.cells.times import to_times
from recpod.io.cells.values import to_ids
from recpod.io.frame import Column
from recpod.io.settings import DataConfig
from recpod.io.sources import from_memory
from recpod.schema import SECOND
from recpod.tasks.histories.users import read_users

Id = str | int
Time = int | str | datetime


class Asked(NamedTuple):
    ids: pa.Array
    seconds: np.ndarray | None
    request_time: np.ndarray | None  # [1]
    actions: np.ndarray | None  # only a user's
    order: np.ndarray
    """Where each of these events stood in what the caller gave."""


class Asking:
    def __init__(self, bundle: Bundle, run: Path | None) -> None:
        self._bundle, self._run = bundle, run

    @functools.cached_property
    def users(self) -> pa.Table:
        return read_users(self._run)

    def read(
        self, history: Sequence[Id] | None, user: Id | None, timestamps: Any, request_time: Any
    ) -> Asked:
        if (history is None) == (user is None) or isinstance(history, str):
            raise RecpodError("Give either a history, as a list of item ids, or a user.")
        if history is None:
            if timestamps is not None:
                raise RecpodError("timestamps go with a history. A user's are in the run.")
            ids, times, actions = self._history_of(str(user).strip())
        else:
            ids, actions = ids_of("history", history), None
            times = None if timestamps is None else self._seconds("timestamps", timestamps)
            if times is not None and len(times) != len(ids):
                raise RecpodError(f"The history has {len(ids)} items but {len(times)} timestamps.")
        if request_time is not None and times is None and history is not None:
            raise RecpodError("request_time needs the history's timestamps too.")
        asked = None if request_time is None else self._seconds("request_time", [request_time])
        order = np.arange(len(ids))
        if history is not None and times is not None:
            order = oldest_first(times, np.asarray(ids.is_valid()))
            ids, times = ids.take(order), times[order]
        return Asked(ids, times, asked, actions, order)

    def _seconds(self, name: str, times: Sequence[Time]) -> np.ndarray:
        """Written times are in the zone and the date order of the training log."""
        column, log = _column(name, times), reading_config(self._bundle, None)
        config = DataConfig(timezone=log.timezone, date_order=log.date_order)
        return to_times(column, config) // SECOND if len(times) else np.zeros(0, np.int64)

    def _history_of(self, user: str) -> list[Any]:
        users = self.users
        at = pc.index(users["user"], user.encode(errors="replace").decode()).as_py()
        if at < 0:
            raise RecpodError(
                f"The run has no user {quote(user)}. Its users have ids like "
                f"{quote(users['user'][0].as_py())}. For a new user, give a history."
            )
        numbers = (
            users[name][at].values.to_numpy() if name in users.column_names else None
            for name in ("seconds", "actions")
        )
        return [users["items"][at].values, *numbers]


def oldest_first(times: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The order of a history's events. Ties keep theirs, reversed if it came newest first.

    `given` is false for padding, which stays where it is.
    """
    order, events = np.arange(len(times)), np.flatnonzero(given)
    steps = np.diff(times[events])
    if (steps <= 0).all() and steps.any():
        order[events] = events[::-1]
    else:
        order[events] = events[np.argsort(times[events], kind="stable")]
    return order


def ids_of(name: str, ids: Sequence[Id]) -> pa.Array:
    if isinstance(ids, str):
        raise RecpodError(f"{name} is a list of item ids, not one id.")
    return to_ids(_column(name, ids if hasattr(ids, "__getitem__") else list(ids)))


def _column(name: str, values: Sequence[Any]) -> Column:
    return from_memory({name: values}, "the request").column(name)
