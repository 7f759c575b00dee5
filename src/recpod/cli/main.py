"""The entry point: the process's set-up, and how errors end it."""

import gc
import sys

from recpod.cli.commands import app
from recpod.distributed.membership import stopped_status
from recpod.errors import RecpodError, TrainingDivergedError, TrainingStoppedError
from recpod.hardware.open_files import allow_open_files
from recpod.messages import printable


def main() -> None:
    """Exits 2 for a mistake by the user, 1 for a failure, and 130 when interrupted."""
    allow_open_files()
    try:
        app(prog_name="recpod")
    except TrainingStoppedError as stop:
        print(stop.with_flags or stop, file=sys.stderr)
        sys.exit(stopped_status())
    except (RecpodError, OSError) as error:
        message = getattr(error, "with_flags", None) or str(error)
        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingDivergedError) else 2)
    finally:
        gc.freeze()  # or Python would spend a while taking JAX apart before it exits
