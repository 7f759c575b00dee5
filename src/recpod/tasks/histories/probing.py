"""Trying a plugin's model on made-up events, to learn what its states depend on.

A model that reads a later event sees its own target. It would train well, and then serve badly.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from recpod.data.events.log import EventLog
from recpod.data.events.packing import make_layout
from recpod.data.split import Split
from recpod.errors import RecpodError
from recpod.io.settings import DataConfig
from recpod.models.spec import ModelSpec
from recpod.ops.target import PORTABLE, targeting
from recpod.schema import Layout

Forward = Callable[[Any, jax.Array, Layout, jax.Array], jax.Array]
"""From a model, item vectors `[rows, length, width]`, their layout and dropout's seeds, to an
output for each event."""

_TOLERANCE = 1e-4
"""As a share of the largest output. Rounding stays well below it."""


class Probe:
    """Two rows of random events, and the model with noise on its weights.

    The noise keeps a layer that starts at zero from hiding what it would read.
    """

    def __init__(self, model: nnx.Module, forward: Forward, length: int, width: int) -> None:
        random = np.random.default_rng(0)

        def with_noise(weight: jax.Array) -> Any:
            if not jax.numpy.issubdtype(weight.dtype, np.floating):
                return weight
            return weight + random.normal(0, 0.05, weight.shape).astype(weight.dtype)

        self._model, self._forward = jax.tree.map(with_noise, model), jax.jit(forward)
        self._slots = np.arange(length)
        self._vectors, self._other_vectors = random.normal(0, 0.1, (2, 2, length, width))
        self._seconds = 1_700_000_000 + random.integers(1, 10**4, (2, length + 1)).cumsum(1)

    def reads_later_events(self) -> bool:
        length = len(self._slots)
        for cut in sorted({1, length // 2, length - 1} - {0, length}):
            if self._moved(self._slots, changed=self._slots >= cut)[0, :cut].any():
                return True
        return False

    def reads_other_windows(self) -> bool:
        half = len(self._slots) // 2
        in_first = self._slots < half
        positions = np.where(in_first, self._slots, self._slots - half)
        for window in (in_first, ~in_first):
            moved = self._moved(positions, changed=window)
            if moved[0, ~window].any() or moved[1].any():
                return True
        return False

    def reads_time(self) -> bool:
        stretched = self._seconds + 50 * (self._seconds - self._seconds[0, 0]) + 123_456
        before = self._outputs(self._slots, self._vectors, self._seconds[:, :-1], self._seconds)
        after = self._outputs(self._slots, self._vectors, stretched[:, :-1], stretched)
        return bool(_differs(before, after).any())

    def _moved(self, positions: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Which outputs move when the `changed` slots of the first row get other events."""
        is_changed = np.stack([changed, np.zeros_like(changed)])
        vectors = np.where(is_changed[..., None], self._other_vectors, self._vectors)
        times, seconds = self._seconds[:, :-1], self._seconds.copy()
        seconds[:, 1:] += 10**6 * is_changed
        before = self._outputs(positions, self._vectors, times, self._seconds)
        after = self._outputs(positions, vectors, times + 10**6 * is_changed, seconds)
        return _differs(before, after)

    def _outputs(
        self, positions: np.ndarray, vectors: np.ndarray, times: np.ndarray, seconds: np.ndarray
    ) -> np.ndarray:
        """Each event's request is made at the next of `seconds`."""
        positions = np.broadcast_to(positions, times.shape).astype(np.int32)
        layout = make_layout(positions, times, seconds[:, 1:], np.ones(times.shape, bool))
        seeds = np.arange(len(times), dtype=np.uint32)
        with targeting(PORTABLE), jax.default_matmul_precision("highest"):
            return np.asarray(self._forward(self._model, vectors.astype("f4"), layout, seeds))


def _differs(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (abs(after - before) > _TOLERANCE * np.nanmax(abs(before))).any(-1)


def refuse_leaks(spec: ModelSpec, probe: Probe, looks_both_ways: bool = False) -> None:
    """A model that fills in masked events may look both ways, within its window."""
    if not looks_both_ways and probe.reads_later_events():
        raise RecpodError(
            f"The model {spec.name} reads later events: changing an event changed the states "
            "before it. It would see its targets in training, and not when it is served. In `mix`, "
            "let each slot depend only on itself and on the slots before it."
        )
    if probe.reads_other_windows():
        raise RecpodError(
            f"The model {spec.name} mixes users: changing one user's events changed another's "
            "states. A row holds several windows, so in `mix`, start afresh wherever "
            "`layout.positions` is 0, and keep the rows apart."
        )


def time_protocol(
    log: EventLog, split: Split, config: DataConfig, reads_time: bool
) -> dict[str, Any]:
    return {
        "ties": config.ties,
        "tied_target_share": float(log.tied(split.test).mean()),
        "uses_target_time": reads_time and log.times is not None,
    }
