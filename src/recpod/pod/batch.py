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
_ENVIRONMENT = {"RECPOD_JOIN_SECONDS": "900", "RECPOD_RESTARTABLE": "1", "PYTHONUNBUFFERED": "1"}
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
    _check(command, name, nodes, gpus, restarts)
    options = [f"job-name={name}", f"nodes={nodes}", "ntasks-per-node=1", "exclusive", "requeue"]
    if gpus:
        options.append(f"gpus-per-node={gpus}")
    options.append(f"signal=TERM@{_GRACE_SECONDS}")
    variables = {**_ENVIRONMENT, **(environment or {})}
    ranked = shlex.join(["sh", "-c", 'RECPOD_RANK="$SLURM_PROCID" exec "$@"', "sh", *command])
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{option}" for option in options),
        "export RECPOD_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -dc 0-9a-f)",
        *(f"export {shlex.quote(f'{key}={value}')}" for key, value in variables.items()),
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
    _check(command, name, hosts, gpus, restarts, slices)
    if gpus:
        limits["nvidia.com/gpu"] = gpus
    variables = {
        **_ENVIRONMENT,
        "RECPOD_PROCESSES": str(slices * hosts),
        "RECPOD_JOB": name,
        "RECPOD_SECRET": new_secret(),
        "RECPOD_COORDINATOR": f"{name}-slice-0-0.{name}:{_PORT}",
        **(environment or {}),
    }
    index = {"fieldRef": {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/job-index']"}}
    ranked = f'RECPOD_RANK=$((RECPOD_SLICE * {hosts} + JOB_COMPLETION_INDEX)) exec "$@"'
    container = {
        "name": "recpod",
        "image": image,
        "command": [_literal(word) for word in ("sh", "-c", ranked, "sh", *command)],
        "env": [
            {"name": "RECPOD_SLICE", "valueFrom": index},
            *({"name": key, "value": _literal(value)} for key, value in variables.items()),
        ],
        "resources": {"limits": limits},
    }
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
    job = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,
        "template": {"spec": {**pod, "nodeSelector": selector, "containers": [container]}},
    }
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
    """How many hosts a slice has, the labels that select its nodes, and one host's resources."""
    kind, _, size = accelerator.partition("-")
    chips = int(size) if size.isdecimal() else 0
    if kind not in _TPUS or chips not in _TOPOLOGIES:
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
    """Escape each `$`, because Kubernetes would expand `$(NAME)`."""
    return text.replace("$", "$$")


def _check(
    command: Sequence[str], name: str, nodes: int, gpus: int, restarts: int, slices: int = 1
) -> None:
    if not command:
        raise RecpodError("Give the command last, as in: recpod train DATA --out RUN.")
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", name):
        raise RecpodError(
            f"--name takes up to 40 small letters, digits and '-', not {quote(name)}."
        )
    limits = (
        ("nodes", nodes, 1),
        ("gpus", gpus, 0),
        ("restarts", restarts, 0),
        ("slices", slices, 1),
    )
    for flag, count, least in limits:
        if count < least:
            raise RecpodError(f"--{flag} is too small. It must be at least {least}.")
