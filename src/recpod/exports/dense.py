"""A model's dense part as an ONNX file. Its inputs are those of the model's `dense_inputs`."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recpod.exports.onnx_graph import to_onnx
from recpod.ops.target import PORTABLE, targeting
from recpod.schema import Layout, Repeats
from recpod.serving import model_config
from recpod.serving.backends.onnx import OnnxBackend
from recpod.tasks.next_item.predictor import NO_SCORE
from recpod.tasks.next_item.recommender import Recommender
from recpod.tasks.next_item.scoring.scorer import score_items
from recpod.tasks.registry import load
from recpod.tasks.rows.ranker import Ranker
from recpod.tasks.rows.scoring.requests import MAX_ROWS


def write_dense(bundle: Path, draft: Path, config: Any) -> Any:
    """Returns the config that serves it."""
    model, sizes = load(bundle), jax.export.symbolic_shape("batch, items")
    assert isinstance(model, Ranker | Recommender)
    with targeting(PORTABLE):
        graph = (
            _of_ranker(model, sizes[0])
            if isinstance(model, Ranker)
            else _of_recommender(model, *sizes)
        )
    draft.mkdir()
    (draft / "model.onnx").write_bytes(graph.SerializeToString())
    backend = OnnxBackend(draft / "model.onnx", MAX_ROWS if isinstance(model, Ranker) else 0)
    return model_config.completed(config, config.name, "onnxruntime", backend)


def _of_ranker(loaded: Ranker, batch: Any) -> Any:
    manifest, model = loaded.bundle.manifest, loaded.scorer.model
    shapes = {
        "numbers": (batch, len(loaded.roles.numeric)),
        "vectors": (batch, len(manifest["tables"]), manifest["config"]["width"]),
    }

    def probability(**inputs: jax.Array) -> jax.Array:
        both = (inputs[name] if name in inputs else jnp.zeros(shapes[name]) for name in shapes)
        return jax.nn.sigmoid(model(*both))[:, None]

    inputs = {
        name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items() if shape[1]
    }
    return to_onnx(probability, inputs, "probability")


def _of_recommender(loaded: Recommender, batch: Any, items: Any) -> Any:
    model, seen = loaded.scorer.model, loaded.scorer.seen

    def scores(events: Any, last: Any, candidates: Any, **rest: Any) -> jax.Array:
        layout = Layout(*map(rest.get, Layout._fields))
        repeats = Repeats(*map(rest.get, Repeats._fields))
        states = (model.encode(model.encode_items(events), layout) * last[..., None]).sum(1)
        own, never = model.encode_items(candidates), jnp.zeros((), bool)
        return jnp.maximum(
            score_items(model, seen, states, own, repeats, jnp.zeros(()), never)[0], NO_SCORE
        )

    def open_ended(name: str, example: np.ndarray) -> jax.ShapeDtypeStruct:
        first = (
            (items,)
            if name == "candidates"
            else (batch, items)
            if name in Repeats._fields
            else (batch,)
        )
        return jax.ShapeDtypeStruct((*first, *example.shape[len(first) :]), example.dtype)

    examples = loaded.dense_inputs([loaded.catalogue.ids[0].as_py()])
    return to_onnx(
        scores, {name: open_ended(name, each) for name, each in examples.items()}, "scores"
    )
