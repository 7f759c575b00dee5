"""Why a request gets no answer, in HTTP's terms. gRPC has a code for each."""

import logging

from recpod.errors import RecpodError, TrainingDivergedError

log = logging.getLogger(__name__)


class RefusedError(RecpodError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return self.message


def explain(error: Exception) -> tuple[int, str]:
    """The status and the message for a client. A fault of the server's goes to the log instead."""
    if isinstance(error, RefusedError):
        return error.status, error.message
    if isinstance(error, TrainingDivergedError):
        return 500, str(error)
    if isinstance(error, RecpodError):
        return 400, str(error)
    log.error("A request failed.", exc_info=error)
    return 500, "Internal error. The server's log has the details."
