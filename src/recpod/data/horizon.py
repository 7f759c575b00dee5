"""How far ahead lists are meant to look, and the moment that counts as now."""

import numpy as np

from recpod.config import seconds_of
from recpod.data.events.log import EventLog
from recpod.io import spool
from recpod.schema import SECOND

VISIT_GAP = 1800
"""A pause of more seconds than this ends a user's visit."""
_SHORTER = ("14d", "7d", "3d", "1d", "12h", "6h", "3h", "1h")
_LONGER = ("28d", "90d", "180d", "365d")
_MOST_HELD_OUT, _ENOUGH_USERS = 1 / 3, 300
_RETURNING_SHARE, _FEWEST_RETURNING = 0.1, 10


def horizon_seconds(horizon: str) -> int:
    return seconds_of(horizon, "--horizon")


def last_time(times: np.ndarray, horizon: int) -> int:
    """The latest of `times`, but for any stray few that lie over a horizon after all others."""
    limit = int(np.quantile(spool.thin(times), 0.999, method="lower")) + horizon
    return latest_until(times, min(limit, np.iinfo(np.int64).max))


def latest_until(times: np.ndarray, limit: int) -> int:
    lowest = np.iinfo(np.int64).min
    return max(int(part.max(where=part <= limit, initial=lowest)) for part in spool.parts(times))


def choose_horizon(log: EventLog) -> str | None:
    """14 days, unless two such periods are too much of the log, or one has too few users.

    None if no usual length of time suits the log.
    """
    assert log.times is not None
    sample = spool.thin(log.times)
    latest_by_user = log.times[log.starts[1:] - 1]

    def users_within(horizon: str) -> int:
        """It is 0 for a horizon that leaves too little to train on, or nothing to validate on."""
        assert log.times is not None
        length = horizon_seconds(horizon) * SECOND
        test_from = last_time(log.times, length) + 1 - length
        is_held_out = sample >= test_from - length
        if is_held_out.mean() > _MOST_HELD_OUT or not (sample[is_held_out] < test_from).any():
            return 0
        return int((latest_by_user >= test_from).sum())

    horizon = next(filter(users_within, _SHORTER), None)
    for longer in _LONGER if horizon in (None, _SHORTER[0]) else ():
        if horizon and users_within(horizon) >= _ENOUGH_USERS:
            break
        horizon = longer if users_within(longer) else horizon
    return horizon


def users_return(returning: int, active: int) -> bool:
    """Whether enough of a period's users were there before it for lists to be made in advance."""
    return returning >= max(_RETURNING_SHARE * active, _FEWEST_RETURNING)
