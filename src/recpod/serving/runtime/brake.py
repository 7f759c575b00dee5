"""A limit on the time that a worker spends on refusals.

Callers that retry at once would turn cheap refusals into a loop that starves the model. So beyond
a certain rate each refusal waits for its turn, which holds its caller back too.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

UNREAD_COST, HTTP_COST, GRPC_COST = 80e-6, 250e-6, 600e-6
"""About how many seconds a refusal takes: in the intake, and after reading, by protocol."""
COST_PER_BYTE = 2e-9
LONGEST_DELAY = 5.0
_SHARE_OF_TIME, _CALM_SHARE_OF_TIME = 0.05, 0.5
"""What refusals may take of a worker's time: during an overload, and after it."""
_MOST_ALLOWANCE = 0.02
"""Seconds of refusals that can be saved up, for a burst."""
_TICK_SECONDS = 0.02
"""Delayed refusals go out together, because waking up costs more than sending one."""
_CALM_SECONDS = 0.25
"""After so long with no new refusal the overload is over, and the waiting ones go out quickly."""

Send = Callable[[], bool]
"""Sends a refusal. It returns False if the caller has gone, which costs nothing."""


class Brake:
    """Only the event loop calls it."""

    def __init__(self) -> None:
        self._allowance = _MOST_ALLOWANCE
        self._last_refusal = self._last_release = time.monotonic()
        self._waiting: deque[tuple[float, float, Send]] = deque()
        """For each refusal: when it must go out at the latest, its cost, and how to send it."""

    def add(self, cost: float, send: Send) -> None:
        """`send` is called in a later turn of the event loop."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._release)
        self._last_refusal = now = time.monotonic()
        self._waiting.append((now + LONGEST_DELAY, cost, send))

    async def wait(self, cost: float, seconds: float | None = None) -> None:
        """Wait until it is this refusal's turn, or for `seconds` at most."""
        turn = asyncio.get_running_loop().create_future()
        self.add(cost, turn.cancel)
        try:
            await asyncio.wait([turn], timeout=seconds)
        finally:
            turn.cancel()

    def _release(self) -> None:
        now = time.monotonic()
        share = _CALM_SHARE_OF_TIME if now - self._last_refusal > _CALM_SECONDS else _SHARE_OF_TIME
        earned = share * (now - self._last_release)
        self._last_release = now
        self._allowance = min(self._allowance + earned, _MOST_ALLOWANCE)
        try:
            while self._waiting and (self._allowance > 0 or self._waiting[0][0] <= now):
                _, cost, send = self._waiting.popleft()
                spent = cost if send() else 0.0
                self._allowance = max(self._allowance - spent, -cost)
        finally:
            if self._waiting:
                asyncio.get_running_loop().call_later(_TICK_SECONDS, self._release)
