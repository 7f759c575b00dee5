"""A model's dense part as an ONNX file. Its inputs are those of the model's `dense_inputs`."""

from pathlib import Path
from typing import Any

from recpod.bundle.repository import ONNX
from recpod.exports.onnx_graph import to_onnx
from recpod.ops.target import PORTABLE, targeting
from recpod.serving import model_config
from recpod.serving.backends.onnx import OnnxBackend
from recpod.tasks.predictor import DenseGraph


def write_dense(graph: DenseGraph, draft: Path, config: Any) -> Any:
    """Returns the config that serves it."""
    with targeting(PORTABLE):
        onnx = to_onnx(graph.function, graph.inputs, graph.output)
    draft.mkdir()
    (draft / ONNX).write_bytes(onnx.SerializeToString())
    backend = OnnxBackend(draft / ONNX, graph.max_rows)
    return model_config.completed(config, config.name, "onnxruntime", backend)
