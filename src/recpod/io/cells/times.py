"""Cells as times: int64 nanoseconds since 1970 in UTC."""

import contextlib
import logging
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError, quote
from recpod.io.cells.dates import WRITTEN, read_date
from recpod.io.cells.values import (
    blank,
    looks_numeric,
    mask,
    matches,
    number_text,
    to_text,
    whole_numbers,
)
from recpod.io.column_names import words
from recpod.io.frame import Column, UndecidedError
from recpod.io.settings import DataConfig
from recpod.io.spool import parts
from recpod.schema import SECOND

log = logging.getLogger(__name__)

_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIT_ENDS = [10**11, 10**14, 10**17]
"""Seconds until the year 5138, then the finer units over the same span."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:T?([0-2]\d)([0-5]\d)([0-5]\d)?(Z?))?$"
_DAYS = r"^[2-6]\d{4}([.,]\d+)?$"
_CLOCK = r"(?i)^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d([.,]\d+)?)?\s*([ap]m)?$"
_UNREADABLE = (
    "is not a time between 1678 and 2261. Mend it, give its form with "
    "--set data.time_format='%d.%m.%Y %H:%M', or leave the column out with --ignore-col."
)


def looks_like_times(column: Column) -> bool:
    """Whether most values are dates, or numbers large enough to be recent epoch times."""
    if pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type):
        return True
    if not (column.is_text or pa.types.is_primitive(column.values.type)) or pa.types.is_duration(
        column.values.type
    ):
        return False
    sample = _sample(column)
    epoch = re.compile(r"[2-9]\d{8}(\.\d+)?|[12]\d{9}(\d{3}){0,3}(\.\d+)?|[2-9]\d{11}|" + _COMPACT)
    hits = sum(bool(epoch.fullmatch(v) or WRITTEN.fullmatch(v.lower())) for v in sample.to_pylist())
    return hits > 0.9 * len(sample) or _holds_spreadsheet_days(column.name, sample)


def looks_like_clocks(column: Column) -> bool:
    """Whether most values are times of day, such as `11:34:41`, `9:05` or `10:13 PM`."""
    if not column.is_text:
        return pa.types.is_time(column.values.type)
    sample = _sample(column)
    return bool(matches(sample, _CLOCK).sum() > 0.9 * len(sample))


def _sample(column: Column) -> pa.Array:
    """The text of cells from all over the column that are not empty."""
    rows = np.flatnonzero(~blank(column))
    return to_text(column.take(pa.array(rows[:: len(rows) // 200 + 1])))


def _times_of_day(clock: Column) -> np.ndarray:
    text = to_text(clock)
    clock.require(matches(text, _CLOCK), "is not a time of day such as 22:13. Mend it.")
    moments = pc.replace_substring_regex(text, "^(.)", r"1970-01-01 \1")
    return to_times(replace(clock, values=moments, written=clock.values), DataConfig())


def to_times(column: Column, config: DataConfig, clock: Column | None = None) -> np.ndarray:
    """Integers never pass through a float. A time without a zone is in `config.timezone`.

    `clock` holds the time of day for each of a column of dates.
    """
    if clock is not None:
        days = to_times(column, replace(config, timezone="UTC"))
        return _from_local(days + _times_of_day(clock), config)
    kind = column.values.type
    if not len(column.values):
        return np.zeros(0, np.int64)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        column.require(mask(column.values.is_valid()), _UNREADABLE)
        stamps = column.values.cast(pa.timestamp("s")) if pa.types.is_date(kind) else column.values
        times = _scaled(column, stamps.cast(pa.int64()).to_numpy(), _UNITS[stamps.type.unit])
        local = pa.types.is_timestamp(stamps.type) and not stamps.type.tz
        return _from_local(times, config) if local else times
    if (plain := _plain(column, config)) is not None:
        return plain

    encoded = to_text(column).dictionary_encode()
    column.require(mask(encoded.is_valid()), _UNREADABLE)
    codes = encoded.indices.to_numpy()
    distinct = replace(
        column,
        values=encoded.dictionary,
        locate=lambda code: column.locate(int(np.argmax(codes == code))),
    )
    times = _parse(distinct, form := column.chosen("form") or _form(distinct, config), config)
    column.choose("form", form)
    return times[codes]


def isoformat(time: int) -> str:
    moment = _EPOCH + timedelta(microseconds=int(time) // 1000)
    return moment.isoformat().replace("+00:00", "Z")


def time_span(times: np.ndarray | None) -> dict[str, str | None]:
    """As a summary has it."""
    ends = [
        end for part in ([] if times is None else parts(times)) for end in (part.min(), part.max())
    ]
    first, last = (isoformat(min(ends)), isoformat(max(ends))) if ends else (None, None)
    return {"first_time": first, "last_time": last}


def _holds_spreadsheet_days(name: str, text: pa.Array) -> bool:
    """A date cell saved without its format is a count of days: 45244.9 is in November 2023."""
    return "date" in words(name) and len(text) > 0 and bool(matches(text, _DAYS).all())


def _plain(column: Column, config: DataConfig) -> np.ndarray | None:
    """What `_parse` gives for whole epoch numbers of one unit, or for ISO dates. Or None."""
    values, form = column.values, column.chosen("form")
    if config.time_format or values.null_count:
        return None
    if column.is_text and re.match(r"\d{4}-", values[0].as_py()):
        times = _iso(values, config) if form in (None, "written") else None
        if times is not None:
            column.choose("form", "written")
        return times
    if form not in (None, "epoch") or (counts := whole_numbers(values)) is None:
        return None
    least, most = int(counts.min()), int(counts.max())
    units = {list(_UNITS)[index] for index in np.searchsorted(_UNIT_ENDS, [least, most], "right")}
    unit = config.time_unit or column.chosen("unit") or min(units)
    doubtful = least < 10**8 or re.match(_COMPACT, str(least)) or most * _UNITS[unit] >= 9e18
    if doubtful or (units != {unit} and not config.time_unit):
        return None
    column.choose("form", "epoch")
    column.choose("unit", unit)
    return counts * _UNITS[unit]


def _form(column: Column, config: DataConfig) -> str:
    if config.time_format:
        return "written"
    if config.time_unit is None and matches(column.values, _COMPACT).mean() >= 0.5:
        return "compact"
    if config.time_unit is None and _holds_spreadsheet_days(column.name, column.values):
        log.info(f"Column {column.name!r} is read as a spreadsheet's day numbers.")
        return "days"
    return "epoch" if looks_numeric(number_text(column)).mean() >= 0.5 else "written"


def _parse(column: Column, form: str, config: DataConfig) -> np.ndarray:
    if form == "epoch":
        return _parse_epochs(column, config)
    if form != "written":
        column.require(matches(column.values, _DAYS if form == "days" else _COMPACT), _UNREADABLE)
    if form == "days":
        days = pc.replace_substring(column.values, ",", ".").cast(pa.float64()).to_numpy()
        return _from_local(np.round((days - 25569) * 86400).astype(np.int64) * SECOND, config)
    if form == "compact":
        text = pc.replace_substring_regex(column.values, _COMPACT, r"\1-\2-\3 \4:\5:\6\7")
        text = pc.replace_substring_regex(text, "(?: :)?:(Z?)$", r"\1")
        column = replace(column, values=text, written=column.values)
    times = None if config.time_format else _iso(column.values, config)
    return _parse_written(column, config) if times is None else times


def _iso(text: pa.Array, config: DataConfig) -> np.ndarray | None:
    for zone in ("UTC", None):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:1].cast(kind := pa.timestamp("ns", zone))  # to fail on all is slow
            times = text.cast(kind).cast(pa.int64()).to_numpy()
            return times if zone else _from_local(times, config)
    return None


def _parse_epochs(column: Column, config: DataConfig) -> np.ndarray:
    text = number_text(column)
    grouped = matches(text, r"^\d{1,3}((,\d{3}){2,}|(\.\d{3}){2,})$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, "[.,]", ""), text)
    fields = pc.extract_regex(text, r"^(?P<whole>-?[0-8]?\d{1,18})(?:[.,](?P<fraction>\d*))?$")
    column.require(mask(fields.is_valid()), _UNREADABLE)
    whole = fields.field("whole").cast(pa.int64()).to_numpy()
    digits = pc.utf8_slice_codeunits(pc.utf8_rpad(fields.field("fraction"), 9, "0"), 0, 9)
    sign = np.where(matches(text, "^-"), -1, 1)
    scale = _UNITS[config.time_unit or _guess_unit(column, np.abs(whole))]
    nanos = digits.cast(pa.int64()).to_numpy() // (SECOND // scale)
    return _scaled(column, whole, scale) + sign * nanos


def _guess_unit(column: Column, sizes: np.ndarray) -> str:
    names, units = list(_UNITS), np.searchsorted(_UNIT_ENDS, sizes, "right")
    typical = column.chosen("unit") or names[np.sort(units)[len(units) // 2]]
    column.require(
        (units == names.index(typical)) | (sizes < 10**8),
        "is in another unit than other times. Use one unit, or set data.time_unit.",
    )
    column.choose("unit", typical)
    return typical


def _scaled(column: Column, counts: np.ndarray, scale: int) -> np.ndarray:
    limit = (2**63 - 2 * 86400 * SECOND) // scale
    column.require(
        (counts <= limit) & (counts >= -limit),
        "is not a time between 1678 and 2261. Mend it, or set data.time_unit.",
    )
    return counts * scale


def _parse_written(column: Column, config: DataConfig) -> np.ndarray:
    """Dates as people write them. The whole column decides between day first and month first."""
    values = column.values.to_pylist()
    known_order = config.date_order or column.chosen("order")
    orders = [known_order] if known_order else ["dmy", "mdy"]
    if not known_order and matches(column.values, r"^\d\d-\d\d-\d\d\b").all():
        orders.append("ymd")
    readings = [[read_date(value, order, config) for value in values] for order in orders]
    best = min(readings, key=lambda reading: reading.count(None))
    if not known_order and matches(column.values, r"^\d\d/\d\d/\d\d\b").all():
        # Nearly any day-first column reads year first too, but then over decades.
        year_first = [read_date(value, "ymd", config) for value in values]
        if None not in (*best, *year_first) and _span(year_first) < _span(best):
            orders, readings = [*orders, "ymd"], [*readings, year_first]
    if known_order and not config.date_order:  # the rows that chose it may have been the stray ones
        for row in (row for row, moment in enumerate(best) if moment is None):
            if any(read_date(values[row], order, config) for order in ("dmy", "mdy")):
                column.refuse(
                    row,
                    f"is not a time in the order of the dates before it, {known_order}. "
                    "Name the right one with --set data.date_order=.",
                )
    column.require(np.array([moment is not None for moment in best]), _UNREADABLE)
    for other in readings:
        if None not in other and other != best:
            raise UndecidedError(
                column,
                next(row for row, moment in enumerate(best) if moment != other[row]),
                "order",
                "could have the day or the month first. "
                f"Add --set data.date_order= with one of {', '.join(orders)}.",
            )
    if readings.count(best) == 1:
        column.choose("order", orders[readings.index(best)])
    times, zoned = np.array(best, np.int64).T
    return np.where(zoned, times, _from_local(times, config))


def _span(reading: list[tuple[int, bool] | None]) -> int:
    times = [moment[0] for moment in reading if moment]
    return max(times) - min(times)


def _from_local(times: np.ndarray, config: DataConfig) -> np.ndarray:
    if config.timezone == "UTC":
        return times
    try:
        local = pa.array(times, pa.timestamp("ns"))
        zoned = pc.assume_timezone(
            local, config.timezone, ambiguous="earliest", nonexistent="latest"
        )
    except pa.ArrowException:
        raise RecpodError(
            f"data.timezone: {quote(config.timezone)} is not a zone such as Europe/Paris."
        ) from None
    return zoned.cast(pa.int64()).to_numpy()
