"""The environment by which a launcher tells each process its place in a job."""

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from recpod.errors import RecpodError, quote

LOST = 75
"""The exit status of a process whose job lost a host. Starting it again may well succeed."""
_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class Job:
    rank: int = 0
    count: int = 1
    coordinator: str = ""
    """`HOST:PORT`, where the host of rank 0 listens."""
    names: tuple[str, ...] = ()
    id: str = ""
    join_seconds: float = 25
    silence_seconds: float = 20
    wait_seconds: float = 3600
    """For a host that is alive, and has not come to a point where all must meet."""
    secret: str = field(default="", repr=False)
    """Only a process that knows it can join. A job on loopback can do without one."""

    @staticmethod
    def read(environment: Mapping[str, str] = os.environ) -> "Job":
        def number(name: str, default: float | None, low: int, whole: bool = False) -> float:
            text = environment.get(name, default)
            try:
                if low <= (value := (int if whole else float)(str(text))) < 1e7:
                    return value
            except ValueError:
                pass
            raise RecpodError(f"{name} must be a number from {low}, not {quote(text)}.")

        count = int(number("RECPOD_PROCESSES", 1, 1, whole=True))
        job = Job(
            int(number("RECPOD_RANK", None, 0, whole=True)) if count > 1 else 0,
            count,
            environment.get("RECPOD_COORDINATOR", ""),
            tuple(filter(None, environment.get("RECPOD_HOSTS", "").split(","))),
            environment.get("RECPOD_JOB", ""),
            number("RECPOD_JOIN_SECONDS", Job.join_seconds, 1),
            number("RECPOD_SILENCE_SECONDS", Job.silence_seconds, 2),
            number("RECPOD_WAIT_SECONDS", Job.wait_seconds, 1),
            environment.get("RECPOD_SECRET", ""),
        )
        if job.rank >= count:
            raise RecpodError(f"RECPOD_RANK counts from 0, so it must be below {count}.")
        host, _, port = job.coordinator.rpartition(":")
        if count > 1 and not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise RecpodError(
                f"RECPOD_COORDINATOR must be HOST:PORT, not {quote(job.coordinator)}."
            )
        if count > 1 and not is_loopback(job.address[0]) and len(job.secret) < _SHORTEST_SECRET:
            raise RecpodError(
                f"Other machines can reach {job.coordinator}, so the job needs a secret. Set "
                f"RECPOD_SECRET to the same random text of {_SHORTEST_SECRET} or more characters "
                "on every host. `openssl rand -hex 32` makes one."
            )
        return job

    def environment(self) -> dict[str, str]:
        return {
            "RECPOD_RANK": str(self.rank),
            "RECPOD_PROCESSES": str(self.count),
            "RECPOD_COORDINATOR": self.coordinator,
            "RECPOD_HOSTS": ",".join(self.names),
            "RECPOD_JOB": self.id,
            "RECPOD_SECRET": self.secret,
        }

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.coordinator.rpartition(":")
        return host.strip("[]"), int(port)

    def name(self, *ranks: int) -> str:
        """As in `host 1 (tpu-a), host 2 (tpu-b)`."""
        named = [
            f"host {r} ({self.names[r]})" if r < len(self.names) else f"host {r}" for r in ranks
        ]
        return ", ".join(named[:8]) + f" and {len(named) - 8} more" * (len(named) > 8)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """No name but `localhost` counts, since a name may lead elsewhere on another machine."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def stopped_status() -> int:
    """After SIGTERM. A launcher that restarts jobs asks for one that it can tell from success."""
    return LOST if os.environ.get("RECPOD_RESTARTABLE") else 0
