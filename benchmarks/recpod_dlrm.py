"""recpod's DLRM on the rows that `dlrm.py` wrote. Prints one line of JSON."""

import functools
import json
import resource
import sys
from typing import Any

import jax
import numpy as np

from harness import matrix_product_rate, time_steps
from recpod.distributed.devices import Devices
from recpod.hardware.settings import HardwareConfig
from recpod.models.tabular.dlrm import DLRM, DLRMConfig
from recpod.schema import RESERVED_ROWS
from recpod.tasks.rows.batches import RowBatches
from recpod.tasks.rows.objective import RowObjective
from recpod.training.settings import TrainConfig
from recpod.training.step import Stepper


def make_stepper(
    job: dict[str, Any], devices: Devices | None = None, hardware: HardwareConfig | None = None
) -> Stepper:
    rows = dict(np.load(job["rows"]))
    sizes = {f"c{column}": size for column, size in enumerate(job["tables"])}
    model = DLRMConfig(job["width"], tuple(job["bottom"]), tuple(job["top"]), linear=False)
    create = functools.partial(DLRM, model, rows["dense"].shape[1], len(sizes))
    ids = rows["ids"] + RESERVED_ROWS
    batches = RowBatches(rows["dense"], ids, {}, rows["labels"], batch_size=job["batch"], seed=0)
    config = TrainConfig(
        epochs=1,
        optimizer="adagrad",
        learning_rate=job["learning_rate"],
        table_optimizer="rowwise_adagrad",
        table_learning_rate=job["table_learning_rate"],
        schedule="constant",
        average=0.0,
    )
    objective = RowObjective(create, batches, sizes, dict.fromkeys(sizes), job["width"])
    return Stepper(objective, config, hardware or HardwareConfig(), devices=devices)


def main(job: dict[str, Any]) -> dict[str, Any]:
    stepper = make_stepper(job)
    state, timing = time_steps(stepper, job["warmup"] + job["steps"], job["warmup"])
    timing["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        **timing,
        "table_bytes": sum(array.nbytes for array in jax.tree.leaves(state["tables"])),
        "peak_flops": matrix_product_rate(stepper.hardware.precision),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
