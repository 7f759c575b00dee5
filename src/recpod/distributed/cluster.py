"""Running functions on a Ray cluster. Ray places them, and repeats one whose worker is lost."""

import contextlib
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar
from unittest import mock

from recpod.errors import RecpodError, import_extra, quote
from recpod.hardware.allocator import keep_heap
from recpod.hardware.cores import usable_cores

log = logging.getLogger(__name__)

LOCAL = "local"
_CONNECT_SECONDS = 10
_SECONDS_WITHOUT_NODES = 300
_RETRIES = 3
_AHEAD = 4
"""Tasks are submitted so many for each core ahead of the result that is waited for."""
_LOCAL_STORE_BYTES = 200_000_000
"""Data passes through files, so Ray's object store holds only the tasks' arguments."""
_PASSED_ON = ("RECPOD_PLUGINS", "RECPOD_TEXT_MODEL")

Shared = TypeVar("Shared")
Job = TypeVar("Job")
T = TypeVar("T")


class Cluster:
    """A task that has a `whole_node` is one that uses every core by itself, as JAX does."""

    def __init__(self, ray: Any) -> None:
        self._ray, self._remote = ray, ray.remote(max_retries=_RETRIES)(_run)
        self._running: dict[Future[Any], Any] = {}
        by_node = self._cores_by_node()
        if not by_node:
            raise RecpodError("The Ray cluster has no node with a CPU. Start a worker node first.")
        self.cores, self.nodes, self._node_cores = sum(by_node), len(by_node), min(by_node)

    def map(
        self,
        function: Callable[[Shared, Job], T],
        shared: Shared,
        jobs: Iterable[Job],
        whole_node: bool = False,
    ) -> Iterator[T]:
        """The results in order. `shared` is sent to each node only once."""
        stored, started = self._ray.put(shared), deque[Future[Any]]()
        for job in jobs:
            started.append(self.start(function, stored, job, whole_node=whole_node))
            if len(started) > _AHEAD * self.cores:
                yield self.result(started.popleft())
        while started:
            yield self.result(started.popleft())

    def start(
        self, function: Callable[..., Any], *arguments: Any, whole_node: bool = False
    ) -> Future[Any]:
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        remote = self._remote.options(num_cpus=self._node_cores if whole_node else 1)
        reference = remote.remote(function, environment, *arguments)
        future: Future[Any] = reference.future()
        self._running[future] = reference
        return future

    def first_done(self, futures: Iterable[Future[Any]]) -> Future[Any]:
        waited_for, had_nodes = list(futures), time.monotonic()
        while not (done := wait(waited_for, 10, FIRST_COMPLETED).done):
            if self._cores_by_node():
                had_nodes = time.monotonic()
            elif time.monotonic() > had_nodes + _SECONDS_WITHOUT_NODES:
                raise RecpodError("The Ray cluster has lost all its nodes. Repeat the command.")
        return done.pop()

    def result(self, future: Future[Any]) -> Any:
        del self._running[self.first_done([future])]
        try:
            result, mistake = future.result()
        except self._ray.exceptions.RayError as error:
            raise RecpodError(
                f"A task on Ray failed: {str(error).strip()[-1500:]}\nEvery node needs this "
                "release of recpod, and enough memory."
            ) from None
        if mistake:
            raise RecpodError(mistake)
        return result

    def stop(self) -> None:
        """End the tasks that still run, so that none writes afterwards."""
        for reference in self._running.values():
            self._ray.cancel(reference, force=True)
        wait(self._running, _CONNECT_SECONDS)
        self._running.clear()

    def _cores_by_node(self) -> list[int]:
        nodes = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]


def unseen_folder(folder: object) -> RecpodError:
    return RecpodError(
        f"A node of the cluster cannot see {folder}. Give --out a folder that every node has "
        "mounted, or one on object storage."
    )


def _run(
    function: Callable[..., Any], environment: dict[str, str], *arguments: Any
) -> tuple[Any, str | None]:
    """A user's mistake comes back as its message, without Ray's account of the stack."""
    os.environ.update(environment)
    keep_heap()
    try:
        return function(*arguments), None
    except (RecpodError, OSError) as error:
        return None, str(error)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """`address` is `local`, `auto` or `HOST:PORT`."""
    ray = import_extra("ray", "ray")
    with contextlib.ExitStack() as stack:
        if ray.is_initialized():
            if address != "auto":
                raise RecpodError('This program has joined a Ray cluster. To use it, give "auto".')
        else:
            stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
            stack.callback(ray.shutdown)
            if address == LOCAL:
                _start_local(ray, stack)
            else:
                _join(ray, address)
        cluster = Cluster(ray)
        stack.callback(cluster.stop)
        log.info(f"Ray has {cluster.cores:,} core(s) on {cluster.nodes:,} node(s).")
        yield cluster


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and int(port) < 2**16):
        raise RecpodError(f"--ray takes local, auto or HOST:PORT, not {quote(address)}.")
    try:
        if host:  # Ray itself would go on trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise RecpodError(f"Cannot join Ray at {address}: {str(error).rstrip('.')}.") from None


def _start_local(ray: Any, stack: contextlib.ExitStack) -> None:
    """Whoever reaches Ray's ports can run code, so they are on loopback and need a token."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, on Linux too
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    stack.enter_context(mock.patch.dict(os.environ, environment))
    stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and usage statistics off, that server asks for cloud metadata.
    stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
    ray.init(
        LOCAL,
        num_cpus=usable_cores(),
        num_gpus=0,
        resources={"TPU": 0},  # to look for TPUs, it would ask for cloud metadata too
        object_store_memory=_LOCAL_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
