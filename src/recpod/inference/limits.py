"""The limits on what one request may ask of a model. It loads without JAX."""

from recpod.data.rows.labelled import MAX_BAG
from recpod.errors import RecpodError, quote

MAX_BODY = 64 << 20
"""Bytes, both as sent and after decompression."""
MAX_VALUES = 1 << 22
"""In a request's JSON, or its typed gRPC contents. Each becomes a Python object."""
MAX_HISTORIES, MAX_LENGTH = 1024, 65_536
MAX_LISTED = 1 << 20
"""Ids in each of `allow`, `block` and `candidates`, over all rows."""
MAX_ROWS = 65_536
MAX_EXTRA_IDS = 1 << 20
"""In bags, beyond one in each cell."""


def check_rows(rows: int, most: int) -> None:
    if not 1 <= rows <= most:
        raise RecpodError(f"A request must have 1 to {most:,} rows, not {rows:,}.")


def check_bag(name: str, ids: int) -> None:
    if ids > MAX_BAG:
        raise RecpodError(
            f"A cell of {quote(name)} has more ids than the {MAX_BAG:,} that it may have."
        )


def check_extra_ids(ids: int) -> None:
    if ids > MAX_EXTRA_IDS:
        raise RecpodError(
            f"A request's bags may hold {MAX_EXTRA_IDS:,} ids in all, beyond one in each cell. "
            "Send fewer rows at once."
        )
