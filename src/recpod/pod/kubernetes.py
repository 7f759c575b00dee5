"""A job as a Kubernetes JobSet, and how GKE offers TPU slices."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recpod.distributed.handshake import new_secret
from recpod.distributed.membership import JAX_PORT, chosen_ports
from recpod.errors import RecpodError, quote
from recpod.hardware.accelerators import find_accelerator
from recpod.messages import showing_logs
from recpod.pod.batch import ENVIRONMENT, GRACE_SECONDS, check_job

log = logging.getLogger(__name__)

_HUB_PORT, _JAX_PORT = 8470, 8476
_LABELS = {
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
_CHIPS_A_HOST = 4
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL_PART = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"


class _Slice(NamedTuple):
    """The pods that start together. `limits` are the resources of each."""

    hosts: int
    selector: dict[str, str]
    limits: dict[str, int]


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
    service_account: str | None = None,
    node_selector: Mapping[str, str] | None = None,
) -> str:
    """Return a JobSet as YAML, for `kubectl apply`.

    It runs on `slices` of a TPU `accelerator` on GKE, or on `nodes` with `gpus`. The pods run as
    `service_account`, on nodes that also have the labels of `node_selector`.
    """
    import yaml

    if (not accelerator and nodes is None) or (accelerator and gpus):
        raise RecpodError("Give --accelerator for a TPU, or --nodes for other machines.")
    if accelerator:
        hosts, selector, limits = _tpu_slice(accelerator, nodes, slices)
    else:
        hosts, selector, limits = _Slice(nodes or 0, {}, {"nvidia.com/gpu": gpus} if gpus else {})
    check_job(command, name, {"nodes": hosts, "gpus": gpus, "restarts": restarts, "slices": slices})
    environment = {JAX_PORT: str(_JAX_PORT), **(environment or {})}
    hub_port = chosen_ports(environment)[0] or _HUB_PORT
    variables = {
        **ENVIRONMENT,
        "RECPOD_PROCESSES": str(slices * hosts),
        "RECPOD_JOB": name,
        "RECPOD_SECRET": new_secret(),
        "RECPOD_COORDINATOR": f"{name}-slice-0-0.{name}:{hub_port}",
        **environment,
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        **_identity(service_account, command),
        "nodeSelector": selector | _checked_labels(node_selector or {}),
        "containers": [_container(command, image, hosts, variables, limits)],
        # A container's own /dev/shm has only 64 MB.
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
    }
    job = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,
        "template": {"spec": pod},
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


def _container(
    command: Sequence[str],
    image: str,
    hosts: int,
    variables: Mapping[str, str],
    limits: Mapping[str, int],
) -> dict[str, Any]:
    index = {"fieldRef": {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/job-index']"}}
    ranked = f'RECPOD_RANK=$((RECPOD_SLICE * {hosts} + JOB_COMPLETION_INDEX)) exec "$@"'
    return {
        "name": "recpod",
        "image": image,
        "command": [_literal(word) for word in ("sh", "-c", ranked, "sh", *command)],
        "env": [
            {"name": "RECPOD_SLICE", "valueFrom": index},
            *({"name": key, "value": _literal(value)} for key, value in variables.items()),
        ],
        "resources": {"limits": dict(limits)},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }


def _tpu_slice(accelerator: str, nodes: int | None, slices: int) -> _Slice:
    """A host has up to four chips. Only a 2x4 slice can also be one host, and by default it is."""
    chip, topology = _topology(accelerator)
    chips = math.prod(map(int, topology.split("x")))
    choices = (1, 2) if topology == "2x4" else (max(chips // _CHIPS_A_HOST, 1),)
    hosts = choices[0] if nodes is None else nodes
    if hosts not in choices:
        counts = " or ".join(map(str, choices))
        raise RecpodError(f"With {accelerator}, --nodes can only be {counts}. Leave it out.")
    if slices > 1 and hosts == 1:
        raise RecpodError(
            f"{accelerator} is one host, and GKE joins only slices of several hosts. Take a "
            "larger slice in place of --slices."
        )
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _LABELS[chip],
        "cloud.google.com/gke-tpu-topology": topology,
    }
    return _Slice(hosts, selector, {"google.com/tpu": chips // hosts})


def _topology(accelerator: str) -> tuple[str, str]:
    """The chip's name, and the slice's topology. Large 3-D slices are any block of 4x4x4 cubes."""
    cubes = re.fullmatch(r"(v5p|tpu7x)-((?:[1-9][0-9]{0,2}x){2}[1-9][0-9]{0,2})", accelerator)
    if cubes and all(int(side) % 4 == 0 for side in cubes[2].split("x")):
        return cubes[1], cubes[2]
    chip, devices, _ = find_accelerator(accelerator)
    if chip.name not in _LABELS:
        raise RecpodError(
            f"--accelerator takes a TPU, such as v6e-16, not {quote(accelerator)}. For other "
            "machines, give --nodes and --gpus."
        )
    return chip.name, chip.sizes[devices * chip.cores]


def _identity(service_account: str | None, command: Sequence[str]) -> dict[str, str]:
    if service_account is None:
        if any("gs://" in word for word in command):
            with showing_logs():
                log.warning(
                    "By default a pod on GKE can only read Cloud Storage. To write a run there, "
                    "give --service-account with an account that may."
                )
        return {}
    if not re.fullmatch(_DOMAIN, service_account):
        raise RecpodError(
            "--service-account takes the name of a Kubernetes service account, not "
            f"{quote(service_account)}."
        )
    return {"serviceAccountName": service_account}


def _checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        if not re.fullmatch(f"({_DOMAIN}/)?{_LABEL_PART}=({_LABEL_PART})?", f"{key}={value}"):
            raise RecpodError(
                f"--node-selector takes a node's label as KEY=VALUE, not {quote(f'{key}={value}')}."
            )
    return dict(labels)


def _literal(text: str) -> str:
    """Escape each `$`, because Kubernetes would expand `$(NAME)`."""
    return text.replace("$", "$$")
