"""The back end of a bundle, whatever its task."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recpod.inference import exchanges
from recpod.inference.tensors import Preview, Query, Result, Tensors
from recpod.io.cells.id_normalization import KeysBySpelling
from recpod.serving.backends.base import Backend, table_counters
from recpod.store.settings import Tiers, is_redis
from recpod.tasks.predictor import Predictor
from recpod.tasks.registry import load, task_of


def open_bundle(path: Path, tiers: Tiers | None = None) -> "BundleBackend":
    """It is not warm yet."""
    return BundleBackend(load(path, tiers))


class BundleBackend(Backend):
    computes = True

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.manifest = predictor.bundle.manifest
        self.task = task_of(self.manifest)
        self.inputs, self.outputs = predictor.inputs, predictor.outputs
        self.max_rows, self.batch_cost = predictor.max_rows, predictor.batch_cost
        self.has_items, self.live = predictor.item_table is not None, predictor.live
        if is_redis(predictor.tiers.ram):
            self.computes = False
        self._totals = dict.fromkeys(predictor.counted, 0)

    def check(self, preview: Preview) -> None:
        self.predictor.check(preview)

    def admit(self, tensors: Tensors) -> Query:
        return self.predictor.parse(tensors)

    def admit_quickly(self, tensors: Tensors) -> Query | None:
        return self.predictor.parse_quickly(tensors)

    def run(self, queries: Sequence[Query]) -> list[Result]:
        results = self.predictor.run(queries)
        for name in self._totals:
            self._totals[name] += sum([int(result.parameters[name]) for result in results])
        return results

    def warm(self) -> Query:
        return self.predictor.warm()

    def withdraw(self, keys: KeysBySpelling) -> None:
        self.predictor.withdraw(keys[self.predictor.item_spelling])

    def knows(self, keys: KeysBySpelling) -> np.ndarray:
        return self.predictor.knows(keys[self.predictor.item_spelling])

    @functools.cached_property
    def log_schema(self) -> pa.Schema:
        return exchanges.schema_of(self.inputs, self.outputs)

    def logged(self, tensors: Tensors, query: Query, result: Result) -> dict[str, list[Any]]:
        inputs = self.predictor.inputs_as_read(tensors, query)
        exchange = {**inputs, **exchanges.without_withdrawn(result)}
        replies = exchanges.to_columns(self.outputs, exchange, query.rows, exchanges.REPLY)
        return exchanges.to_columns(self.inputs, inputs, query.rows) | replies

    def counters(self) -> dict[tuple[str, ...], int]:
        counts = self._totals | self.predictor.counters()
        return {(name,): n for name, n in counts.items()} | table_counters(self.predictor.tables)

    def close(self, retired: bool) -> None:
        for table in self.predictor.tables.values():
            table.chain.close(removed=retired)
