"""Dates and times of day as people and programs write them, read by Arrow's `strptime`."""

import calendar
import contextlib
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells.values import mask, matches, rewritten
from recpod.io.cells.zones import from_local, from_zones
from recpod.io.frame import Column, UndecidedError
from recpod.io.settings import DataConfig
from recpod.schema import SECOND

DAY = 86400 * SECOND
UNREADABLE = (
    "is not a time between 1678 and 2261. Mend it, give its form with "
    "--set data.time_format='%d.%m.%Y %H:%M', or leave the column out with --ignore-col."
)
CLOCK = (
    r"(?P<clock>\d\d?[:.]\d\d(?:[:.]\d\d)?)(?:[.,](?P<fraction>\d+))?"
    r"\pZ*(?P<half>(?i:[ap]\.?m\.?))? ?"
    r"(?:(?i:utc|gmt)?(?P<offset>[Zz]|[-+](?:1[0-4]|0?\d)(?::?[0-5]\d)?)(?: ?[(\[A-Z].*| [-+]\d+)?"
    r"|(?P<zone>utc|gmt|[A-Z]{2,5}|[A-Z]\w+/[\w/]+))?"
)
"""What `strptime` cannot read is cut out: a fraction, and a zone, whose offset beats its name."""
_PARTS = rf"^(?P<date>.+?)(?:(?:[Tt:_]|,? +){CLOCK})?(?P<year> \d{{4}})?$"
_DATE_WORDS = (
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(\d)(?:st|nd|rd|th)\b| (?:of|at)\b", r"\1"),
    (r"([a-z]+)", r" \1 "),
    (r"[-/.,\pZ年月日]+", " "),
    (r"^ | $|(sep)t\b", r"\1"),
)
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
_IN_ANY_ORDER = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%b %d %y")
_ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}


def read_dates(
    column: Column, text: pa.Array, config: DataConfig, problem: str = UNREADABLE
) -> np.ndarray:
    """The times of `text`, which has a cell for each of `column`."""
    if config.time_format:
        moments = each_distinct(partial(_in_format, config.time_format), text)
        column.require(mask(moments.is_valid()), problem)
        zoned = "%z" in config.time_format or matches(text, r"\b(UTC|GMT)\b|\dZ$")
        return np.where(zoned, moments.to_numpy(), from_local(moments.to_numpy(), config))
    if (iso := read_iso(text, config)) is not None:
        return iso
    date, clock, zones = each_distinct(_split, text).flatten()
    column.require(mask(clock.is_valid()), problem)
    times = _decide_days(column, date, config, problem) * SECOND + clock.to_numpy()
    return from_zones(column, times, zones, config)


def read_iso(text: pa.Array, config: DataConfig) -> np.ndarray | None:
    """The times, if all are in ISO 8601, either with zones or without."""
    for zone in () if config.time_format else ("UTC", None):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:1].cast(kind := pa.timestamp("ns", zone))  # to fail on all is slow
            times = text.cast(kind).cast(pa.int64()).to_numpy()
            return times if zone else from_local(times, config)
    return None


def are_dates(text: pa.Array) -> np.ndarray:
    """Which cells can be read in some order of day, month and year."""
    date, clock, _ = _split(text).flatten()
    readings = (_days(order, True, date) for order in _ORDERS)
    return mask(clock.is_valid()) & mask(pc.coalesce(*readings).is_valid())


def each_distinct(read: Callable[[pa.Array], pa.Array], text: pa.Array) -> pa.Array:
    encoded = text.dictionary_encode()
    return read(encoded.dictionary).take(encoded.indices)


def _in_format(form: str, text: pa.Array) -> pa.Array:
    """A user's format is Python's, since Arrow's has no fractions."""
    times: list[int | None] = [None] * len(text)
    for row, cell in enumerate(text.to_pylist()):
        with contextlib.suppress(ValueError, re.error):
            moment = datetime.strptime(cell, form)
            if 1678 <= moment.year <= 2261:
                seconds = calendar.timegm(moment.utctimetuple())
                times[row] = seconds * SECOND + moment.microsecond * 1000
    return pa.array(times, pa.int64())


