"""One command on every host: starting it on all or none, watching it, ending it, restarting it."""

import json
import logging
import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from recpod.distributed.handshake import new_secret
from recpod.distributed.membership import LOST, Membership, host_and_port
from recpod.errors import RecpodError
from recpod.pod.hosts import Host
from recpod.pod.links import Links, Reply, raise_any

log = logging.getLogger(__name__)

TIMED_OUT, INTERRUPTED, CUT_OFF = 124, 130, 255
CONNECT_SECONDS, GRACE_SECONDS = 120, 120
_LAGGING_SECONDS = 5
"""Once a job has failed, a host gets this long to exit, and as long again after SIGTERM."""
_RETRY_SECONDS, _RETURN_SECONDS = 10, 900

Show = Callable[[int, str, str], None]
"""Given a rank, `out` or `err`, and whole lines."""


@dataclass(frozen=True)
class Launch:
    hosts: list[Host]
    job: str
    request: dict[str, Any]
    """What every host's `on_host.jobs.run` gets alike."""
    environment: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    restarts: int = 0
    grace: float = _LAGGING_SECONDS
    """Seconds between SIGTERM and SIGKILL, after a timeout or Ctrl-C."""
    together: bool = False
    """Whether one host's failure ends the others."""

    def run(self, show: Show, on_start: Callable[[], bool | None] = bool) -> int:
        """The exit status. If `on_start()` is true, it leaves the job running, and returns 0."""
        until = time.monotonic() + (self.timeout or math.inf)
        for attempt in range(self.restarts + 1):
            with self._start_again(attempt, until) if attempt else self._start(0) as links:
                if on_start():
                    return 0
                status, again = _Watch(self, links, show, until).wait()
            if not again or attempt == self.restarts:
                break
            log.warning(f"Starting the job again: {attempt + 1} of at most {self.restarts} times.")
        return status

    def detach(self) -> None:
        """The hosts need no launcher. Restarts and a timeout do, so for those one stays behind."""
        if not self.restarts and not self.timeout:
            self.run(lambda *_: None, lambda: True)
            return
        pipes: Any = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        command = [sys.executable, "-c", f"import {__name__} as module; module.stay_behind()"]
        process: Any = subprocess.Popen(command, start_new_session=True, text=True, **pipes)
        with process.stdin, process.stdout:
            print(json.dumps(asdict(self)), file=process.stdin, flush=True)
            if problem := json.loads(process.stdout.readline() or '"The launcher failed."'):
                raise RecpodError(problem)

    def _start_again(self, attempt: int, until: float) -> Links:
        """A lost host may be rebooting."""
        until = min(until, time.monotonic() + _RETURN_SECONDS)
        while True:
            try:
                return self._start(attempt)
            except _KilledError:
                raise
            except RecpodError as error:
                if time.monotonic() > until:
                    raise
                log.warning(f"{error} It is tried again.")
                time.sleep(_RETRY_SECONDS)

    def _start(self, attempt: int) -> Links:
        hosts, names = dict(enumerate(self.hosts)), tuple(host.name for host in self.hosts)
        record = self.request["record"] | {"hosts": len(hosts), "attempt": attempt}
        requests = {
            rank: self.request
            | {"do": "run", "job": self.job, "rank": rank, "cores": host.cores}
            | {"record": record | {"host": host.name}}
            for rank, host in hosts.items()
        }
        links = Links(hosts, "jobs", requests, beats=True)
        try:
            coordinator = host_and_port(hosts[0].address, _all_say(links, "ready")[0])
            secret = new_secret()  # it travels on the links, and is in no command line or record
            for rank, host in hosts.items():
                job = Membership(rank, len(hosts), coordinator, names, self.job, secret=secret)
                restartable = {"RECPOD_RESTARTABLE": "1"} if self.restarts else {}
                links.send(
                    rank, host.environment | job.environment() | restartable | self.environment
                )
            _all_say(links, "started")
        except BaseException:
            for rank in hosts:
                links.send(rank, 0)
            links.close()
            raise
        return links


class _KilledError(RecpodError):
    """By `recpod pod kill`, between two attempts."""


