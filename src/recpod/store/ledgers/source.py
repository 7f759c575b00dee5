"""Rows on their way into a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from recpod.errors import RecpodError
from recpod.store.arguments import as_keys, as_vectors
from recpod.store.changes import Chunk, chunk_rows
from recpod.store.spec import TableSpec


@dataclass(frozen=True)
class RowSource:
    """`chunks` gives keys with their vectors, as numbers. `label` names it in messages.

    `fingerprint` changes when its files are written again.
    """

    label: str
    width: int
    count: int | None
    chunks: Callable[[], Iterable[Chunk]]
    fingerprint: str | None = None
    key_bytes: int | None = None
    """Where the source settles it."""

    def encoded(self, spec: TableSpec) -> Iterator[Chunk]:
        if self.width != spec.width:
            raise RecpodError(
                f"{self.label} has vectors of width {self.width}, and {spec.name} has {spec.width}."
            )
        for keys, vectors in self.chunks():
            keys = spec.canonical(keys.astype(np.int64, copy=False))
            try:
                rows = spec.encode(keys, vectors)
            except RecpodError as error:
                raise RecpodError(f"{self.label}: {error}") from None
            yield keys, rows


def from_arrays(keys: Any, vectors: Any, width: int | None) -> RowSource:
    keys = as_keys(keys).ravel()
    vectors = as_vectors(vectors, len(keys), width)
    size = chunk_rows(4 * vectors.shape[1])

    def chunks() -> Iterator[Chunk]:
        for first in range(0, len(keys), size):
            yield keys[first : first + size], vectors[first : first + size]

    return RowSource("The arrays", vectors.shape[1], len(keys), chunks)
