"""The first few rows of data as they were understood, for people to check."""

from typing import Any

import numpy as np
import pyarrow as pa

from recpod.data.attributes.columns import shown_numbers
from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import LabelledRows, read_ids, without_empty_rows
from recpod.io.cells.id_normalization import Spellings
from recpod.io.cells.times import isoformat
from recpod.io.frame import Frame
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig

Preview = list[dict[str, Any]]
Reading = tuple[Frame | None, Roles, DataConfig, Spellings]
"""The cells as they were read, and the rules that made data of them."""


def preview_events(log: EventLog, count: int) -> Preview:
    """The first events of the first users. Any guest and any non-target add one more."""
    events = set(range(min(count, len(log.items))))
    events.update(log.starts[np.flatnonzero(log.is_guest)[:1]].tolist())
    if log.count_non_targets():
        events.add(int(np.argmin(log.is_target)))  # type: ignore[arg-type]
    rows = []
    for event in sorted(events):
        user = log.user_ids[int(log.users_at(np.array(event)))].as_py()
        row = {"user": user.strip(), "item": log.item_ids[int(log.items[event])].as_py()}
        if log.times is not None:
            row["time"] = isoformat(log.times[event])
        if log.is_target is not None:
            row["target"] = bool(log.is_target[event])
        if log.actions is not None:
            row["actions"] = int(log.actions[event])
        rows.append(row)
    return rows


def preview_rows(rows: LabelledRows, reading: Reading, count: int) -> Preview:
    """Prepared data keeps no text of its ids, and shows their keys."""
    frame, roles, config, spellings = reading
    assert roles.label
    first = np.arange(min(count, len(rows.labels)))
    features = rows.features.take(first)
    columns: dict[str, list[Any]] = {roles.label: rows.labels[first].astype(int).tolist()}
    for name, values in zip(roles.other_labels, rows.labels_at(first).T[1:], strict=True):
        columns[name] = shown_numbers(values) if name in roles.amounts else list(map(int, values))
    if roles.weight and rows.weights is not None:
        columns[roles.weight] = shown_numbers(rows.weights[first])
    if roles.time and rows.times is not None:
        columns[roles.time] = [isoformat(time) for time in rows.times[first]]
    for name, numbers in zip(roles.numeric, features.numbers.T, strict=True):
        columns[name] = shown_numbers(numbers)
    if frame is not None:
        frame = without_empty_rows(frame, roles.label).take(pa.array(first))
    for name, cells in features.cells.items():
        ids = cells.keys.tolist()
        if frame is not None:
            ids = read_ids(frame, name, roles, config, spellings)[0].to_pylist()
        bags = [
            ids[start : start + size]
            for start, size in zip(cells.firsts, cells.counts, strict=True)
        ]
        columns[name] = bags if name in roles.multi_hot else [next(iter(bag), None) for bag in bags]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
