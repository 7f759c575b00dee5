"""The rates of the models alone, at their best batch size, on requests that are already read."""

import json
import sys
import time
from pathlib import Path

from recpod.serving.runtime import process_setup

process_setup.tune_process()


def main() -> None:
    from recpod.inference.tensors import Tensors
    from recpod.serving.backends.bundle import open_bundle
    from serve_cases import ranking, top_ten

    (dlrm, hstu), rates = map(Path, sys.argv[1:]), {}
    for run, load, counts in (
        (dlrm, ranking(dlrm, 128), (1, 4, 32)),
        (hstu, top_ten(hstu), (4, 16, 64)),
    ):
        backend = open_bundle(run)
        backend.warm()
        works = [backend.admit(Tensors.of(each)) for each in load.requests[:512]]
        for count in counts:
            began, rows = time.perf_counter(), 0
            while time.perf_counter() < began + 1.5:
                for first in range(0, len(works) - count + 1, count):
                    rows += load.rows * len(backend.run(works[first : first + count]))
            rates[load.model] = max(rates.get(load.model, 0), rows / (time.perf_counter() - began))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
