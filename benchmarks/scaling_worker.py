"""One process of `scaling.py`. It writes its result as JSON, to `out` and its rank."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from recpod.distributed.startup import join

hosts = join()


def stepper_for(job: dict[str, Any]) -> Any:
    import recpod_dlrm
    import recpod_hstu
    from recpod.distributed.devices import Devices

    if job["model"] == "hstu":
        return recpod_hstu.make_stepper(job, Devices(hosts))[0]
    return recpod_dlrm.make_stepper(job, Devices(hosts))


def rate(job: dict[str, Any]) -> dict[str, Any]:
    """Each turn is asked for through a pipe, so the sides can alternate within seconds."""
    from recpod.training.runner import run_steps

    stepper = stepper_for(job)
    state, marks = stepper.init(), []
    pipes = f"{job['out']}{hosts.rank}"
    with Path(f"{pipes}.in").open() as asked, Path(f"{pipes}.out").open("w") as replies:
        for _ in asked:
            marks.clear()
            until = int(state["step"]) + job["turn"] + 3
            state = run_steps(
                stepper, state, until, lambda _, __, n: marks.append((time.perf_counter(), n))
            )
            timed = marks[1:-1]  # the first waits for its input, and the last prepares none
            found = sum(n for _, n in timed[1:]) / (timed[-1][0] - timed[0][0])
            print(found, file=replies, flush=True)
    return {}


def traffic(job: dict[str, Any]) -> dict[str, Any]:
    """What the loopback interface carries, TCP's headers included."""
    import numpy as np

    from recpod.training.runner import run_steps

    def carried() -> int:
        hosts.gather("counting")
        return int(re.search(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])

    stepper, steps = stepper_for(job), 20
    state = run_steps(stepper, stepper.init(), 2, lambda *_: None)
    before = carried()
    run_steps(stepper, state, 2 + steps, lambda *_: None)
    dense = sum(4 * np.prod(x.shape) for x in stepper.layout.shapes["dense"].values())
    return {
        "counted": (carried() - before) / steps / hosts.count,
        "tables": stepper.backend.bytes_per_step,
        "dense": int(2 * dense * (hosts.count - 1) / hosts.count),
        "distinct": sum(load.rows_per_step for load in stepper.backend.plan.loads.values()),
    }


def memory(job: dict[str, Any]) -> dict[str, Any]:
    """Through all that a run does with its tables: make, train, save, restore and read out."""
    import jax
    import numpy as np

    from recpod.training.checkpoint.restoring import find_checkpoints, restore
    from recpod.training.checkpoint.saving import Saver
    from recpod.training.run_folder import RunFolder
    from recpod.training.runner import run_steps

    stepper, run = stepper_for(job), RunFolder(Path(job["out"] + "run"), hosts)
    state = run_steps(stepper, stepper.init(), 10, lambda *_: None)
    own = sum(array.addressable_data(0).nbytes for array in jax.tree.leaves(state["tables"]))
    with run.claimed({}):
        saver = Saver(run, stepper)
        saver.save(state, {"best_step": 0}, bool)
        saver.close()
        read = stepper.trained(restore(run, stepper, find_checkpoints(run)[10], state)).read
    for table, rows in enumerate(job["tables"]):
        for first in range(0, rows, 1 << 18):
            read(
                {} if hosts.rank else {f"c{table}": np.arange(first, min(first + (1 << 18), rows))}
            )
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"table_bytes": own, "peak_bytes": 1024 * int(peak)}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    with hosts.together():
        result = {"rate": rate, "traffic": traffic, "memory": memory}[given["part"]](given)
        Path(f"{given['out']}{hosts.rank}").write_text(json.dumps(result))
