"""`recpod pod`. Each command is a few lines over a call of `recpod.pod`."""

import functools
import inspect
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from recpod.cli import options, output
from recpod.errors import RecpodError, quote
from recpod.messages import printable
from recpod.sigterm import on_sigterm

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run on many hosts at once.")

_VERBATIM = {"allow_interspersed_args": False}
"""All that follows the command's first word is the command's."""
Command = Annotated[list[str], Argument(metavar="COMMAND...", help="It arrives exactly as typed.")]
Environment = Annotated[
    list[str] | None, Option("--env", metavar="NAME=VALUE", help="For every host. Repeatable.")
]
Job = Annotated[str | None, Argument(metavar="[JOB]", help="A name that `status` shows.")]
Sync = Annotated[bool, Option("--sync", help="First send what changed in the working tree.")]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="End it on every host after this.")
]
Restarts = Annotated[int, Option(metavar="N", help="Start again this often if a host is lost.")]
Grace = Annotated[float, Option(metavar="SECONDS", min=0, help="To save in, once told to stop.")]
Name = Annotated[str, Option("--name", metavar="NAME", help="The job's name.")]
Gpus = Annotated[int, Option(metavar="N", help="On each node.")]


def _pod(
    local: Annotated[int | None, Option(metavar="N", help="N processes on this CPU.")] = None,
    hosts: Annotated[
        Path | None, Option(metavar="FILE", help="A host on each line, by ssh.")
    ] = None,
    tpu: Annotated[
        list[str] | None, Option(metavar="NAME", help="A TPU, by gcloud. Repeat it for each slice.")
    ] = None,
    zone: Annotated[str | None, Option("--zone", metavar="ZONE", help="The TPU's.")] = None,
    project: Annotated[
        str | None, Option("--project", metavar="PROJECT", help="The TPU's.")
    ] = None,
    ssh: Annotated[
        str | None,
        Option(metavar="TEXT", help="The ssh command, as in 'ssh -i KEY'; or flags for gcloud's."),
    ] = None,
    folder: Annotated[
        str | None, Option("--dir", metavar="FOLDER", help="Where commands run on each host.")
    ] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="The interpreter there.")] = None,
    environment: Environment = None,
) -> Any:
    from recpod.pod import Pod

    where: Any = {"zone": zone, "project": project, "ssh": ssh, "folder": folder, "python": python}
    return Pod(local=local, hosts=hosts, tpu=tpu or (), environment=_named(environment), **where)


def _named(assignments: list[str] | None) -> dict[str, str]:
    for each in assignments or ():
        if not each.partition("=")[0].isidentifier() or "=" not in each:
            raise RecpodError(f"--env takes NAME=VALUE, not {quote(each)}.")
    return dict(each.split("=", 1) for each in assignments or ())


def _on_hosts(**settings: Any) -> Callable[[Any], Any]:
    """Makes a command whose first parameter, a `Pod`, comes from the flags of `_pod`."""
    shared = inspect.signature(_pod).parameters

    def register(function: Any) -> Any:
        @functools.wraps(function)
        def command(**given: Any) -> None:
            with on_sigterm(lambda: signal.default_int_handler(signal.SIGTERM, None)):
                function(_pod(**{name: given.pop(name) for name in shared}), **given)

        own = list(inspect.signature(function).parameters.values())[1:]
        all_ = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
        command.__signature__ = inspect.Signature(all_)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in all_}
        return app.command(context_settings=settings)(command)

    return register


@_on_hosts(**_VERBATIM)
def run(pod: Any, command: Command, sync: Sync = False, timeout: Timeout = None) -> None:
    """Run a command or a .py file on every host. It fails if any host failed."""
    raise typer.Exit(pod.run(command, sync=sync, timeout=timeout))


@_on_hosts(ignore_unknown_options=True)
def train(
    pod: Any,
    arguments: Annotated[
        list[str], Argument(metavar="DATA... --out RUN ...", help="As for `recpod train`.")
    ],
    sync: Sync = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's name, and return.")] = False,
    restarts: Restarts = 0,
    timeout: Timeout = None,
    grace: Grace = 120,
) -> None:
    """Train on every host. Repeating the command resumes it, on any number of hosts."""
    result = pod.train(
        arguments, sync=sync, detach=detach, restarts=restarts, timeout=timeout, grace=grace
    )
    if not detach:
        raise typer.Exit(result)
    print(result)


@_on_hosts()
def sync(
    pod: Any,
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Ignored or hidden files to send too.")
    ] = None,
) -> None:
    """Send what changed in the working tree."""
    pod.sync(paths or ())


