"""What the time bias, the repeat term and shared negatives add, on validation data alone."""

import argparse
import json

from harness import AS_IN_PAPERS, find_data, print_table, time_steps
from recpod.config import gather
from recpod.hardware.allocator import keep_heap
from recpod.hardware.settings import HardwareConfig
from recpod.training.step import Stepper
from recpod.workflows.job import make_job

SEQUENCE_MODEL_ALONE = {"data.split": "last", "train.signals": False}
LOGS = {
    "ml-latest-small": ("ratings.csv", {"data.split": "time", "train.epochs": 20}),
    "online-retail": ("online_retail.csv*", {"data.ties": "shuffle", "train.epochs": 5}),
}
CHANGES = {
    "the defaults": {},
    "no time bias": {"model.time_bias": False},
    "no repeat term": {"model.repeat_term": False},
    "full softmax": {"train.loss": "full"},
    "no recency": {"train.recency": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder that holds the logs")
    folder, results = parser.parse_args().data, {}
    keep_heap()
    for log, (pattern, settings) in LOGS.items():
        for name, changes in CHANGES.items():
            plan = make_job(
                find_data(folder, pattern),
                "hstu",
                gather(None, {"data": AS_IN_PAPERS}, SEQUENCE_MODEL_ALONE | settings | changes),
            ).plan
            if name == "no repeat term" and plan.data.seen == "exclude":
                continue
            stepper = Stepper(plan.objective, plan.train, HardwareConfig())
            state, timing = time_steps(stepper, stepper.total_steps, 3)
            results[f"{log}, {name}"] = plan.validate(stepper.trained(state)) | timing
    rows = ([n, f"{own['ndcg@10']:.4f}", f"{own['rate']:,.0f}"] for n, own in results.items())
    print_table([["", "validation NDCG@10", "targets a second"], *rows])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
