"""What the server asks of a loaded model. A back end knows no protocol, queue or repository."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from recpod.inference.tensors import Preview, Query, Result, Tensors, TensorSpec
from recpod.io.cells.id_normalization import KeysBySpelling

if TYPE_CHECKING:
    from recpod.inference.live import LiveModel
    from recpod.store.table import Table
    from recpod.tasks.base import Task


class Backend:
    """An interface. Any thread may call it."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    max_rows: int
    """In a request. 0 if the tensors have no batch axis."""
    batch_cost: float = 0
    """Requests run together up to this cost."""
    computes = False
    """Whether `run` never waits for another machine, and so may run on the event loop."""
    manifest: dict[str, Any] | None = None
    """A bundle's, like the next."""
    task: Task | None = None
    has_items = False
    """Whether items can be withdrawn from it."""
    live: LiveModel | None = None
    """If it takes users' events, and new items."""

    def check(self, preview: Preview) -> None:
        """Raise `RecpodError` for a request that is past a limit, as far as the preview shows."""
        raise NotImplementedError

    def admit(self, tensors: Tensors) -> Query:
        """Read a request. A mistake in it raises `RecpodError` here, and not in `run`."""
        raise NotImplementedError

    def admit_quickly(self, tensors: Tensors) -> Query | None:
        """The same, or None if this request would hold the event loop up."""
        return self.admit(tensors)

    def run(self, works: Sequence[Query]) -> list[Result]:
        raise NotImplementedError

    def warm(self) -> Query | None:
        """Compile all that a request can need. Returns a request of one row, to time it with."""
        return None

    def withdraw(self, keys: KeysBySpelling) -> None:
        """From now on, offer none of these items."""

    def knows(self, keys: KeysBySpelling) -> np.ndarray:
        """Which of these are items that it has a vector for."""
        return np.zeros(len(keys[None]), bool)

    def logged(self, tensors: Tensors, work: Query, result: Result) -> dict[str, list[Any]]:
        """The columns of `log_schema`, with a value for each row."""
        raise NotImplementedError

    @property
    def log_schema(self) -> pa.Schema | None:
        """None if its requests are not logged."""
        return None

    def counters(self) -> dict[tuple[str, ...], int]:
        """By a name in `metrics.COUNTERS`, and then the values of its labels."""
        return {}

    def close(self, retired: bool) -> None:
        """With `retired`, no model of this server has these tables any more."""


def table_counters(tables: Mapping[str, Table]) -> dict[tuple[str, ...], int]:
    counters: dict[tuple[str, ...], int] = {}
    for name, table in tables.items():
        counts = table.counters()
        counters["store_requested", name] = counts["requested"]
        counters["store_defaulted", name] = counts["defaulted"]
        for tier, outcomes in counts["tiers"].items():
            for outcome in ("hit", "missed", "stale", "down"):
                counters["store_tier_keys", name, tier, outcome] = outcomes[outcome] or 0
    return counters