def stay_behind() -> None:
    """The process of `Launch.detach`. It prints JSON: null once the job runs, or why not."""
    given, told = json.loads(input()), False
    launch = Launch(**given | {"hosts": [Host(*host) for host in given["hosts"]]})

    def tell(problem: str | None = None) -> None:
        nonlocal told
        if not told:
            print(json.dumps(problem), flush=True)
        told = True

    try:
        launch.run(lambda *_: None, tell)
    except RecpodError as error:
        tell(str(error))


def _all_say(links: Links, word: str) -> dict[int, Any]:
    """What a host says after that waits for its turn."""
    said, errors, later = dict[int, Any](), dict[int, str](), []
    until = time.monotonic() + CONNECT_SECONDS
    while waiting := links.hosts.keys() - said.keys() - errors.keys():
        if not (found := links.next(until - time.monotonic())):
            errors |= dict.fromkeys(waiting, f"no answer in {CONNECT_SECONDS} s")
        elif found[0] not in waiting:
            later.append(found)
        elif word in found[1]:
            said[found[0]] = found[1][word]
        elif "error" in found[1]:
            errors[found[0]] = found[1]["error"]
        else:
            raise _KilledError("The job was killed.")
    raise_any(links.named(errors))
    links.put_back(later)
    return said


class _Watch:
    def __init__(self, launch: Launch, links: Links, show: Show, until: float) -> None:
        self._launch, self._links, self._show, self._until = launch, links, show, until
        self._end_at = self._leave_at = math.inf
        self._statuses: dict[int, int] = {}
        self._own: int | None = None
        """The launcher's reason for ending the job."""
        self._killed = False

    def wait(self) -> tuple[int, bool]:
        """The job's exit status, and whether starting it again could help."""
        links = self._links
        while links.open and time.monotonic() < self._leave_at:
            try:
                self._attend()
            except KeyboardInterrupt:
                again, self._own = self._own == INTERRUPTED, INTERRUPTED
                if not again:
                    log.warning("Ending the job on every host. Ctrl-C again kills it.")
                self._end(0 if again else self._launch.grace)
        for rank in sorted(links.open):
            log.warning(f"{links.name(rank)} did not confirm its end. Try `recpod pod kill`.")
            self._statuses[rank] = CUT_OFF
        failed = [status for status in self._statuses.values() if status]
        status = self._own or next(iter(failed), 0)
        hopeless = self._own or self._killed or {1, 2} & set(failed)
        return 128 - status if status < 0 else status, bool(failed) and not hopeless

    def _attend(self) -> None:
        now = time.monotonic()
        if now >= self._until:
            late = ", ".join(map(self._links.name, sorted(self._links.open)))
            log.warning(f"The timeout has passed. Ending the job on {late}.")
            self._own, self._until = TIMED_OUT, math.inf
            self._end(self._launch.grace)
        if now >= self._end_at:
            self._end_at = math.inf
            self._end(_LAGGING_SECONDS)
        if found := self._links.next(0.1):
            self._take(*found)

    def _take(self, rank: int, reply: Reply) -> None:
        for kind in reply.keys() & {"out", "err"}:
            self._show(rank, kind, reply[kind])
        if rank in self._links.open:
            return
        outcome, name = reply.get("result", {"status": CUT_OFF}), self._links.name(rank)
        self._statuses[rank] = status = outcome["status"]
        self._killed |= outcome.get("killed", False)
        if "error" in reply:
            log.warning(f"{name} was lost: {reply['error']}")
        elif status and not self._own:
            log.warning(f"{name} {describe_end(status)}.")
        # A detached job needs no link. If the host itself is lost, the others will say so.
        fatal = self._launch.request["attached"] if "error" in reply else self._launch.together
        if status and not self._own and (fatal or status == LOST):
            self._end_at = min(self._end_at, time.monotonic() + _LAGGING_SECONDS)

    def _end(self, seconds: float) -> None:
        self._leave_at = min(self._leave_at, time.monotonic() + seconds + 3 * _LAGGING_SECONDS)
        for rank in self._links.open:
            self._links.send(rank, seconds)


def describe_end(status: int) -> str:
    if status < 0:
        return f"was ended by {next((s.name for s in signal.Signals if s == -status), -status)}"
    return f"exited with status {status}"
