"""A sample of a run's validation cases, for `verify` and for measuring exports.

They are requests, in the columns of a request log, with what really happened: the `TARGET` item
after a history, the `LABEL` of a row, or both for an event with actions.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing

FILE, LABEL, TARGET = "heldout.parquet", "recpod_label", "recpod_target"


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
