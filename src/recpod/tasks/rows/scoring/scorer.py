"""Scoring rows with a ranking model."""

from collections.abc import Callable

import jax
import numpy as np

from recpod.data.rows.labelled import Features
from recpod.data.rows.transforms import Transforms
from recpod.inference.programs import Program, blocks, check_finite
from recpod.models.base import RankingModel
from recpod.models.tabular.history import RowHistory, row_logits
from recpod.schema import NO_KEY
from recpod.tasks.rows.scoring.histories import ServedHistories
from recpod.tasks.rows.scoring.packed import Packed, as_arrays, assemble, transform

BATCH_SIZES = (1, 8, 32, 64, 128, 512)
"""Rows go in blocks of these sizes, so no other shape is ever compiled."""
_ROWS_AT_ONCE, _SLACK = 4096, 24
_MANY_TABLES = 256
"""With more, only one block of rows has its vectors in memory at a time."""

Lookup = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From all tables' keys end to end, and their bounds: the vectors, and which keys have one."""


class RankingScorer:
    """Raw features in, logits out. `missing[table]` is the vector for an empty cell."""

    def __init__(
        self,
        model: RankingModel,
        transforms: Transforms,
        lookup: Lookup,
        missing: np.ndarray,
        labels: int,
        histories: ServedHistories | None = None,
    ) -> None:
        self.histories = histories
        self._id_columns = [column.name for column in transforms.categorical]
        self._tables = list(transforms.tables)
        self.model: RankingModel = jax.device_put(model)
        self._lookup, self._missing, self._labels = lookup, missing, labels
        self._program = Program(_logits, self.model)
        self._transforms = as_arrays(transforms)
        self._averaged = np.array([p == "mean" for p in transforms.tables.values()], bool)

    def score(self, raw: Features | Packed) -> tuple[np.ndarray, np.ndarray]:
        """Logits `[rows, labels]`, and how many of each row's ids have no vector of their own."""
        packed = raw if isinstance(raw, Packed) else Packed.of(raw)
        count = len(packed.numbers)
        logits, unknown = np.empty((count, self._labels), np.float32), np.empty(count, np.int64)
        at_once = BATCH_SIZES[-1] if len(self._missing) > _MANY_TABLES else _ROWS_AT_ONCE
        for first in range(0, count, at_once):
            part = slice(first, first + at_once)
            rows, part_logits = packed.take(part), logits[part]
            padded_blocks = blocks(len(part_logits), BATCH_SIZES, _SLACK)
            spans = [slice(block.start, block.start + size) for block, size in padded_blocks]
            numbers, vectors, unknown[part] = self.inputs(rows, spans[-1].stop)
            history = self.history(rows, vectors)
            for span in spans:
                share = history and RowHistory(*(array[span] for array in history))
                padded = np.asarray(self._program(numbers[span], vectors[span], share))
                part_logits[span] = padded[: len(part_logits[span])]
        check_finite(np.isfinite(logits).all())
        return logits, unknown

    def inputs(self, packed: Packed, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The model's two arguments, padded to `size` rows; and each row's unknown ids."""
        rows, columns = packed.numbers.shape
        numbers = np.zeros((size, columns), np.float32)
        vectors = np.zeros((size, *self._missing.shape), np.float32)
        counts = np.empty((len(self._missing), rows), np.int64)
        keys, bounds = transform(*packed, *self._transforms, numbers, counts)
        looked_up, is_known = self._lookup(keys, bounds)
        unknown = assemble(looked_up, is_known, counts, self._missing, self._averaged, vectors)
        return numbers, vectors, unknown

    def history(self, packed: Packed, vectors: np.ndarray) -> RowHistory | None:
        """For as many rows as `vectors` has. A user's rows are looked up once for all of them."""
        if self.histories is None:
            return None
        stored, columns, length = self.histories
        users, items = np.full((2, len(vectors)), NO_KEY)
        for keys, name in zip((users, items), columns, strict=True):
            rows, present = packed.first_keys(self._id_columns.index(name))
            keys[rows] = present
        keys, signals = stored.earlier(stored.spans(users), items, length)
        _, firsts, owners = np.unique(users, return_index=True, return_inverse=True)
        keys, table = keys[firsts], self._tables.index(columns.item)
        wanted = keys[keys != NO_KEY]
        bounds = len(wanted) * (np.arange(len(self._tables) + 1) > table)
        earlier = np.zeros((*keys.shape, vectors.shape[-1]), np.float32)
        earlier[keys != NO_KEY] = self._lookup(wanted, bounds)[0]
        return RowHistory(vectors[:, table], earlier[owners], signals)


def _logits(
    model: RankingModel, numbers: jax.Array, vectors: jax.Array, history: RowHistory | None
) -> jax.Array:
    return row_logits(model, numbers, vectors, history).reshape(len(vectors), -1)
