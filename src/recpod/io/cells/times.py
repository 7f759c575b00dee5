"""Cells as times: int64 nanoseconds since 1970 in UTC."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.io.cells import dates, time_forms
from recpod.io.cells.dates import DAY, UNREADABLE
from recpod.io.cells.values import (
    decimal_mark,
    looks_numeric,
    mask,
    matches,
    plain_decimals,
    to_text,
    whole_numbers,
)
from recpod.io.cells.zones import from_local
from recpod.io.frame import Column
from recpod.io.settings import DataConfig
from recpod.io.spool import parts
from recpod.schema import SECOND

_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIT_ENDS = [10**11, 10**14, 10**17]
"""Seconds until the year 5138, then the finer units over the same span."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_1970 = 25569
_YEAR_1900, _YEAR_1986 = -25567 * DAY, 5844 * DAY


def looks_like_times(column: Column) -> bool:
    """Whether most values are dates, or numbers large enough to be recent epoch times."""
    kind = column.values.type
    if pa.types.is_temporal(kind):
        return pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    return (column.is_text or pa.types.is_primitive(kind)) and time_forms.mostly_times(column)


def looks_like_clocks(column: Column) -> bool:
    """Whether most values are times of day, such as `11:34:41`, `9:05` or `10:13 PM`."""
    if not column.is_text:
        return pa.types.is_time(column.values.type)
    return time_forms.mostly_clocks(column)


def to_times(column: Column, config: DataConfig, clock: Column | None = None) -> np.ndarray:
    """No time passes through a float. One without a zone is in `config.timezone`.

    `clock` holds the time of day for each of a column of dates.
    """
    kind = column.values.type
    if not len(column.values):
        return np.zeros(0, np.int64)
    if clock is not None:
        return _with_clock(column, clock, config)
    if column.values.null_count:
        column.require(mask(column.values.is_valid()), UNREADABLE)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        times = _from_typed(column, config)
    else:
        _refuse_rounded_floats(column, config)
        form = column.chosen("form") or time_forms.form_of(column, config)
        times = _from_form(column, form, config)
        column.choose("form", form)
    _refuse_stand_ins(column, times)
    return times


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


def _with_clock(column: Column, clock: Column, config: DataConfig) -> np.ndarray:
    days, rest = np.divmod(to_times(column, replace(config, timezone="UTC")), DAY)
    column.require(rest == 0, f"has a time of day, and so has column {clock.name!r}. Keep one.")
    text = pa.array(days.astype("M8[D]")).cast(pa.large_string())
    text = pc.binary_join_element_wise(text, to_text(clock), pa.scalar(" ", text.type))
    problem = "is not a time of day such as 22:13. Mend it."
    return dates.read_dates(clock, text, replace(config, time_format=None), problem)


def _from_typed(column: Column, config: DataConfig) -> np.ndarray:
    stamps = column.values
    if pa.types.is_date(stamps.type):
        stamps = stamps.cast(pa.timestamp("s"))
    counts, scale = stamps.cast(pa.int64()).to_numpy(), _UNITS[stamps.type.unit]
    _require_in_range(column, counts, scale, (int(counts.min()), int(counts.max())))
    is_local = pa.types.is_timestamp(stamps.type) and not stamps.type.tz
    return from_local(counts * scale, config) if is_local else counts * scale


