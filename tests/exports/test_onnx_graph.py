import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx

from recpod import RecpodError
from recpod.data.events.packing import make_layout
from recpod.exports.onnx_graph import to_onnx
from recpod.models.sequence.action_encoder import Tokens
from recpod.models.sequence.hstu_rank import HSTURank, HSTURankConfig
from recpod.ops.target import PORTABLE, targeting

(OPEN_SIZE,) = jax.export.symbolic_shape("n")


def assert_runs_as_in_jax(function, shapes, inputs):
    graph = to_onnx(function, shapes, "result")
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (result,) = session.run(None, inputs)
    np.testing.assert_allclose(result, jax.jit(function)(**inputs), rtol=1e-4, atol=1e-5)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def recurrence(x, reverse):
    def step(state, row):
        return jnp.tanh(state @ normal(4, 4) + row * x[:, 1]), 2 * state

    last, states = jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=reverse)
    return states.swapaxes(0, 1) + last[:, None]


COMMON_OPERATIONS = {
    "activations": lambda x: jax.nn.gelu(x) + jax.nn.gelu(x, False) + jax.nn.elu(x),
    "softmax": lambda x: jax.nn.softmax(x) + jax.nn.log_softmax(x, 1) + jax.nn.softplus(x),
    "statistics": lambda x: x.var(-1) + x.min(-1) + x.prod(-1) + x.mean(0).sum(-1),
    "layer norm": lambda x: nnx.LayerNorm(4, rngs=nnx.Rngs(0))(x),
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True),
    "rounding": lambda x: jnp.floor(x) + jnp.ceil(x) + jnp.sign(x) + x % 0.7 + abs(x) ** 0.3,
    "rotation": lambda x: jnp.stack([jnp.sin(x), jnp.cos(x)], -1),
    "shifts": lambda x: (
        x.cumsum(1) + jnp.roll(x, 1, 1) + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    ),
    "merged batch": lambda x: jnp.where(x.reshape(-1, 4) > 0, 1.0, 2.0).reshape(x.shape),
    "masks": lambda x: jnp.where(x > 0, x > 1, x < -1).astype(jnp.float32),
    "remat": lambda x: jax.checkpoint(jnp.tanh)(x),
    "recurrence": lambda x: sum(recurrence(x, reverse) for reverse in (False, True)),
}


@pytest.mark.parametrize("name", COMMON_OPERATIONS)
def test_what_models_commonly_use_runs_as_in_jax(name):
    shapes = {"x": jax.ShapeDtypeStruct((OPEN_SIZE, 3, 4), np.float32)}
    assert_runs_as_in_jax(COMMON_OPERATIONS[name], shapes, {"x": normal(5, 3, 4)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.sort(x), "JAX's sort"),
        (
            lambda x: jax.lax.scan(lambda state, row: (state + row.sum(), None), 0.0, x)[0],
            "a scan over",
        ),
        (lambda x: x.astype(jnp.int32) & 3, "op_type:And"),
    ],
)
def test_an_operation_that_cannot_be_written_is_named(function, message):
    with pytest.raises(RecpodError, match=f"(?s){message}.*cannot write as ONNX"):
        to_onnx(function, {"x": jax.ShapeDtypeStruct((OPEN_SIZE, 3), np.float32)}, "result")


@pytest.mark.parametrize("time_bias", [False, True])
def test_hstu_rank_scores_any_number_of_candidates_after_a_history(time_bias):
    config = HSTURankConfig(blocks=2, width=8, max_length=6, time_bias=time_bias)
    model = HSTURank(config, 2, nnx.Rngs(0))
    model.head.kernel[...] = normal(8, 2)  # it starts at 0

    def tokens(count, positions, seconds):
        length = positions.shape[1]
        layout = make_layout(positions, seconds, seconds, np.ones((1, length), bool))
        return Tokens(normal(1, count, 10), -normal(1, length, 10), normal(1, length, 2), layout)

    slots = np.arange(6, dtype=np.int32)[None]
    history = tokens(6, slots * (slots < 4), 1_700_000_000 + 9 ** slots.astype(np.int64))
    candidates = tokens(7, np.full((1, 1), 4, np.int32), np.full((1, 1), 1_700_100_000))
    arrays, structure = jax.tree.flatten((candidates, history))
    inputs = {f"input{index}": array for index, array in enumerate(arrays)}

    def logits(**arrays):
        candidates, history = structure.unflatten([arrays[name] for name in inputs])
        return model.rank(model.remember(history), candidates)

    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.items()}
    shapes["input0"] = jax.ShapeDtypeStruct((1, OPEN_SIZE, 10), np.float32)
    with targeting(PORTABLE):
        assert_runs_as_in_jax(logits, shapes, inputs)
