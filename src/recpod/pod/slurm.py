"""A job as a script for Slurm's `sbatch`."""

import shlex
from collections.abc import Mapping, Sequence

from recpod.distributed.membership import LOST, chosen_ports
from recpod.pod.batch import ENVIRONMENT, GRACE_SECONDS, check_job


def slurm_script(
    command: Sequence[str],
    nodes: int,
    *,
    name: str = "recpod",
    gpus: int = 0,
    restarts: int = 0,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Return a script for `sbatch`. It runs one process per node, which uses that node's `gpus`.

    If a host is lost or the time is nearly up, the job is requeued, at most `restarts` times. It
    then gets a new allocation, with a new time limit.
    """
    check_job(command, name, {"nodes": nodes, "gpus": gpus, "restarts": restarts})
    options = [f"job-name={name}", f"nodes={nodes}", "ntasks-per-node=1"]
    options += ["exclusive", "mem=0"]  # without the second, a job gets only the default memory
    options += ["requeue", "open-mode=append"]  # without the second, a new attempt empties the log
    if gpus:
        options.append(f"gpus-per-node={gpus}")
    options.append(f"signal=TERM@{GRACE_SECONDS}")
    variables = {**ENVIRONMENT, **(environment or {})}
    hub_port = chosen_ports(variables)[0] or "$((20000 + SLURM_JOB_ID % 10000))"
    ranked = shlex.join(["sh", "-c", 'RECPOD_RANK="$SLURM_PROCID" exec "$@"', "sh", *command])
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{option}" for option in options),
        "export RECPOD_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -dc 0-9a-f)",
        *(f"export {shlex.quote(f'{key}={value}')}" for key, value in variables.items()),
        'export RECPOD_HOSTS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd, -)',
        f'export RECPOD_COORDINATOR="${{RECPOD_HOSTS%%,*}}:{hub_port}"',
        'export RECPOD_PROCESSES="$SLURM_JOB_NUM_NODES" RECPOD_JOB="$SLURM_JOB_ID"',
        f"srun --label --wait=30 {ranked}",
        "status=$?",
        f'if [ "$status" -ge {LOST} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {restarts} ]; then',
        "  # A job that was cancelled must stay so.",
        '  state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)',
        '  [ "$state" = RUNNING ] && scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"