def _from_form(column: Column, form: str, config: DataConfig) -> np.ndarray:
    if form == "epoch":
        return _from_epochs(column, config)
    if form == "written":
        times = dates.read_iso(column.values, config) if column.is_text else None
        return dates.read_dates(column, to_text(column), config) if times is None else times
    text = to_text(column)
    if form in time_forms.OTHER_EPOCHS:
        problem = f"is not a time like the column's {form}. Mend it, or set data.time_unit."
        column.require(matches(text, time_forms.FORMS[form].pattern), problem)
        start, scale = time_forms.OTHER_EPOCHS[form]
        times = (text.cast(pa.int64()).to_numpy() - start) * scale
        return from_local(times, config) if form == ".NET ticks" else times
    problem = f"{UNREADABLE} If the column counts seconds, add --set data.time_unit=s."
    if form != "days":
        return dates.read_dates(column, time_forms.spelled_out(text, form), config, problem)
    column.require(matches(text, time_forms.FORMS[form].pattern), problem)
    times = _product(pc.replace_substring(text, ",", "."), DAY) - _SPREADSHEET_1970 * DAY
    return from_local((times + SECOND // 2) // SECOND * SECOND, config)


def _from_epochs(column: Column, config: DataConfig) -> np.ndarray:
    if (counts := whole_numbers(column.values)) is not None:
        return counts * _scale(column, counts, config)
    text = to_text(column)
    if (counts := whole_numbers(text)) is not None:
        return counts * _scale(column, counts, config)
    is_short = matches(text, r"^[^eE]{1,38}([eE][-+]?[01]?\d)?$")  # as Arrow's decimals must be
    column.require(looks_numeric(text) & is_short, UNREADABLE)
    column.require(
        ~matches(text, r"^\d([.,]\d{0,8})?[eE]\+"),
        "is not a time: it was rounded, as by a spreadsheet. Export it again with all its digits.",
    )
    mark = (decimal_mark(text) or config.decimal) if column.is_text else "point"
    text = plain_decimals(column, mark)
    return _product(text, _scale(column, text.cast(pa.float64()).to_numpy(), config))


def _product(numbers: pa.Array, scale: int) -> np.ndarray:
    exact = numbers.cast(pa.decimal256(40, 18), safe=False)
    return pc.multiply(exact, Decimal(scale)).cast(pa.int64(), safe=False).to_numpy()


def _scale(column: Column, counts: np.ndarray, config: DataConfig) -> int:
    """The nanoseconds in the unit of these epoch times."""
    ends = int(counts.min()), int(counts.max())
    names = list(_UNITS)
    units = {names[bisect(_UNIT_ENDS, abs(end))] for end in ends}
    unit = config.time_unit or column.chosen("unit") or min(units)
    if units != {unit} and not config.time_unit:
        _require_in_range(column, counts, 1, ends)
        sizes, large = np.searchsorted(_UNIT_ENDS, abs(counts), "right"), abs(counts) >= 10**8
        unit = column.chosen("unit") or names[np.bincount(sizes, large).argmax()]
        column.require(
            (sizes == names.index(unit)) | ~large,
            "is in another unit than other times. Use one unit, or set data.time_unit.",
        )
    _require_in_range(column, counts, _UNITS[unit], ends)
    column.choose("unit", unit)
    return _UNITS[unit]


def _require_in_range(column: Column, counts: np.ndarray, scale: int, ends: Sequence[int]) -> None:
    limit = (2**63 - 2 * DAY) // scale
    if max(map(abs, ends)) > limit:
        column.require(
            (counts <= limit) & (counts >= -limit),
            "is not a time between 1678 and 2261. Mend it, or set data.time_unit.",
        )


def _refuse_rounded_floats(column: Column, config: DataConfig) -> None:
    """A float32 holds epoch seconds only to about two minutes, which loses the order of events."""
    if column.values.type == pa.float32() and not config.time_unit:
        for row in np.flatnonzero(np.abs(column.values.to_numpy()) > 2**24)[:1]:
            column.refuse(
                row,
                "is a float32, which has rounded the time. Store times as int64 or float64. "
                "To take rounded epoch times as they are, set data.time_unit.",
            )


def _refuse_stand_ins(column: Column, times: np.ndarray) -> None:
    """Beside recent times, the first day of a program's calendar means that none is known."""
    is_recent = times.max() > _YEAR_1986
    remedy = "Mend it, or if the column counts from a start of its own, set data.time_unit."
    if times.min() < DAY:
        real = (np.abs(times) >= DAY) & (times >= _YEAR_1900 + DAY)
        if is_recent or column.chosen("era") == "recent":
            column.require(real, f"is not a time: it stands for a missing one. {remedy}")
        elif not real.all():
            column.choose("era", "zero")
    if is_recent and column.chosen("era") == "zero":
        column.refuse(int(times.argmax()), f"follows a zero that stands for no time. {remedy}")
    if is_recent:
        column.choose("era", "recent")
