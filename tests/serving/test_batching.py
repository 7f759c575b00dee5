"""The queue, with a back end whose batches end when the test lets them."""

import asyncio
import threading
import time

import pytest

from recpod import RecpodError
from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import Query
from recpod.serving.backends.base import Backend
from recpod.serving.model_config import Policy
from recpod.serving.runtime.batching import Batcher, Pace
from recpod.serving.runtime.readers import Readers
from recpod.serving.telemetry.statistics import Statistics


class Gated(Backend):
    batch_cost = 4

    def __init__(self):
        self.gate, self.batches = threading.Event(), []

    def run(self, queries):
        self.batches.append([query.content for query in queries])
        assert self.gate.wait(30)
        if "poison" in self.batches[-1]:
            raise RecpodError("poisoned")
        return [query.content for query in queries]


def check(steps, seconds_a_row=0.0, **policy):
    async def main():
        backend, statistics = Gated(), Statistics()
        pace = Pace(backend, None)
        for _ in range(100):
            pace.observe(100, 100 * seconds_a_row)
        batcher = Batcher(backend, pace, statistics, 100)
        batcher.policy = Policy(**policy)

        def submit(content, seconds=600):
            return batcher.submit(
                Query(1, 1, content), time.monotonic(), time.monotonic() + seconds
            )

        async def started(count):
            async with asyncio.timeout(30):
                while len(backend.batches) < count:
                    await asyncio.sleep(0.001)

        try:
            await steps(backend, submit, started)
            assert statistics.pending == 0
        finally:
            backend.gate.set()
            batcher.close()

    asyncio.run(main())


def test_requests_that_wait_together_run_together_and_one_cannot_fail_another():
    async def steps(backend, submit, started):
        futures = [submit(0)]
        await started(1)
        futures += [submit(each) for each in (1, 2, "gone", 3, 4, "poison", 5)]
        futures.pop(3).cancel()
        backend.gate.set()
        results = await asyncio.gather(*futures, return_exceptions=True)
        assert [str(r) if isinstance(r, Exception) else r[0] for r in results] == [
            0,
            1,
            2,
            3,
            4,
            "poisoned",
            5,
        ]
        assert backend.batches == [[0], [1, 2, 3, 4], ["poison", 5], ["poison"], [5]]

    check(steps)


def test_overload_is_refused_at_once_and_passes():
    async def steps(backend, submit, started):
        futures = [submit(0, 1)]  # an idle model takes even what it expects to be late with
        await started(1)
        with pytest.raises(RefusedError, match="overloaded"):
            futures.extend(submit(index, 100) for index in range(100))
        assert 3 <= len(futures) <= 7
        backend.gate.set()
        await asyncio.gather(*futures)
        assert (await submit("after", 100))[0] == "after"

    check(steps, seconds_a_row=10)


def test_one_stall_does_not_make_the_model_look_slow():
    pace = Pace(Gated(), None)
    for seconds in [0.01] * 50 + [5]:
        pace.observe(10, seconds)
    assert pace.seconds(10) < 0.02


def test_a_full_queue_refuses_and_a_deadline_passes_behind_a_stuck_batch():
    async def steps(backend, submit, started):
        first = submit(0)
        await started(1)
        patient, hurried = submit(1), submit(2, 0.05)
        with pytest.raises(RefusedError, match="queue is full"):
            submit(3)
        with pytest.raises(RefusedError, match="timeout expired"):
            await hurried
        backend.gate.set()
        await asyncio.gather(first, patient)
        assert backend.batches == [[0], [1]]

    check(steps, queue_size=2)


def test_a_delay_waits_for_a_preferred_size_and_instances_run_at_once():
    async def steps(backend, submit, started):
        futures = [submit(0)]
        await asyncio.sleep(0.05)
        assert backend.batches == []
        futures += [submit(index) for index in (1, 2, 3)]
        await started(2)
        assert sorted(backend.batches) == [[0, 1], [2, 3]]
        backend.gate.set()
        await asyncio.gather(*futures)
        result, _, _ = await submit("alone", 1)  # a delay never costs a request its deadline
        assert result == "alone"

    check(steps, preferred=(2,), delay=300, instances=2)


def test_slow_reading_is_shed_too():
    async def main():
        readers, gate, now = Readers(6), threading.Event(), time.monotonic()
        deadlines = [now + 600] * 5 + [now + 0.5, now + 600]
        reads = [asyncio.ensure_future(readers.read(each, gate.wait, 30)) for each in deadlines]
        await asyncio.sleep(0.6)
        assert [read.done() for read in reads] == [False] * 6 + [True]
        gate.set()
        results = await asyncio.gather(*reads, return_exceptions=True)
        assert [isinstance(each, RefusedError) for each in results] == [False] * 5 + [True] * 2

    asyncio.run(main())
