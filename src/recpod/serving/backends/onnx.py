"""An ONNX model on ONNX Runtime, which is how a dense network of another framework is served."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recpod.errors import RecpodError, import_extra
from recpod.inference.limits import check_rows
from recpod.inference.tensors import (
    DATATYPES,
    DTYPES,
    Preview,
    Query,
    Result,
    Tensors,
    TensorSpec,
    check_exactly,
)
from recpod.serving.backends.base import Backend

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxBackend(Backend):
    def __init__(self, file: Path, max_rows: int) -> None:
        """With `max_rows`, every tensor's first axis is the batch."""
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # it also raises what it would log
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [name for name in _PROVIDERS if name in runtime.get_available_providers()]
        try:
            self._session = session = runtime.InferenceSession(str(file), options, providers)
            self.inputs = [_spec(node.name, node.type, node.shape) for node in session.get_inputs()]
            self.outputs = [
                _spec(node.name, node.type, node.shape) for node in session.get_outputs()
            ]
        except Exception as error:  # its errors share no class
            raise RecpodError(f"Cannot load {file}: {error}") from None
        self.max_rows = self.batch_cost = max_rows
        for spec in [*self.inputs, *self.outputs]:
            if max_rows and spec.shape[:1] != (-1,):
                raise RecpodError(
                    f"{file}: {spec.name!r} has no batch axis. Set max_batch_size: 0."
                )

    def check(self, preview: Preview) -> None:
        check_exactly(preview.layout, self.inputs)
        if self.max_rows:
            rows, *others = {shape[0] for _, _, shape in preview.layout}
            if others:
                raise RecpodError(f"The inputs have different batch sizes: {rows} and {others[0]}.")
            check_rows(rows, self.max_rows)

    def admit(self, tensors: Tensors) -> Query:
        self.check(Preview(tensors.layout))
        rows = tensors.layout[0][2][0] if self.max_rows else 1
        return Query(rows, rows, tensors.arrays())

    def run(self, queries: Sequence[Query]) -> list[Result]:
        names = [spec.name for spec in self.outputs]
        inputs = queries[0].content
        if len(queries) > 1:
            row_shapes = {tuple(q.content[name].shape[1:] for name in inputs) for q in queries}
            if len(row_shapes) > 1:  # their tensors cannot be joined
                return [self.run([query])[0] for query in queries]
            inputs = {name: np.concatenate([q.content[name] for q in queries]) for name in inputs}
        try:
            outputs = self._session.run(names, inputs)
        except Exception as error:
            raise RecpodError(f"ONNX Runtime refused the inputs: {str(error)[:1000]}") from None
        cuts = np.cumsum([query.rows for query in queries])[:-1]
        parts = [np.split(output, cuts) if len(cuts) else [output] for output in outputs]
        return [
            Result(dict(zip(names, arrays, strict=True)), {}) for arrays in zip(*parts, strict=True)
        ]

    def warm(self) -> None:
        """Run it once on zeros. They need not suit the model, so a failure is ignored."""
        zeros = {
            spec.name: np.zeros(list(map(abs, spec.shape)), DTYPES[spec.datatype])
            for spec in self.inputs
        }
        with contextlib.suppress(RecpodError):
            self.run([Query(1, 1, zeros)])


def _spec(name: str, kind: str, shape: list[int | str | None]) -> TensorSpec:
    element = kind.removeprefix("tensor(").removesuffix(")")
    datatype = DATATYPES[np.dtype(_NUMPY_NAMES.get(element, element))]
    return TensorSpec(
        name, datatype, tuple(size if isinstance(size, int) else -1 for size in shape)
    )
