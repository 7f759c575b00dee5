"""Whether a column holds times and in which form, by its name and a sample of its cells."""

import logging
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.dates import CLOCK, are_dates, each_distinct
from recpod.io.cells.values import NO_NUMBER, looks_numeric, matches, rewritten, to_text
from recpod.io.column_names import words
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

log = logging.getLogger(__name__)


class Form(NamedTuple):
    """Digits that are no epoch time, in a column whose name `names` matches."""

    names: str
    pattern: str
    spelling: str
    least_share: float = 0.5


_EVENT = "order|purchase|transaction|invoice|event|sale|created?|updated?|review|click|visit|start"
_MOMENT = (
    rf"\b({_EVENT})?(date|datetime|timestamp|stamp|ts|datum|fecha)\b|. (at|on)$"
    rf"|^({_EVENT})? ?(time|day|month)$|^(created|updated|modified|ordered|purchased|when)$"
)
"""Names for when something happened, as `watch_time` is not."""
_YEAR, _MONTH, _DAY = r"((?:19|20)\d\d)", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"([01]\d|2[0-3])", r"([0-5]\d)"
_TIME = rf"[T _]?{_HOUR}(?:{_SIXTY}(?:{_SIXTY}[.,]?(\d*))?)?(Z|[-+][\d:]+)?"
FORMS = {
    "short hour": Form(r"\bhour\b", rf"^(\d\d){_MONTH}{_DAY}{_HOUR}$", r"20\1-\2-\3 \4"),
    "compact": Form("", rf"^{_YEAR}{_MONTH}{_DAY}(?:{_TIME})?$", r"\1-\2-\3 \4:\5:\6.\7\8"),
    "month": Form(_MOMENT, rf"^{_YEAR}-?{_MONTH}$", r"\1-\2-01"),
    "year last": Form(_MOMENT, rf"^([0-3]?\d){_DAY}{_YEAR}$", r"\1/\2/\3"),
    "short date": Form(r"\bdate\b", rf"^(\d\d){_DAY}(\d\d)$", r"\1-\2-\3", 0.75),
    # A spreadsheet's 45244.9 is in November 2023. A counter from 1 has at most 72% of such.
    "days": Form(_MOMENT, r"^[2-6]\d{4}([.,]\d+)?$", "", 0.75),
    # Counted from the year 1 or 1601. As epoch times, these would all be in 1974, 1990 or 2390.
    ".NET ticks": Form("", r"^6[34]\d{16}$", "", 0.9),
    "Windows file times": Form("", r"^1[23]\d{16}$", "", 0.9),
    "Chromium times": Form("", r"^1[23]\d{15}$", "", 0.9),
}
OTHER_EPOCHS = {
    ".NET ticks": (621_355_968 * 10**9, 100),
    "Windows file times": (116_444_736 * 10**9, 100),
    "Chromium times": (116_444_736 * 10**8, 1000),
}
"""For these forms, the count at the start of 1970, and the nanoseconds in one count."""
_RECENT_EPOCH = r"^([2-9]\d{8}|[12]\d{9}(\d{3}){0,3}|[2-9]\d{11})(\.\d+)?$"
_SAMPLE = 500


def mostly_times(column: Column) -> bool:
    sample = _sample(column)
    patterns = [form.pattern for form in _forms(column.name).values()]
    hits = matches(sample, "|".join([_RECENT_EPOCH, *patterns]))
    if matches(sample, r"\d.*[^\d.].*\d\d|\..*\.\d\d").sum() > 0.9 * len(sample):  # saves time
        hits = hits | are_dates(sample)
    return bool(hits.sum() > 0.9 * len(sample))


def mostly_clocks(column: Column) -> bool:
    sample = _sample(column)
    clocks = matches(sample, f"^{CLOCK}$") & matches(sample, r"^([01]?\d|2[0-3]):[0-5]")
    return bool(clocks.sum() > 0.9 * len(sample))


def form_of(column: Column, config: DataConfig) -> str:
    """`epoch`, `written` or one of `FORMS`, for a column that is known to hold times."""
    if config.time_format:
        return "written"
    sample = _sample(column).unique()
    # A file's column may have any name. A request's few numbers show too little to go by.
    forms = _forms(column.name) | _forms("time" if column.separator else column.name)
    for name, form in forms.items():
        fits = len(sample) and matches(sample, form.pattern).mean() >= form.least_share
        if fits and not config.time_unit:
            if name == "days":
                log.info(f"Column {column.name!r} is read as a spreadsheet's day numbers.")
            elif name in OTHER_EPOCHS:
                log.info(f"Column {column.name!r} is read as {name}.")
            return name
    if not len(sample):
        sample = to_text(column)
    return "epoch" if looks_numeric(sample).mean() >= 0.5 else "written"


def spelled_out(text: pa.Array, form: str) -> pa.Array:
    """With marks between the fields of the cells that are in this form."""
    marks = FORMS[form].pattern, FORMS[form].spelling
    unused_marks = r"[ :.]+(Z|[-+][\d:]+)?$", r"\1"
    return each_distinct(lambda cells: rewritten(cells, marks, unused_marks), text)


def _forms(column_name: str) -> dict[str, Form]:
    spaced = " ".join(words(column_name))
    return {name: form for name, form in FORMS.items() if re.search(form.names, spaced)}


def _sample(column: Column) -> pa.Array:
    """Cells from all over the column, less those that are empty or stand for nothing."""
    rows = len(column.values)
    text = to_text(column.take(pa.array(np.arange(0, rows, rows // _SAMPLE + 1)))).drop_null()
    if len(text) < _SAMPLE // 10 < rows:
        text = to_text(column).drop_null()
        text = text.take(np.arange(0, len(text), len(text) // _SAMPLE + 1))
    missing = pc.is_in(pc.utf8_lower(text), pa.array([*NO_NUMBER, "nat", "-1"]))
    return text.filter(pc.invert(pc.or_(missing, matches(text, "^0[-0/.: ]*$"))))
