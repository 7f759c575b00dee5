"""Questioning an id such as 0 or -1 that holds too much of a log to be one user or one item."""

import re

import numpy as np
import pyarrow as pa

from recpod.data.events.k_core import item_counts
from recpod.data.events.log import EventLog
from recpod.errors import RecpodError, quote
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig

_STAND_IN = r"^(0[-0]*|-[0-9]+|9{3,})(\.0+)?$"
_LEAST_IDS, _LEAST_EVENTS, _LEAST_SHARE = 10, 30, 0.02
_LEAD = {"user": 3, "item": 5}
"""How many times the next id's events an id of zeros must have. A first item is often a hit."""


def check_no_stand_in(log: EventLog, roles: Roles, config: DataConfig) -> None:
    _check("user", str(roles.user), log.user_ids, np.diff(log.starts), config)
    _check("item", str(roles.item), log.item_ids, item_counts(log), config)


def _check(role: str, column: str, ids: pa.Array, counts: np.ndarray, config: DataConfig) -> None:
    if len(ids) < _LEAST_IDS:
        return
    second, first = np.argpartition(counts, -2)[-2:]
    id_, share = ids[first].as_py(), counts[first] / counts.sum()
    if not re.match(_STAND_IN, id_) or id_ in config.real_ids:
        return
    lead = _LEAD[role] if id_.startswith("0") else 2
    if counts[first] >= max(lead * counts[second], _LEAST_EVENTS) and share >= _LEAST_SHARE:
        raise RecpodError(
            f"The {role} {quote(id_)} of column {column!r} has {share:.0%} of the events, "
            f"{counts[first] // counts[second]:,} times as many as any other. If it stands for an "
            f"unknown {role}, add --set data.missing_{role}s={id_}. If it is a real one, add "
            f"--set data.real_ids={id_}."
        )
