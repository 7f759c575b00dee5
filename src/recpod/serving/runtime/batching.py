"""A model's queue: requests that wait together run together, and none waits past its deadline."""

import asyncio
import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import Query, Result
from recpod.serving.backends.base import Backend
from recpod.serving.model_config import MOST_INSTANCES, Policy
from recpod.serving.telemetry.statistics import Statistics

INLINE_SECONDS = 0.004
"""A batch this short runs on the event loop, because handing the GIL over would cost more."""
_SHARE_OF_DEADLINE = 0.5
"""A request is queued if it should be done within this share of its time. The rest is a margin."""
_NETWORK_SHARE = 0.25
"""A request that has to wait is assumed to spend this share of its time on the network."""
_LONGEST_WAIT = _SHARE_OF_DEADLINE * (1 - _NETWORK_SHARE)
"""The share of its time that a request may wait to be read, and then again in the queue."""
_CLOCK_SECONDS = 0.02
"""The kernel tells no finer than this when a request arrived."""
_GATHER_SECONDS = 0.002
"""A batch whose time is mostly fixed waits up to this long to grow as large as the last one. So a
lone client never waits, nor does a model that gains little from batches."""
_GROWTH_PAUSE = 0.1
"""gRPC hands calls over one at a time, so a batch of several also waits for one more. Once that
was in vain, none does for so many seconds."""
_SWEEP_SECONDS = 0.02
_DECAY = 0.8
"""In the estimate of a batch's time, what each batch counts for against the one after it."""
_WARM_UP_WEIGHT = 0.25
_EXPIRED = "Request timeout expired: it could not be answered by its deadline."

TimedResult = tuple[Result, float, float]
"""A request's result, and when its batch started and ended."""
_Outcomes = Sequence[Result | Exception]


def waited_too_long(arrived: float, now: float, deadline: float) -> bool:
    """Whether a request that has not been read yet should be refused."""
    return now - arrived > max(_LONGEST_WAIT * (deadline - arrived), _CLOCK_SECONDS)


class Pace:
    """How long a batch takes: a fixed time, plus a time for each unit of its cost.

    The fixed time is measured once, with the `sample`. The other follows recent batches.
    """

    def __init__(self, backend: Backend, sample: Query | None) -> None:
        self._fixed_seconds = 0.0
        self._warm_up_seconds, self._warm_up_cost = 0.0, 1.0
        self._recent_seconds, self._recent_cost = 0.0, 0.0
        if sample is not None:
            count = max(int(backend.batch_cost / sample.cost), 2)
            one = _best_time(backend, [sample])
            many = _best_time(backend, [sample] * count)
            per_request = (many - one) / (count - 1)
            self._fixed_seconds = min(max(one - per_request, 0), one)
            self._warm_up_seconds = max(many - self._fixed_seconds, 0)
            self._warm_up_cost = count * sample.cost
        self._seconds_per_cost = self._warm_up_seconds / self._warm_up_cost

    def seconds(self, cost: float, batches: float = 1) -> float:
        return self._fixed_seconds * batches + self._seconds_per_cost * cost

    def observe(self, cost: float, seconds: float) -> None:
        """Learn from a batch that has run.

        The warm-up keeps a weight, so that a few slow single rows do not sway the estimate. A stall
        counts only in part, so that the requests behind it are not refused.
        """
        seconds = min(seconds, 4 * self.seconds(cost) + INLINE_SECONDS)
        self._recent_seconds = _DECAY * self._recent_seconds + max(seconds - self._fixed_seconds, 0)
        self._recent_cost = _DECAY * self._recent_cost + cost
        total_seconds = self._recent_seconds + _WARM_UP_WEIGHT * self._warm_up_seconds
        total_cost = self._recent_cost + _WARM_UP_WEIGHT * self._warm_up_cost
        self._seconds_per_cost = total_seconds / total_cost


def _best_time(backend: Backend, queries: list[Query]) -> float:
    best = math.inf
    for _ in range(3):
        began = time.monotonic()
        backend.run(queries)
        best = min(best, time.monotonic() - began)
    return best


