"""A model's queue: requests that wait together run together, and none waits past its deadline."""

import asyncio
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import Query, Result
from recpod.serving.backends.base import Backend
from recpod.serving.model_config import MOST_INSTANCES, Policy
from recpod.serving.telemetry.statistics import Statistics

INLINE_SECONDS = 0.004
"""A batch this short runs on the event loop, because handing the GIL over would cost more."""
_SHARE_OF_DEADLINE = 0.5
"""A request is queued if it should be done within this much of its time. The rest is for error."""
_UNSEEN_SHARE = 0.25
"""Of its time, what a request that has to wait is taken to have spent in sockets, unseen."""
_LONGEST_WAIT = _SHARE_OF_DEADLINE * (1 - _UNSEEN_SHARE)
"""The share of its time that a request may wait to be read, and then again in the queue."""
_CLOCK_SECONDS = 0.02
"""The kernel tells no finer than this when a request arrived."""
_GATHER_SECONDS = 0.002
"""A batch whose time is mostly fixed waits up to this long to grow as large as the last one. So a
lone client never waits, nor does a model that gains little from batches."""
_SWEEP_SECONDS = 0.02
_EXPIRED = "Request timeout expired: it could not be answered by its deadline."


def waited_too_long(arrived: float, now: float, deadline: float) -> bool:
    """Whether a request that has not been read yet should be refused."""
    return now - arrived > max(_LONGEST_WAIT * (deadline - arrived), _CLOCK_SECONDS)


class Pace:
    """How long a batch takes: a fixed time, and a time for its cost that follows recent batches."""

    def __init__(self, backend: Backend, sample: Query | None) -> None:
        def timed(count: int) -> float:
            began = time.monotonic()
            backend.run([sample] * count)  # type: ignore[list-item]
            return time.monotonic() - began

        self._fixed, self._warm, self._recent = 0.0, (0.0, 1.0), (0.0, 0.0)
        if sample is not None:
            count = max(int(backend.batch_cost / sample.cost), 2)
            one, many = (min(timed(size) for _ in range(3)) for size in (1, count))
            self._fixed = min(max(one - (many - one) / (count - 1), 0), one)
            self._warm = max(many - self._fixed, 0), count * sample.cost
        self._unit = self._warm[0] / self._warm[1]

    def seconds(self, cost: float, batches: float = 1) -> float:
        return self._fixed * batches + self._unit * cost

    def observe(self, cost: float, seconds: float) -> None:
        """The warm-up always counts too, or a few slow single rows would say too much. A stall
        counts only in part, or it would have the requests behind it refused."""
        seconds = min(seconds, 4 * self.seconds(cost) + INLINE_SECONDS)
        spent = 0.8 * self._recent[0] + max(seconds - self._fixed, 0)
        self._recent = spent, done = spent, 0.8 * self._recent[1] + cost
        self._unit = (spent + 0.25 * self._warm[0]) / (done + 0.25 * self._warm[1])


class _Waiting(NamedTuple):
    work: Query
    future: asyncio.Future[tuple[Result, float, float]]
    queued: float
    deadline: float
    behind_others: bool


