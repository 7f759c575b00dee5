"""The layers of a Transformer, each with its norm first (Xiong et al. 2020, arXiv:2002.04745)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from recpod.models.sequence.encoder import AttentionConfig
from recpod.ops.dropout import Dropout
from recpod.ops.norms import layer_norm
from recpod.schema import Layout

_small = nnx.initializers.normal(0.02)


def same_window(layout: Layout) -> jax.Array:
    """`[rows, query, key]`. Each slot of padding is a window of its own."""
    starts = jnp.arange(layout.positions.shape[1]) - layout.positions
    return starts[:, :, None] == starts[:, None, :]


def _nearness(heads: int, length: int) -> jax.Array:
    slots = jnp.arange(length, dtype=jnp.float32)
    slopes = 2 * (1 + jnp.arange(heads, dtype=jnp.float32)) / heads
    return -slopes[:, None, None] * jnp.log(jnp.maximum(abs(slots - slots[:, None]), 1))


class FeedForward(nnx.Module):
    def __init__(self, width: int, expansion: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(width, expansion * width, kernel_init=_small, rngs=rngs)
        self.down = nnx.Linear(expansion * width, width, kernel_init=_small, rngs=rngs)

    def __call__(self, x: jax.Array, drop: Dropout, name: str) -> jax.Array:
        hidden = jax.nn.silu(checkpoint_name(self.up(layer_norm(x)), f"{name}/hidden"))
        return x + drop(self.down(hidden))


class Layer(nnx.Module):
    """Softmax attention over the keys that are `visible`, and then a `FeedForward`.

    Each head starts out with a liking for near events (Chi et al. 2022, arXiv:2205.09921), which
    positions alone take many epochs to teach.
    """

    def __init__(self, config: AttentionConfig, expansion: int, rngs: nnx.Rngs) -> None:
        width, self.heads = config.width, config.heads
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, kernel_init=_small, rngs=rngs)
        self.feed_forward = FeedForward(width, expansion, rngs)

    def __call__(self, x: jax.Array, visible: jax.Array, drop: Dropout, name: str) -> jax.Array:
        x = checkpoint_name(x, f"{name}/input")
        qkv = checkpoint_name(self.qkv(layer_norm(x)), f"{name}/qkv")
        q, k, v = qkv.reshape(*x.shape[:2], 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scale = q.shape[-1] ** -0.5
        scores = jnp.einsum("rhid,rhjd->rhij", q * scale, k, preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None], scores + _nearness(self.heads, x.shape[1]), -1e30)
        weights = jax.nn.softmax(scores).astype(v.dtype)
        mixed = checkpoint_name((weights @ v).swapaxes(1, 2).reshape(x.shape), f"{name}/attention")
        return self.feed_forward(x + drop.at(1)(self.out(mixed)), drop.at(2), name)
