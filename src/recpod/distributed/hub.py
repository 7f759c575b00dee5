"""The first host's meeting point: roll call, heartbeats, small values, and word of a failure.

JAX's own service aborts with no host's name and cannot say who is missing, so this runs beside it.
A host first proves that it knows the job's secret. After that each message is a line of JSON.
"""

import contextlib
import functools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from recpod.distributed.handshake import authenticate
from recpod.distributed.membership import LOST, Job, is_loopback

ROLL_CALL = "start-up"
QUIET_SECONDS = 1.5
"""A host that has said nothing for this long may be about to count as lost."""
_MOST_BYTES = 1 << 28


class Line:
    """One connection. Any thread may send."""

    def __init__(self, connection: socket.socket, silence: float) -> None:
        connection.settimeout(silence)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self._sending = connection, threading.Lock()

    def send(self, **message: Any) -> None:
        self.write(_encode(message))

    def write(self, encoded: bytes) -> None:
        """A broken connection is for its reader to report."""
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(encoded)

    def messages(self) -> Iterator[dict[str, Any]]:
        """Until it closes. Raises TimeoutError after a silence."""
        with self.connection.makefile("rb") as file, contextlib.suppress(ConnectionError):
            while (line := file.readline(_MOST_BYTES)).endswith(b"\n"):
                yield json.loads(line)


class Hub:
    """Each host has an outbox and a thread that empties it, so a frozen one holds up no other."""

    def __init__(self, job: Job, listener: socket.socket) -> None:
        self._job, self._listener, self._lock = job, listener, threading.RLock()
        self.address = ""
        """This host's, as a host on another machine reached it."""
        self._outboxes: dict[int, queue.Queue[bytes]] = {}
        self._heard: dict[int, float] = {}
        self._steps: dict[int, int | None] = {}
        self._moved = time.monotonic()
        self._gathering: dict[str, dict[int, Any]] = {}
        self._left: set[int] = set()
        self._verdict: dict[str, Any] | None = None
        for work in (self._accept, self._call_roll):
            threading.Thread(target=work, name="recpod hub", daemon=True).start()

    def leave(self) -> None:
        """Before this process exits, so that the others have all that it told them."""
        with self._lock:
            self._left.add(0)
            self._tell(left=True)
            outboxes, until = list(self._outboxes.values()), time.monotonic() + QUIET_SECONDS
        while any(outbox.unfinished_tasks for outbox in outboxes) and time.monotonic() < until:
            time.sleep(0.002)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                line = Line(self._listener.accept()[0], self._job.silence_seconds)
                threading.Thread(target=self._serve, args=[line], daemon=True).start()

    def _call_roll(self) -> None:
        time.sleep(self._job.join_seconds)
        with self._lock:
            if missing := [rank for rank in range(self._job.count) if rank not in self._outboxes]:
                self._end(
                    f"{self._job.name(*missing)} did not join in {self._job.join_seconds:g} s. "
                    "Start the command on every host, or raise RECPOD_JOIN_SECONDS."
                )

    def _serve(self, line: Line) -> None:
        messages = line.messages()
        with line.connection:
            try:
                if not authenticate(line.connection, self._job.secret, as_hub=True):
                    return
                rank = self._admit(line, next(messages))
            except (OSError, ValueError, LookupError, TypeError, StopIteration):
                return  # not one of this job's hosts
            cause = follow(messages, functools.partial(self._handle, rank), self._job)
            if rank not in self._left:
                self._end(f"{self._job.name(rank)} {cause}.")

    def _admit(self, line: Line, hello: dict[str, Any]) -> int:
        job, rank = self._job, hello["rank"]
        with self._lock:
            ours = (hello["id"], hello["count"]) == (job.id, job.count)
            if not ours or rank in self._outboxes or rank not in range(job.count):
                problem = f"{job.coordinator} has another job, or already has a host {rank}."
                line.send(ended=problem, status=2)
                raise ValueError(problem)
            self._outboxes[rank] = outbox = queue.Queue[bytes]()
            threading.Thread(target=_empty, args=(outbox, line), daemon=True).start()
            if not is_loopback(own := line.connection.getsockname()[0]):
                self.address = own
            if self._verdict:
                outbox.put(_encode(self._verdict))
            if len(self._outboxes) == job.count:  # nobody else is expected, so the port closes
                with contextlib.suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)
        return rank

    def _handle(self, rank: int, message: dict[str, Any]) -> None:
        with self._lock:
            if "ended" in message:
                self._end(message["ended"], message["status"])
            elif "left" in message:
                self._left.add(rank)
            elif "tag" in message:
                values = self._gathering.setdefault(message["tag"], {})
                values[rank] = message["value"]
                if len(values) == self._job.count:
                    del self._gathering[message["tag"]]
                    self._tell(tag=message["tag"], values=[values[at] for at in sorted(values)])
            else:
                self._beat(rank, message["step"])

    def _beat(self, rank: int, step: int | None) -> None:
        """`step` is the one that the host last began, or None outside the steps."""
        job, now, everyone = self._job, time.monotonic(), set(range(self._job.count))
        if self._steps.get(rank) != step:
            self._moved = now
        self._heard[rank], self._steps[rank] = now, step
        late = {tag: sorted(everyone - set(own)) for tag, own in self._gathering.items()}
        quiet = any(
            now - at > QUIET_SECONDS for r, at in self._heard.items() if r not in self._left
        )
        self._outboxes[rank].put(_encode({"late": late, "quiet": quiet}))
        if gone := self._left.intersection(at for own in late.values() for at in own):
            self._end(f"{job.name(*sorted(gone))} exited before the others.")
        if step is not None and now - self._moved > job.wait_seconds:
            steps = {at: -1 if own is None else own for at, own in sorted(self._steps.items())}
            slowest = (at for at, own in steps.items() if own == min(steps.values()))
            self._end(
                f"{job.name(*slowest)} has been stuck in a step for {job.wait_seconds:g} s. If "
                "it is only slow, raise RECPOD_WAIT_SECONDS."
            )

    def _end(self, message: str, status: int = LOST) -> None:
        with self._lock:
            if not self._verdict:
                self._verdict = {"ended": message, "status": status}
                self._tell(**self._verdict)

    def _tell(self, **message: Any) -> None:
        encoded = _encode(message)
        for outbox in self._outboxes.values():
            outbox.put(encoded)


def follow(
    messages: Iterator[dict[str, Any]], handle: Callable[[dict[str, Any]], None], job: Job
) -> str:
    """Handle a line's messages while they come. Returns what became of the host at its far end."""
    try:
        for message in messages:
            handle(message)
    except (OSError, ValueError):
        return f"has been silent for {job.silence_seconds:g} s: frozen or cut off"
    return "died, or its connection was cut"


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _empty(outbox: queue.Queue[bytes], line: Line) -> None:
    while True:
        line.write(outbox.get())
        outbox.task_done()
