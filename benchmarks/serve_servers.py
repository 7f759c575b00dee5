"""Starting each server on the same bundles, on every core but the load generator's."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import recpod
from harness import HERE, KEEP_HEAP, released_source

sys.path.append(str(HERE.parent / "tests"))
from real_triton import triton_command
from services import free_port

*SERVER_CORES, LOAD_CORE = sorted(os.sched_getaffinity(0))


class Running(NamedTuple):
    http: int
    grpc: int
    process: int


def pinned(command: list[Any], **options: Any) -> subprocess.Popen:
    environment = {
        **options.pop("env", os.environ),
        "GLIBC_TUNABLES": KEEP_HEAP,
        "JAX_PLATFORMS": "cpu",
    }
    command = ["taskset", "-c", ",".join(map(str, SERVER_CORES)), *map(str, command)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def ask(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("GET" if body is None else "POST", path, body)
        reply = link.getresponse()
        return reply.status, reply.read()


@contextlib.contextmanager
def started(
    kind: str, runs: dict[str, Path], workers: int, folder: Path, peers: str = "", flags: tuple = ()
) -> Iterator[Running]:
    """`peers` is where the peers' environments are, less each one's name."""
    ports, environment = (free_port(), free_port()), dict(os.environ)
    folder.mkdir()
    if kind in ("recpod", "triton"):
        for name, run in runs.items():
            config = (
                recpod.export(run, folder, name, format=kind, force=True).parent / "config.pbtxt"
            )
            if kind == "triton":
                config.write_text(config.read_text().replace("count: 1", f"count: {workers}"))
    if kind == "release":
        environment["PYTHONPATH"] = str(released_source())
        for name, run in runs.items():
            export = [sys.executable, "-m", "recpod", "export", run, "--to", folder, "--name", name]
            subprocess.run(export, env=environment, check=True, stdout=sys.stderr)
    if kind in ("recpod", "release"):
        command = [sys.executable, "-m", "recpod", "serve", folder, "--workers", workers, *flags]
        command += ["--http-port", ports[0], "--grpc-port", ports[1]]
    elif kind == "triton":
        command, environment = triton_command(peers + kind, folder, *ports)
    elif kind == "kserve":
        environment["BUNDLES"] = json.dumps({name: str(run) for name, run in runs.items()})
        command = [
            f"{peers}kserve/bin/python",
            HERE / "peers/kserve_server.py",
            "--workers",
            workers,
        ]
        command += [
            "--http_port",
            ports[0],
            "--grpc_port",
            ports[1],
            "--enable_latency_logging",
            "false",
        ]
    else:
        _write_mlserver(folder, runs, workers, ports)
        command = [f"{peers}mlserver/bin/mlserver", "start", folder]
        environment["PYTHONPATH"] = str(HERE / "peers")
    with (folder / "log").open("w") as log:
        process = pinned(command, env=environment, stdout=log, stderr=log, cwd=folder)
    try:
        for path in [*(f"/v2/models/{name}/ready" for name in runs), "/v2/health/ready"]:
            _wait_for(ports[0], path, process, folder / "log")
        yield Running(*ports, process.pid)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _wait_for(port: int, path: str, process: subprocess.Popen, log: Path) -> None:
    until = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < until:
        with contextlib.suppress(OSError):
            if ask(port, path)[0] == 200:
                return
        time.sleep(0.2)
    sys.exit(f"A server did not start:\n{log.read_text()[-3000:]}")


def _write_mlserver(folder: Path, runs: dict[str, Path], workers: int, ports: tuple) -> None:
    """With one worker, the model runs in the server's own process, which spares it a queue."""
    server = {"host": "127.0.0.1", "http_port": ports[0], "grpc_port": ports[1], "debug": False}
    server |= {"parallel_workers": workers if workers > 1 else 0, "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(server))
    for name, run in runs.items():
        model = {
            "name": name,
            "implementation": "mlserver_model.Model",
            "parameters": {"uri": str(run)},
        }
        (folder / name).mkdir()
        batching = {"max_batch_size": 32, "max_batch_time": 0.001}
        (folder / name / "model-settings.json").write_text(json.dumps(model | batching))
