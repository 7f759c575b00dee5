"""The rows a second that each server answers: at saturation, and with a p99 within 20 ms.

All servers stay loaded and take turns. Those whose turn it is not are suspended.
"""

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from harness import print_table
from serve_cases import Workload, ranking, scores_in, top_ten
from serve_load import PROTOCOLS, Grpc, Http, call, closed_loop, encode, open_loop
from serve_servers import SERVER_CORES, Running, started
from turns import Side

P99 = 0.020
SERVERS = {
    "recpod": ("binary", "grpc"),
    "kserve": ("binary", "json", "grpc"),
    "mlserver": ("json", "grpc"),
    "triton": ("binary", "grpc"),
}
ONE_ROW = "DLRM, 1 row"
STEPS = (1.5, 1.4, 1.25, 1.15, 1.1, 1.1, 1.1, 1.1, 1.1, 1.1)
"""After each turn, the offered rate rises by its step if the limit held, and else falls by it."""
SETTLED = 6
"""So many of the last turns count for the rate within the limit."""
TRIAL_SECONDS = 1.5


async def connect(protocol: str, server: Running) -> Any:
    return await (Grpc().open(server.grpc) if protocol == "grpc" else Http().open(server.http))


@dataclass
class Contestant:
    """One server on one workload. Its lists have a rate for each turn, in requests a second."""

    server: Running
    workers: int
    protocol: str
    requests: list[bytes]
    offered: float = 0.0
    saturated: list[float] = field(default_factory=list)
    held: list[float] = field(default_factory=list)
    """0 where the limit did not hold."""

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Any]:
        """Each has new connections, since servers close idle ones."""
        os.killpg(self.server.process, signal.SIGCONT)
        sender = await connect(self.protocol, self.server)
        await closed_loop(sender, self.requests, 0.1, 16)
        yield sender
        await sender.close()
        os.killpg(self.server.process, signal.SIGSTOP)

    async def check(self, load: Workload) -> float:
        """Compare its scores with the offline ones. Returns a first rate at saturation."""
        async with self.turn() as sender:
            for request, wanted in zip(self.requests[:5], load.scores, strict=False):
                good, reply = await call(sender, request)
                if not good:
                    sys.exit(f"A request over {self.protocol} failed: {reply}")
                np.testing.assert_allclose(scores_in(self.protocol, reply), wanted, atol=1e-4)
            self.offered = await closed_loop(sender, self.requests, 0.7, 32) / 2
        return 2 * self.offered

    async def saturate(self) -> None:
        async with self.turn() as sender:
            self.saturated.append(await closed_loop(sender, self.requests, 1, 32))

    async def offer(self, step: float) -> None:
        async with self.turn() as sender:
            trial = await open_loop(sender, self.requests, self.offered, TRIAL_SECONDS)
        holds = trial.p99 <= P99 and trial.succeeded.all()
        self.held.append(self.offered if holds else 0)
        step = step if any(self.held) else STEPS[0]
        self.offered = self.offered * step if holds else max(self.offered / step, 5)

    def figures(self, rows: int) -> dict[str, Any]:
        held = [rate for rate in self.held[-SETTLED:] if rate] or [max(self.held, default=0)]
        return {
            "protocol": self.protocol,
            "workers": self.workers,
            "saturated": [rows * rate for rate in self.saturated],
            "within_limit": [rows * rate for rate in held],
        }


def with_spread(rates: list[float]) -> str:
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


async def rates(
    runs: dict[str, Path], old_run: Path, folder: Path, peers: str, kinds: list[str]
) -> dict:
    """`old_run` is a DLRM that the first release trained, for that release to serve."""
    loads = {ONE_ROW: ranking(runs["dlrm"], 1), "DLRM, 128 rows": ranking(runs["dlrm"], 128)}
    loads["HSTU, top 10"] = top_ten(runs["hstu"])
    with contextlib.ExitStack() as stack:
        job = {name: str(run) for name, run in runs.items()}
        job |= {"device": "cpu", "cores": SERVER_CORES}
        bare = stack.enter_context(contextlib.closing(Side(sys.executable, "serve_bare.py", job)))
        bare.ask("ready")

        def suspended(kind: str, workers: int, runs: dict[str, Path]) -> Running:
            place = folder / f"{kind}-{workers}"
            server = stack.enter_context(started(kind, runs, workers, place, peers))
            os.killpg(server.process, signal.SIGSTOP)
            stack.callback(os.killpg, server.process, signal.SIGCONT)
            return server

        counts = sorted({1, 2, len(SERVER_CORES)})
        servers = {(kind, n): suspended(kind, n, runs) for kind in kinds for n in counts}
        released = suspended("release", 1, {"dlrm": old_run})
        best = {name: await fastest_of_each(servers, load) for name, load in loads.items()}
        single = [encode("grpc", "dlrm", each) for each in loads[ONE_ROW].requests]
        over_grpc = {
            "recpod": Contestant(servers["recpod", 1], 1, "grpc", single),
            "release": Contestant(released, 1, "grpc", single),
        }
        contestants, bare_rates = [c for by_kind in best.values() for c in by_kind.values()], []
        for turn, step in enumerate(STEPS):
            for contestant in contestants:
                await contestant.offer(step)
            if turn % 2:
                for contestant in (*contestants, *over_grpc.values()):
                    await contestant.saturate()
                bare_rates.append(bare.ask("round"))
    results = {
        name: {kind: contestant.figures(loads[name].rows) for kind, contestant in by_kind.items()}
        for name, by_kind in best.items()
    }
    table = [["", "server", "protocol", "workers", "rows/s within the limit", "at saturation"]]
    for name, by_kind in results.items():
        for kind, side in by_kind.items():
            spreads = with_spread(side["within_limit"]), with_spread(side["saturated"])
            table.append([name, kind, side["protocol"], side["workers"], *spreads])
    for kind, contestant in over_grpc.items():
        table.append([ONE_ROW, kind, "grpc", 1, "", with_spread(contestant.saturated)])
    bare_by_model = {model: [each[model] for each in bare_rates] for model in bare_rates[0]}
    table += [[m, "the bare model", "", "", "", with_spread(r)] for m, r in bare_by_model.items()]
    print_table(table)
    grpc = {kind: contestant.saturated for kind, contestant in over_grpc.items()}
    return {"by_workload": results, "grpc": grpc, "bare": bare_by_model}


async def fastest_of_each(
    servers: dict[tuple[str, int], Running], load: Workload
) -> dict[str, Contestant]:
    """Each kind of server gets the protocol and the workers at which it saturates highest."""
    requests = {p: [encode(p, load.model, each) for each in load.requests] for p in PROTOCOLS}
    best: dict[str, tuple[float, Contestant]] = {}
    for (kind, workers), server in servers.items():
        for protocol in SERVERS[kind]:
            contestant = Contestant(server, workers, protocol, requests[protocol])
            rate = await contestant.check(load)
            print(f"{kind}, {workers} workers, {protocol}: {rate:,.0f}/s", file=sys.stderr)
            if kind not in best or rate > best[kind][0]:
                best[kind] = rate, contestant
    return {kind: contestant for kind, (_, contestant) in best.items()}
