"""Rows on their way into a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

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
    """The size of its keys, if the source fixes that."""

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


def from_arrays(keys: ArrayLike, vectors: ArrayLike, width: int | None) -> RowSource:
    flat = as_keys(keys).ravel()
    rows = as_vectors(vectors, len(flat), width)
    size = chunk_rows(4 * rows.shape[1])

    def chunks() -> Iterator[Chunk]:
        for first in range(0, len(flat), size):
            yield flat[first : first + size], rows[first : first + size]

    return RowSource("The arrays", rows.shape[1], len(flat), chunks)