def _split(text: pa.Array) -> pa.Array:
    """The text of the date, the nanoseconds since midnight, and the text of the zone."""
    text = rewritten(text, (r"^(\d{4}-\d\d-\d\d[T ]\d\d)($|[-+Z])", r"\1:00\2"))
    date, clock, fraction, half, offset, zone, year = pc.extract_regex(text, _PARTS).flatten()
    clock = rewritten(_joined(clock, half), (r"\.(\d)", r":\1"), (r"\.", ""), ("^$", "0:00"))
    stamps = pc.coalesce(*(pc.strptime(clock, form, "ns", error_is_null=True) for form in _CLOCKS))
    nanos = pc.utf8_slice_codeunits(pc.utf8_rpad(fraction, 9, "0"), 0, 9).cast(pa.int64())
    since_midnight = pc.add(stamps.cast(pa.time64("ns")).cast(pa.int64()), nanos)
    fields = [_joined(date, year), since_midnight, _joined(offset, zone)]
    return pa.StructArray.from_arrays(fields, ["date", "clock", "zone"])


def _joined(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(first, second, pa.scalar("", first.type))


def _days(order: str, told: bool, text: pa.Array) -> pa.Array:
    """Seconds at the midnight that begins each date, and null where it is none in this order."""
    words = rewritten(pc.utf8_lower(text), *_DATE_WORDS)
    days = pc.coalesce(*(_strictly(words, form) for form in _IN_ANY_ORDER + _ORDERS[order]))
    if order == "mdy" and not told:  # with dots, the day is first by custom
        days = pc.if_else(matches(text, r"^\D*\d\d?\."), _days("dmy", told, text), days)
    return days


def _strictly(words: pa.Array, form: str) -> pa.Array:
    """Arrow takes `23` for a `%Y` and `1112` for `%d %m`, and some versions 30 February."""
    stamps = pc.strptime(words, form, "s", error_is_null=True)
    if stamps.null_count == len(stamps):
        return stamps.cast(pa.int64())
    shortest = (r"\b0|([a-z]{3})[a-z]+", r"\1")
    written_back = rewritten(pc.utf8_lower(pc.strftime(stamps, form)), shortest)
    years = pc.year(stamps).fill_null(0).to_numpy()
    exact = mask(pc.equal(written_back, rewritten(words, shortest)))
    return pc.if_else(exact & (years >= 1678) & (years <= 2261), stamps.cast(pa.int64()), None)


def _decide_days(column: Column, text: pa.Array, config: DataConfig, problem: str) -> np.ndarray:
    """The whole column decides the order of day, month and year."""
    told = bool(config.date_order)
    readings = {order: each_distinct(partial(_days, order, told), text) for order in _ORDERS}
    known = config.date_order or column.chosen("order")
    order = known or min(readings, key=lambda order: readings[order].null_count)
    best = readings.pop(order)
    if known and not told:  # the rows that chose it may have been the stray ones
        strays = mask(best.is_null()) & mask(pc.coalesce(*readings.values()).is_valid())
        if strays.any():
            column.refuse(
                int(strays.argmax()),
                f"is not a time in the order of the dates before it, {known}. "
                "Name the right one with --set data.date_order=.",
            )
    column.require(mask(best.is_valid()), problem)
    days = best.to_numpy()
    rivals = {other: read.to_numpy() for other, read in readings.items() if not read.null_count}
    if "ymd" in rivals and not _may_be_year_first(text, np.ptp(rivals["ymd"]), np.ptp(days)):
        del rivals["ymd"]
    for rival in rivals.values():
        if not known and (rival != days).any():
            orders = "dmy, mdy, ymd" if "ymd" in (order, *rivals) else "dmy, mdy"
            raise UndecidedError(
                column,
                int((rival != days).argmax()),
                "order",
                "could have the day or the month first. "
                f"Add --set data.date_order= with one of {orders}.",
            )
    if not rivals:
        column.choose("order", order)
    return days


def _may_be_year_first(text: pa.Array, span: int, other_span: int) -> bool:
    """Nearly any day-first column reads year first too, but then over decades."""
    if matches(text[:1], r"^\d\d-\d\d-").all():
        return True
    return span <= other_span if matches(text[:1], r"^\d\d/\d\d/").all() else span < other_span
