"""A recpod bundle on Triton's Python back end. `recpod export --format triton` wrote this file.

The bundle runs in a Python process of its own, because JAX needs NumPy 2 and Triton's interpreter
may need NumPy 1. That Python is the environment's RECPOD_PYTHON, or else the `python` parameter of
config.pbtxt, and recpod must be installed in it.
"""

import json
import os
import pickle
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

_length = struct.Struct("<I").pack


class TritonPythonModel:
    _process: Any

    def initialize(self, arguments: dict) -> None:
        config = json.loads(arguments["model_config"])
        python = os.environ.get("RECPOD_PYTHON") or config["parameters"]["python"]["string_value"]
        self._datatypes = {
            tensor["name"]: tensor["data_type"][5:].replace("STRING", "BYTES")
            for tensor in config["input"]
        }
        self._command = [python, "-I", "-m", "recpod.serve.piped", "1", str(Path(__file__).parent)]
        self._start()

    def execute(self, requests: list) -> list:
        if self._process.poll() is not None:
            self._start()
        pickle.dump(list(map(self._packed, requests)), self._process.stdin, 4)
        self._process.stdin.flush()
        return list(map(_response, self._receive()))

    def finalize(self) -> None:
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        try:
            problem = self._receive()
        except EOFError:
            problem = f"{self._command[0]} could not run recpod. Set RECPOD_PYTHON to one that can."
        if problem:
            raise triton.TritonModelException(problem)

    def _receive(self) -> Any:
        return pickle.load(self._process.stdout)

    def _packed(self, request: Any) -> tuple:
        layout, blobs = [], []
        for tensor in request.inputs():
            name, array = tensor.name(), tensor.as_numpy()
            layout.append((name, datatype := self._datatypes[name], array.shape))
            if datatype == "BYTES":
                blobs.append(b"".join([_length(len(text)) + text for text in array.flat]))
            else:
                blobs.append(array.tobytes())
        return tuple(layout), blobs


def _response(answer: Any) -> Any:
    if isinstance(answer, str):
        error = triton.TritonError(answer, triton.TritonError.INVALID_ARG)
        return triton.InferenceResponse([], error)
    tensors = []
    for name, shape, values in answer:
        array = (
            np.array(values, object) if isinstance(values, list) else np.frombuffer(values, "f4")
        )
        tensors.append(triton.Tensor(name, array.reshape(shape)))
    return triton.InferenceResponse(tensors)
