"""A side of turns: the models alone, at their best batch size, on requests already read."""

import os
import time
from pathlib import Path
from typing import Any

from recpod.serving.runtime import process_setup
from turns import answer


class Bare:
    def __init__(self, job: dict[str, Any]) -> None:
        os.sched_setaffinity(0, job["cores"])
        process_setup.tune_process()
        from recpod.inference.tensors import Tensors
        from recpod.serving.backends.bundle import open_bundle
        from serve_cases import ranking, top_ten

        dlrm, hstu = Path(job["dlrm"]), Path(job["hstu"])
        self._models = {}
        for run, load, counts in (
            (dlrm, ranking(dlrm, 128), (1, 4, 32)),
            (hstu, top_ten(hstu), (4, 16, 64)),
        ):
            backend = open_bundle(run)
            backend.warm()
            queries = [backend.admit(Tensors.of(each)) for each in load.requests[:128]]
            best = max(counts, key=lambda count: rate(backend, queries, count))
            self._models[load.model] = backend, queries, best

    def round(self) -> dict[str, float]:
        return {name: rate(*model) for name, model in self._models.items()}


def rate(backend: Any, queries: list[Any], count: int) -> float:
    """Rows a second, in batches of `count` requests."""
    began, rows = time.perf_counter(), 0
    while time.perf_counter() < began + 0.5:
        for first in range(0, len(queries) - count + 1, count):
            rows += queries[0].rows * len(backend.run(queries[first : first + count]))
    return rows / (time.perf_counter() - began)


if __name__ == "__main__":
    answer(Bare)
