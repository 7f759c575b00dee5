"""recpod's HSTU on the log that `hstu.py` wrote. Prints one line of JSON."""

import json
import sys
from typing import Any

import numpy as np

from harness import matrix_product_rate, time_steps
from recpod.config import gather
from recpod.data.dataset import load_dataset
from recpod.distributed.devices import Devices
from recpod.hardware.settings import HardwareConfig
from recpod.io.settings import DataConfig
from recpod.training.step import Stepper
from recpod.workflows.job import make_plan


def make_stepper(job: dict[str, Any], devices: Devices | None = None) -> tuple[Stepper, Any]:
    model = {name: job[name] for name in ("blocks", "heads", "width", "dropout", "temperature")}
    train = {name: job[name] for name in ("epochs", "batch_size", "learning_rate", "negatives")}
    model |= {"max_length": job["length"], "time_bias": True, "tied": True, "shortcut": 0}
    train["recency"] = 0
    dataset = load_dataset(dict(np.load(job["log"])), DataConfig(split="last", seen="exclude"))
    plan = make_plan(dataset, "hstu", gather(None, {"model": model, "train": train}))
    return Stepper(plan.objective, plan.train, HardwareConfig(), devices=devices), plan


def main(job: dict[str, Any]) -> dict[str, Any]:
    stepper, plan = make_stepper(job)
    state, timing = time_steps(stepper, stepper.total_steps, job["warmup"])
    validation = plan.validate(stepper.trained(state))
    peak = matrix_product_rate(stepper.hardware.precision)
    return {**timing, "ndcg@10": validation["ndcg@10"], "peak_flops": peak}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
