"""`recpod pod`. Each command is a few lines over a call of `recpod.pod`."""

import functools
import inspect
import shlex
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from recpod.cli import options, output
from recpod.errors import RecpodError, quote
from recpod.messages import printable
from recpod.sigterm import on_sigterm

if TYPE_CHECKING:
    from recpod.pod import Pod

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run commands and training on many hosts at once.",
)

_VERBATIM = {"allow_interspersed_args": False}
"""All that follows the command's first word is the command's."""
Handler = Callable[..., None]
Command = Annotated[
    list[str],
    Argument(
        metavar="COMMAND...", help="The command to run. Each host receives it exactly as typed."
    ),
]
Environment = Annotated[
    list[str] | None,
    Option(
        "--env", metavar="NAME=VALUE", help="Set an environment variable on every host. Repeatable."
    ),
]
JobName = Annotated[
    str | None, Argument(metavar="[JOB]", help="The job's name, as `status` shows it.")
]
Sync = Annotated[bool, Option("--sync", help="First send the changes in the working tree.")]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="End the job on every host after this many seconds."),
]
Restarts = Annotated[
    int, Option(metavar="N", help="Restart up to this many times if a host is lost.")
]
Grace = Annotated[
    float,
    Option(
        metavar="SECONDS", min=0, help="The seconds that a job has to save once it is told to stop."
    ),
]
Name = Annotated[str, Option("--name", metavar="NAME", help="The job's name.")]
Gpus = Annotated[int, Option(metavar="N", help="The number of GPUs on each node.")]


def _pod(
    local: Annotated[
        int | None, Option(metavar="N", help="Use N processes on this machine's CPU as the hosts.")
    ] = None,
    hosts: Annotated[
        Path | None, Option(metavar="FILE", help="A file with one ssh host on each line.")
    ] = None,
    tpu: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A TPU to reach through gcloud. Repeat it for each slice."),
    ] = None,
    zone: Annotated[str | None, Option("--zone", metavar="ZONE", help="The TPU's zone.")] = None,
    project: Annotated[
        str | None, Option("--project", metavar="PROJECT", help="The TPU's Google Cloud project.")
    ] = None,
    ssh: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="The ssh command for --hosts, as in 'ssh -i KEY', or more flags for gcloud's ssh.",
        ),
    ] = None,
    folder: Annotated[
        str | None,
        Option("--dir", metavar="FOLDER", help="The folder in which commands run on each host."),
    ] = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="The Python interpreter on each host.")
    ] = None,
    environment: Environment = None,
) -> "Pod":
    from recpod.pod import Pod

    return Pod(
        local=local,
        hosts=hosts,
        tpu=tpu or (),
        zone=zone,
        project=project,
        ssh=ssh,
        folder=folder,
        python=python,
        environment=_variables(environment),
    )


def _variables(assignments: list[str] | None) -> dict[str, str]:
    variables = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not (name.isidentifier() and equals):
            raise RecpodError(f"--env takes NAME=VALUE, not {quote(assignment)}.")
        variables[name] = value
    return variables


def _labels(assignments: list[str] | None) -> dict[str, str]:
    labels = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RecpodError(f"--node-selector takes KEY=VALUE, not {quote(assignment)}.")
        labels[key] = value
    return labels


def _on_hosts(**context_settings: bool) -> Callable[[Handler], Handler]:
    """Makes a command whose first parameter, a `Pod`, comes from the flags of `_pod`."""
    pod_flags = inspect.signature(_pod).parameters

    def register(function: Handler) -> Handler:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            pod_arguments = {name: arguments.pop(name) for name in pod_flags}
            with on_sigterm(lambda: signal.default_int_handler(signal.SIGTERM, None)):
                function(_pod(**pod_arguments), **arguments)

        _, *command_flags = inspect.signature(function).parameters.values()
        flags = [*pod_flags.values(), *command_flags]
        flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
        command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        command.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return app.command(context_settings=context_settings)(command)

    return register


@_on_hosts(**_VERBATIM)
def run(pod: "Pod", command: Command, sync: Sync = False, timeout: Timeout = None) -> None:
    """Run a command or a .py file on every host.

    It fails if the command fails on any host.
    """
    raise typer.Exit(pod.run(command, sync=sync, timeout=timeout))


@_on_hosts(ignore_unknown_options=True)
def train(
    pod: "Pod",
    arguments: Annotated[
        list[str],
        Argument(
            metavar="DATA... --out RUN ...", help="The arguments and flags of `recpod train`."
        ),
    ],
    sync: Sync = False,
    detach: Annotated[
        bool,
        Option("--detach", help="Print the job's name and return, while the job keeps running."),
    ] = False,
    restarts: Restarts = 0,
    timeout: Timeout = None,
    grace: Grace = 120,
) -> None:
    """Train on every host.

    Repeat the command to resume the run, on any number of hosts.
    """
    result = pod.train(
        arguments, sync=sync, detach=detach, restarts=restarts, timeout=timeout, grace=grace
    )
    if isinstance(result, int):
        raise typer.Exit(result)
    print(result)


@_on_hosts()
def sync(
    pod: "Pod",
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Ignored or hidden files to send too.")
    ] = None,
) -> None:
    """Send the changes in the working tree to every host."""
    pod.sync(paths or ())


