"""A small network that turns an item's signals into a logit, and how it is fitted.

It is a linear term, which begins as the item's share of visits now, plus an MLP. A log has few
hits and each is seen by many users, so the MLP is held back from learning single items by heart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from recpod.schema import AnyArray
from recpod.tasks.next_item.signals.items import SHARE_NOW
from recpod.tasks.next_item.signals.shortlists import PERSONAL_SIGNALS

_WIDTH, _SECOND_WIDTH = 48, 24
_BATCH_ROWS, _BATCH_CASES = 4096, 256
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 5, 100, 1800
_RATE, _DECAY, _ITEM_DECAY = 6e-3, 0.3, 5.0
_OPTIMIZER = optax.scale_by_adam()


class Network(NamedTuple):
    linear: AnyArray
    first: AnyArray
    first_bias: AnyArray
    second: AnyArray
    second_bias: AnyArray
    out: AnyArray

    def logits(self, signals: AnyArray) -> AnyArray:
        """In NumPy or in JAX, as the arrays are."""
        hidden = (signals @ self.first + self.first_bias).clip(min=0)
        hidden = (hidden @ self.second + self.second_bias).clip(min=0)
        return signals @ self.linear + hidden @ self.out


class Examples(NamedTuple):
    """Case `c` chooses among the rows from `bounds[c]` to `bounds[c + 1]`."""

    bounds: np.ndarray
    signals: np.ndarray
    offsets: np.ndarray
    """The log of how many items a row stands for, since most of the catalogue is only sampled."""
    labels: np.ndarray
    """A chosen item's weight, and 0 for the others."""

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        sizes = np.concatenate([np.diff(part.bounds) for part in parts])
        _, *columns = map(np.concatenate, zip(*parts, strict=True))
        return Examples(np.append(0, sizes.cumsum()), *columns)


class _Batch(NamedTuple):
    signals: AnyArray
    offsets: AnyArray
    labels: AnyArray
    cases: AnyArray


def fit_network(examples: Examples, seed: int) -> Network:
    """By a softmax within each case. Each host fits its own, on one device."""
    random = np.random.default_rng(seed)
    sample = examples.signals[:: len(examples.signals) // 50_000 + 1]
    mean, spread = sample.mean(0), sample.std(0)
    scale = np.where(spread > 1e-4, 1 / spread.clip(min=0.1), 0)  # a constant has no say
    network = _initial(len(scale), random)
    state = _OPTIMIZER.init(network)
    steps = np.clip(_EPOCHS * len(examples.labels) // _BATCH_ROWS, _FEWEST_STEPS, _MOST_STEPS)
    for step, batch in zip(range(steps), _batches(examples, random), strict=False):
        rate = np.float32(_RATE * min((step + 1) / 20, 1 - step / steps))
        network, state = _step(network, state, rate, mean, scale, batch)
    network = Network(*map(np.array, network))
    linear, first = network.linear * scale, network.first * scale[:, None]
    linear[PERSONAL_SIGNALS + SHARE_NOW] += 1
    return network._replace(
        linear=linear, first=first, first_bias=network.first_bias - mean @ first
    )


def _initial(signals: int, random: np.random.Generator) -> Network:
    network = Network(
        np.zeros(signals),
        random.normal(0, signals**-0.5, (signals, _WIDTH)),
        np.zeros(_WIDTH),
        random.normal(0, _WIDTH**-0.5, (_WIDTH, _SECOND_WIDTH)),
        np.zeros(_SECOND_WIDTH),
        random.normal(0, 0.1 * _SECOND_WIDTH**-0.5, _SECOND_WIDTH),
    )
    return Network(*(weights.astype(np.float32) for weights in network))


def _batches(examples: Examples, random: np.random.Generator) -> Iterator[_Batch]:
    """Whole cases, without end. Padding is one more case, in which nothing is chosen."""
    sizes = np.diff(examples.bounds)
    while True:
        waiting = random.permutation(len(sizes))
        while len(waiting):
            ends = sizes[waiting[: _BATCH_CASES - 1]].cumsum()
            count = ends.searchsorted(_BATCH_ROWS, "right")
            cases, waiting = waiting[:count], waiting[count:]
            owners = ends[:count].searchsorted(np.arange(_BATCH_ROWS), "right").astype(np.int32)
            shifts = np.append(examples.bounds[cases + 1] - ends[:count], 0)
            rows = np.where(owners < count, np.arange(_BATCH_ROWS) + shifts[owners], 0)
            labels = examples.labels[rows] * (owners < count)
            yield _Batch(examples.signals[rows], examples.offsets[rows], labels, owners)


@jax.jit
def _step(
    network: Network,
    state: optax.OptState,
    rate: AnyArray,
    mean: AnyArray,
    scale: AnyArray,
    batch: _Batch,
) -> tuple[Network, optax.OptState]:
    def loss(network: Network) -> jax.Array:
        scores = network.logits((batch.signals - mean) * scale) + batch.offsets
        scores += batch.signals[:, PERSONAL_SIGNALS + SHARE_NOW]
        peaks = jax.ops.segment_max(scores, batch.cases, _BATCH_CASES, indices_are_sorted=True)
        scores -= jax.lax.stop_gradient(peaks)[batch.cases]
        totals = jax.ops.segment_sum(jnp.exp(scores), batch.cases, _BATCH_CASES, True)
        return (batch.labels * (jnp.log(totals[batch.cases]) - scores)).sum()

    updates, state = _OPTIMIZER.update(jax.grad(loss)(network), state)
    is_of_item = jnp.arange(len(mean))[:, None] >= PERSONAL_SIGNALS
    decays = Network(0, _DECAY + _ITEM_DECAY * is_of_item, *[_DECAY] * 4)
    changes = zip(network, updates, decays, strict=True)
    return Network(*(old - rate * (update + decay * old) for old, update, decay in changes)), state
