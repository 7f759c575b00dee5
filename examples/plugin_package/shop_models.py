"""A package of models for recpod, with one for each base class.

pip install ./examples/plugin_package
recpod train events.csv --out runs/svd --model svd --set model.rank=16
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import nnx

from recpod.plugins import (
    ActionConfig,
    ActionEncoder,
    Dropout,
    Encoder,
    EncoderConfig,
    FittedModel,
    History,
    Interactions,
    Layout,
    ModelConfig,
    RankingConfig,
    RankingModel,
)


class Convolution(Encoder):
    """Dilated causal convolutions, as in NextItNet (Yuan et al. 2019, arXiv:1808.05163)."""

    def __init__(self, config: EncoderConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        width = config.width
        self.layers = nnx.List([nnx.Linear(2 * width, width, rngs=rngs) for _ in range(self.depth)])

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        for depth, layer in enumerate(self.layers):
            back = 2**depth
            # Before a window's start lie another user's events.
            earlier = jnp.where(layout.positions[..., None] >= back, jnp.roll(x, back, 1), 0)
            x += drop.at(depth + 1)(jax.nn.silu(layer(jnp.concatenate([x, earlier], -1))))
        return x


@dataclass(frozen=True)
class SVDConfig(ModelConfig):
    rank: int = 8


class SVD(FittedModel):
    """PureSVD (Cremonesi, Koren and Turrin 2010), for small catalogues."""

    config_class = SVDConfig

    @classmethod
    def fit(cls, config: SVDConfig, events: Interactions) -> dict[str, np.ndarray]:
        shape = len(events.starts) - 1, len(events.counts)
        users = np.repeat(np.arange(shape[0]), np.diff(events.starts))
        had = scipy.sparse.csr_array((np.ones(len(users)), (users, events.items)), shape).sign()
        _, directions = np.linalg.eigh((had.T @ had).toarray())
        return {"vectors": directions[:, -config.rank :].astype(np.float32)}

    def score(self, history: History) -> np.ndarray:
        vectors = self.weights["vectors"]
        return vectors @ vectors[np.unique(history.items)].sum(0)


class RunningMean(ActionEncoder):
    """Compares each event with the mean of its window so far."""

    def __init__(self, config: ActionConfig, actions: int, rngs: nnx.Rngs) -> None:
        super().__init__(config, actions, rngs)
        self.taste = nnx.Linear(config.width, config.width, rngs=rngs)

    def mix(self, x: jax.Array, layout: Layout, drop: Dropout) -> jax.Array:
        slots = jnp.arange(x.shape[1])
        back = slots[:, None] - slots
        is_visible = (back >= 0) & (back <= layout.positions[..., None])
        shares = is_visible / (layout.positions[..., None] + 1)
        return x + x * self.taste(shares.astype(x.dtype) @ x)


class FactorizationMachine(RankingModel):
    """A linear term and the products of all pairs of vectors (Rendle 2010)."""

    def __init__(self, config: RankingConfig, numbers: int, tables: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(numbers + tables * config.width, 1, rngs=rngs)

    def __call__(self, dense: jax.Array, vectors: jax.Array) -> jax.Array:
        pairs = (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(-1) / 2
        flat = vectors.reshape(vectors.shape[0], -1)
        return self.linear(jnp.concatenate([dense, flat], -1))[:, 0] + pairs