@_on_hosts()
def setup(
    pod: "Pod",
    packages: Annotated[
        list[str] | None,
        Option("--with", metavar="PACKAGE", help="Another package to install. Repeatable."),
    ] = None,
    requirements: Annotated[
        Path | None,
        Option(metavar="FILE", help="A requirements file with more packages to install."),
    ] = None,
) -> None:
    """Install recpod on every host.

    It installs uv, and then this recpod with the package versions that are installed here.
    """
    print("Installing on every host, which takes a few minutes the first time.", file=sys.stderr)
    pod.setup(packages or (), requirements)
    print("Every host is set up. `recpod pod check` tries them together.")


@_on_hosts()
def check(pod: "Pod", as_json: options.Json = False) -> None:
    """Check that the hosts can work together.

    They must agree on versions and complete a collective.
    """

    def lines(hosts: list[dict[str, Any]]) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in hosts[0]["versions"].items())
        total = sum(host["devices"] for host in hosts)
        per_host = [
            f"[{rank} {host['host']}] {host['devices']} x {host['kind']}"
            for rank, host in enumerate(hosts)
        ]
        return [
            *per_host,
            f"All have {versions}.",
            f"{total} devices on {len(hosts)} hosts completed a sum.",
        ]

    output.show(pod.check(), lines, as_json)


@_on_hosts()
def status(pod: "Pod", job: JobName = None, as_json: options.Json = False) -> None:
    """Show this folder's latest jobs, and the state of each host."""
    output.show(pod.status(job), _status_lines, as_json)


def _status_lines(records: list[dict[str, Any]]) -> list[str]:
    from recpod.pod.launch import describe_end

    lines = []
    for job in list(dict.fromkeys(record["job"] for record in records))[-5:]:
        processes = [record for record in records if record["job"] == job]
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(processes[0]["started"]))
        lines.append(f"{job}  {began}  {shlex.join(processes[0]['command'])}")
        for process in processes:
            if process["running"]:
                state = "is running"
            elif process["status"] is None:
                state = "was lost"
            else:
                state = describe_end(process["status"])
            if process["attempt"]:
                state += f", after {process['attempt']} restarts"
            lines.append(f"  [{process['rank']} {process['host']}] {state}")
    return lines or ["No job has run in this folder."]


@_on_hosts()
def logs(
    pod: "Pod",
    job: JobName = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep printing until the job ends.")
    ] = False,
) -> None:
    """Print a job's output, by default the latest job's."""
    pod.logs(job, follow=follow)


@_on_hosts()
def kill(
    pod: "Pod",
    job: JobName = None,
    grace: Grace = 120,
    listing: Annotated[
        bool, Option("--list", help="Only list the processes that hold an accelerator.")
    ] = False,
) -> None:
    """End a job's processes, and no others.

    A training job saves a checkpoint first.
    """
    if not listing:
        print(f"Ended {pod.kill(job, grace=grace)}.")
        return
    holders = pod.holders()
    for holder in holders:
        owner = f"job {holder['job']}" if holder["job"] else "not a job's"
        devices = " ".join(holder["devices"])
        cells = holder["host"], str(holder["pid"]), devices, owner, holder["command"]
        print(printable("  ".join(cells)))
    if not holders:
        print("No process holds an accelerator.")


@app.command(context_settings=_VERBATIM)
def slurm(
    command: Command,
    nodes: Annotated[
        int, Option(metavar="N", help="The number of nodes. One process runs on each.")
    ],
    gpus: Gpus = 0,
    name: Name = "recpod",
    restarts: Annotated[
        int,
        Option(
            metavar="N", help="Requeue up to this many times, after a lost host or the time limit."
        ),
    ] = 0,
    environment: Environment = None,
) -> None:
    """Print a Slurm script that runs a command on every node."""
    from recpod.pod import slurm_script

    script = slurm_script(
        command, nodes, name=name, gpus=gpus, restarts=restarts, environment=_variables(environment)
    )
    print(script, end="")


@app.command(context_settings=_VERBATIM)
def jobset(
    command: Command,
    image: Annotated[
        str,
        Option("--image", metavar="IMAGE", help="A container image in which recpod is installed."),
    ],
    accelerator: Annotated[
        str | None, Option(metavar="NAME", help="The TPU to run on, such as v6e-16.")
    ] = None,
    slices: Annotated[int, Option(metavar="N", help="The number of TPU slices.")] = 1,
    nodes: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The number of nodes. With a TPU, it is the number of hosts in a slice.",
        ),
    ] = None,
    gpus: Gpus = 0,
    name: Name = "recpod",
    restarts: Annotated[
        int, Option(metavar="N", help="Restart the job up to this many times, after any failure.")
    ] = 0,
    environment: Environment = None,
    service_account: Annotated[
        str | None,
        Option(metavar="NAME", help="The Kubernetes service account that the pods run as."),
    ] = None,
    node_selector: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A label that the nodes must have. Repeatable."),
    ] = None,
) -> None:
    """Print a Kubernetes JobSet that runs a command on every host."""
    from recpod import pod

    manifest = pod.jobset(
        command,
        image,
        name=name,
        accelerator=accelerator,
        slices=slices,
        nodes=nodes,
        gpus=gpus,
        restarts=restarts,
        environment=_variables(environment),
        service_account=service_account,
        node_selector=_labels(node_selector),
    )
    print(manifest, end="")
