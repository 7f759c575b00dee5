"""The seam between tables and everything else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

Rows = Mapping[str, np.ndarray]


class InitialRows(NamedTuple):
    """First values for the first `columns` of some rows of a table. `frozen` ones never move."""

    rows: np.ndarray
    columns: int
    frozen: bool
    vectors: Callable[[slice], np.ndarray]
    """For a part of `rows`."""
    slots: Callable[[slice], dict[str, np.ndarray]] | None = None
    """Likewise, the row optimizer's state as `dump` gives it."""


class Stored(NamedTuple):
    """A run of rows in a checkpoint. It is the same on any devices."""

    rows: int
    row_bytes: int


class EmbeddingBackend(Protocol):
    """Holds the tables of a list of `Feature`s, on any number of devices.

    Making rows distinct, pooling, placement, the exchange and the row optimizer are private to it.
    Its state and what `prepare` returns are pytrees of `SPLIT` arrays, which the trainer passes on
    without looking inside. `step` counts finished global steps. Every host makes each of the calls
    that are outside the step, for rows of its own choosing or for none.
    """

    stored: Mapping[str, Stored]
    held: Any
    """The sharding, or the format, in which a program must give the state's arrays back."""

    @property
    def bytes_a_step(self) -> int:
        """What a device sends."""

    def describe(self) -> list[str]:
        """Its plan, for the user."""

    def init(self, seed: int, starts: bool = True) -> Any:
        """The first state: random, but for the tables that have a `InitialRows`."""

    def shapes(self) -> Any:
        """The state's, with nothing allocated."""

    def prepare(self, batches: Sequence[Rows]) -> list[Any]:
        """On the host, off the step's thread: what the next three need of each device's batch.

        Its structure may change from one step to the next, alike on all hosts. Its shapes change
        only with that.
        """

    def enter(self, state: Any, prepared: Any) -> Any:
        """Just before a step: the state, with its rows in reach. It consumes the old one."""

    def lookup(self, state: Any, prepared: Any) -> dict[str, jax.Array]:
        """Inside the step, on each device: each feature's vectors."""

    def update(
        self,
        state: Any,
        prepared: Any,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> Any:
        """Likewise: the state after one update from all devices' gradients of those vectors."""

    def read(self, state: Any, step: int, rows: Rows) -> dict[str, np.ndarray]:
        """By table: these rows as they are evaluated and exported."""

    def dump(self, state: Any, name: str, rows: range) -> dict[str, np.ndarray]:
        """All that the state has of a part of `stored[name]`."""

    def restore(self, state: Any, name: str, first: int, arrays: Rows | None) -> Any:
        """The state with what `dump` gave from the row `first` on. It consumes the old one."""
