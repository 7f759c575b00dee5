"""A limit on the time that a worker spends on refusals.

Callers that retry at once would turn cheap refusals into a loop that starves the model. So beyond
a certain rate each refusal waits for its turn, which holds its caller back too.
"""

import math
import time

UNREAD_COST, HTTP_COST, GRPC_COST = 40e-6, 200e-6, 600e-6
"""About how many seconds a refusal takes: in the intake, and after reading, by protocol."""
LONGEST_DELAY = 2.0
_SHARE_OF_TIME = 0.08
_BURST_SECONDS = 0.5
"""The allowance of so much time can be spent at once."""
_TICK_SECONDS = 0.02
"""Delayed refusals go out together, because waking up costs more than sending one."""


class Brake:
    """Only the event loop calls it."""

    def __init__(self) -> None:
        self._next_turn = -math.inf

    def delay(self, cost: float) -> float:
        """How many seconds to wait before sending a refusal that takes `cost` seconds."""
        now = time.monotonic()
        turn = max(self._next_turn, now - _BURST_SECONDS) + cost / _SHARE_OF_TIME
        self._next_turn = turn = min(turn, now + LONGEST_DELAY)
        return 0.0 if turn <= now else math.ceil(turn / _TICK_SECONDS) * _TICK_SECONDS - now
