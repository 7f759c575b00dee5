"""A running server."""

import asyncio
import contextlib
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from recpod.bundle.format import RUN
from recpod.errors import RecpodError
from recpod.serving.control.controller import Control
from recpod.serving.control.deployment import Deployment
from recpod.serving.control.source import ModelSource
from recpod.serving.processes.child import Child
from recpod.serving.protocols.listeners import Listeners, with_free_ports
from recpod.serving.runtime import process_setup
from recpod.serving.runtime.worker import Worker
from recpod.serving.settings import LOAD_SECONDS, Settings
from recpod.serving.users.store import default_place, open_database

log = logging.getLogger(__name__)
_STOP_SECONDS = 120


class Server:
    """A running server. `recpod.serve` returns one, and it is also a context manager.

    Its addresses are the attributes `url`, `grpc_url` and `metrics_url`. The first worker and the
    controller run in a thread of your process. Any other workers are processes.
    """

    def __init__(self, path: Path, name: str | None, settings: Settings) -> None:
        source = ModelSource(path, name, settings.hps_config)
        self._settings = settings = with_free_ports(_with_histories(settings, path, source))
        scheme = "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://{settings.address(settings.http_port)}"
        self.grpc_url = settings.address(settings.grpc_port)
        self.metrics_url = (
            f"{scheme}://{settings.address(settings.metrics_port or settings.http_port)}/metrics"
        )
        self._ready: Future[dict[str, list[int]]] = Future()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=process_setup.run, args=(self._serve(source),), name="recpod server", daemon=True
        )
        self._thread.start()
        try:
            serving = self._ready.result()
        except BaseException:
            self.stop()
            raise
        for model, versions in serving.items():
            numbers = ", ".join(map(str, versions))
            log.info(f"Serving version {numbers} at {self.url}/v2/models/{model}")
        log.info(
            f"Ready: HTTP at {self.url}, gRPC at {self.grpc_url}, metrics at {self.metrics_url}"
        )

    def wait(self) -> None:
        """Block until the server has stopped."""
        while self._thread.is_alive():
            time.sleep(0.05)  # not `join`: on Python 3.11, Ctrl-C there marks the thread as ended

    def stop(self) -> None:
        """Answer the requests under way, for up to 30 seconds, and stop.

        After 120 seconds it returns even if the server has not stopped.
        """
        self._stopping.set()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._thread.is_alive():
            log.warning(f"The server has not stopped in {_STOP_SECONDS} s, and is left behind.")

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    async def _serve(self, source: ModelSource) -> None:
        try:
            worker = Worker(self._settings)
        except Exception as error:
            self._ready.set_exception(error)
            return
        deployment = Deployment(source, self._settings)
        deployment.workers.members.append(worker)
        control = Control(deployment)
        listeners = Listeners(worker, control)
        children = [Child(deployment, control) for _ in range(self._settings.workers - 1)]
        running = asyncio.create_task(self._run(worker, deployment, listeners, children))
        while not self._stopping.is_set() and not running.done():
            await asyncio.wait([running], timeout=0.05)
        running.cancel()
        await asyncio.gather(listeners.close(), *(child.stop() for child in children))
        await worker.close()
        deployment.close()

    async def _run(
        self, worker: Worker, deployment: Deployment, listeners: Listeners, children: list[Child]
    ) -> None:
        try:
            await listeners.open(with_metrics=True)
            async with asyncio.timeout(LOAD_SECONDS):
                for child in children:
                    await child.start()
                await deployment.start()
                await asyncio.gather(*(child.listen() for child in children))
        except ConnectionError:
            self._ready.set_exception(RecpodError("A worker ended while the server started."))
            return
        except TimeoutError:
            self._ready.set_exception(RecpodError(f"Loading took over {LOAD_SECONDS} s."))
            return
        except Exception as error:
            self._ready.set_exception(error)
            return
        self._ready.set_result(deployment.serving)
        tasks = [self._poll(deployment), *(child.supervise() for child in children)]
        if self._settings.history_age is not None:
            tasks.append(worker.histories.expire_now_and_then())
        await asyncio.gather(*tasks)

    async def _poll(self, deployment: Deployment) -> None:
        if self._settings.model_control_mode != "poll":
            await asyncio.Event().wait()
        last_warning = ""
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await deployment.poll()
                last_warning = ""
            except Exception as error:  # such as a mount that is away: what is loaded goes on
                if str(error) != last_warning:
                    log.warning(f"The repository was not polled: {error}")
                last_warning = str(error)


def _with_histories(settings: Settings, served: Path, source: ModelSource) -> Settings:
    """A place that the user named must work from the start. The default one is made on demand."""
    if settings.histories is not None:
        with contextlib.closing(open_database(settings.histories)) as database:
            database.prepare()
    run = source.path if (source.path / RUN).exists() else None
    return replace(settings, histories=settings.histories or default_place(served), run=run)
