"""The calls behind `recpod pod`."""

import glob
import json
import logging
import os
import re
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from recpod.distributed.membership import chosen_ports
from recpod.errors import RecpodError, quote, suggest
from recpod.messages import showing_logs
from recpod.pod.environment import install_request
from recpod.pod.gcloud import Tpus
from recpod.pod.hosts import Host, local_hosts, ssh_hosts
from recpod.pod.launch import CONNECT_SECONDS, GRACE_SECONDS, Launch
from recpod.pod.links import Links, Reply, Request, raise_any
from recpod.pod.sync import sync

log = logging.getLogger(__name__)

ACCELERATORS = r"/dev/(accel/?(accel)?\d+|vfio/\d+|nvidia\d+|kfd)"
_CHECK_SECONDS = 300
_SETUP_SECONDS = 3600
_FOLLOW_SECONDS = 7 * 86400


class Pod:
    """A group of hosts. Choose them with one of `local`, `hosts` and `tpu`.

    - `local` is a number of processes on this machine.
    - `hosts` is a file with one ssh host on each line.
    - `tpu` names one or more TPU slices, in `zone` and `project`.
    - `ssh` is the command that reaches a file's hosts, or more flags for gcloud's ssh.
    - `folder` is where commands run. The default is the working folder on this machine, and a
      folder of the same name under `~/recpod/` on another.
    - `python` is the interpreter on the hosts. The default is the one that `setup` installs.
    - `environment` holds variables to set on every host.

    For example:

        Pod(local=2).run(["hostname"])
    """

    def __init__(
        self,
        *,
        local: int | None = None,
        hosts: str | os.PathLike[str] | None = None,
        tpu: str | Sequence[str] = (),
        zone: str | None = None,
        project: str | None = None,
        ssh: str | None = None,
        folder: str | None = None,
        python: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if [local is not None, hosts is not None, bool(tpu)].count(True) != 1:
            raise RecpodError("Give one of --local N, --hosts FILE and --tpu NAME.")
        self._tpus: Tpus | None = None
        if local is not None:
            self._hosts = local_hosts(local)
        elif hosts is not None:
            self._hosts = ssh_hosts(Path(hosts).expanduser(), ssh or "ssh")
        else:
            slices = [tpu] if isinstance(tpu, str) else tpu
            self._tpus = Tpus(list(slices), zone, project, ssh or "")
            self._hosts = self._tpus.hosts()
        self._in_place = local is not None and folder is None
        if local:
            self._folder = str(Path(folder or "").expanduser().absolute())
        else:
            self._folder = folder or f"~/recpod/{Path.cwd().name}"
        pythons = [sys.executable] if self._in_place else [".venv/bin/python", sys.executable]
        self._pythons = {"pythons": [python] if python else pythons, "fallback": python}
        self._environment = dict(environment or {})
        for name in self._environment:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise RecpodError(f"--env takes NAME=VALUE, and {quote(name)} is not a name.")
        chosen_ports(self._environment)

    def run(
        self, command: Sequence[str], *, sync: bool = False, timeout: float | None = None
    ) -> int:
        """Run a command, or a `.py` file, on every host. Returns 0, or a failed host's status."""
        if not command or isinstance(command, str):
            raise RecpodError(
                "Give a command and its arguments, as in: recpod pod run ... hostname."
            )
        with showing_logs():
            if sync:
                self.sync()
            return self._launch(list(command), python=False, timeout=timeout).run(self._show)

    def train(
        self,
        arguments: Sequence[str],
        *,
        sync: bool = False,
        detach: bool = False,
        restarts: int = 0,
        grace: float = GRACE_SECONDS,
        timeout: float | None = None,
    ) -> int | str:
        """Run `recpod train` on every host. Return its exit status, or with `detach` the job's
        name.

        `sync` first sends the working tree, and the data in it that the arguments name. The job
        restarts up to `restarts` times if a host is lost. After a timeout or Ctrl-C, it has `grace`
        seconds to save.
        """
        if restarts < 0:
            raise RecpodError("--restarts must be 0 or more.")
        command = ["-m", "recpod", "train", *arguments]
        launch = self._launch(command, python=True, timeout=timeout, attached=not detach)
        launch = replace(launch, restarts=restarts, grace=grace, together=True)

        def show(rank: int, stream: str, lines: str) -> None:
            if stream == "out":  # without a label, so that --json stays JSON
                _print("", stream, lines)
            else:
                self._show(rank, stream, lines)

        with showing_logs():
            if sync:
                self.sync(_data_in(arguments))
            if not detach:
                return launch.run(show)
            launch.detach()
        return launch.job

    def sync(self, paths: Sequence[str] = ()) -> None:
        """Send the working tree, and these files and folders in it even if git ignores them."""
        if self._in_place:
            return
        with showing_logs():
            for rank, sent in sync(self._machines, self._folder, paths).items():
                log.info(
                    f"[{rank} {self._hosts[rank].name}] sent {sent['files']:,} files of "
                    f"{sent['bytes']:,} bytes, and removed {sent['removed']:,}."
                )

    def setup(
        self, packages: Sequence[str] = (), requirements: str | os.PathLike[str] | None = None
    ) -> None:
        """Install this recpod, with the versions installed here, in each `folder/.venv`."""
        if self._in_place:
            raise RecpodError("Local processes use this environment. With --dir they get another.")
        if self._tpus:
            packages = [*packages, "recpod[tpu]"]
        request = install_request(packages, Path(requirements) if requirements else None)
        request |= {"folder": self._folder, "environment": self._environment}
        _, errors = self._ask("install", request, _SETUP_SECONDS)
        raise_any(errors)

    def check(self) -> list[dict[str, Any]]:
        """Check that the hosts agree on versions and can complete a collective.

        Returns a dict for each `host`, with its `devices`, their `kind`, and its `versions`.
        """
        facts: dict[int, dict[str, Any]] = {}
        last_lines: dict[int, str] = {}

        def collect(rank: int, stream: str, lines: str) -> None:
            if stream == "out" and lines.startswith("{"):
                facts[rank] = {"host": self._hosts[rank].name, **json.loads(lines)}
            else:
                last_lines[rank] = lines.splitlines()[-1]

        command = ["-m", "recpod.distributed.check"]
        launch = replace(self._launch(command, python=True, timeout=_CHECK_SECONDS), together=True)
        with showing_logs():
            status = launch.run(collect)
        if status:
            causes: dict[str, str] = {}
            for rank, line in sorted(last_lines.items()):
                causes.setdefault(line, self._cause(rank, line))
            raise_any(list(causes.values()) or ["The check did not finish."])
        return [facts[rank] for rank in sorted(facts)]

    def status(self, job: str | None = None) -> list[dict[str, Any]]:
        """Return a dict for each process of a job, or of all this folder's jobs.

        Each has the `job`, `rank`, `host` and `command`, when it `started`, whether it is
        `running`, its exit `status` and its `attempt`.
        """
        with showing_logs():
            records = self._records()
        if not job:
            return [record for record in records if record["folder"] == self._folder]
        names = dict.fromkeys(record["job"] for record in reversed(records))
        if job not in names:
            hint = suggest(job, names) if names else ""
            raise RecpodError(f"These hosts have no job {quote(job)}. {hint}")
        return [record for record in records if record["job"] == job]

    def logs(self, job: str | None = None, *, follow: bool = False) -> None:
        """Print a job's output, by default the latest job's. `follow` continues until it ends."""
        records = self._one_job(job, running=False)
        names = {record["rank"]: record["host"] for record in records}
        requests: dict[int, dict[str, Any]] = {}
        for record in records:
            base = {"do": "logs", "job": record["job"], "follow": follow, "ranks": []}
            requests.setdefault(record["through"], base)["ranks"].append(record["rank"])

        def show(_: int, reply: Reply) -> None:
            _print(f"[{reply['rank']} {names[reply['rank']]}] ", "out", reply["out"])

        hosts = {rank: self._hosts[rank] for rank in requests}
        with Links(hosts, "jobs", requests, heartbeats=True) as links:
            _, errors = links.results(_FOLLOW_SECONDS if follow else CONNECT_SECONDS, show)
        raise_any(errors)

    def kill(self, job: str | None = None, *, grace: float = GRACE_SECONDS) -> str:
        """End a job, by default the one that runs from this folder, and return its name.

        The job first gets SIGTERM, on which training saves. Processes that remain after `grace`
        seconds are killed.
        """
        name: str = self._one_job(job, running=True)[0]["job"]
        request = {"do": "kill", "job": name, "grace": grace}
        _, errors = self._ask("jobs", request, grace + CONNECT_SECONDS)
        raise_any(errors)
        return name

    def holders(self) -> list[dict[str, Any]]:
        """Return a dict for each process that has an accelerator open.

        Each has the `host`, `pid`, `devices`, `command` and `job`.
        """
        results, errors = self._ask("jobs", {"do": "holders", "devices": ACCELERATORS})
        raise_any(errors)
        with showing_logs():
            if any(result["hidden"] for result in results.values()):
                log.warning("Other users' processes cannot be seen.")
        return [
            {"host": self._hosts[rank].name, **process}
            for rank, result in results.items()
            for process in result["processes"]
        ]

    @property
    def _machines(self) -> dict[int, Host]:
        """The first host of each machine, so that one with several processes is asked once."""
        first_ranks: dict[tuple[str, ...], int] = {}
        for rank, host in enumerate(self._hosts):
            first_ranks.setdefault(tuple(host.command), rank)
        return {rank: self._hosts[rank] for rank in first_ranks.values()}

    def _ask(
        self, script: str, request: Request, seconds: float = CONNECT_SECONDS
    ) -> tuple[dict[int, Any], list[str]]:
        with Links(self._machines, script, dict.fromkeys(self._machines, request)) as links:
            return links.results(seconds)

    def _records(self) -> list[dict[str, Any]]:
        """Every process of every job, oldest first. `through` is the host that reported it.

        A lost host is only a warning, so that the others' jobs can still be seen and ended.
        """
        results, errors = self._ask("jobs", {"do": "status"})
        if not results:
            raise_any(errors)
        for error in errors:
            log.warning(error)
        records = {
            (record["started"], record["job"], record["rank"]): record | {"through": rank}
            for rank, reported in results.items()
            for record in reported
        }
        return [records[key] for key in sorted(records)]

    def _one_job(self, job: str | None, running: bool) -> list[dict[str, Any]]:
        """The records of `job`. By default, of the one that is `running`, or of the latest."""
        records = self.status(job)
        candidates = records
        if running and not job:
            candidates = [record for record in records if record["running"]]
        names = list(dict.fromkeys(record["job"] for record in candidates))
        if not names:
            raise RecpodError(f"No job {'is running' if running else 'has run'} in {self._folder}.")
        if running and len(names) > 1:
            raise RecpodError(f"Several jobs are running. Name one of: {', '.join(names)}.")
        return [record for record in records if record["job"] == names[-1]]

    def _launch(
        self, command: list[str], *, python: bool, timeout: float | None, attached: bool = True
    ) -> Launch:
        """With `python`, `command` is `-m`, a module and its arguments."""
        if timeout is not None and not timeout > 0:
            raise RecpodError("--timeout must be above 0 seconds.")
        job = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        shown = command[1:] if python else command
        record = {"command": shown, "folder": self._folder, "started": time.time()}
        request = {"command": command, "python": python, "attached": attached, "record": record}
        request |= {"folder": self._folder, **self._pythons}
        return Launch(self._hosts, job, request, self._environment, timeout, tpus=self._tpus)

    def _cause(self, rank: int, line: str) -> str:
        """Why a host failed, from the last line that it printed."""
        line = line.removeprefix("error: ")
        if line.startswith("host "):
            return line
        remedy = ". Run `recpod pod setup`." if "No module named" in line else ""
        return f"host {rank} ({self._hosts[rank].name}): {line}{remedy}"

    def _show(self, rank: int, stream: str, lines: str) -> None:
        _print(f"[{rank} {self._hosts[rank].name}] ", stream, lines)


def _print(label: str, stream: str, lines: str) -> None:
    text = "".join(f"{label}{line}\n" for line in lines.removesuffix("\n").split("\n"))
    readable = text.encode(errors="surrogateescape").decode(errors="replace")
    print(readable, end="", file=sys.stdout if stream == "out" else sys.stderr, flush=True)


def _data_in(arguments: Sequence[str]) -> list[str]:
    """The paths inside the working folder that the arguments name, other than the run's."""
    paths = []
    for previous, word in pairwise(["", *arguments]):
        flag, name = word.split("=", 1) if re.match(r"--[\w-]+=", word) else (previous, word)
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        if name and is_inside and flag != "--out":
            paths += [name] if os.path.exists(name) else glob.glob(name, recursive=True)  # noqa: PTH110
    return paths
