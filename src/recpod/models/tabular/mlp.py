"""The stack of dense layers that the ranking models share."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from recpod.ops.dense import dense_relu


class MLP(nnx.Module):
    """Linear layers through `sizes`, each followed by ReLU. `name` is for remat."""

    def __init__(self, name: str, sizes: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in pairwise(sizes)])
        self.name, self.out_size = name, sizes[-1]

    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, layer in enumerate(self.layers, 1):
            assert layer.bias is not None
            x = dense_relu(x, layer.kernel[...], layer.bias[...], f"{self.name}{depth}/output")
        return x


class Towers(nnx.Module):
    """For each label, one hidden layer of its own and then a logit: `[batch, labels]`."""

    def __init__(self, size: int, width: int, labels: int, rngs: nnx.Rngs) -> None:
        self.hidden = MLP("towers", [size, labels * width], rngs)
        self.kernel = nnx.Param(nnx.initializers.normal(width**-0.5)(rngs(), (labels, width)))
        self.bias = nnx.Param(jnp.zeros(labels))

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = self.hidden(x).reshape(x.shape[0], *self.kernel.shape)
        return (hidden * self.kernel[...]).sum(-1) + self.bias[...]


def top_and_head(
    sizes: Sequence[int], labels: int, rngs: nnx.Rngs
) -> tuple[MLP, nnx.Linear | Towers]:
    """From `sizes[0]` to a logit for each label. Several labels share all but the last layer."""
    if labels == 1 or len(sizes) == 1:
        return MLP("top", sizes, rngs), nnx.Linear(sizes[-1], labels, rngs=rngs)
    return MLP("top", sizes[:-1], rngs), Towers(sizes[-2], sizes[-1], labels, rngs)
