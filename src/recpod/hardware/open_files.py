"""The process's limit on open files."""

import contextlib
import resource

_WITHOUT_HARD_LIMIT = 10_240
"""macOS reports no hard limit, and refuses more than this."""


def allow_open_files() -> None:
    """A shell's usual 256 or 1,024 are too few for connections, mapped tables or a pod's pipes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WITHOUT_HARD_LIMIT if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
