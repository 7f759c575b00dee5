"""Writing results as CSV or Parquet."""

import csv
import io
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing
from recpod.io import synthetic
from recpod.io.frame import Frame
from recpod.io.readers.files import find_files, is_prepared

RECOMMENDATIONS = ["user", "rank", "item", "score"]
SIMILAR_ITEMS = ["item", "rank", "similar", "score"]
TITLE = "title"
"""The last column of either, where items have titles."""
EVENTS = ["user", "item", "event_id"]
"""The first columns of a server's events."""
_FORMULA = r"'*[-=+@\t\r\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]"
"""Text that a spreadsheet would run as a formula, once any leading apostrophes are taken off."""


def check_target(target: Path, columns: list[str], data: Any = ()) -> Path:
    """Refuse a name of no known format, an input file, and a file that is no earlier output."""
    special = target.exists() and not target.is_file()
    if target.suffix.lower() not in (".csv", ".parquet") or special:
        raise RecpodError(f"--out {target} must be a file that ends in .csv or .parquet.")
    is_filled = target.exists() and target.stat().st_size
    if is_filled and _columns_of(target) not in (columns, [*columns, TITLE]):
        raise RecpodError(f"--out {target} holds other data. Choose another file, or delete it.")
    if target.exists() and any(map(target.samefile, _local_files(data))):
        raise RecpodError(
            f"{target} is part of the input, which is never replaced. Name another file."
        )
    return target


def _local_files(data: Any) -> list[Path]:
    return [
        file
        for source in (data if isinstance(data, list | tuple) else [data])
        if isinstance(source, str | os.PathLike) and not str(source).startswith(synthetic.PREFIX)
        if not is_prepared(source)
        for file in find_files(source)
        if isinstance(file, Path)
    ]


def _columns_of(path: Path) -> list[str]:
    try:
        if path.suffix.lower() == ".parquet":
            return pyarrow.parquet.read_schema(path).names
        with path.open(errors="replace") as file:
            return file.readline(1000).strip().split(",")
    except (OSError, pa.ArrowException):
        return []


def write_rows(target: Path, parts: Iterable[pa.Table]) -> Path:
    """The file appears whole or not at all."""
    tables = iter(parts)
    first = next(tables)
    is_parquet = target.suffix.lower() == ".parquet"
    with publishing(target) as draft, draft.open("wb") as file:
        if is_parquet:
            writer = pyarrow.parquet.ParquetWriter(file, first.schema)
        else:
            file.write(_header(first.column_names))
            options = pyarrow.csv.WriteOptions(include_header=False)
            writer = pyarrow.csv.CSVWriter(file, first.schema, write_options=options)
        with writer:
            for part in chain([first], tables):
                writer.write_table(part if is_parquet else _escaped(part))
    return target


def _header(names: list[str]) -> bytes:
    """Arrow would quote every name."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(_escaped(pa.table({"": names}))[0].to_pylist())
    return line.getvalue().encode()


def unescaped(frame: Frame) -> Frame:
    """A CSV that recpod wrote, with its ids as they were. Any other file is taken as it stands."""
    if (
        frame.names not in (RECOMMENDATIONS, [*RECOMMENDATIONS, TITLE])
        and frame.names[:3] != EVENTS
    ):
        return frame
    columns = [pc.replace_substring_regex(c, f"^'({_FORMULA})", r"\1") for c in frame.table.columns]
    return replace(frame, table=pa.table(columns, frame.names))


def _escaped(table: pa.Table) -> pa.Table:
    """An apostrophe goes before each text that could be a formula. A plain number is none."""
    for index, column in enumerate(table.columns):
        if column.type in (pa.string(), pa.large_string()):
            marked = pc.replace_substring_regex(column, f"^({_FORMULA})", r"'\1")
            safe = pc.if_else(pc.match_substring_regex(column, "^-[0-9]+$"), column, marked)
            table = table.set_column(index, table.column_names[index], safe)
    return table
