import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.ad_checkpoint import checkpoint_name

from compilers import virtual
from recpod import RecpodError
from recpod.distributed.devices import SPLIT
from recpod.hardware.jaxprs import activation_names, stages
from recpod.hardware.remat import Remat

NAMES = ["layer0", "layer1", "layer2"]
WEIGHTS = list(np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32))
X = np.ones((5, 8), np.float32)


def loss(weights, x):
    for name, weight in zip(NAMES, weights, strict=True):
        x = jnp.sin(checkpoint_name(x @ weight, name))
    return x.sum()


@pytest.mark.parametrize(
    ("remat", "actions"),
    [
        (Remat(save="layer0"), ["save", "recompute", "recompute"]),
        (Remat(recompute="layer[01]"), ["recompute", "recompute", "save"]),
        (Remat(".*", "layer[12]", "layer2"), ["save", "offload", "recompute"]),
    ],
)
def test_the_backward_pass_keeps_what_was_asked_and_gives_the_same_gradients(remat, actions):
    assert list(remat.actions(NAMES).values()) == actions
    backward = jax.make_jaxpr(
        lambda *inputs: jax.tree.leaves(jax.vjp(remat.wrap(loss), *inputs)[1])
    )
    kept = [
        str(residual) for residual in backward(WEIGHTS, X).out_avals if residual.shape == X.shape
    ]
    assert sum("host" in residual for residual in kept) == actions.count("offload")
    assert (
        sum("host" not in residual for residual in kept) == actions.count("save") + 1
    )  # and the input
    actual, wanted = (
        jax.jit(jax.grad(function))(WEIGHTS, X) for function in (remat.wrap(loss), loss)
    )
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=5))
@settings(max_examples=15)
def test_a_function_with_any_shortcuts_keeps_its_results_and_gradients(layers):
    def wired(x, *, scale):
        values = [checkpoint_name(x * scale, "kept")]
        for back, kept in layers:
            mixed = jnp.sin(values[-1] @ WEIGHTS[0]) + values[back % len(values)] * scale
            values.append(checkpoint_name(mixed, "kept" if kept else "other"))
        return values[-1].mean(), {"early": values[layers[0][0] % len(values)], "constant": 2}

    actual, wanted = (
        jax.value_and_grad(function, has_aux=True)(X, scale=0.5)
        for function in (Remat("kept").wrap(wired), wired)
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-5), actual, wanted)


def test_a_function_is_cut_at_the_kept_names_that_nothing_bypasses():
    def bypassed(x):
        first = checkpoint_name(x, "layer0")
        return checkpoint_name(jnp.sin(checkpoint_name(2 * first, "layer1")) + first, "layer2")

    def names(function, kept, *arguments):
        return list(map(activation_names, stages(jax.make_jaxpr(function)(*arguments).jaxpr, kept)))

    assert names(loss, NAMES, WEIGHTS, X) == [["layer0"], ["layer1"], ["layer2"]]
    assert names(loss, ["layer1"], WEIGHTS, X) == [["layer0"], ["layer1", "layer2"]]
    assert names(bypassed, NAMES, X) == [["layer0", "layer1"], ["layer2"]]


@pytest.mark.parametrize(
    "on",
    [pytest.param("v6e-1", marks=pytest.mark.tpu), pytest.param("h100-1", marks=pytest.mark.gpu)],
)
def test_it_frees_the_devices_memory_or_moves_it_to_the_host(on):
    def blocks(weights, x):
        for weight in weights:
            x = checkpoint_name(x, "input")
            x += jnp.sin(checkpoint_name(x @ weight, "inner")) @ weight
        return jnp.sin(x).sum()

    def use(remat):
        inputs = [np.zeros((128, 128), np.float32)] * 12, np.zeros((1 << 19, 128), np.float32)
        program = virtual(on).per_device(jax.grad(remat.wrap(blocks)), SPLIT, SPLIT)
        return program.lower(*virtual(on).split_shapes(inputs)).compile().memory_analysis()

    saved, fewer, offloaded = map(use, [Remat(".*"), Remat("input"), Remat(offload=".*")])
    assert offloaded.host_temp_size_in_bytes > saved.host_temp_size_in_bytes == 0
    assert fewer.temp_size_in_bytes < 0.8 * saved.temp_size_in_bytes
    assert offloaded.temp_size_in_bytes < 0.5 * saved.temp_size_in_bytes


def test_names_are_found_inside_loops_and_compiled_calls():
    def looped(x):
        layer = jax.jit(lambda x: jnp.sin(checkpoint_name(x * x, "inner")))
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=2)[0].sum()

    np.testing.assert_allclose(jax.grad(Remat("inner").wrap(looped))(X), jax.grad(looped)(X), 1e-5)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"save": "layer"}, "save pattern 'layer' matches no activation's whole name. Did you"),
        ({"save": ".*", "offload": "layer3"}, "offload pattern 'layer3' matches no"),
        ({"recompute": "layer("}, "is no regular expression"),
        ({"save": ["layer0"]}, "is no regular expression"),
    ],
)
def test_a_pattern_that_cannot_match_is_an_error(patterns, message):
    with pytest.raises(RecpodError, match=message):
        Remat(**patterns).wrap(loss)(WEIGHTS, X)
