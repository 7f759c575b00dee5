"""Training batches for ranking models. Each is a function of the data, the seed and the step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recpod.data.rows.labelled import BLOCK, HISTORY, Cells, Features, LabelledRows
from recpod.data.rows.transforms import Transforms
from recpod.data.shuffling import by_epoch, shuffle
from recpod.io.spool import Spool, parts, slices
from recpod.keys.index import KeyIndex
from recpod.keys.mapped import fetch_ahead
from recpod.schema import MISSING, NO_KEY, PADDING, UNKNOWN, AnyArray
from recpod.tasks.rows.scoring.histories import RowHistories
from recpod.tasks.vocabulary import table_rows

ONE_HOT = ""
"""The feature that holds all columns with one id in a cell. No column can have this name."""


class RowInputs(NamedTuple):
    weights: AnyArray
    numbers: AnyArray
    labels: AnyArray  # with several, `[rows, labels]`, and each amount over its mean
    penalties: AnyArray | None  # for each id of `ONE_HOT`: its share of its row's, in this epoch
    history_signals: AnyArray | None


class TrainingHistories(NamedTuple):
    """`spans` and `items` have an entry for each training row."""

    stored: RowHistories
    spans: np.ndarray
    items: np.ndarray
    vocabulary: KeyIndex
    length: int

    def of(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The earlier items as table rows, and their signals."""
        keys, signals = self.stored.earlier(self.spans[:, chosen], self.items[chosen], self.length)
        rows = np.full(keys.shape, PADDING, np.int32)
        rows[keys != NO_KEY] = table_rows(self.vocabulary, keys[keys != NO_KEY])
        return rows, signals


def pad_bags(bags: Cells, width: int) -> np.ndarray:
    """`[cells, width]`, from cells that hold table rows. An empty cell gets `MISSING`."""
    rows = np.full((len(bags.counts), width), PADDING, np.int32)
    rows[:, 0] = MISSING
    rows[np.arange(width) < bags.counts[:, None]] = bags.keys
    return rows


def cells_as_rows(features: Features, vocabularies: Mapping[str, KeyIndex]) -> dict[str, Cells]:
    """Each table's cells, with rows in place of keys."""
    cells = features.cells
    return {
        table: Cells(table_rows(vocabulary, cells[table].keys), cells[table].counts)
        for table, vocabulary in vocabularies.items()
    }


def encode(
    rows: LabelledRows,
    positions: np.ndarray,
    transforms: Transforms,
    vocabularies: Mapping[str, KeyIndex],
    units: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, dict[str, Cells], np.ndarray, np.ndarray | None]:
    """These rows as `RowBatches` takes them. All but a row's bags is one record: one read.

    Each label is divided by its unit, and the weights by their mean.
    """
    mean_weight = 1.0
    if rows.weights is not None:
        total = sum(float(rows.weights[part].sum(dtype=np.float64)) for part in parts(positions))
        mean_weight = total / len(positions)
    single = [table for table, pooling in transforms.tables.items() if not pooling]
    bags = {t: Spool(rows.scratch, np.int32) for t, pooling in transforms.tables.items() if pooling}
    fields = {"numbers": ("f4", len(transforms.numeric)), "one_hot": ("i4", len(single))}
    fields |= {"firsts": ("i8", len(bags)), "counts": ("i4", len(bags))}
    fields = {
        "labels": ("f4", len(units)),
        "weight": ("f4", int(rows.weights is not None)),
    } | fields
    record_type = np.dtype([(n, dtype, (size,)) for n, (dtype, size) in fields.items()], align=True)
    records, filled = Spool(rows.scratch, record_type), np.zeros(len(bags), np.int64)
    for part in parts(positions, BLOCK):
        features, block = (
            transforms.apply(rows.features.take(part)),
            np.zeros(len(part), record_type),
        )
        cells = cells_as_rows(features, vocabularies)
        block["labels"], block["numbers"] = rows.labels_at(part) / units, features.numbers
        if rows.weights is not None:
            block["weight"][:, 0] = rows.weights[part] / mean_weight
        for column, table in enumerate(single):
            block["one_hot"][:, column] = pad_bags(cells[table], 1)[:, 0]
        for column, (table, keys) in enumerate(bags.items()):
            table_cells = cells[table]
            block["firsts"][:, column], block["counts"][:, column] = (
                filled[column] + table_cells.firsts,
                table_cells.counts,
            )
            keys.append(table_cells.keys)
            filled[column] += len(table_cells.keys)
        records.append(block)
    whole = records.finish()
    pooled = {
        table: Cells(keys.finish(), whole["counts"][:, column], whole["firsts"][:, column])
        for column, (table, keys) in enumerate(bags.items())
    }
    labels = whole["labels"] if len(units) > 1 else whole["labels"][:, 0]
    weights = None if rows.weights is None else whole["weight"][:, 0]
    return whole["numbers"], whole["one_hot"], pooled, labels, weights


class RowBatches:
    """Every row once an epoch, in a new order. The last batch is filled up with weight 0."""

    def __init__(
        self,
        numbers: np.ndarray,
        one_hot: np.ndarray,
        bags: dict[str, Cells],
        labels: np.ndarray,
        weights: np.ndarray | None = None,
        *,
        batch_size: int,
        seed: int,
        penalties: Sequence[np.ndarray] = (),
        histories: TrainingHistories | None = None,
    ) -> None:
        self._numbers, self._one_hot, self._bags, self._labels = numbers, one_hot, bags, labels
        self._weights, self._histories = weights, histories
        self._widths = {name: max(int(cells.counts.max()), 1) for name, cells in bags.items()}
        self._order = by_epoch(lambda epoch: shuffle(len(labels), [seed, epoch]))
        self._penalties = penalties
        self.rows = min(batch_size, len(labels))
        self.steps_per_epoch = -(-len(labels) // self.rows)

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], RowInputs]:
        """Table rows by feature, and the rest of what the loss needs, for a share of its rows."""
        places = np.arange(share.start, share.stop) if share else np.arange(self.rows)
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.rows
        real = min(self.rows, len(self._labels) - first)
        chosen = self._order(epoch)(first + places % real)
        fetch_ahead(self._labels, chosen)  # and with a label, the rest of its record
        for bags in self._bags.values():
            bags.fetch_ahead(chosen)
        rows = {n: pad_bags(self._bags[n].take(chosen), width) for n, width in self._widths.items()}
        if self._one_hot.shape[1]:
            rows[ONE_HOT] = self._one_hot[chosen]
        weights = (places < real).astype(np.float32)
        if self._weights is not None:
            weights *= self._weights[chosen]
        shares = [penalty[rows[ONE_HOT][:, table]] for table, penalty in enumerate(self._penalties)]
        penalties, signals = np.stack(shares, 1) if shares else None, None
        if self._histories:
            rows[HISTORY], signals = self._histories.of(chosen)
        numbers, labels = self._numbers[chosen], self._labels[chosen]
        return rows, RowInputs(weights, numbers, labels, penalties, signals)


def penalty_shares(penalty: float, rows: np.ndarray, trained_rows: int) -> np.ndarray:
    """For each row of a table, what one use of it pays, so that an epoch's uses pay `penalty`.

    Ids past the `trained_rows` are known only by their attributes, and use the unknown row.
    """
    counts = np.zeros(max(rows.max(), UNKNOWN) + 1, np.int64)
    for part in slices(len(rows)):
        np.add.at(counts, rows[part], 1)
    counts[trained_rows:] = counts[UNKNOWN] = counts[UNKNOWN] + counts[trained_rows:].sum()
    return penalty / np.maximum(counts, 1).astype(np.float32)
