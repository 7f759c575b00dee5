"""A model's dense weights as a flat mapping, which is how they are trained and stored."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from recpod.schema import AnyArray


def named_weights(model: nnx.Module) -> dict[str, AnyArray]:
    """Each weight under a dotted name, such as `blocks.0.out.kernel`."""
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): jax.tree.leaves(weight)[0] for path, weight in flat}


class AbstractModel:
    """A model's structure without its weights."""

    def __init__(self, create: Callable[[nnx.Rngs], Any]) -> None:
        abstract = nnx.eval_shape(lambda: create(nnx.Rngs(0)))
        self.shapes = {name: weight.shape for name, weight in named_weights(abstract).items()}
        self._graph, state = nnx.split(abstract)
        self._structure = jax.tree.structure(state)

    def fill(self, weights: Mapping[str, AnyArray]) -> Any:
        """The model that holds `weights`. Raises ValueError unless they fit it."""
        if {name: weight.shape for name, weight in weights.items()} != self.shapes:
            raise ValueError("the dense weights do not fit the model's settings")
        state = jax.tree.unflatten(self._structure, [weights[name] for name in self.shapes])
        return nnx.merge(self._graph, state)
