"""Dealing a global batch out to the devices. A host makes only the rows of its own."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from recpod.schema import Feature

Rows = dict[str, np.ndarray]


class Batches(Protocol):
    """Global batches of `rows` rows, each a function of the data, the seed and the step only."""

    rows: int
    steps_per_epoch: int

    def batch(self, step: int, share: range | None = None) -> tuple[Rows, Any]:
        """Each feature's table rows, and the loss's inputs, for a `share` of the batch's rows.

        The inputs are a named tuple of arrays over those rows. Its `weights` are 1 for a target
        and 0 for padding.
        """


def deal(
    batches: Batches, features: Sequence[Feature], step: int, devices: range, each: int
) -> list[tuple[Rows, Any]]:
    """`each` rows for each of these devices.

    Past the batch's end come copies of its last row, with weight 0. So the batch is the same on any
    number of devices, and touches the same table rows.
    """
    last = batches.rows - 1
    share = range(min(devices.start * each, last), min(devices.stop * each, batches.rows))
    rows, inputs = batches.batch(step, share)
    shared, dealt = {feature.name for feature in features if feature.shared}, []
    for device in devices:
        wanted = np.arange(device * each, (device + 1) * each)
        at: Any = np.minimum(wanted, last) - share.start
        at = slice(at[0], at[-1] + 1) if wanted[-1] <= last else at
        own = jax.tree.map(lambda array, at=at: array[at], inputs)
        real = (wanted <= last).reshape(-1, *[1] * (own.weights.ndim - 1))
        own_rows = {name: array if name in shared else array[at] for name, array in rows.items()}
        dealt.append((own_rows, own._replace(weights=own.weights * real)))
    return dealt
