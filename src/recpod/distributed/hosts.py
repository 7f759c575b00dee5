"""This process among its job's: sharing small values, and ending together.

A process that waits in a collective cannot be interrupted. So on several hosts any failure ends
every process from a thread, with one message, and is not raised.
"""

import atexit
import contextlib
import errno
import json
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from recpod.distributed.handshake import authenticate
from recpod.distributed.hub import QUIET_SECONDS, ROLL_CALL, Hub, Line, follow
from recpod.distributed.membership import LOST, Job, is_loopback, stopped_status
from recpod.errors import RecpodError, TrainingDivergedError, TrainingStoppedError
from recpod.messages import printable

log = logging.getLogger(__name__)
_BEAT_SECONDS, _NOTE_SECONDS = 0.5, 30
_GRACE_SECONDS = 2
"""For the hub to pass a message on."""


class Hosts:
    """Without a job, the one host. The host of rank 0 may bring a `listener` for its hub."""

    def __init__(self, job: Job | None = None, listener: socket.socket | None = None) -> None:
        self.job = job = job or Job()
        self.rank, self.count, self.name = job.rank, job.count, job.name
        self._replies: dict[str, queue.SimpleQueue[list[Any]]] = {}
        self._late: dict[str, list[int]] = {}
        self._exiting, self._hub_left, self._leaving = threading.Lock(), False, False
        self._all_heard = time.monotonic()
        self.step: int | None = None
        """The one that this host last began, while it runs steps. The hub watches that."""
        if job.count > 1:
            self._hub = None if job.rank else Hub(job, listener or listen(*job.address))
            self._line = Line(_connect(job), job.silence_seconds)
            self._line.send(rank=job.rank, count=job.count, id=job.id)
            for work in (self._listen, self._beat):
                threading.Thread(target=work, name="recpod hosts", daemon=True).start()
            self.leave_first()

    @property
    def hub_address(self) -> str:
        """Where this host reached the first."""
        return str(self._line.connection.getpeername()[0])

    def address(self) -> str:
        """This host's own, as the others reach it. Every host must call it, after the roll call."""
        own = self._line.connection.getsockname()[0]
        first = self.gather("finding addresses", self._hub and self._hub.address)[0]
        return str(first if first and is_loopback(own) else own)

    def leave_first(self) -> None:
        """At exit, before all that has been registered so far: JAX would wait for the others."""
        atexit.unregister(self._leave)
        atexit.register(self._leave)

    def gather(self, what: str, value: Any = None) -> list[Any]:
        """Every host's JSON value, once all have come to `what`. One thread uses each `what`."""
        if self.count == 1:
            return [json.loads(json.dumps(value))]
        replies, began = self._replies.setdefault(what, queue.SimpleQueue()), time.monotonic()
        self._line.send(tag=what, value=value)
        note_at = _NOTE_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=_BEAT_SECONDS)
            waited, late = time.monotonic() - began, self.name(*self._late.get(what, ()))
            if self._hub_left and replies.empty():
                self._exit(f"{self.name(0)} exited before the others.", LOST)
            if waited > self.job.wait_seconds and what != ROLL_CALL:
                self._end(
                    f"{late} did not come to {what} in {self.job.wait_seconds:g} s. If it is only "
                    "slow, raise RECPOD_WAIT_SECONDS.",
                    LOST,
                )
            if waited > note_at:
                log.warning(f"Waiting for {late} at {what}, for {waited:.0f} s so far.")
                note_at *= 2

    def agree(self, what: str, facts: Mapping[str, Any], remedy: str) -> None:
        """Raise unless every host has these facts. The commonest value counts as the right one."""
        everyone = self.gather(what, facts)
        for fact in dict.fromkeys(name for own in everyone for name in own):
            values = [str(own.get(fact)) for own in everyone]
            usual = Counter(values).most_common(1)[0][0]
            if odd := [rank for rank, value in enumerate(values) if value != usual]:
                raise _SharedError(
                    f"{self.name(*odd)} has {fact} {values[odd[0]]}, and "
                    f"{self.name(values.index(usual))} has {usual}. {remedy}"
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An exception inside ends every host's process, if there are several."""
        try:
            yield
        except BaseException as error:
            if self.count == 1:
                raise
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        own = self.name(self.rank)
        if isinstance(error, TrainingStoppedError):
            self._end(str(error), 0)
        if isinstance(error, TrainingDivergedError | _SharedError):
            self._end(str(error), 2 if isinstance(error, _SharedError) else 1)
        if isinstance(error, RecpodError | OSError):
            self._end(f"{own}: {error}", 2)
        if isinstance(error, KeyboardInterrupt):
            self._end(f"{own} was interrupted.", 130)
        self._await_verdict()
        with self._exiting:
            traceback.print_exception(error)
        self._end(f"{own} failed: {type(error).__name__}: {str(error)[:300]}", 1)

    def _await_verdict(self) -> None:
        """A lost host first shows as a failed collective, so wait until all have been heard."""
        since, until = (
            time.monotonic(),
            time.monotonic() + self.job.silence_seconds + _GRACE_SECONDS,
        )
        while self._all_heard < since + QUIET_SECONDS and time.monotonic() < until:
            time.sleep(0.1)

    def _end(self, message: str, status: int) -> NoReturn:
        """The hub passes the first such message on to all, this host too."""
        self._line.send(ended=message, status=status)
        time.sleep(_GRACE_SECONDS)
        self._exit(message, status)

    def _exit(self, message: str, status: int) -> NoReturn:
        self._exiting.acquire()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            print("error: " * bool(status) + printable(message), file=sys.stderr, flush=True)
        if self.rank == 0:  # JAX would abort the others as its service ends, before they spoke
            time.sleep(_BEAT_SECONDS)
        os._exit(status or stopped_status())

    def _listen(self) -> None:
        cause = follow(self._line.messages(), self._handle, self.job)
        if not self._hub_left and not self._leaving:
            self._exit(f"{self.name(0)} {cause}.", LOST)

    def _handle(self, message: dict[str, Any]) -> None:
        if "ended" in message:
            self._exit(message["ended"], message["status"])
        elif "tag" in message:
            self._replies[message["tag"]].put(message["values"])
        elif "late" in message:
            self._late = message["late"]
            self._all_heard = self._all_heard if message["quiet"] else time.monotonic()
        else:
            self._hub_left = True

    def _beat(self) -> None:
        while True:
            self._line.send(step=self.step)
            time.sleep(_BEAT_SECONDS)

    def _leave(self) -> None:
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            self._await_verdict()
            self._end(f"{self.name(self.rank)} failed: {type(error).__name__}: {error}", 1)
        self._leaving = True
        self._line.send(left=True)
        if self._hub:
            self._hub.leave()


class _SharedError(RecpodError):
    """Every host raises it alike."""


def listen(host: str, port: int) -> socket.socket:
    """On `host` if that is this machine's own numeric address, and otherwise on all of them: a
    name may mean loopback here and something else to the others."""
    try:
        try:
            name = "127.0.0.1" if host == "localhost" else host
            family, *_, address = socket.getaddrinfo(name, port, flags=socket.AI_NUMERICHOST)[0]
            return socket.create_server(address, family=family, backlog=4096)
        except OSError as error:
            if not isinstance(error, socket.gaierror) and error.errno != errno.EADDRNOTAVAIL:
                raise
        return socket.create_server(("", port), backlog=4096)
    except OSError as error:
        raise RecpodError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def _connect(job: Job) -> socket.socket:
    until = time.monotonic() + job.join_seconds
    while True:
        try:
            with socket.create_connection(job.address, min(job.join_seconds, 3)) as connection:
                if connection.getsockname() != connection.getpeername():  # TCP can meet itself
                    connection.settimeout(job.silence_seconds)
                    if authenticate(connection, job.secret, as_hub=False):
                        return connection.dup()
                    raise RecpodError(
                        f"{job.coordinator} has another job, or another RECPOD_SECRET than "
                        f"{job.name(job.rank)}. Give every host of a job the same secret."
                    )
        except OSError as error:
            if time.monotonic() > until:
                message = (
                    f"error: {job.name(0)} did not answer at {job.coordinator} in "
                    f"{job.join_seconds:g} s ({error.strerror or error}). Start the command on "
                    "every host, or raise RECPOD_JOIN_SECONDS."
                )
                print(printable(message), file=sys.stderr)
                sys.exit(LOST)
        time.sleep(0.1)
