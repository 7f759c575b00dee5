"""Where a model's HTTP requests wait, unread, for the event loop.

Reading a request can cost as much as scoring it. The intake starts only a few in each turn of the
loop, so that replies and health checks go out in between. It refuses the excess unread.
"""

import asyncio
import time
from collections import deque
from typing import Protocol

from recpod.serving.runtime.batching import Batcher, waited_too_long
from recpod.serving.runtime.brake import COST_PER_BYTE, UNREAD_COST, Brake
from recpod.serving.telemetry.statistics import Statistics

_STARTS_IN_A_TURN = 64
_BYTES_PER_START = 4096
"""A body counts as one more request for each so many bytes."""
_REFUSALS_PER_START = 8
OVERLOADED = "The model is overloaded. Try again later, or add --workers."


class Unread(Protocol):
    """A request whose headers have come."""

    @property
    def size(self) -> int:
        """The bytes of its body that have come."""

    def may_have_timeout(self) -> bool:
        """False only if it certainly sets no deadline of its own."""

    def arrived(self) -> float:
        """When its last bytes reached this machine, by `time.monotonic`."""

    def start(self, arrived: float) -> None: ...

    def refuse(self) -> bool:
        """Answer 503. Returns False if the caller has gone."""


class Intake:
    """Only the event loop calls it. `timeout` is in seconds, for requests that set none."""

    def __init__(
        self, batcher: Batcher, statistics: Statistics, brake: Brake, timeout: float
    ) -> None:
        self.timeout = timeout
        self._batcher = batcher
        self._statistics = statistics
        self._brake = brake
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Unread] = deque()

    def add(self, request: Unread) -> None:
        if not self._waiting:
            self._loop.call_soon(self._take_turn)
        self._waiting.append(request)

    def _take_turn(self) -> None:
        now = time.monotonic()
        started = 0
        spent = 0.0  # counted in starts of small requests
        try:
            while self._waiting and spent < _STARTS_IN_A_TURN:
                request = self._waiting[0]
                arrived = request.arrived()
                deadline = arrived + self.timeout
                late = waited_too_long(arrived, now, deadline)
                full = not late and not self._batcher.has_room_for(started + 1, now, deadline)
                if full and started:
                    break  # the queue is judged again once those have joined it
                self._waiting.popleft()
                if (late or full) and not request.may_have_timeout():
                    self._refuse(request, now)
                    spent += 1 / _REFUSALS_PER_START
                else:
                    request.start(arrived)
                    started += 1
                    spent += 1 + request.size / _BYTES_PER_START
        finally:
            if self._waiting:
                self._loop.call_soon(self._take_turn)

    def _refuse(self, request: Unread, now: float) -> None:
        self._statistics.failed("REJECTED", now)
        self._brake.add(UNREAD_COST + COST_PER_BYTE * request.size, request.refuse)
