"""The same job for a scheduler: a Slurm script, or a Kubernetes JobSet."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from recpod.distributed.handshake import new_secret
from recpod.distributed.membership import LOST
from recpod.errors import RecpodError, quote
from recpod.hardware.accelerators import CHIPS

_PORT = 8470
_COMMON = {"RECPOD_JOIN_SECONDS": "900", "RECPOD_RESTARTABLE": "1", "PYTHONUNBUFFERED": "1"}
"""A scheduler's hosts may start minutes apart."""
_GRACE_SECONDS = 120
_TPUS = {"v6e": "tpu-v6e-slice", "v5e": "tpu-v5-lite-podslice", "v5litepod": "tpu-v5-lite-podslice"}
_TOPOLOGIES = CHIPS["v6e"].sizes
"""By the number of chips. A v5e has the same."""


def slurm_script(
    command: Sequence[str],
    nodes: int,
    *,
    name: str = "recpod",
    gpus: int = 0,
    restarts: int = 0,
    environment: Mapping[str, str] | None = None,
) -> str:
    """For `sbatch`: one process on each node, which drives all of that node's `gpus`."""
    _check(command, name, nodes=nodes - 1, gpus=gpus, restarts=restarts)
    options = [f"job-name={name}", f"nodes={nodes}", "ntasks-per-node=1", "exclusive", "requeue"]
    options += [f"gpus-per-node={gpus}"] * bool(gpus) + [f"signal=TERM@{_GRACE_SECONDS}"]
    given = {**_COMMON, **(environment or {})}
    ranked = shlex.join(["sh", "-c", 'RECPOD_RANK="$SLURM_PROCID" exec "$@"', "sh", *command])
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{option}" for option in options),
        "export RECPOD_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -dc 0-9a-f)",
        *(f"export {shlex.quote(f'{key}={value}')}" for key, value in given.items()),
        'export RECPOD_HOSTS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd, -)',
        'export RECPOD_COORDINATOR="${RECPOD_HOSTS%%,*}:$((20000 + SLURM_JOB_ID % 10000))"',
        'export RECPOD_PROCESSES="$SLURM_JOB_NUM_NODES" RECPOD_JOB="$SLURM_JOB_ID"',
        f"for attempt in $(seq 0 {restarts}); do",
        f"  srun --label --wait=30 {ranked}",
        "  status=$?",
        f'  [ "$status" -ge {LOST} ] || break',
        "done",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def jobset(
    command: Sequence[str],
    image: str,
    *,
    name: str = "recpod",
    accelerator: str | None = None,
    slices: int = 1,
    nodes: int | None = None,
    gpus: int = 0,
    restarts: int = 0,
    environment: Mapping[str, str] | None = None,
) -> str:
    """YAML for `kubectl apply`: `slices` of a TPU `accelerator` on GKE, or `nodes` with `gpus`."""
    import yaml

    if (accelerator is None) == (nodes is None) or (accelerator and gpus):
        raise RecpodError("Give --accelerator for a TPU, or --nodes for other machines.")
    hosts, selector, limits = _tpu(accelerator) if accelerator else (nodes or 0, {}, {})
    _check(command, name, nodes=hosts - 1, gpus=gpus, restarts=restarts, slices=slices - 1)
    limits |= {"nvidia.com/gpu": gpus} if gpus else {}
    given = {**_COMMON, "RECPOD_PROCESSES": str(slices * hosts), "RECPOD_JOB": name}
    given["RECPOD_SECRET"] = new_secret()
    given |= {"RECPOD_COORDINATOR": f"{name}-slice-0-0.{name}:{_PORT}", **(environment or {})}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/job-index']"}}
    ranked = f'RECPOD_RANK=$((RECPOD_SLICE * {hosts} + JOB_COMPLETION_INDEX)) exec "$@"'
    container = {
        "name": "recpod",
        "image": image,
        "command": [_literal(word) for word in ("sh", "-c", ranked, "sh", *command)],
        "env": [
            {"name": "RECPOD_SLICE", "valueFrom": index},
            *({"name": key, "value": _literal(value)} for key, value in given.items()),
        ],
        "resources": {"limits": limits},
    }
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
    job = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,
    }
    job["template"] = {"spec": {**pod, "nodeSelector": selector, "containers": [container]}}
    metadata: dict[str, Any] = {"name": name}
    if accelerator and hosts > 1:  # a node pool is a slice
        topology = "alpha.jobset.sigs.k8s.io/exclusive-topology"
        metadata["annotations"] = {topology: "cloud.google.com/gke-nodepool"}
    spec = {
        "failurePolicy": {"maxRestarts": restarts},
        "network": {"enableDNSHostnames": True},
        "replicatedJobs": [{"name": "slice", "replicas": slices, "template": {"spec": job}}],
    }
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    return str(yaml.safe_dump({**head, "metadata": metadata, "spec": spec}, sort_keys=False))


def _tpu(accelerator: str) -> tuple[int, dict[str, str], dict[str, int]]:
    """A slice's hosts, what selects its nodes, and a host's chips."""
    kind, _, size = accelerator.partition("-")
    if kind not in _TPUS or not size.isdecimal() or (chips := int(size)) not in _TOPOLOGIES:
        raise RecpodError(
            f"--accelerator takes v6e-N or v5e-N, with N in {', '.join(map(str, _TOPOLOGIES))}, "
            f"not {quote(accelerator)}."
        )
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _TPUS[kind],
        "cloud.google.com/gke-tpu-topology": _TOPOLOGIES[chips],
    }
    return max(chips // 4, 1), selector, {"google.com/tpu": min(chips, 4)}


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)`, and makes `$$` one."""
    return text.replace("$", "$$")


def _check(command: Sequence[str], name: str, **counts: int) -> None:
    if not command:
        raise RecpodError("Give the command last, as in: recpod train DATA --out RUN.")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise RecpodError(
            f"--name takes up to 40 small letters, digits and '-', not {quote(name)}."
        )
    for flag, count in counts.items():
        if count < 0:
            raise RecpodError(f"--{flag} is too small.")