class Batcher:
    """Only the event loop calls it. Times are those of `time.monotonic`."""

    def __init__(self, backend: Backend, pace: Pace, statistics: Statistics, limit: int) -> None:
        self._backend, self._pace, self._statistics, self._limit = backend, pace, statistics, limit
        self.policy = Policy()
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(MOST_INSTANCES, "recpod model")
        self._queue: deque[_Waiting] = deque()
        self._cost, self._rows = 0.0, 0
        self._running: dict[asyncio.Future[Any], float] = {}
        """Each batch on a thread, and when it should end."""
        self._due, self._last_size = False, 0
        self._recent_costs = deque([1.0], 8)
        self._timer: asyncio.TimerHandle | None = None

    def has_room_for(self, requests: int, now: float, deadline: float) -> bool:
        """Whether so many unread requests would be taken, if like the smallest recent one."""
        if not self._queue and not self._running:
            return True
        cost = requests * min(self._recent_costs)
        return not self._is_full() and self._wait(cost, now) <= _LONGEST_WAIT * (deadline - now)

    def check_room(self, cost: float, now: float, deadline: float) -> None:
        """Refuse a request that would wait too long. An idle model refuses nothing."""
        if not self._queue and not self._running:
            return
        if self._is_full():
            waiting = len(self._queue)
            raise RefusedError(503, f"The queue is full, with {waiting:,} requests. Try again.")
        if (wait := self._wait(cost, now)) > _LONGEST_WAIT * (deadline - now):
            raise RefusedError(
                503,
                f"The model is overloaded: a reply would take {wait:.3f} s, and the deadline is "
                f"{deadline - now:.3f} s away. Try again.",
            )

    def submit(self, work: Query, now: float, deadline: float) -> asyncio.Future[Any]:
        """The result, and when its batch started and ended."""
        self._recent_costs.append(work.cost)
        self.check_room(work.cost, now, deadline)
        future, busy = self._loop.create_future(), bool(self._queue or self._running)
        deadline -= busy * _UNSEEN_SHARE * (deadline - now)
        self._queue.append(_Waiting(work, future, now, deadline, busy))
        self._count(work, 1)
        self._wake()
        return future

    async def settled(self) -> None:
        """Until the batches that are running have ended."""
        if self._running:
            await asyncio.wait(list(self._running))

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._timer:
            self._timer.cancel()

    def _is_full(self) -> bool:
        return len(self._queue) >= (self.policy.queue_size or self._limit)

    def _wait(self, cost: float, now: float) -> float:
        """The seconds until a new request of this cost would be answered."""
        cost += self._cost
        batches = min(cost / (self._backend.batch_cost or 1), len(self._queue)) + 1
        wait = self._pace.seconds(cost, batches) / self.policy.instances
        if len(self._running) >= self.policy.instances:
            wait += max(min(self._running.values()) - now, 0)
        return wait

    def _count(self, work: Query, sign: int) -> None:
        self._cost += sign * work.cost
        self._rows += sign * work.rows
        self._statistics.pending += sign

    def _wake(self) -> None:
        """After the loop's other work, so that requests which came together are queued first."""
        if len(self._running) >= self.policy.instances:
            self._timer = self._timer or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        elif not self._due:
            self._due = True
            self._loop.call_soon(self._dispatch)

    def _sweep(self) -> None:
        """While a long batch runs, or a delay, deadlines still pass."""
        self._timer, now = None, time.monotonic()
        if any(each.deadline < now for each in self._queue):
            for _ in range(len(self._queue)):
                if (each := self._queue.popleft()).deadline < now:
                    self._expire(each)
                else:
                    self._queue.append(each)
        if self._queue:
            self._wake()

    def _expire(self, waiting: _Waiting) -> None:
        self._count(waiting.work, -1)
        if not waiting.future.done():
            waiting.future.set_exception(RefusedError(503, _EXPIRED))

    def _dispatch(self) -> None:
        self._due, now = False, time.monotonic()
        if not self._queue or self._holds_back(now):
            return
        if batch := self._take(now):
            works, self._last_size = [each.work for each in batch], len(batch)
            seconds = self._pace.seconds(sum(work.cost for work in works))
            if self._backend.computes and seconds <= INLINE_SECONDS:
                self._deliver(batch, now, _run(self._backend, works))
            else:
                running = self._loop.run_in_executor(self._threads, _run, self._backend, works)
                self._running[running] = now + seconds
                running.add_done_callback(functools.partial(self._ended, batch, now))
        if self._queue:
            self._wake()

    def _holds_back(self, now: float) -> bool:
        """Whether it waits for more requests: as the config asks, or else briefly under load."""
        policy, first = self.policy, self._queue[0]
        gains = self._pace.seconds(0) > self._pace.seconds(self._cost, 0)
        delay = policy.delay or _GATHER_SECONDS * (gains and len(self._queue) < self._last_size)
        until = min(first.queued + delay, (first.queued + first.deadline) / 2)
        if now >= until or self._cost >= self._backend.batch_cost:
            return False
        if self._rows >= min(policy.preferred or [policy.max_rows or math.inf]):
            return False
        wait = min(max(until - now, 0.001), _SWEEP_SECONDS)  # uvloop's timers count milliseconds
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(wait, self._sweep)
        return True

    def _take(self, now: float) -> list[_Waiting]:
        batch: list[_Waiting] = []
        cost, rows, soonest = 0.0, 0, math.inf
        most_rows = max(self.policy.preferred or [self.policy.max_rows or math.inf])
        while self._queue:
            each = self._queue[0]
            cost_then, rows_then = cost + each.work.cost, rows + each.work.rows
            end = now + self._pace.seconds(cost_then) / _SHARE_OF_DEADLINE
            full = cost_then > self._backend.batch_cost or rows_then > most_rows
            if batch and (full or end > soonest):
                break
            self._queue.popleft()
            if each.future.done() or (each.behind_others and end > each.deadline):
                self._expire(each)
                continue
            self._count(each.work, -1)
            batch.append(each)
            cost, rows, soonest = cost_then, rows_then, min(soonest, each.deadline)
        return batch

    def _ended(self, batch: list[_Waiting], started: float, running: asyncio.Future[Any]) -> None:
        del self._running[running]
        self._deliver(batch, started, running.result())
        if self._queue:
            self._wake()

    def _deliver(self, batch: list[_Waiting], started: float, results: Sequence[Any]) -> None:
        ended, cost, rows = time.monotonic(), 0.0, 0
        for each, result in zip(batch, results, strict=True):
            cost, rows = cost + each.work.cost, rows + each.work.rows
            if each.future.done():
                continue
            if each.behind_others and ended > each.deadline:
                result = RefusedError(503, _EXPIRED)
            if isinstance(result, Exception):
                each.future.set_exception(result)
            else:
                each.future.set_result((result, started, ended))
        self._pace.observe(cost, ended - started)
        self._statistics.executed(rows, ended - started)


def _run(backend: Backend, works: list[Query]) -> Sequence[Result | Exception]:
    """If a batch fails, each request runs alone, so that one cannot fail the others."""
    try:
        return backend.run(works)
    except Exception as error:
        return [error] if len(works) == 1 else [_run(backend, [work])[0] for work in works]
