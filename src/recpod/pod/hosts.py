"""Which hosts a pod has, and the command that reaches each: none, ssh or gcloud."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from recpod.config import decode_text_file
from recpod.errors import RecpodError, quote

MOST_HOSTS = 4096
_BOOT = (
    'import sys,json;a=json.loads(sys.stdin.buffer.readline());g={};exec(a[0],g);g["serve"](*a[1:])'
)
"""All that a remote shell ever sees. Scripts and arguments follow on the standard input."""
_REMOTE = shlex.join(["python3", "-I", "-c", _BOOT])
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
)
_DESTINATION = re.compile(
    r"(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>\w[\w.-]*))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
_MEGASCALE_PORT = 8081
_ASK_SECONDS = 120


class Host(NamedTuple):
    name: str
    address: str
    """The address by which the other hosts reach it."""
    command: Sequence[str]
    """The command that starts `_BOOT` on it."""
    environment: dict[str, str]
    cores: Sequence[int] = ()

    @property
    def is_local(self) -> bool:
        return self.command[-1] == _BOOT


def local_hosts(count: int) -> list[Host]:
    """Processes on the CPU. They divide the cores if there are enough."""
    if not 1 <= count <= MOST_HOSTS:
        raise RecpodError(f"--local takes 1 to {MOST_HOSTS} processes, not {count}.")
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    per_host = len(cores) // count
    shares = [cores[rank * per_host : (rank + 1) * per_host] for rank in range(count)]
    command = [sys.executable, "-I", "-c", _BOOT]
    environment = {"JAX_PLATFORMS": "cpu"}
    return [Host("localhost", "127.0.0.1", command, environment, share) for share in shares]


def ssh_hosts(file: Path, ssh: str) -> list[Host]:
    """A line is `[USER@]HOST[:PORT] [address=ADDRESS] [slice=N]`."""
    try:
        lines = decode_text_file(file.read_bytes(), "replace").splitlines()
        program = shlex.split(ssh)
    except OSError as error:
        raise RecpodError(f"Cannot read the hosts file {file}: {error.strerror}.") from None
    except ValueError as error:
        raise RecpodError(f"--ssh {quote(ssh)} is not a command: {error}.") from None
    program += [f"-o{option}" for option in _SSH_OPTIONS]  # ssh takes the first value of each
    slices: dict[int, list[Host]] = {}
    for number, line in enumerate(lines, 1):
        words = line.partition("#")[0].removesuffix("\x1a").split()
        if not words:
            continue
        destination = _DESTINATION.fullmatch(words[0])
        options = {key: value for key, _, value in (word.partition("=") for word in words[1:])}
        are_known = options.keys() <= {"address", "slice"} and all(options.values())
        if not (destination and are_known and options.get("slice", "0").isdecimal()):
            raise RecpodError(
                f"{file}, line {number}: {quote(line.strip())} is not like "
                "[USER@]HOST[:PORT] [address=ADDRESS] [slice=N]."
            )
        name = destination["ipv6"] or destination["host"]
        command = list(program)
        if destination["user"]:
            command += ["-l", destination["user"]]
        if destination["port"]:
            command += ["-p", destination["port"]]
        hosts = slices.setdefault(int(options.get("slice", 0)), [])
        address = options.get("address")
        if not address and not hosts:  # only the address of a slice's first host is ever needed
            address = _real_name([*command, "-G", name])
        hosts.append(Host(name, address or name, [*command, "-T", name, _REMOTE], {}))
    if not 1 <= sum(map(len, slices.values())) <= MOST_HOSTS:
        raise RecpodError(f"{file} must name 1 to {MOST_HOSTS} hosts, one on each line.")
    if max(slices) != len(slices) - 1:
        raise RecpodError(f"{file} must number its slices from 0, without a gap.")
    return _join_slices([slices[index] for index in sorted(slices)])


def tpu_hosts(names: Sequence[str], zone: str | None, project: str | None, ssh: str) -> list[Host]:
    """Each name is a slice. `ssh` has more flags for `gcloud compute tpus tpu-vm ssh`."""
    tool = ["gcloud", "compute", "tpus", "tpu-vm"]
    where = [f"--{flag}={value}" for flag, value in (("zone", zone), ("project", project)) if value]
    flags = [*where, "--quiet", *shlex.split(ssh)]
    flags += [f"--ssh-flag=-o{option}" for option in _SSH_OPTIONS]
    slices, kinds = [], set()
    for name in names:
        if not re.fullmatch(r"\w[\w./-]*", name) or names.count(name) > 1:
            raise RecpodError(f"--tpu {quote(name)} is not a TPU's name, or is given twice.")
        try:
            node = json.loads(_output_of([*tool, "describe", name, *where, "--format=json"]))
            if node["state"] != "READY":
                raise RecpodError(f"The TPU {name} is {node['state']}, and must be READY.")
            addresses = [endpoint["ipAddress"] for endpoint in node["networkEndpoints"]]
        except (ValueError, KeyError, TypeError) as error:
            raise RecpodError(
                f"gcloud's description of {name} cannot be read: {error!r}."
            ) from None
        kinds.add(node.get("acceleratorType"))
        command = [*tool, "ssh", name, *flags, f"--command={_REMOTE}"]
        workers = [
            Host(f"{name}-{worker}", address, [*command, f"--worker={worker}"], {})
            for worker, address in enumerate(addresses)
        ]
        slices.append(workers)
    if len(kinds) != 1:
        raise RecpodError(f"A job's slices must be of one type, not {sorted(map(str, kinds))}.")
    return _join_slices(slices)


def _join_slices(slices: list[list[Host]]) -> list[Host]:
    """All their hosts, with the environment that libtpu needs if there are several slices."""
    if len(slices) == 1:
        return slices[0]
    common = {
        "MEGASCALE_COORDINATOR_ADDRESS": f"{slices[0][0].address}:{_MEGASCALE_PORT}",
        "MEGASCALE_PORT": str(_MEGASCALE_PORT),
        "MEGASCALE_NUM_SLICES": str(len(slices)),
    }
    return [
        host._replace(environment={**common, "MEGASCALE_SLICE_ID": str(index)})
        for index, hosts in enumerate(slices)
        for host in hosts
    ]


def _real_name(command: list[str]) -> str:
    """Resolve an alias of ssh's config, which would mean nothing to the other hosts."""
    match = re.search(r"^hostname (\S+)", _output_of(command), re.MULTILINE)
    return match[1] if match else ""


def _output_of(command: list[str]) -> str:
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ASK_SECONDS
        )
    except OSError as error:
        raise RecpodError(f"Cannot run {command[0]}: {error.strerror}. Install it.") from None
    except subprocess.TimeoutExpired:
        raise RecpodError(f"{command[0]} gave no answer in {_ASK_SECONDS} s.") from None
    if process.returncode:
        raise RecpodError(f"{shlex.join(command[:6])} failed: {process.stderr.strip()[-600:]}")
    return process.stdout
