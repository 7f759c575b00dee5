"""A sheet of an xlsx workbook as the CSV that holds its values, with a line for each row."""

import csv
import io
import warnings
from datetime import datetime
from typing import Any

from recpod.errors import RecpodError, quote, suggest
from recpod.io.frame import check_width

_EXACT = 1e15
"""A spreadsheet keeps 15 digits, so it has rounded any longer whole number."""


def sheet_text(raw: bytes, source: str, name: str | None) -> str:
    """Without a `name`, the one visible sheet that is not empty."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and drawings
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            for sheet in sheets.values():
                sheet.reset_dimensions()  # some programs state a wrong size
            return _text(sheets[_chosen(sheets, source, name)], source)
    except RecpodError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise RecpodError(
            f"{source} cannot be read as an xlsx workbook: {quote(error)}. Save it as CSV."
        ) from None


def _chosen(sheets: dict[str, Any], source: str, name: str | None) -> str:
    if name is not None:
        if name not in sheets:
            raise RecpodError(f"{source} has no sheet {quote(name)}. {suggest(name, sheets)}")
        return name
    filled = [
        title
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible" and any(set(row) - {None} for row in sheet.values)
    ]
    if len(filled) > 1:
        raise RecpodError(
            f"{source} has the sheets {', '.join(filled)}. Name one with --set data.sheet=NAME."
        )
    return (filled or list(sheets))[0]


def _text(sheet: Any, source: str) -> str:
    rows = []
    first, last = 1 << 20, 0  # the columns that hold anything
    for line, cells in enumerate(sheet.iter_rows(), 1):
        texts = {
            column: _cell(cell, f"{source}, line {line}")
            for column, cell in enumerate(cells)
            if cell.value is not None
        }
        first, last = min([first, *texts]), max([last, *texts])
        check_width(last - first + 1, source)
        rows.append(texts)
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerows(
        [row.get(column) for column in range(first, last + 1)] if row else [] for row in rows
    )
    return out.getvalue()


def _cell(cell: Any, place: str) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ")
    if isinstance(value, float | int) and not isinstance(value, bool) and value % 1 == 0:
        if abs(value) >= _EXACT:
            raise RecpodError(
                f"{place}, cell {cell.coordinate}: {value:.0f} has more digits than a spreadsheet "
                "keeps. Export the column as text, or the data as CSV."
            )
        zeros = cell.number_format if set(cell.number_format or "") == {"0"} else ""
        return str(int(value)).zfill(len(zeros))  # as an id such as 007 is shown
    return " ".join(str(value).splitlines())
