"""Running one process of a job, and finding and ending it later.

`HOME/jobs/JOB` holds `RANK.json` and `RANK.log`, and `killed` once the job must not go on. A job's
processes are known by a mark in their environment, so one that detached itself is still found, and
a process that merely has an old one's id is not.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

FORMAT, MARK = 1, "RECPOD_PROCESS"
JOBS = Path(os.environ.get("RECPOD_HOME") or Path.home() / ".recpod") / "jobs"
_KEPT_JOBS, _LONGEST_LINE = 200, 1 << 20
_JOB_NAME, _JOB_FILE = r"\d{8}-\d{6}-[0-9a-f]{4}", r"\d+\.(json|log)|\.\d+\.draft|killed"
_SILENCE_SECONDS, _GRACE_SECONDS = 120, 90


def main(request: dict[str, Any], say: Any) -> Any:
    return {"run": run, "status": status, "logs": logs, "kill": kill, "holders": holders}[
        request["do"]
    ](request, say)


def run(request: dict[str, Any], say: Any) -> dict[str, Any]:
    """It says that it is ready, and starts only when it is sent the job's environment."""
    folder, home, rank = (
        Path(request["folder"]).expanduser(),
        JOBS / request["job"],
        request["rank"],
    )
    folder.mkdir(parents=True, exist_ok=True)
    mark = f"{request['job']}/{rank}"
    _end(mark, [home / f"{rank}.log"], _GRACE_SECONDS)  # an attempt that the launcher lost sight of
    with socket.socket() as probe:
        probe.bind(("", 0))
        say(ready=probe.getsockname()[1])
    given = next((json.loads(line) for line in sys.stdin.buffer if line.strip()), None)
    if not given or (home / "killed").exists():
        return {"status": -signal.SIGTERM, "killed": True}
    record = {
        "format": FORMAT,
        "machine": socket.gethostname(),
        "status": None,
        **request["record"],
    }
    log = _open_log(home, rank, record, required=not request["attached"])
    process = _start(request, folder.resolve(), given)
    say(started=True)
    orders = _Orders(request["attached"])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: orders.end(_GRACE_SECONDS))
    streams: Any = {process.stdout: ["out", b""], process.stderr: ["err", b""]}
    relay, signalled = say if request["attached"] else lambda **_: None, False
    while process.poll() is None or (signalled and members(mark)):
        _pump(streams, log, relay, 0.1)
        if (home / "killed").exists():
            orders.end(float(_read(home / "killed") or _GRACE_SECONDS))
        if orders.until is not None and (not signalled or time.monotonic() > orders.until):
            group = [-process.pid] * (process.poll() is None)
            _signal([*group, *members(mark)], signal.SIGKILL if signalled else signal.SIGTERM)
            signalled = True
    until = time.monotonic() + 2  # a process that it left behind may print for ever
    while _pump(streams, log, relay, 0) and time.monotonic() < until:
        pass
    for kind, rest in streams.values():
        _emit(kind, rest, log, relay)
    outcome = {"status": process.returncode, "killed": (home / "killed").exists()}
    with contextlib.suppress(OSError):
        _write_record(home, rank, {**record, **outcome})
    return outcome


class _Orders:
    """What the launcher sends: an empty line while it lives, or the seconds left to end in."""

    def __init__(self, attached: bool) -> None:
        self._attached, self._heard, self._until = attached, time.monotonic(), float("inf")
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def until(self) -> float | None:
        if self._attached and time.monotonic() > self._heard + _SILENCE_SECONDS:
            self.end(_GRACE_SECONDS)
        return None if self._until == float("inf") else self._until

    def end(self, seconds: float) -> None:
        self._until = min(self._until, time.monotonic() + seconds)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in sys.stdin.buffer:
                self._heard = time.monotonic()
                if line.strip():
                    self.end(json.loads(line))
        if self._attached:
            self.end(_GRACE_SECONDS)


def _start(request: dict[str, Any], folder: Path, given: dict[str, str]) -> subprocess.Popen[bytes]:
    wanted = (folder / Path(path).expanduser() for path in request["pythons"])
    python = next((str(path) for path in wanted if path.exists()), request["fallback"])
    command = request["command"]
    if request["python"] or command[0].endswith(".py"):
        command = [python or sys.executable, *command]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **given}
    environment[MARK] = f"{request['job']}/{request['rank']}"
    if python and "PATH" not in given:
        environment["PATH"] = f"{Path(python).parent}:{os.environ.get('PATH', os.defpath)}"
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes)


