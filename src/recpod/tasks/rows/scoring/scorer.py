"""Scoring rows with a ranking model."""

from collections.abc import Callable

import jax
import numpy as np

from recpod.data.rows.labelled import Features
from recpod.data.rows.transforms import Transforms
from recpod.inference.programs import Program, blocks, check_finite
from recpod.models.base import RankingModel
from recpod.tasks.rows.scoring.packed import Packed, as_arrays, assemble, transform

BATCH_SIZES = (1, 8, 32, 64, 128, 512)
"""Rows go in blocks of these sizes, so no other shape is ever compiled."""
_ROWS_AT_ONCE, _SLACK = 4096, 24
_MANY_TABLES = 256
"""With more, only one block of rows has its vectors in memory at a time."""

Lookup = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From all tables' keys end to end, and their bounds: the vectors, and a found mask."""


class RankingScorer:
    """Raw features in, logits out. `missing[table]` is the vector for an empty cell."""

    def __init__(
        self, model: RankingModel, transforms: Transforms, lookup: Lookup, missing: np.ndarray
    ) -> None:
        self.model, self._program = model, Program(_logits, model)
        self._transforms, self._lookup, self._missing = as_arrays(transforms), lookup, missing
        self._averaged = np.array([each == "mean" for each in transforms.tables.values()], bool)

    def score(self, raw: Features | Packed) -> tuple[np.ndarray, np.ndarray]:
        """Each row's logit, and how many of its ids have no vector of their own."""
        packed = raw if isinstance(raw, Packed) else Packed.of(raw)
        count = len(packed.numbers)
        logits, unknown = np.empty(count, np.float32), np.empty(count, np.int64)
        at_once = BATCH_SIZES[-1] if len(self._missing) > _MANY_TABLES else _ROWS_AT_ONCE
        for first in range(0, count, at_once):
            part = slice(first, first + at_once)
            own = logits[part]
            spans = [
                slice(r.start, r.start + size) for r, size in blocks(len(own), BATCH_SIZES, _SLACK)
            ]
            numbers, vectors, unknown[part] = self.inputs(packed.take(part), spans[-1].stop)
            for span in spans:
                padded = np.asarray(self._program(numbers[span], vectors[span]))
                own[span] = padded[: len(own[span])]
        check_finite(np.isfinite(logits).all())
        return logits, unknown

    def inputs(self, packed: Packed, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The model's two arguments, padded to `size` rows; and each row's unknown ids."""
        rows, columns = packed.numbers.shape
        numbers = np.zeros((size, columns), np.float32)
        vectors = np.zeros((size, *self._missing.shape), np.float32)
        counts = np.empty((len(self._missing), rows), np.int64)
        found = self._lookup(*transform(*packed, *self._transforms, numbers, counts))
        return numbers, vectors, assemble(*found, counts, self._missing, self._averaged, vectors)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _logits(model: RankingModel, numbers: jax.Array, vectors: jax.Array) -> jax.Array:
    return model(numbers, vectors)
