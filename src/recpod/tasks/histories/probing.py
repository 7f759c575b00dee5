"""Trying a plugin's model on made-up events, to learn what its states depend on.

A model that reads a later event sees its own target. It would train well, and then serve badly.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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

Forward = Callable[[Any, jax.Array, Layout, jax.Array | None], jax.Array]
"""From a model, item vectors `[rows, length, width]`, their layout and dropout's seeds, to an
output for each event."""

_TOLERANCE = 1e-4
"""As a share of the largest output. Rounding stays well below it."""


class _Events(NamedTuple):
    """Over `[rows, length]`."""

    vectors: np.ndarray
    times: np.ndarray
    request_times: np.ndarray


class Probe:
    """Two rows of random events, and the model with noise on its weights.

    The noise keeps a layer that starts at zero from hiding what it would read.
    """

    def __init__(self, model: nnx.Module, forward: Forward, length: int, width: int) -> None:
        random = np.random.default_rng(0)
        self._forward, self._slots = jax.jit(forward), np.arange(length)
        seconds = 1_700_000_000 + random.integers(1, 10**4, (2, length + 1)).cumsum(1)
        vectors, other_vectors = random.normal(0, 0.1, (2, 2, length, width)).astype(np.float32)
        self._events = _Events(vectors, seconds[:, :-1], seconds[:, 1:])
        self._others = _Events(other_vectors, seconds[:, :-1] + 10**6, seconds[:, 1:] + 10**6)
        # Noise may push a weight out of its range, as under a root. Then only zeros get any.
        for spare_nonzero in (False, True):
            self._model = jax.tree.map(partial(_with_noise, random, spare_nonzero), model)
            self.is_finite = bool(np.isfinite(self._outputs(self._slots, self._events)).all())
            if self.is_finite:
                break

    def reads_later_events(self) -> bool:
        length = len(self._slots)
        for cut in sorted({1, length // 2, length - 1} - {0, length}):
            if self._moved(self._slots, changed=self._slots >= cut)[:, :cut].any():
                return True
        return False

    def reads_other_windows(self) -> bool:
        in_first, positions = self._two_windows()
        for row, window in itertools.product(np.eye(2, dtype=bool), (in_first, ~in_first)):
            changed = row[:, None] & window
            if self._moved(positions, changed)[~changed].any():
                return True
        return False

    def reads_its_slot(self) -> bool:
        """Whether a window's outputs change when it swaps places with the other in its row."""
        in_first, positions = self._two_windows()
        order = np.roll(self._slots, -in_first.sum())
        swapped = _Events(*(array[:, order] for array in self._events))
        before = self._outputs(positions, self._events, dropout=False)
        after = self._outputs(positions[order], swapped, dropout=False)
        return bool(_differs(before[:, order], after).any())

    def reads_time(self) -> bool:
        vectors, times, request_times = self._events
        stretched = (50 * (t - times[0, 0]) + t + 123_456 for t in (times, request_times))
        before = self._outputs(self._slots, self._events)
        return bool(
            _differs(before, self._outputs(self._slots, _Events(vectors, *stretched))).any()
        )

    def _two_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Which slots the first has, and each slot's position in its window."""
        half = len(self._slots) // 2
        in_first = self._slots < half
        return in_first, np.where(in_first, self._slots, self._slots - half)

    def _moved(self, positions: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Which outputs move when the `changed` slots get other events, timed or not."""
        events, others = self._events, self._others
        mixed = _Events(
            np.where(changed[..., None], others.vectors, events.vectors),
            np.where(changed, others.times, events.times),
            np.where(changed, others.request_times, events.request_times),
        )
        timed, untimed = (
            _differs(self._outputs(positions, events, flag), self._outputs(positions, mixed, flag))
            for flag in (True, False)
        )
        return timed | untimed

    def _outputs(
        self, positions: np.ndarray, events: _Events, timed: bool = True, dropout: bool = True
    ) -> np.ndarray:
        shape = events.times.shape
        positions = np.broadcast_to(positions, shape).astype(np.int32)
        layout = make_layout(positions, events.times, events.request_times, np.full(shape, timed))
        seeds = np.arange(shape[0], dtype=np.uint32) if dropout else None
        with targeting(PORTABLE), jax.default_matmul_precision("highest"):
            return np.asarray(self._forward(self._model, events.vectors, layout, seeds))


def _with_noise(random: np.random.Generator, spare_nonzero: bool, weight: jax.Array) -> jax.Array:
    if not jax.numpy.issubdtype(weight.dtype, np.floating):
        return weight
    noise = random.normal(0, 0.05, weight.shape).astype(weight.dtype)
    return weight + (abs(noise) * (weight == 0) if spare_nonzero else noise)


def _differs(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return ~(abs(after - before) <= _TOLERANCE * abs(before).max()).all(-1)


def refuse_leaks(spec: ModelSpec, probe: Probe, looks_both_ways: bool = False) -> None:
    """A model that fills in masked events may look both ways, within its window."""
    if not probe.is_finite:
        raise RecpodError(
            f"The model {spec.name} gives states that are not finite, even untrained."
        )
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
    if probe.reads_its_slot():
        raise RecpodError(
            f"The model {spec.name} gives a history other states when it lies elsewhere in its "
            "row, so its scores would depend on the other requests of a batch. In `mix`, take an "
            "event's place from `layout.positions`, and not from its slot."
        )


def time_protocol(
    log: EventLog, split: Split, config: DataConfig, reads_time: bool
) -> dict[str, Any]:
    return {
        "ties": config.ties,
        "tied_target_share": float(log.tied(split.test).mean()),
        "uses_target_time": reads_time and log.times is not None,
    }
