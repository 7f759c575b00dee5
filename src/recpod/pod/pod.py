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
from pathlib import Path
from typing import Any

from recpod.errors import RecpodError, quote, suggest
from recpod.messages import speaking
from recpod.pod import hosts as finding
from recpod.pod.environment import install_request
from recpod.pod.hosts import Host
from recpod.pod.launch import CONNECT_SECONDS, GRACE_SECONDS, Launch
from recpod.pod.links import Links, raise_any
from recpod.pod.sync import sync

log = logging.getLogger(__name__)

ACCELERATORS = r"/dev/(accel/?(accel)?\d+|vfio/\d+|nvidia\d+|kfd)"
_CHECK_SECONDS, _SETUP_SECONDS, _FOLLOW_SECONDS = 300, 3600, 7 * 86400


class Pod:
    """`local` processes here, the machines of a `hosts` file, or the slices named in `tpu`.

    Commands run in `folder`: by default the working folder here, and `~/recpod/` and its name on
    another machine. `python` is the interpreter there, by default the one that `setup` installs.
    `ssh` is the command that reaches a file's hosts, or more flags for gcloud's.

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
        if (local is not None) + (hosts is not None) + bool(tpu) != 1:
            raise RecpodError("Give one of --local N, --hosts FILE and --tpu NAME.")
        if local is not None:
            self._hosts = finding.local_hosts(local)
        elif hosts is not None:
            self._hosts = finding.ssh_hosts(Path(hosts).expanduser(), ssh or "ssh")
        else:
            self._hosts = finding.tpu_hosts(
                [tpu] if isinstance(tpu, str) else tpu, zone, project, ssh or ""
            )
        self._here, self._tpu = local is not None and folder is None, bool(tpu)
        own = Path.cwd() if local else f"~/recpod/{Path.cwd().name}"
        self._folder = (
            str(Path(folder).expanduser().absolute()) if local and folder else folder or str(own)
        )
        pythons = [sys.executable] if self._here else [".venv/bin/python", sys.executable]
        self._pythons = {"pythons": [python] if python else pythons, "fallback": python}
        self._environment = dict(environment or {})
        for name in self._environment:
            if not re.fullmatch(r"[A-Za-z_]\w*", name):
                raise RecpodError(f"--env takes NAME=VALUE, and {quote(name)} is not a name.")

    def run(
        self, command: Sequence[str], *, sync: bool = False, timeout: float | None = None
    ) -> int:
        """Run a command, or a `.py` file, on every host. Returns 0, or a failed host's status."""
        if not command or isinstance(command, str):
            raise RecpodError(
                "Give a command and its arguments, as in: recpod pod run ... hostname."
            )
        with speaking():
            if sync:
                self.sync()
            return self._launch(list(command), False, timeout=timeout).run(self._labelled)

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
        """`recpod train` with these arguments. Returns its status, or with `detach` the job's name.

        `sync` first sends the working tree, and the data in it that the arguments name. After a
        timeout or Ctrl-C, the job has `grace` seconds to save.
        """
        if restarts < 0:
            raise RecpodError("--restarts must be 0 or more.")
        options = {"timeout": timeout, "restarts": restarts, "grace": grace, "together": True}
        launch = self._launch(["-m", "recpod", "train", *arguments], True, not detach, **options)

        def show(rank: int, kind: str, lines: str) -> None:
            self._labelled(rank, kind, lines, plain=kind == "out")  # so that --json stays JSON

        with speaking():
            if sync:
                self.sync(_data_in(arguments))
            if not detach:
                return launch.run(show)
            launch.detach()
        return launch.job

    def sync(self, paths: Sequence[str] = ()) -> None:
        """Send the working tree, and these files and folders in it even if git ignores them."""
        if self._here:
            return
        with speaking():
            for rank, sent in sync(self._machines, self._folder, paths).items():
                log.info(
                    f"[{rank} {self._hosts[rank].name}] sent {sent['files']:,} files of "
                    f"{sent['bytes']:,} bytes, and removed {sent['removed']:,}."
                )

    def setup(
        self, packages: Sequence[str] = (), requirements: str | os.PathLike[str] | None = None
    ) -> None:
        """Install this recpod, with the versions installed here, in each `folder/.venv`."""
        if self._here:
            raise RecpodError("Local processes use this environment. With --dir they get another.")
        own = [*packages, *["recpod[tpu]"] * self._tpu]
        request = install_request(own, Path(requirements) if requirements else None)
        request |= {"folder": self._folder, "environment": self._environment}
        raise_any(self._ask("install", request, _SETUP_SECONDS)[1])

    def check(self) -> list[dict[str, Any]]:
        """Each host's `host`, `devices`, their `kind` and `versions`, once all agree on those and
        have completed a collective."""
        found, said = dict[int, Any](), dict[int, list[str]]()

        def collect(rank: int, kind: str, lines: str) -> None:
            if kind == "out" and lines.startswith("{"):
                found[rank] = {"host": self._hosts[rank].name, **json.loads(lines)}
            else:
                said.setdefault(rank, []).extend(lines.splitlines())

        command = ["-m", "recpod.distributed.check"]
        with speaking():
            if self._launch(command, True, timeout=_CHECK_SECONDS, together=True).run(collect):
                last = {lines[-1]: rank for rank, lines in sorted(said.items(), reverse=True)}
                causes = [self._cause(rank, line) for line, rank in last.items()]
                raise_any(causes or ["The check did not finish."])
        return [found[rank] for rank in sorted(found)]

    def status(self, job: str | None = None) -> list[dict[str, Any]]:
        """Each process of a job, or of this folder's jobs: its `job`, `rank`, `host`, `command`,
        when it `started`, whether it is `running`, its exit `status` and its `attempt`."""
        with speaking():
            records = self._records()
        own = [r for r in records if (r["job"] == job if job else r["folder"] == self._folder)]
        if job and not own:
            hint = suggest(job, dict.fromkeys(r["job"] for r in reversed(records))) * bool(records)
            raise RecpodError(f"These hosts have no job {quote(job)}. {hint}")
        return own

    def logs(self, job: str | None = None, *, follow: bool = False) -> None:
        """Print what a job printed, by default the latest. With `follow`, until it ends."""
        records = self._one_job(job, running=False)
        names, requests = {r["rank"]: r["host"] for r in records}, dict[int, Any]()
        for record in records:
            base = {"do": "logs", "job": record["job"], "follow": follow, "ranks": []}
            requests.setdefault(record["through"], base)["ranks"].append(record["rank"])

        def show(_: int, reply: dict[str, Any]) -> None:
            _print(f"[{reply['rank']} {names[reply['rank']]}] ", "out", reply["out"])

        with Links({at: self._hosts[at] for at in requests}, "jobs", requests, beats=True) as links:
            raise_any(links.results(_FOLLOW_SECONDS if follow else CONNECT_SECONDS, show)[1])

    def kill(self, job: str | None = None, *, grace: float = GRACE_SECONDS) -> str:
        """End a job, by default the one that runs from this folder, and return its name.

        SIGTERM has training save. What is left after `grace` seconds is killed.
        """
        request = {"do": "kill", "job": self._one_job(job, running=True)[0]["job"], "grace": grace}
        raise_any(self._ask("jobs", request, grace + CONNECT_SECONDS)[1])
        return str(request["job"])

    def holders(self) -> list[dict[str, Any]]:
        """What has an accelerator open: each one's `host`, `pid`, `devices`, `command`, `job`."""
        found, errors = self._ask("jobs", {"do": "holders", "devices": ACCELERATORS})
        raise_any(errors)
        with speaking():
            if any(own["hidden"] for own in found.values()):
                log.warning("Other users' processes cannot be seen.")
        return [
            {"host": self._hosts[rank].name, **each}
            for rank, own in found.items()
            for each in own["processes"]
        ]

    @property
    def _machines(self) -> dict[int, Host]:
        """A machine that runs several processes is asked once."""
        ranks = {tuple(host.command): rank for rank, host in reversed(list(enumerate(self._hosts)))}
        return {rank: self._hosts[rank] for rank in sorted(ranks.values())}

    def _ask(self, script: str, request: Any, seconds: float = CONNECT_SECONDS) -> Any:
        with Links(self._machines, script, dict.fromkeys(self._machines, request)) as links:
            return links.results(seconds)

    def _records(self) -> list[dict[str, Any]]:
        """A host that is lost must not keep the others' jobs from being seen and ended."""
        found, errors = self._ask("jobs", {"do": "status"})
        raise_any([] if found else errors)
        for error in errors:
            log.warning(error)
        records = {
            (r["started"], r["job"], r["rank"]): r | {"through": at}
            for at in found
            for r in found[at]
        }
        return [records[key] for key in sorted(records)]

    def _one_job(self, job: str | None, running: bool) -> list[dict[str, Any]]:
        records = self.status(job)
        names = list(dict.fromkeys(r["job"] for r in records if job or r["running"] or not running))
        if not names:
            raise RecpodError(f"No job {'is running' if running else 'has run'} in {self._folder}.")
        if running and len(names) > 1:
            raise RecpodError(f"Several jobs are running. Name one of: {', '.join(names)}.")
        return [record for record in records if record["job"] == names[-1]]

    def _launch(
        self, command: list[str], python: bool, attached: bool = True, **options: Any
    ) -> Launch:
        if options.get("timeout") is not None and not options["timeout"] > 0:
            raise RecpodError("--timeout must be above 0 seconds.")
        job = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
        record = {"command": command[python:], "folder": self._folder, "started": time.time()}
        request = {"command": command, "python": python, "attached": attached, "record": record}
        request |= {"folder": self._folder, **self._pythons}
        return Launch(self._hosts, job, request, self._environment, **options)

    def _cause(self, rank: int, line: str) -> str:
        """From the last line that a host printed."""
        if (line := line.removeprefix("error: ")).startswith("host "):
            return line
        remedy = ". Run `recpod pod setup`." * ("No module named" in line)
        return f"host {rank} ({self._hosts[rank].name}): {line}{remedy}"

    def _labelled(self, rank: int, kind: str, lines: str, plain: bool = False) -> None:
        _print("" if plain else f"[{rank} {self._hosts[rank].name}] ", kind, lines)


def _print(label: str, kind: str, lines: str) -> None:
    text = "".join(f"{label}{line}\n" for line in lines.removesuffix("\n").split("\n"))
    readable = text.encode(errors="surrogateescape").decode(errors="replace")
    print(readable, end="", file=sys.stdout if kind == "out" else sys.stderr, flush=True)


def _data_in(arguments: Sequence[str]) -> list[str]:
    """What they name inside the working folder, less the run."""
    found = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        name = word.removeprefix("--config=").removeprefix("--items=")
        if (
            before != "--out"
            and name
            and not Path(name).is_absolute()
            and ".." not in Path(name).parts
        ):
            found += [name] if os.path.exists(name) else glob.glob(name, recursive=True)  # noqa: PTH110
    return found
