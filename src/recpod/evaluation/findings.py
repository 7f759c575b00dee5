"""A run's results case by case, which its report and `compare` are made from."""

from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from recpod.errors import RecpodError

CASES = "cases.parquet"


class Findings(NamedTuple):
    scores: dict[str, Any]
    """As in `metrics.json`."""
    cases: pa.Table
    """A row for each test case. docs/formats.md has the columns."""
    horizon_cases: pa.Table | None = None
    """A row for each target of the lists over the horizon."""


def cases_bytes(cases: pa.Table) -> bytes:
    out = pa.BufferOutputStream()
    pyarrow.parquet.write_table(cases, out, write_page_checksum=True)
    return bytes(out.getvalue())


def read_cases(run: Path, name: str = CASES, columns: list[str] | None = None) -> pa.Table:
    try:
        file = pyarrow.parquet.ParquetFile(run / name, page_checksum_verification=True)
        return file.read(columns)
    except (OSError, pa.ArrowException) as error:
        raise RecpodError(f"Cannot read {run / name}: {error}. Give a finished run.") from None