class _Waiting(NamedTuple):
    query: Query
    future: asyncio.Future[TimedResult]
    queued: float
    deadline: float
    behind_others: bool


class Batcher:
    """Only the event loop calls it. Times are those of `time.monotonic`."""

    def __init__(self, backend: Backend, pace: Pace, statistics: Statistics, limit: int) -> None:
        self.policy = Policy()
        self._backend = backend
        self._pace = pace
        self._statistics = statistics
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(MOST_INSTANCES, "recpod model")
        self._queue: deque[_Waiting] = deque()
        self._queued_cost = 0.0
        self._queued_rows = 0
        self._running: dict[asyncio.Future[_Outcomes], float] = {}
        """Each batch on a thread, and when it should end."""
        self._dispatch_is_due = False
        self._wanted_batch_size = 0
        self._grows_from = 0.0
        self._recent_costs = deque([1.0], maxlen=8)
        self._timer: asyncio.TimerHandle | None = None

    def has_room_for(self, requests: int, now: float, deadline: float) -> bool:
        """Whether so many unread requests would be taken, going by the cheapest recent one."""
        if not self._queue and not self._running:
            return True
        if self._is_full():
            return False
        cost = requests * min(self._recent_costs)
        return self._expected_wait(cost, now) <= _LONGEST_WAIT * (deadline - now)

    def check_room(self, cost: float, now: float, deadline: float) -> None:
        """Refuse a request that would wait too long. An idle model refuses nothing."""
        if not self._queue and not self._running:
            return
        if self._is_full():
            waiting = len(self._queue)
            raise RefusedError(503, f"The queue is full, with {waiting:,} requests. Try again.")
        wait = self._expected_wait(cost, now)
        if wait > _LONGEST_WAIT * (deadline - now):
            raise RefusedError(
                503,
                f"The model is overloaded: a reply would take {wait:.3f} s, and the deadline is "
                f"{deadline - now:.3f} s away. Try again.",
            )

    def submit(self, query: Query, now: float, deadline: float) -> asyncio.Future[TimedResult]:
        self._recent_costs.append(query.cost)
        self.check_room(query.cost, now, deadline)
        behind_others = bool(self._queue or self._running)
        if behind_others:
            deadline -= _NETWORK_SHARE * (deadline - now)
        future = self._loop.create_future()
        self._queue.append(_Waiting(query, future, now, deadline, behind_others))
        self._count_queued(query, 1)
        self._wake()
        return future

    async def wait_for_running(self) -> None:
        """Wait until the batches that are running now have ended."""
        if self._running:
            await asyncio.wait(list(self._running))

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._timer:
            self._timer.cancel()

    def _is_full(self) -> bool:
        return len(self._queue) >= (self.policy.queue_size or self._limit)

    def _expected_wait(self, cost: float, now: float) -> float:
        """The seconds until a new request of this cost would be answered."""
        cost += self._queued_cost
        batches = min(cost / (self._backend.batch_cost or 1), len(self._queue)) + 1
        wait = self._pace.seconds(cost, batches) / self.policy.instances
        if len(self._running) >= self.policy.instances:
            wait += max(min(self._running.values()) - now, 0)
        return wait

    def _count_queued(self, query: Query, sign: int) -> None:
        self._queued_cost += sign * query.cost
        self._queued_rows += sign * query.rows
        self._statistics.pending += sign

    def _wake(self) -> None:
        """Dispatch after the loop's other work, so that requests which came together are queued."""
        if len(self._running) >= self.policy.instances:
            self._timer = self._timer or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        elif not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def _sweep(self) -> None:
        """Refuse the requests whose deadlines have passed during a long batch or a delay."""
        self._timer = None
        now = time.monotonic()
        if any(waiting.deadline < now for waiting in self._queue):
            for _ in range(len(self._queue)):
                waiting = self._queue.popleft()
                if waiting.deadline < now:
                    self._expire(waiting)
                else:
                    self._queue.append(waiting)
        if self._queue:
            self._wake()

    def _expire(self, waiting: _Waiting) -> None:
        self._count_queued(waiting.query, -1)
        if not waiting.future.done():
            waiting.future.set_exception(RefusedError(503, _EXPIRED))

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        now = time.monotonic()
        if not self._queue or self._waits_for_more(now):
            return
        if batch := self._take_batch(now):
            if len(batch) < self._wanted_batch_size:
                self._grows_from = now + _GROWTH_PAUSE
            self._wanted_batch_size = len(batch) + (len(batch) > 1 and now >= self._grows_from)
            queries = [waiting.query for waiting in batch]
            seconds = self._pace.seconds(sum(query.cost for query in queries))
            if self._backend.computes and seconds <= INLINE_SECONDS:
                self._deliver(batch, now, _run(self._backend, queries))
            else:
                running = self._loop.run_in_executor(self._threads, _run, self._backend, queries)
                self._running[running] = now + seconds
                running.add_done_callback(functools.partial(self._on_batch_end, batch, now))
        if self._queue:
            self._wake()

    def _waits_for_more(self, now: float) -> bool:
        """Whether to wait for more requests: as the config asks, or else briefly under load.

        If so, it also sets the timer that ends the wait.
        """
        policy = self.policy
        delay = policy.delay
        if not delay and len(self._queue) < self._wanted_batch_size:
            fixed_seconds = self._pace.seconds(cost=0)
            if fixed_seconds > self._pace.seconds(self._queued_cost, batches=0):
                delay = _GATHER_SECONDS
        first = self._queue[0]
        until = min(first.queued + delay, (first.queued + first.deadline) / 2)
        if now >= until or self._queued_cost >= self._backend.batch_cost:
            return False
        if self._queued_rows >= min(policy.preferred or [policy.max_rows or math.inf]):
            return False
        wait = min(max(until - now, 0.001), _SWEEP_SECONDS)  # uvloop's timers count milliseconds
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(wait, self._sweep)
        return True

    def _take_batch(self, now: float) -> list[_Waiting]:
        """As many requests as fit a batch, and as can run without making any of them late."""
        batch: list[_Waiting] = []
        cost, rows, first_deadline = 0.0, 0, math.inf
        most_rows = max(self.policy.preferred or [self.policy.max_rows or math.inf])
        while self._queue:
            waiting = self._queue[0]
            new_cost = cost + waiting.query.cost
            new_rows = rows + waiting.query.rows
            end = now + self._pace.seconds(new_cost) / _SHARE_OF_DEADLINE
            too_large = new_cost > self._backend.batch_cost or new_rows > most_rows
            if batch and (too_large or end > first_deadline):
                break
            self._queue.popleft()
            if waiting.future.done() or (waiting.behind_others and end > waiting.deadline):
                self._expire(waiting)
                continue
            self._count_queued(waiting.query, -1)
            batch.append(waiting)
            cost, rows = new_cost, new_rows
            first_deadline = min(first_deadline, waiting.deadline)
        return batch

    def _on_batch_end(
        self, batch: list[_Waiting], started: float, running: asyncio.Future[_Outcomes]
    ) -> None:
        del self._running[running]
        self._deliver(batch, started, running.result())
        if self._queue:
            self._wake()

    def _deliver(self, batch: list[_Waiting], started: float, outcomes: _Outcomes) -> None:
        ended = time.monotonic()
        cost, rows = 0.0, 0
        for waiting, outcome in zip(batch, outcomes, strict=True):
            cost += waiting.query.cost
            rows += waiting.query.rows
            if waiting.future.done():
                continue
            if waiting.behind_others and ended > waiting.deadline:
                outcome = RefusedError(503, _EXPIRED)
            if isinstance(outcome, Exception):
                waiting.future.set_exception(outcome)
            else:
                waiting.future.set_result((outcome, started, ended))
        self._pace.observe(cost, ended - started)
        self._statistics.executed(rows, ended - started)


def _run(backend: Backend, queries: list[Query]) -> _Outcomes:
    """If a batch fails, each request runs alone, so that one cannot fail the others."""
    try:
        return backend.run(queries)
    except Exception as error:
        if len(queries) == 1:
            return [error]
        return [_run(backend, [query])[0] for query in queries]
