"""Run commands and training on [many hosts](docs/pod.md) at once."""

from recpod.pod.kubernetes import jobset
from recpod.pod.pod import Pod
from recpod.pod.slurm import slurm_script

__all__ = ["Pod", "jobset", "slurm_script"]
