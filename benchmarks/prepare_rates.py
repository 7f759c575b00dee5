"""One model's training rate with its data, or its tables, in each place. Prints a line of JSON."""

import ctypes
import json
import mmap
import os
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import dlrm
import recpod
import recpod_dlrm
from recpod.config import gather
from recpod.hardware.settings import HardwareConfig
from recpod.training.runner import run_steps
from recpod.training.step import Stepper
from recpod.workflows.job import make_job

ROUNDS, STEPS, SKIPPED = 11, 30, 5
COLD = "streamed, with nothing cached"


def steppers(job: dict[str, Any]) -> dict[str, Stepper]:
    folder = Path(job["folder"])

    def task_of(data: Any) -> Any:
        return make_job(data, job["model"], gather(None, {})).plan

    if not job.get("tables"):
        recpod.prepare(job["data"], folder / "prepared")
        streamed = task_of(folder / "prepared")
        tasks = {"in memory": task_of(job["data"]), "streamed": streamed, COLD: streamed}
        return {n: Stepper(t.objective, t.train, HardwareConfig()) for n, t in tasks.items()}
    places = {
        "on the device": HardwareConfig(),
        "in host memory": HardwareConfig(embedding="host"),
        "on disk": HardwareConfig(embedding="disk", table_folder=str(folder)),
    }
    if job["model"] == "dlrm":
        own = dlrm.write_job(folder / "rows.npz", dlrm.TABLES, (ROUNDS + 1) * STEPS)
        return {name: recpod_dlrm.make_stepper(own, None, at) for name, at in places.items()}
    plan = task_of(job["data"])
    return {name: Stepper(plan.objective, plan.train, at) for name, at in places.items()}


def forget_pages(folder: str) -> None:
    """Empty the page cache of the files that this process has mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if folder in line:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            span = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
    for link in Path("/proc/self/fd").iterdir():
        if str(link.resolve()).startswith(folder):
            os.fsync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def main(job: dict[str, Any]) -> dict[str, Any]:
    sides = steppers(job)
    states = {name: stepper.init() for name, stepper in sides.items()}

    def rate(name: str, until: int) -> float:
        marks = []
        if name == COLD:
            forget_pages(job["folder"])
        states[name] = run_steps(
            sides[name], states[name], until, lambda *a: marks.append((time.perf_counter(), a[2]))
        )
        return sum(count for _, count in marks[SKIPPED:]) / (marks[-1][0] - marks[SKIPPED - 1][0])

    found: dict[str, Any] = {}
    for names in ([n for n in sides if n != COLD], [n for n in sides if n != "streamed"]):
        if found.keys() >= {*names}:
            break
        # The cold side has its own turns, since it would take the cache from the other.
        first = int(states[names[0]]["step"])
        for name in names:
            rate(name, first + STEPS)
        rounds = [{n: rate(n, first + (at + 2) * STEPS) for n in names} for at in range(ROUNDS)]
        for name in names:
            shares = [each[name] / each[names[0]] for each in rounds]
            found.setdefault(
                name, {"rate": median(each[name] for each in rounds), "share": median(shares)}
            )
    return found


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
