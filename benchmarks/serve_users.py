"""Requests by user and single events with a million users stored, and kills under load."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import recpod
from recpod.workflows.histories import opened
from serve_load import Http, call, closed_loop
from serve_servers import started

USERS, EVENTS_EACH = 1_000_000, 20
TURNS, SECONDS, KILLS = 5, 2, 20
AT_ONCE, SENDERS = 32, 128
LAST_DAY = 1_323_000_000


def plain(route: str, body: dict[str, Any]) -> bytes:
    text = json.dumps(body)
    head = f"POST /v1/models/shop/{route} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    return f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode()


def fill(place: Path, items: pa.Array) -> None:
    random, part = np.random.default_rng(0), USERS // 10
    for first in range(0, USERS, part):
        users = np.repeat(np.arange(first, first + part), EVENTS_EACH)
        chosen = items.take((len(items) * random.random(len(users)) ** 3).astype(int))
        times = LAST_DAY - random.integers(0, 300 * 86400, len(users))
        recpod.import_histories(pa.table({"user": users, "item": chosen, "time": times}), place)


async def by_user(run: Path, place: Path, folder: Path) -> dict[str, Any]:
    """The kinds of request take turns. No user is asked for twice in a turn."""
    items, random = recpod.load(run).catalogue.ids, np.random.default_rng(1)
    if not place.exists():
        fill(draft := place.with_suffix(".draft"), items)
        draft.rename(place)
    rates: dict[str, list[float]] = {"history": [], "user": [], "events": []}
    flags, ids = ("--histories", place), items.to_pylist()
    with (
        started("recpod", {"shop": run}, 1, folder / "users", flags=flags) as server,
        opened(str(place)) as store,
    ):
        sender = await Http().open(server.http)
        for _ in range(TURNS):
            users = list(map(str, random.permutation(USERS)[:50_000]))
            histories = (store.history(user, None) for user in users[:10_000])
            events = (
                {"user": user, "item": ids[random.integers(len(ids))], "id": random.bytes(8).hex()}
                for user in users
            )
            requests = {
                "history": [
                    plain("recommend", {"history": h.items, "timestamps": h.seconds})
                    for h in histories
                ],
                "user": [plain("recommend", {"user": user}) for user in users[10_000:20_000]],
                "events": [plain("events", {"events": [event]}) for event in events],
            }
            for kind, bodies in requests.items():
                at_once = SENDERS if kind == "events" else AT_ONCE
                rates[kind].append(await closed_loop(sender, bodies, SECONDS, at_once))
        await sender.close()
    shares = np.divide(rates["user"], rates["history"]).tolist()
    result = {
        name: {"median": statistics.median(values), "range": [min(values), max(values)]}
        for name, values in (rates | {"user over history": shares}).items()
    }
    print(f"By user, in requests a second: {result}")
    return result


async def kills(run: Path, folder: Path) -> dict[str, int]:
    """After each kill, the events that got no answer are sent again with their ids."""
    place, numbers, random = folder / "kills.sqlite", itertools.count(), np.random.default_rng(0)
    item = recpod.load(run).catalogue.ids[0].as_py()
    acknowledged, unanswered, clean = set(), [], 0

    async def keep_sending(sender: Http) -> None:
        while True:
            number = unanswered.pop() if unanswered else next(numbers)
            event = {"user": f"u{number % 5000}", "item": item, "id": number}
            is_stored = False
            with contextlib.suppress(RuntimeError, asyncio.CancelledError):  # it has gone
                is_stored, _ = await call(sender, plain("events", {"events": [event]}))
            if not is_stored:
                failed.append(number)
                return
            acknowledged.add(str(number))

    for kill in range(KILLS):
        failed: list[int] = []
        flags = "--histories", place
        with started("recpod", {"shop": run}, 1, folder / f"kill-{kill}", flags=flags) as server:
            sender = await Http().open(server.http, AT_ONCE)
            sending = [asyncio.create_task(keep_sending(sender)) for _ in range(AT_ONCE)]
            await asyncio.sleep(random.uniform(0.2, 1))
            os.kill(server.process, signal.SIGKILL)
            await asyncio.wait(sending, timeout=5)
        unanswered += failed
        with opened(str(place)) as store:
            stored = [id_ for record in store.records() for id_ in record.ids]
        clean += acknowledged <= set(stored) and len(stored) == len(set(stored))
    result = {"kills": KILLS, "without loss or double": clean, "events": len(acknowledged)}
    print(f"Kills: {result}")
    return result
