"""Short turns at changing a prefix on object storage.

Arrow cannot write an object only if it is absent. But S3 and GCS list every object whose write has
ended. So of two processes that each write a marker and then list, at least one sees the other's.
"""

import contextlib
import random
import re
import secrets
import time
from collections.abc import Iterator

from recpod.errors import RecpodError
from recpod.fs.locks import BusyError
from recpod.fs.objects import Url

WAIT_SECONDS = 90
LEASE_SECONDS = 60
"""A marker that is older than this, by the storage's clock, was left by a process that died."""
_MARKERS = ".locks"
_TOKEN = re.compile("[0-9a-f]{24}")


@contextlib.contextmanager
def locked_prefix(prefix: Url) -> Iterator[None]:
    markers = prefix / _MARKERS
    for _ in attempts(prefix):
        token = secrets.token_hex(12)
        try:
            (markers / token).write_bytes(b"")
            written = {name: stamp.mtime_ns for name, stamp in markers.files().items()}
            if token not in written:
                continue
            rivals = set(filter(_TOKEN.fullmatch, written)) - {token}
            dead = {name for name in rivals if written[token] - written[name] > LEASE_SECONDS * 1e9}
            markers.remove_files(dead)
            if rivals == dead:
                yield
                return
        finally:
            with contextlib.suppress(RecpodError):  # it expires
                markers.remove_files([token])


def attempts(wanted: Url) -> Iterator[None]:
    """Pauses between turns of a loop, at random so that rivals part, and raises at the deadline."""
    deadline = time.monotonic() + WAIT_SECONDS
    longest_pause = 0.02
    while time.monotonic() < deadline:
        yield
        time.sleep(random.SystemRandom().uniform(0, longest_pause))
        longest_pause = min(2 * longest_pause, 2)
    raise BusyError(f"Other processes have held {wanted} for {WAIT_SECONDS} seconds. Try again.")
