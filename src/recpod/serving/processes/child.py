"""Workers beyond the first, each a process that the first starts, restarts and ends.

`multiprocessing` cannot start them. Its `fork` is unsafe once JAX or gRPC has threads, and its
other ways run the caller's script again, which would start a second server unless the script has a
`__main__` guard.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable

from recpod.errors import RecpodError
from recpod.messages import showing_logs
from recpod.serving.control.controller import Control
from recpod.serving.control.deployment import Deployment
from recpod.serving.processes.channel import Channel
from recpod.serving.protocols.listeners import Listeners
from recpod.serving.runtime import process_setup
from recpod.serving.runtime.worker import Worker
from recpod.serving.settings import DRAIN_SECONDS, LOAD_SECONDS, Settings

log = logging.getLogger(__name__)
_LONGEST_PAUSE = 60


class Child:
    """It listens only once it is warm, so no request reaches a worker that is loading."""

    def __init__(self, deployment: Deployment, control: Control) -> None:
        self._deployment = deployment
        self._control = control
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        code = f"from {__name__} import main; main({theirs.fileno()})"
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        assert process.stdin
        with process.stdin:  # a command line would show the tokens
            pickle.dump(self._deployment.settings, process.stdin)
        self._channel = await Channel.over(ours, self._control)
        await self._deployment.add_worker(self._channel.remote)

    async def listen(self) -> None:
        assert self._channel
        await self._channel.remote.listen()

    async def supervise(self) -> None:
        """Replace the process whenever it ends."""
        while True:
            assert self._channel
            await asyncio.shield(self._channel.reading)
            log.warning(f"A worker ended with status {await self.stop()}. Another is starting.")
            pause = 0.5
            while True:
                await asyncio.sleep(pause)
                try:
                    async with asyncio.timeout(LOAD_SECONDS):
                        await self.start()
                        await self.listen()
                    break
                except (RecpodError, OSError) as error:
                    await self.stop()
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    log.warning(
                        f"A worker did not start, and is tried again in {pause:g} s: {error}"
                    )

    async def stop(self) -> int | None:
        """Let it drain. Returns its exit status."""
        if (process := self._process) is None:
            return None
        process.terminate()
        try:
            await asyncio.to_thread(process.wait, 2 * DRAIN_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
        if self._channel:
            self._channel.close()
            with contextlib.suppress(ValueError):
                self._deployment.workers.members.remove(self._channel.remote)
        return process.wait()


class _ChildCalls:
    """What the first process can call: the worker's coroutines, and `listen`."""

    listeners: Listeners

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, name: str) -> Callable[..., Awaitable[object]]:
        return getattr(self._worker, name)

    async def listen(self) -> None:
        process_setup.settle()
        await self.listeners.open(with_metrics=False)


def main(descriptor: int) -> None:
    """What the child runs. `descriptor` is its end of the channel."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process passes it on as SIGTERM
    settings = pickle.load(sys.stdin.buffer)
    process_setup.tune_process()
    with showing_logs(quiet=True):
        process_setup.run(_work(socket.socket(fileno=descriptor), settings))
    os._exit(0)  # without waiting for a load that was under way


async def _work(end: socket.socket, settings: Settings) -> None:
    worker = Worker(settings)
    calls = _ChildCalls(worker)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    channel = await Channel.over(end, calls)
    calls.listeners = Listeners(worker, channel.remote)
    channel.reading.add_done_callback(lambda _: stop.set())
    await stop.wait()
    await calls.listeners.close()
    await worker.close()