@_on_hosts()
def setup(
    pod: Any,
    packages: Annotated[
        list[str] | None, Option("--with", metavar="PACKAGE", help="Install it too. Repeatable.")
    ] = None,
    requirements: Annotated[Path | None, Option(metavar="FILE", help="Install these too.")] = None,
) -> None:
    """Install uv, and this recpod with the versions that are installed here."""
    print("Installing on every host, which takes a few minutes the first time.", file=sys.stderr)
    pod.setup(packages or (), requirements)
    print("Every host is set up. `recpod pod check` tries them together.")


@_on_hosts()
def check(pod: Any, as_json: options.Json = False) -> None:
    """Prove that the hosts agree on versions and can complete a collective."""

    def lines(hosts: list[dict[str, Any]]) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in hosts[0]["versions"].items())
        total = sum(host["devices"] for host in hosts)
        return [
            *(
                f"[{at} {host['host']}] {host['devices']} x {host['kind']}"
                for at, host in enumerate(hosts)
            ),
            f"All have {versions}.",
            f"{total} devices on {len(hosts)} hosts completed a sum.",
        ]

    output.show(pod.check(), lines, as_json)


@_on_hosts()
def status(pod: Any, job: Job = None, as_json: options.Json = False) -> None:
    """Show this folder's latest jobs, and each host's state."""
    from recpod.pod.launch import describe_end

    def lines(records: list[dict[str, Any]]) -> list[str]:
        found = []
        for name in list(dict.fromkeys(record["job"] for record in records))[-5:]:
            own = [record for record in records if record["job"] == name]
            began = time.strftime("%Y-%m-%d %H:%M", time.localtime(own[0]["started"]))
            found.append(f"{name}  {began}  {shlex.join(own[0]['command'])}")
            for each in own:
                ended = "was lost" if each["status"] is None else describe_end(each["status"])
                state = "is running" if each["running"] else ended
                state += f", after {each['attempt']} restarts" * bool(each["attempt"])
                found.append(f"  [{each['rank']} {each['host']}] {state}")
        return found or ["No job has run in this folder."]

    output.show(pod.status(job), lines, as_json)


@_on_hosts()
def logs(
    pod: Any,
    job: Job = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print what a job printed, by default the latest."""
    pod.logs(job, follow=follow)


@_on_hosts()
def kill(
    pod: Any,
    job: Job = None,
    grace: Grace = 120,
    listing: Annotated[
        bool, Option("--list", help="End nothing, and list what holds an accelerator.")
    ] = False,
) -> None:
    """End a job's processes, and no others. Training saves first."""
    if not listing:
        print(f"Ended {pod.kill(job, grace=grace)}.")
        return
    holders = pod.holders()
    for each in holders:
        job = f"job {each['job']}" if each["job"] else "not a job's"
        devices = " ".join(each["devices"])
        print(printable(f"{each['host']}  {each['pid']}  {devices}  {job}  {each['command']}"))
    if not holders:
        print("No process holds an accelerator.")


@app.command(context_settings=_VERBATIM)
def slurm(
    command: Command,
    nodes: Annotated[int, Option(metavar="N", help="One process runs on each.")],
    gpus: Gpus = 0,
    name: Name = "recpod",
    restarts: Restarts = 0,
    environment: Environment = None,
) -> None:
    """Print a Slurm script that runs a command, such as `recpod train ...`, on every node."""
    from recpod.pod import slurm_script

    given: Any = {"gpus": gpus, "name": name, "restarts": restarts}
    print(slurm_script(command, nodes, environment=_named(environment), **given), end="")


@app.command(context_settings=_VERBATIM)
def jobset(
    command: Command,
    image: Annotated[str, Option("--image", metavar="IMAGE", help="One that has recpod.")],
    accelerator: Annotated[str | None, Option(metavar="NAME", help="A TPU, as in v6e-16.")] = None,
    slices: Annotated[int, Option(metavar="N", help="Of that TPU.")] = 1,
    nodes: Annotated[int | None, Option(metavar="N", help="In place of a TPU.")] = None,
    gpus: Gpus = 0,
    name: Name = "recpod",
    restarts: Restarts = 0,
    environment: Environment = None,
) -> None:
    """Print a Kubernetes JobSet that runs a command, such as `recpod train ...`, on every host."""
    from recpod import pod

    given: Any = {"accelerator": accelerator, "slices": slices, "nodes": nodes, "gpus": gpus}
    given |= {"name": name, "restarts": restarts, "environment": _named(environment)}
    print(pod.jobset(command, image, **given), end="")
