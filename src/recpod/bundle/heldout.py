"""A sample of a run's validation cases as requests, for `verify` and for measuring exports.

A ranking model's table has its feature columns, as float32, text or lists of text, and `LABEL`. A
sequence model's has `history`, `TARGET` and perhaps `timestamps`, `request_time` and `actions`. A
server's request log has the same columns for what was asked.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.data.events.log import EventLog
from recpod.data.rows.labelled import Cells, LabelledRows, without_empty_rows
from recpod.data.shuffling import shuffle
from recpod.errors import RecpodError
from recpod.fs.atomic import publishing
from recpod.io.cells.values import to_bags, to_ids
from recpod.io.frame import Frame
from recpod.io.roles import Roles

FILE, LABEL, TARGET = "heldout.parquet", "recpod_label", "recpod_target"
MOST_ROWS, MOST_HISTORIES, _MOST_EVENTS = 20_000, 5000, 1 << 21


def of_rows(
    frame: Frame | None, rows: LabelledRows, at: np.ndarray, roles: Roles, separator: str
) -> pa.Table:
    """Without the `frame` that they came from, an id is written as its key, to the same effect."""
    features = rows.features.take(at)
    if frame:
        frame = without_empty_rows(frame, str(roles.label))
        columns = id_columns(frame.take(pa.array(at)), roles, separator)
    else:
        columns = {n: _as_ids(cells, n in roles.multi_hot) for n, cells in features.cells.items()}
    for name, values in zip(roles.numeric, features.numbers.T, strict=True):
        columns[name] = pa.array(values, from_pandas=True)
    return pa.table({**columns, LABEL: rows.labels[at]})


def _as_ids(cells: Cells, bags: bool) -> pa.Array:
    ids = pa.array(cells.keys).cast(pa.large_string())
    if bags:
        return pa.LargeListArray.from_arrays(np.append(0, cells.counts.cumsum()), ids)
    return ids.take(pa.array(cells.firsts, mask=cells.counts == 0))


def id_columns(frame: Frame, roles: Roles, separator: str) -> dict[str, pa.Array]:
    columns = {name: to_ids(frame.column(name)) for name in roles.categorical}
    for name in roles.multi_hot:
        ids, counts = to_bags(frame.column(name), separator)
        columns[name] = pa.LargeListArray.from_arrays(np.append(0, counts.cumsum()), ids)
    return columns


def of_events(log: EventLog, targets: np.ndarray) -> pa.Table:
    """Each target with all that its user did before it."""
    targets = targets[shuffle(len(targets), [0])(np.arange(min(len(targets), MOST_HISTORIES)))]
    lengths = targets - log.starts[log.users_at(targets)]
    kept = max(int((lengths.cumsum() <= _MOST_EVENTS).sum()), 1)
    targets, lengths = targets[:kept], lengths[:kept]
    bounds = np.append(0, lengths.cumsum())
    events = np.arange(bounds[-1]) + np.repeat(targets - bounds[1:], lengths)
    columns = {
        "history": pa.LargeListArray.from_arrays(bounds, log.item_ids.take(log.items[events])),
        TARGET: log.item_ids.take(log.items[targets]),
    }
    if log.actions is not None:
        columns["actions"] = pa.LargeListArray.from_arrays(bounds, log.actions[events])
    if (seconds := log.seconds_at(events)) is not None:
        columns["timestamps"] = pa.LargeListArray.from_arrays(bounds, seconds)
        columns["request_time"] = log.seconds_at(targets)
    return pa.table(columns)


def write(run: Path, cases: pa.Table) -> None:
    with publishing(run / FILE) as draft:
        pyarrow.parquet.write_table(cases, draft, write_page_checksum=True)


def read(run: Path) -> pa.Table:
    if not (run / FILE).exists():
        raise RecpodError(f"{run} holds no held-out cases. Give the folder that `train` wrote.")
    try:
        return pyarrow.parquet.ParquetFile(run / FILE, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read {run / FILE}: {error}") from None