def _open_log(home: Path, rank: int, record: dict[str, Any], required: bool) -> Any:
    """Its lock says that the job runs. An attached job goes on without one, as on a full disk."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        log = (home / f"{rank}.log").open("a+b", buffering=0)  # NFS shares no write-only lock
        fcntl.flock(log, fcntl.LOCK_SH)
        _write_record(home, rank, record)
    except OSError:
        if required:
            raise
        return None
    jobs = sorted(path for path in JOBS.iterdir() if re.fullmatch(_JOB_NAME, path.name))
    for old in jobs[:-_KEPT_JOBS]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            _remove_job(old)
    return log


def _remove_job(home: Path) -> None:
    """Unless it runs, or its folder holds anything that this release did not write."""
    files = list(home.iterdir())
    if home.is_symlink() or not all(re.fullmatch(_JOB_FILE, file.name) for file in files):
        return
    readable = all(json.loads(_read(file))["format"] == FORMAT for file in home.glob("*.json"))
    if readable and not any(map(_is_locked, home.glob("*.log"))):
        for file in files:
            file.unlink()
        home.rmdir()


def _write_record(home: Path, rank: int, record: dict[str, Any]) -> None:
    draft = home / f".{rank}.draft"
    draft.write_text(json.dumps(record))
    draft.replace(home / f"{rank}.json")


def _pump(streams: Any, log: Any, relay: Any, seconds: float) -> bool:
    """Pass whole lines on. Returns whether anything came."""
    ready = select.select(list(streams), [], [], seconds)[0]
    for stream in ready:
        (kind, rest), chunk = streams[stream], os.read(stream.fileno(), 1 << 16)
        rest += chunk
        end = len(rest) if not chunk or len(rest) > _LONGEST_LINE else rest.rfind(b"\n") + 1
        _emit(kind, rest[:end], log, relay)
        streams[stream][1] = rest[end:]
        if not chunk:
            del streams[stream]
    return bool(ready)


def _emit(kind: str, lines: bytes, log: Any, relay: Any) -> None:
    if lines:
        lines += b"\n" * (not lines.endswith(b"\n"))
        relay(**{kind: lines.decode(errors="surrogateescape")})
        with contextlib.suppress(OSError, AttributeError):
            log.write(lines)


def members(mark: str) -> list[int]:
    """The processes of `JOB/RANK`, or with `JOB/` of any rank."""
    wanted = f"\0{MARK}={mark}".encode() + b"\0" * (not mark.endswith("/"))
    return [pid for pid in _processes() if wanted in b"\0" + _read(f"/proc/{pid}/environ")]


def status(request: dict[str, Any], say: Any) -> list[dict[str, Any]]:
    """This machine's records. Hosts may share their home folders."""
    records = []
    for file in sorted(JOBS.glob("*/*.json")):
        with contextlib.suppress(OSError, ValueError):
            record = json.loads(file.read_text())
            if (record["format"], record["machine"]) == (FORMAT, socket.gethostname()):
                running = _is_locked(file.with_suffix(".log")) or (
                    record["status"] is None and members(f"{file.parent.name}/{file.stem}")
                )
                own = {"job": file.parent.name, "rank": int(file.stem), "running": bool(running)}
                records.append({**record, **own})
    return records


def logs(request: dict[str, Any], say: Any) -> None:
    files = {rank: JOBS / request["job"] / f"{rank}.log" for rank in request["ranks"]}
    opened = {rank: file.open("rb") for rank, file in files.items()}
    orders = _Orders(attached=True)
    while orders.until is None:
        running = request["follow"] and any(map(_is_locked, files.values()))
        for rank, file in opened.items():
            while lines := file.readlines(1 << 16):
                say(rank=rank, out=b"".join(lines).decode(errors="surrogateescape"))
        if not running:
            return
        time.sleep(0.2)


def kill(request: dict[str, Any], say: Any) -> int:
    """Returns how many processes it found."""
    home, mark = JOBS / request["job"], request["job"] + "/"
    found = len(members(mark))
    with contextlib.suppress(OSError):
        (home / "killed").write_text(str(request["grace"]))
    _end(mark, list(home.glob("*.log")), request["grace"])
    return found


def _end(mark: str, logs: list[Path], grace: float) -> None:
    for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, 10)):
        _signal(members(mark), number)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            if not members(mark) and not any(map(_is_locked, logs)):
                return
            time.sleep(0.05)
    raise OSError(f"the job's processes {members(mark)} did not end")


def holders(request: dict[str, Any], say: Any) -> dict[str, Any]:
    """The processes that have an accelerator open, and how many could not be looked into."""
    found, hidden = [], 0
    for pid in _processes():
        try:
            opened = {os.path.realpath(each) for each in Path(f"/proc/{pid}/fd").iterdir()}
        except OSError as error:
            hidden += isinstance(error, PermissionError)
            continue
        if devices := sorted(path for path in opened if re.fullmatch(request["devices"], path)):
            command = _read(f"/proc/{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace")
            job = re.search(f"\0{MARK}=([^/]*)".encode(), b"\0" + _read(f"/proc/{pid}/environ"))
            facts = {"command": command.strip(), "job": job and job[1].decode(errors="replace")}
            found.append({"pid": pid, "devices": devices, **facts})
    return {"processes": found, "hidden": hidden}


def _processes() -> list[int]:
    return [int(path.name) for path in Path("/proc").glob("[0-9]*")]


def _read(path: str | Path) -> bytes:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


def _signal(pids: list[int], number: int) -> None:
    """A negative id is a group, whose members must not get the signal twice."""
    for pid in pids:
        with contextlib.suppress(OSError):
            if pid < 0 or -os.getpgid(pid) not in pids:
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)


def _is_locked(log: Path) -> bool:
    with contextlib.suppress(OSError), log.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
