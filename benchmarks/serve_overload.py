"""The server under more load than it can answer, and just afterwards."""

import asyncio
import gc
import itertools
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness import print_table
from serve_cases import ranking, top_ten
from serve_load import Grpc, Http, Impatient, encode, open_loop
from serve_servers import Running, started

DEADLINE, SECONDS = 0.2, 10
RETRYING = (64, 300, 1000, 3000)
POOL = 3000
"""Connections for the arrivals at five times capacity."""


class Replies:
    """For each reply: when it came, in seconds from the start; its latency; and its outcome."""

    def __init__(self, replies: list[tuple[float, float, bool]]) -> None:
        self.ended, self.latency, answered = np.array(replies).T
        self.answered = answered.astype(bool)

    def rate(self, start: float, end: float) -> float:
        inside = (start <= self.ended) & (self.ended < end)
        return float((self.answered & inside).sum() / (end - start))


async def retrying(sender: Any, requests: list[bytes], callers: int, seconds: float) -> Replies:
    """Each caller sends again the moment it has any reply. At the end they all hang up."""
    began, pool, replies, going = time.perf_counter(), itertools.cycle(requests), [], True

    def ask() -> None:
        sent = time.perf_counter()

        def done(answered: bool, _: object) -> None:
            if going:
                now = time.perf_counter()
                replies.append((now - began, now - sent, answered))
                ask()

        sender.send(next(pool), done)

    gc.disable()
    for caller in range(callers):
        ask()
        if caller % 64 == 63:  # or the first replies would lie unread while this process sends
            await asyncio.sleep(0)
    await asyncio.sleep(began + seconds - time.perf_counter())
    going = False
    await sender.close()
    gc.enable()
    return Replies(replies)


async def bursts(server: Running, requests: list[bytes], over_grpc: bool) -> dict[str, dict]:
    """The machine's speed drifts, so capacity is the mean of just before a burst and after it."""

    async def callers(count: int, seconds: float) -> Replies:
        opening = Grpc(DEADLINE).open(server.grpc) if over_grpc else Http().open(server.http, count)
        return await retrying(await opening, requests, count, seconds)

    async def at_five_times(capacity: float) -> Replies:
        sender = await Impatient().open(server.http, POOL)
        trial = await open_loop(sender, requests, 5 * capacity, SECONDS, going=lambda: True)
        await sender.close()
        return Replies(list(zip(trial.ended, trial.latency, trial.succeeded, strict=True)))

    kinds: dict[str, Callable] = {} if over_grpc else {"five times capacity": at_five_times}
    kinds |= {f"{n:,} retrying": lambda _, n=n: callers(n, SECONDS) for n in RETRYING}
    # Capacity is measured with the most callers that meet no refusal, since batches grow with them.
    await callers(16, 1)
    calm = 64 if (await callers(64, 1)).answered.all() else 16
    results, before = {}, (await callers(calm, 3)).rate(0, 3)
    for name, burst in kinds.items():
        during = await burst(before)
        after, latency = await callers(calm, 5), during.latency[during.answered]
        capacity, before = (before + after.rate(2, 5)) / 2, after.rate(2, 5)
        results[name] = {
            "capacity": capacity,
            "share": during.rate(0, SECONDS) / capacity,
            "late": int((latency > DEADLINE).sum()),
            "slowest_ms": 1000 * latency.max(initial=0),
            "share_in_second_second": after.rate(1, 2) / capacity,
            "refused_in_second_second": int((~after.answered[after.ended // 1 == 1]).sum()),
        }
    return results


async def overload(runs: dict[str, Path], folder: Path) -> dict:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    histories = top_ten(runs["hstu"])
    cases = {
        "DLRM, 1 row": ("binary", ranking(runs["dlrm"], 1)),
        "DLRM, 128 rows": ("binary", ranking(runs["dlrm"], 128)),
        "HSTU": ("binary", histories),
        "HSTU over gRPC": ("grpc", histories),
    }
    results = {}
    with started("recpod", runs, 1, folder / "overload", flags=("--deadline", DEADLINE)) as server:
        for name, (protocol, load) in cases.items():
            requests = [encode(protocol, load.model, each) for each in load.requests]
            results[name] = await bursts(server, requests, protocol == "grpc")
    table = [
        ["", "burst", "capacity", "answered", "late", "slowest ms", "1 to 2 s after", "refused"]
    ]
    for name, by_burst in results.items():
        for burst, figures in by_burst.items():
            forms = ("{:,.0f}", "{:.0%}", "{}", "{:.0f}", "{:.0%}", "{}")
            table.append([name, burst, *map(str.format, forms, figures.values())])
    print_table(table)
    return results
