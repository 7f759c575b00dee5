"""A bundle behind a pipe, for the `model.py` of an export for Triton.

Exported files outlive releases, so the first argument names the exchange. In `1`, all are pickles
of built-in types. It first writes why the bundle did not load, or "". Then for each list of
requests, as (layout, each tensor's bytes), it writes a list that has for each an error's text, or
its outputs as (name, shape, float32 bytes or a list of texts).
"""

import os
import pickle
import sys
from pathlib import Path

from recpod.errors import RecpodError
from recpod.inference.tensors import Header, Query, Result, Tensors
from recpod.serving.backends.base import Backend
from recpod.serving.runtime import process_setup

_Request = tuple[tuple[Header, ...], list[bytes]]
_Output = tuple[str, tuple[int, ...], bytes | list[str]]


def main(exchange: str, bundle: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which a library prints gets among the replies

    def send(value: object) -> None:
        pickle.dump(value, replies, 4)
        replies.flush()

    process_setup.tune_process()
    from recpod.serving.backends.bundle import open_bundle
    from recpod.serving.control.copies import copy_bundle

    try:
        if exchange != "1":
            raise RecpodError(f"{bundle} was exported by a later recpod. Upgrade this one.")
        copy = copy_bundle(Path(bundle))
        backend = open_bundle(copy.path)
        backend.warm()
    except RecpodError as error:
        send(str(error))
        return
    process_setup.settle()
    send("")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        send(_answers(backend, pickle.load(sys.stdin.buffer)))


def _answers(backend: Backend, requests: list[_Request]) -> list[str | list[_Output]]:
    answers: dict[int, str | list[_Output]] = {}
    queries: dict[int, Query] = {}
    for index, (layout, blobs) in enumerate(requests):
        try:
            queries[index] = backend.admit(Tensors.joined(layout, blobs))
        except RecpodError as error:
            answers[index] = str(error)
    if queries:
        for index, result in zip(queries, backend.run(list(queries.values())), strict=True):
            answers[index] = _outputs(result)
    return [answers[index] for index in range(len(requests))]


def _outputs(result: Result) -> list[_Output]:
    return [
        (name, array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes())
        for name, array in result.outputs.items()
    ]


if __name__ == "__main__":
    main(exchange=sys.argv[1], bundle=sys.argv[2])
