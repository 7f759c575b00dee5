"""The seam between tables and everything else."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax.experimental.layout import Format

Rows = Mapping[str, np.ndarray]
"""Rows of tables, by the name of a feature or of a table."""
TableState = dict[str, dict[str, jax.Array]]
"""For each bank of tables, its weights and its optimizer's arrays on the devices."""
TableShapes = dict[str, dict[str, jax.ShapeDtypeStruct]]
StateSharding = jax.sharding.Sharding | Format
Prepared = TypeVar("Prepared")
"""What a back end makes of one device's batch: a pytree of arrays that only it can read."""


class InitialRows(NamedTuple):
    """First values for the first `columns` of some rows of a table. `frozen` ones never move."""

    rows: np.ndarray
    columns: int
    frozen: bool
    vectors: Callable[[slice], np.ndarray]
    """Gives the values of a slice of `rows`."""
    slots: Callable[[slice], dict[str, np.ndarray]] | None = None
    """Gives the row optimizer's state for such a slice, in the form that `dump` has."""


class StoredBank(NamedTuple):
    """The size of a bank of tables in a checkpoint, which is the same on any devices."""

    rows: int
    row_bytes: int


class EmbeddingBackend(Protocol[Prepared]):
    """Holds the tables of a list of `Feature`s, on any number of devices.

    Making rows distinct, pooling, placement, the exchange and the row optimizer are private to it.
    Its state and what `prepare` returns are pytrees of `SPLIT` arrays, which the trainer passes on
    without looking inside. `step` counts finished global steps. Every host makes each of the calls
    that are outside the step, for rows of its own choosing or for none.
    """

    stored: Mapping[str, StoredBank]
    state_sharding: StateSharding
    """How a compiled program must lay out the state's arrays when it gives them back."""

    @property
    def bytes_per_step(self) -> int:
        """How many bytes one device sends to the others in a step."""

    def describe(self) -> list[str]:
        """Lines that tell the user where the tables are."""

    def init(self, seed: int, starts: bool = True) -> TableState:
        """The first state. It is random, except for any `InitialRows` if `starts` is true."""

    def shapes(self) -> TableShapes:
        """The shapes of the state, with nothing allocated."""

    def prepare(self, batches: Sequence[Rows]) -> list[Prepared]:
        """What `enter`, `lookup` and `update` need of each device's batch.

        It runs on the host, off the step's thread. The structure of its results may change from
        one step to the next, alike on all hosts. Their shapes change only when that does.
        """

    def enter(self, state: TableState, prepared: Prepared) -> TableState:
        """Bring a batch's rows within reach, just before its step. It consumes the old state."""

    def lookup(self, state: TableState, prepared: Prepared) -> dict[str, jax.Array]:
        """Each feature's vectors. It runs inside the step, on each device."""

    def update(
        self,
        state: TableState,
        prepared: Prepared,
        gradients: Mapping[str, jax.Array],
        step: jax.Array,
        learning_rate: jax.Array,
    ) -> TableState:
        """Apply all devices' gradients of those vectors. It too runs inside the step."""

    def read(self, state: TableState, step: int, rows: Rows) -> dict[str, np.ndarray]:
        """For each table, the vectors of these rows as they are evaluated and exported."""

    def dump(self, state: TableState, name: str, rows: range) -> dict[str, np.ndarray]:
        """All that the state has of some rows of the bank `stored[name]`."""

    def restore(self, state: TableState, name: str, first: int, arrays: Rows | None) -> TableState:
        """Put back what `dump` gave, from the row `first` on. It consumes the old state."""
