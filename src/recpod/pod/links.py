"""One script of `on_host` running on many hosts at once, and their replies in one queue."""

import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from subprocess import PIPE
from typing import Any

from recpod.errors import RecpodError
from recpod.hardware.open_files import allow_open_files
from recpod.pod.hosts import Host, cause_in
from recpod.pod.on_host.start import MARK

Request = Mapping[str, object]
Reply = dict[str, Any]

_SCRIPTS = Path(__file__).with_name("on_host")
_BEAT_SECONDS = 5
_CLOSE_SECONDS = 5
_MOST_REPLIES = 4096
_MOST_ERRORS = 8
_TUNNELS_AT_ONCE = 8
"""So many may be opening. With more, all would be so slow that ssh gives up on them."""
_TUNNEL_SECONDS = 30


class Links:
    """A connection to each host, by rank. A host's last reply has `result` or `error`.

    With `heartbeats`, idle links send empty lines, by which a script knows that the launcher lives.
    """

    def __init__(
        self,
        hosts: Mapping[int, Host],
        script: str,
        requests: Mapping[int, Request],
        heartbeats: bool = False,
    ) -> None:
        self.hosts = hosts
        self.open = set(hosts)
        """The ranks whose last reply is still to come."""
        self._heartbeats = heartbeats
        self._replies: queue.Queue[tuple[int, Reply]] = queue.Queue(_MOST_REPLIES)
        self._put_back = deque[tuple[int, Reply]]()
        self._outboxes = {rank: queue.SimpleQueue[Iterable[bytes] | None]() for rank in hosts}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._tunnels = threading.Semaphore(_TUNNELS_AT_ONCE)
        sources = [(_SCRIPTS / f"{name}.py").read_text() for name in ("start", script)]
        allow_open_files()
        for rank, host in hosts.items():
            try:
                if host.is_tunnelled:
                    self._tunnels.acquire(timeout=_TUNNEL_SECONDS)
                # In a new session, Ctrl-C does not cut the link before the host has heard of it.
                process = subprocess.Popen(
                    host.command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
                )
            except OSError as error:
                self.close()
                raise RecpodError(f"Cannot run {host.command[0]}: {error.strerror}.") from None
            except KeyboardInterrupt:
                self.close()
                raise
            self._processes.append(process)
            self.send(rank, [*sources, requests[rank]])
            for work in (self._write, self._read):
                threading.Thread(target=work, args=(rank, process), daemon=True).start()

    def __enter__(self) -> "Links":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def name(self, rank: int) -> str:
        return f"host {rank} ({self.hosts[rank].name})"

    def send(self, rank: int, value: object, payload: Iterable[bytes] = ()) -> None:
        """Send `value` as a line of JSON, followed by the raw bytes of `payload`."""
        self._outboxes[rank].put([json.dumps(value).encode() + b"\n"])
        self._outboxes[rank].put(payload)

    def next(self, seconds: float) -> tuple[int, Reply] | None:
        """A reply and its host's rank, or None if none comes in time."""
        try:
            if self._put_back:
                rank, reply = self._put_back.popleft()
            else:
                rank, reply = self._replies.get(timeout=max(seconds, 0))
        except queue.Empty:
            return None
        if _is_last(reply):
            self.open.discard(rank)
        return rank, reply

    def put_back(self, replies: list[tuple[int, Reply]]) -> None:
        self._put_back.extend(replies)
        self.open.update(rank for rank, _ in replies)

    def results(
        self, seconds: float, on_reply: Callable[[int, Reply], None] = lambda *_: None
    ) -> tuple[dict[int, Any], list[str]]:
        """The results by rank, and the errors. `seconds` is the longest that all may be silent."""
        results: dict[int, Any] = {}
        errors: dict[int, str] = {}
        while self.open:
            received = self.next(seconds)
            if received is None:
                errors |= dict.fromkeys(self.open, f"no answer in {seconds:g} s")
                break
            rank, reply = received
            if "result" in reply:
                results[rank] = reply["result"]
            elif "error" in reply:
                errors[rank] = reply["error"]
            else:
                on_reply(rank, reply)
        return dict(sorted(results.items())), self.named(errors)

    def named(self, errors: Mapping[int, str]) -> list[str]:
        return [f"{self.name(rank)}: {errors[rank].rstrip('.')}." for rank in sorted(errors)]

    def close(self) -> None:
        """End each script's input, and then cut the connections that are still open."""
        for outbox in self._outboxes.values():
            outbox.put(None)
        deadline = time.monotonic() + (0.2 if self.open else _CLOSE_SECONDS)
        for host, process in zip(self.hosts.values(), self._processes, strict=False):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            if process.poll() is None and not host.is_local:  # a local one is the script itself
                os.killpg(process.pid, signal.SIGTERM)

    def _write(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            for chunk in self._outgoing(rank):
                process.stdin.write(chunk)
                process.stdin.flush()

    def _outgoing(self, rank: int) -> Iterator[bytes]:
        while True:
            try:
                chunks = self._outboxes[rank].get(timeout=_BEAT_SECONDS)
            except queue.Empty:
                chunks = [b"\n"] if self._heartbeats else []
            if chunks is None:
                return
            yield from chunks

    def _read(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        stdout, stderr = process.stdout, process.stderr
        assert stdout and stderr
        errors: list[bytes] = []
        listener = threading.Thread(target=lambda: errors.append(stderr.read()), daemon=True)
        listener.start()
        first_line = stdout.readline()
        self._tunnels.release()
        for line in itertools.chain([first_line], stdout):
            if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                reply = json.loads(line[len(MARK) :])
                self._replies.put((rank, reply))
                if _is_last(reply):
                    return
        status = process.wait()
        listener.join(1)
        cause = cause_in(b"".join(errors).decode(errors="replace"))
        self._replies.put((rank, {"error": cause or f"the connection ended, with status {status}"}))


def raise_any(errors: list[str]) -> None:
    if errors:
        more = f" And {len(errors) - _MOST_ERRORS} more." if len(errors) > _MOST_ERRORS else ""
        raise RecpodError(" ".join(errors[:_MOST_ERRORS]) + more)


def _is_last(reply: Reply) -> bool:
    return "result" in reply or "error" in reply
