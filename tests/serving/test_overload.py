"""Overload: the excess is refused unread, at a bounded rate, and the model goes on answering."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import recpod
from clients import metric, send
from recpod.serving.backends.bundle import BundleBackend
from recpod.serving.protocols.http import connections, plain
from recpod.serving.runtime import brake
from recpod.serving.runtime.intake import Intake
from recpod.serving.telemetry.statistics import Statistics
from services import eventually

ROUTE = "/v1/models/m/recommend"


def test_refusals_beyond_a_rate_wait_for_their_turn_but_not_for_long(monkeypatch):
    """The clock and the event loop are stand-ins, which move in the brake's own ticks."""
    clock, sent, cost = SimpleNamespace(now=0.0, ticks=[]), [], 9e-4
    loop = SimpleNamespace(
        call_soon=clock.ticks.append, call_later=lambda _, tick: clock.ticks.append(tick)
    )
    monkeypatch.setattr(brake, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(brake, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    limiter = brake.Brake()

    def refuse(count, connected=True):
        for _ in range(count):
            limiter.add(cost, lambda: sent.append(clock.now) or connected)

    def sent_in_a_second(overloaded):
        before = len(sent)
        for _ in range(50):
            refuse(1 if overloaded else 0)
            clock.now += 0.02
            if clock.ticks:
                clock.ticks.pop()()
        return len(sent) - before

    assert sent_in_a_second(overloaded=True) == 50  # a few are sent at once
    refuse(5000, connected=False)
    assert sent_in_a_second(overloaded=True) == 5050
    refuse(2000)
    rates = [sent_in_a_second(overloaded=True) for _ in range(6)]
    assert all(0.02 < cost * rate <= 0.11 for rate in rates[:4]) and sum(rates) >= 2000
    assert sent_in_a_second(overloaded=False) > 2 * rates[3] and not clock.ticks


def test_the_intake_starts_a_few_in_each_turn_and_refuses_those_that_waited_too_long():
    outcomes = []

    def request(name, waited=0, timeout=False):
        arrived = time.monotonic() - waited
        return SimpleNamespace(
            size=0,
            arrived=lambda: arrived,
            may_have_timeout=lambda: timeout,
            start=lambda _: outcomes.append(name),
            refuse=lambda: outcomes.append(f"refused {name}") or True,
        )

    async def main():
        batcher = SimpleNamespace(has_room_for=lambda *_: True)
        intake = Intake(batcher, Statistics(), brake.Brake(), timeout=1000)
        for each in (request("old", 400), request("patient", 400, True), *map(request, range(200))):
            intake.add(each)
        await asyncio.sleep(0)
        assert 1 < len(outcomes) <= 66
        async with asyncio.timeout(30):
            while len(outcomes) < 202:
                await asyncio.sleep(0)

    asyncio.run(main())
    outcomes.remove("refused old")
    assert outcomes == ["patient", *range(200)]


def post(body, *headers):
    raw = json.dumps(body).encode()
    lines = [f"POST {ROUTE} HTTP/1.1", f"Content-Length: {len(raw)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + raw


def connected(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=30)


def statuses(link):
    raw = b"".join(iter(lambda: link.recv(65536), b""))
    return [int(reply[:3]) for reply in raw.split(b"HTTP/1.1 ")[1:]]


def test_a_full_model_refuses_unread_and_in_order_and_then_recovers(popular_run, monkeypatch):
    gate, read, run, decode = threading.Event(), [], BundleBackend.run, plain.decode
    token, secret = "t" * 16, {"Authorization": "Bearer " + "t" * 16}
    header, asked = f"Authorization: Bearer {token}", {"history": []}
    options = {"name": "m", "http_port": 0, "max_queue": 1, "deadline": 600, "token": token}
    with recpod.serve(popular_run, **options) as server, ThreadPoolExecutor(2) as pool:

        def gated(backend, works):
            read.append("running")
            assert gate.wait(60)
            return run(backend, works)

        monkeypatch.setattr(BundleBackend, "computes", False)
        monkeypatch.setattr(BundleBackend, "run", gated)
        monkeypatch.setattr(plain, "decode", lambda *a: read.append(1) or decode(*a))
        try:
            taken = [pool.submit(send, server, ROUTE, asked, secret)]
            eventually(lambda: "running" in read)
            taken.append(pool.submit(send, server, ROUTE, asked, secret))
            eventually(lambda: metric(server, "nv_inference_pending_request_count", secret) == 1)
            read.clear()
            with connected(server) as link:
                health = b"GET /v2/health/live HTTP/1.1\r\n\r\n"
                last = post(asked, header, "Connection: close")
                link.sendall(post(asked, header) + health + post(asked) + last)
                assert statuses(link) == [503, 200, 401, 503]
            assert read == []
            assert send(server, ROUTE, asked | {"timeout": 9}, secret)[0] == 503 and read == [1]
        finally:
            gate.set()
        assert [each.result()[0] for each in taken] == [200, 200]
        assert send(server, ROUTE, asked, secret)[0] == 200


def test_time_in_the_socket_counts_towards_the_deadline(popular_run, monkeypatch):
    """The event loop is held up, as by a burst of other requests, while this one arrives."""
    held, release, receive = (
        threading.Event(),
        threading.Event(),
        connections.Connection.data_received,
    )

    def hold_up(connection, data):
        if not held.is_set():
            held.set()
            assert release.wait(30)
        receive(connection, data)

    monkeypatch.setattr(connections.Connection, "data_received", hold_up)
    with (
        recpod.serve(popular_run, name="m", http_port=0, deadline=0.2) as server,
        connected(server) as first,
    ):
        first.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        assert held.wait(30)
        with connected(server) as hurried, connected(server) as patient:
            hurried.sendall(post({"history": []}, "Connection: close"))
            patient.sendall(post({"history": [], "timeout": 600}, "Connection: close"))
            time.sleep(0.3)
            release.set()
            assert (statuses(hurried), statuses(patient)) == ([503], [200])
        assert metric(server, "nv_inference_request_failure", reason="REJECTED") == 1
