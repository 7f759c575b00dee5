"""Triton's request parameters, which are the same over HTTP and gRPC."""

from recpod.errors import RecpodError, quote

UNSUPPORTED = ("shared_memory_region", "classification", "sequence_id")
"""Parameters that ask for an extension which this server lacks."""
LONGEST_CACHED_HEAD = 1 << 14
"""A request's names, shapes and parameters are parsed only once if they take at most this many
bytes, since a client tends to send the same ones again."""


def timeout_seconds(microseconds: object) -> float | None:
    """From the `timeout` parameter, where 0 means none."""
    if microseconds is None:
        return None
    if not isinstance(microseconds, int) or not 0 <= microseconds < 2**64:
        raise RecpodError(f"The parameter 'timeout' is microseconds, not {quote(microseconds)}.")
    return microseconds / 1e6 or None
