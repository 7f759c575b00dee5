"""The stack of dense layers that the ranking models share."""

from collections.abc import Sequence
from itertools import pairwise

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name


class MLP(nnx.Module):
    """Linear layers through `sizes`, each followed by ReLU. `name` is for remat."""

    def __init__(self, name: str, sizes: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in pairwise(sizes)])
        self.name, self.out_size = name, sizes[-1]

    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, layer in enumerate(self.layers, 1):
            x = jax.nn.relu(checkpoint_name(layer(x), f"{self.name}{depth}/output"))
        return x
