"""From the time on a wall clock to UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recpod.errors import RecpodError, quote
from recpod.io.cells.values import mask, rewritten
from recpod.io.frame import Column
from recpod.io.settings import DataConfig

_AS_OFFSETS = (
    (r"(?i)^(z|utc?|gmt|wet)$", "+00"),
    (r"^(CET|WEST)$", "+01"),
    (r"^(CEST|EET)$", "+02"),
    (r"^EEST$", "+03"),
    (r"^[JK]ST$", "+09"),
    (r"^([-+])(\d)(:|$|\d\d$)", r"\10\2\3"),
    (r"^([-+]\d\d)$", r"\100"),
    (":", ""),
)
"""Most other abbreviations, such as EST and IST, are used in several parts of the world."""


def from_local(times: np.ndarray, config: DataConfig, ambiguous: str = "earliest") -> np.ndarray:
    if config.timezone == "UTC":
        return times
    try:
        local = pa.array(times, pa.timestamp("ns"))
        zoned = pc.assume_timezone(
            local, config.timezone, ambiguous=ambiguous, nonexistent="latest"
        )
    except pa.ArrowException:
        raise RecpodError(
            f"data.timezone: {quote(config.timezone)} is not a zone such as Europe/Paris."
        ) from None
    return zoned.cast(pa.int64()).to_numpy()


def from_zones(
    column: Column, times: np.ndarray, zones: pa.Array, config: DataConfig
) -> np.ndarray:
    """Each of `zones` is an offset, a name or empty. An unknown name must fit `config.timezone`."""
    encoded = zones.dictionary_encode()
    offsets = rewritten(encoded.dictionary, *_AS_OFFSETS, ("^(.)", r"1970-01-01 \1"))
    starts = pc.strptime(offsets, "%Y-%m-%d %z", "ns", error_is_null=True).take(encoded.indices)
    known = mask(starts.is_valid())
    shifted = times + starts.cast(pa.int64()).fill_null(0).to_numpy()
    result = np.where(known, shifted, from_local(times, config))
    named = np.flatnonzero(~known & ~mask(pc.is_in(zones, pa.array(["", config.timezone]))))
    for ambiguous in ("earliest", "latest"):  # when clocks go back, the name tells which hour
        result[named] = from_local(times[named], config, ambiguous)
        names = pc.strftime(pa.array(result[named], pa.timestamp("ns", config.timezone)), "%Z")
        named = named[~mask(pc.equal(names, zones.take(named)))]
    if len(named):
        column.refuse(
            named[0],
            f"names a zone that can mean several offsets and is not that of {config.timezone}. "
            "Say which place is meant, as with --set data.timezone=America/New_York, or export "
            "the times with offsets such as -05:00.",
        )
    return result
