"""Samples of a run's held-out cases, which it keeps beside its bundle and never exports.

They are requests, in the columns of a request log, with what really happened: the `TARGET` item
after a history, the `LABEL` of a row, or both for an event with actions.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing

FILE, LABEL, TARGET = "heldout.parquet", "recpod_label", "recpod_target"
"""The file has validation cases, for `verify` and for measuring exports."""
GATE_FILE, TIME = "gate.parquet", "recpod_time"
"""The latest test cases, for `export` to compare two models on. Any time is in nanoseconds."""
QUESTION, USER, TARGETS = "recpod_question", "recpod_user", "recpod_targets"
"""There, a request for a list has these in place of a `TARGET`. The user is only a number."""


def write(run: Path, cases: pa.Table, name: str = FILE) -> None:
    with publishing(run / name) as draft:
        pyarrow.parquet.write_table(cases, draft, write_page_checksum=True)


def read(run: Path, name: str = FILE) -> pa.Table:
    if not (run / name).exists():
        raise RecpodError(f"{run} holds no held-out cases. Give the folder that `train` wrote.")
    try:
        return pyarrow.parquet.ParquetFile(run / name, page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read {run / name}: {error}") from None
