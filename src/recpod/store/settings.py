"""Which tiers stand in front of a table's disk, and how large they are."""

import numbers
import re
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from recpod.errors import RecpodError, quote, suggest

Size = int | float | str
POLICIES = ("least_used", "oldest", "random")
MOST_PARTITIONS = 1024
MOST_ROWS = 2**31 - 2
_LEAST_ROWS = 64
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(%|rows?|(?:([kmgt])(i?))?b?)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, kw_only=True, repr=False)
class Tiers:
    """The tiers in front of each table, in this process. By default lookups read the disk tier.

    A size is in bytes (an int, or text like `"2GiB"`), in rows (`"5000 rows"`), or a share of the
    rows that the table has when it is opened (a float, or `"10%"`).

        Tiers(cache="10%", ram="redis://127.0.0.1:6379")
    """

    cache: Size | None = None
    """The size of the cache."""
    ram: str | None = None
    """The RAM tier: `"private"`, `"shared"` between one user's processes, or a Redis URL."""
    ram_size: Size | None = None
    """The size of the RAM tier. By default it holds all rows."""
    eviction: Literal["least_used", "oldest", "random"] = "least_used"
    """Which row a full tier drops. `oldest` means the least recently used."""
    deadline: float = 1.0
    """The timeout of a Redis request, in seconds."""
    staleness: float = 0.0
    """How many seconds old a version may be when Redis is the last tier."""
    partitions: int = 8
    """The number of Redis hashes for a new table."""
    overwrite_redis: bool = False
    """Whether to replace rows that HPS left in Redis, even if they differ from the disk."""

    def __post_init__(self) -> None:
        for name in ("cache", "ram_size"):
            if (size := getattr(self, name)) is not None:
                _parse(name, size)
        if self.ram not in (None, "private", "shared") and not is_redis(self.ram):
            shown = quote(hide_password(str(self.ram)))
            raise RecpodError(f"ram is 'private', 'shared' or a redis:// URL, not {shown}.")
        if self.ram_size is not None and self.ram is None:
            raise RecpodError("ram_size needs ram: 'private', 'shared' or a redis:// URL.")
        if self.eviction not in POLICIES:
            hint = suggest(str(self.eviction), POLICIES)
            raise RecpodError(f"Unknown eviction {quote(self.eviction)}. {hint}")
        _check("deadline", self.deadline, numbers.Real, 0.001, 30)
        _check("staleness", self.staleness, numbers.Real, 0, 86400)
        _check("partitions", self.partitions, numbers.Integral, 1, MOST_PARTITIONS)

    def __repr__(self) -> str:
        values = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }
        if is_redis(self.ram):
            values["ram"] = hide_password(str(self.ram))
        return f"Tiers({', '.join(f'{name}={value!r}' for name, value in values.items())})"


def is_redis(ram: object) -> bool:
    return isinstance(ram, str) and ram.startswith(("redis://", "rediss://"))


def lasting(config: Tiers) -> Tiers:
    """Only the tier that outlives a process, which is all that a short one should fill."""
    return replace(config, cache=None) if is_redis(config.ram) else Tiers()


def hide_password(url: str) -> str:
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^(\w+://)?.*@", r"\1***@", url))


def rows_within(name: str, size: Size, count: int, bytes_per_row: int, fixed: int = 0) -> int:
    """How many rows a tier of this size holds, in a table of `count`."""
    amount, unit = _parse(name, size)
    if unit == "share":
        return min(max(round(amount * count), _LEAST_ROWS), MOST_ROWS)
    rows = int(amount if unit == "rows" else (amount - fixed) // bytes_per_row)
    if rows < 1:
        raise RecpodError(
            f"{name}={quote(size)} is bytes, and one row needs {fixed + bytes_per_row:,}. "
            "For a share of the table, write '10%'."
        )
    return min(rows, MOST_ROWS)


def _parse(name: str, size: object) -> tuple[float, str]:
    amount, unit = 0.0, "bytes"
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = float(size)
        unit = "bytes" if isinstance(size, numbers.Integral) else "share"
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        amount, suffix = float(match[1]), match[2].lower()
        if suffix == "%":
            amount, unit = amount / 100, "share"
        elif not suffix and "." in match[1]:
            unit = "share"
        elif suffix.startswith("row"):
            amount, unit = int(amount), "rows"
        elif match[3]:
            base = 1024 if match[4] else 1000
            amount *= base ** ("kmgt".index(match[3].lower()) + 1)
    if not 0 < amount <= (1 if unit == "share" else 2**60):
        raise RecpodError(
            f"{name} must be a size like '512MiB', '10%' (up to 100%) or '5000 rows', "
            f"not {quote(size)}."
        )
    return amount, unit


def _check(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number: Any = value
    if not isinstance(value, kind) or not low <= number <= high:
        raise RecpodError(f"{name} must be from {low:,} to {high:,}, not {quote(value)}.")
