import jax
import numpy as np
import optax
import pytest
from flax import nnx

from recpod.data.events.packing import make_layout
from recpod.models.sequence.hstu import HSTU, HSTUConfig
from recpod.models.tabular.dcnv2 import DCNv2, DCNv2Config
from recpod.models.tabular.dlrm import DLRM, DLRMConfig
from recpod.models.weights import AbstractModel, named_weights
from recpod.ops.scores import softmax_loss


def randomised(create):
    random = np.random.default_rng(0)
    shapes = named_weights(nnx.eval_shape(lambda: create(nnx.Rngs(0))))
    weights = {
        name: random.normal(0, 0.4, w.shape).astype(np.float32) for name, w in shapes.items()
    }
    return jax.device_put(AbstractModel(create).fill(weights)), weights, random


def test_packed_hstu_equals_the_published_formulas_for_each_user():
    config = HSTUConfig(2, 8, 12, 0.2, 0.05, False, tied=True, heads=2, time_bias=True)
    model, weights, random = randomised(lambda rngs: HSTU(config, rngs))

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)

    def silu(x):
        return x / (1 + np.exp(-x))

    def published(vectors, times, requests):
        n = len(vectors)
        x = np.sqrt(8) * vectors + weights["positions.vectors"][:n]
        buckets = (np.log(np.maximum(np.abs(requests[:, None] - times), 1)) / 0.301).astype(int)
        for block in ("blocks.0.", "blocks.1."):
            u, v, q, k = silu(norm(x) @ weights[block + "uvqk"])
            bias = weights[block + "position_bias"][np.arange(n)[:, None] - np.arange(n)]
            bias = bias + weights[block + "time_bias"][buckets]
            heads = [
                np.tril(silu(q[:, h] @ k[:, h].T + bias)) / 12 @ v[:, h]
                for h in np.split(np.arange(8), 2)
            ]
            x = (
                x
                + (u * norm(np.hstack(heads))) @ weights[block + "out"]
                + weights[block + "out_bias"]
            )
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    vectors = random.normal(size=(1, 12, 9)).astype(np.float32)
    clock = np.cumsum(random.integers(0, 10**5, (1, 13)), 1)
    layout = make_layout(
        np.array([[*range(7), *range(5)]]), clock[:, :-1], clock[:, 1:], clock[:, 1:] > 0
    )
    states = jax.jit(lambda m: m.encode(m.encode_items(vectors), layout))(model)[0]
    for user in (slice(0, 7), slice(7, 12)):
        expected = published(vectors[0, user, :8], clock[0, :-1][user], clock[0, 1:][user])
        np.testing.assert_allclose(states[user], expected, atol=1e-4)


def dense_layer(weights, name, x):
    return x @ weights[name + ".kernel"] + weights.get(name + ".bias", 0)


@pytest.mark.parametrize("kind", [DLRM, DCNv2])
def test_ranking_models_equal_the_published_formulas(kind):
    config = DLRMConfig(4, (), (6,)) if kind is DLRM else DCNv2Config(4, (), (6,), 2, 3)
    model, weights, random = randomised(lambda rngs: kind(config, 3, 2, rngs))
    numbers, vectors = (random.normal(size=s).astype(np.float32) for s in ((5, 3), (5, 2, 4)))
    parts = [
        np.maximum(dense_layer(weights, "bottom.layers.0", numbers), 0),
        *vectors.swapaxes(0, 1),
    ]
    x = x0 = np.hstack(parts)
    if kind is DLRM:
        x = np.column_stack(
            [parts[0], *((parts[i] * parts[j]).sum(1) for i, j in [(1, 0), (2, 0), (2, 1)])]
        )
    else:
        for layer in ("cross.0", "cross.1"):
            x = (
                x0 * dense_layer(weights, layer + ".up", dense_layer(weights, layer + ".down", x))
                + x
            )
    top = np.maximum(dense_layer(weights, "top.layers.0", x), 0)
    expected = dense_layer(weights, "head", top) + dense_layer(weights, "linear", x0)
    np.testing.assert_allclose(model(numbers, vectors), expected[:, 0], atol=1e-4)


def test_a_wide_dlrm_pairs_mixtures_of_its_vectors():
    config = DLRMConfig(4, (), (6,), linear=False, max_vectors=2)
    model, weights, random = randomised(lambda rngs: DLRM(config, 0, 7, rngs))
    vectors = random.normal(size=(5, 7, 4)).astype(np.float32)
    first, second = np.einsum("btw,tm->mbw", vectors, weights["mix.kernel"])
    top = dense_layer(weights, "top.layers.0", np.column_stack([first, (first * second).sum(1)]))
    expected = dense_layer(weights, "head", np.maximum(top, 0))
    np.testing.assert_allclose(model(np.zeros((5, 0)), vectors), expected[:, 0], atol=1e-4)


def test_with_every_item_the_loss_is_plain_cross_entropy():
    logits, targets = np.random.default_rng(0).normal(0, 30, (6, 9)), np.arange(6)
    found = softmax_loss(logits[targets, targets], np.where(np.eye(6, 9), -np.inf, logits))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_target_with_no_rival_has_no_loss_and_a_finite_gradient():
    loss, gradient = jax.value_and_grad(lambda x: softmax_loss(x[0], x - np.inf))(np.ones(3))
    assert loss == 0 and not gradient.any()
