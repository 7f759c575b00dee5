"""One date and time, as people write it."""

import calendar
import re
from datetime import datetime, timedelta, timezone

from recpod.io.settings import DataConfig
from recpod.schema import SECOND

_MONTHS = {
    name: number
    for number, name in enumerate(
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"], 1
    )
}
WRITTEN = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/.\ ]+
    (\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/.,\ ]+ (\d{1,4})
    (?:(?:t|,?\s+) (\d{1,2})[:.](\d\d) (?:[:.](\d\d)(?:[.,](\d{1,9}))?)? \s*([ap]m)?
       \s*(z|utc|gmt|(?:utc|gmt)?[-+]\d\d(?::?\d\d)?)?)?""",
    re.VERBOSE,
)


def read_date(value: str, order: str, config: DataConfig) -> tuple[int, bool] | None:
    """Nanoseconds, and whether the text named its zone."""
    try:
        if config.time_format:
            moment = datetime.strptime(value, config.time_format)
            nanos = moment.microsecond * 1000
        else:
            moment, nanos = _read_written(value.lower(), order, bool(config.date_order))
    except (ValueError, KeyError, re.error):
        return None
    if not 1678 <= moment.year <= 2261:
        return None
    return calendar.timegm(moment.utctimetuple()) * SECOND + nanos, moment.tzinfo is not None


def _read_written(value: str, order: str, told: bool) -> tuple[datetime, int]:
    match = WRITTEN.fullmatch(value)
    if match is None:
        raise ValueError(value)
    a, b, c, hour, minute, second, fraction, half, zone = match.groups("")
    if a.isdigit() and (len(a) == 4 or order == "ymd"):
        year, month, day = a, b, c
    else:
        dotted = value[len(a)] == "." and not told  # by custom the day is then first
        month_first = a.isalpha() or (order == "mdy" and b.isdigit() and not dotted)
        year, month, day = (c, a, b) if month_first else (c, b, a)
    offset = None
    if zone:
        digits = re.sub(r"\D", "", zone).ljust(4, "0")
        minutes = int(digits[:2]) * 60 + int(digits[2:])
        offset = timezone(timedelta(minutes=-minutes if "-" in zone else minutes))
    moment = datetime(
        int(year) + (0 if len(year) > 2 else 2000 if int(year) < 69 else 1900),
        int(month) if month.isdigit() else _MONTHS[month[:3]],
        int(day),
        int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0),
        int(minute or 0),
        int(second or 0),
        tzinfo=offset,
    )
    return moment, int(fraction.ljust(9, "0"))
