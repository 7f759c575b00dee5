"""No scheduler runs here. What these files would start is started by hand."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from recpod import RecpodError
from recpod.pod import jobset, slurm_script

SHOW = """import json, sys
from recpod.distributed.membership import Membership
print(json.dumps([vars(Membership.read()), sys.argv[1:]]))"""
WORDS = ["a b", "$(HOME)", "$$", "'"]


def test_the_slurm_script_gives_each_node_its_place(project):
    stand_ins = {
        "scontrol": "echo n1; echo n2",
        "srun": "shift 2; [ -e lost ] || { touch lost; exit 75; }; "
        'for i in 0 1; do SLURM_PROCID=$i "$@"; done',
    }
    for name, body in stand_ins.items():
        (project / name).write_text(f"#!/bin/sh\n{body}\n")
        (project / name).chmod(0o755)
    script = slurm_script([sys.executable, "-c", SHOW, *WORDS], 2, gpus=8, restarts=1)
    assert "#SBATCH --nodes=2\n" in script and "#SBATCH --gpus-per-node=8\n" in script
    given = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "PATH": f"{project}:{os.environ['PATH']}",
    }
    lines = subprocess.check_output(["bash", "-c", script], env=os.environ | given).splitlines()
    (secret,) = {json.loads(line)[0]["secret"] for line in lines}
    assert len(secret) == 64 and secret not in script
    for rank, (job, words) in zip((0, 1), map(json.loads, lines), strict=True):
        assert (job["rank"], job["count"], job["coordinator"], words) == (
            rank,
            2,
            "n1:20007",
            WORDS,
        )


def test_the_jobset_gives_each_pod_its_place():
    text = jobset([sys.executable, "-c", SHOW, *WORDS], "image", accelerator="v6e-16", slices=2)
    (slices,) = yaml.safe_load(text)["spec"]["replicatedJobs"]
    pod = slices["template"]["spec"]["template"]["spec"]
    assert (slices["replicas"], slices["template"]["spec"]["completions"]) == (2, 4)
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "4x4"
    (container,) = pod["containers"]
    given = {each["name"]: each.get("value", "1") for each in container["env"]}
    command = [word.replace("$$", "$") for word in container["command"]]
    job, words = json.loads(
        subprocess.check_output(command, env=os.environ | given | {"JOB_COMPLETION_INDEX": "2"})
    )
    assert (job["rank"], job["count"], words) == (6, 8, WORDS)
    assert job["coordinator"].startswith("recpod-slice-0-0.recpod:")
    assert len(job["secret"]) == 64 and job["secret"] not in jobset(["true"], "image", nodes=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "or --nodes"),
        ({"accelerator": "v6e-12"}, "N in 1, 4"),
        ({"nodes": 2, "name": "A"}, "--name"),
    ],
)
def test_a_wrong_job_is_refused(options, message):
    with pytest.raises(RecpodError, match=message):
        jobset(["true"], "image", **options)
