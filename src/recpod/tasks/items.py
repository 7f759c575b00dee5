"""An item file in training. An item's vector is its row plus a linear map of its attributes.

The sum is what is exported, so no model knows of attributes. In each step
some items go without their rows, which teaches the map to stand alone for an item that has none.
Labelled rows have a table of users too, to which a user file is joined in the same way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from recpod.data.items import ItemFile
from recpod.errors import RecpodError, quote
from recpod.keys.ids import mix
from recpod.schema import RESERVED_ROWS, UNKNOWN, AnyArray, Feature
from recpod.tasks import new_items
from recpod.training.feed import Batches
from recpod.training.step import Objective, TrainedModel
from recpod.training.warm_start.pretrained import InitialWeights

ATTRIBUTE_MAP = "attributes"
MAP_NAMES = {"item": ATTRIBUTE_MAP, "user": "user_attributes"}
"""Each map's name among the dense weights, by the role of its file."""
HALF_COUNT = 8
"""An item with so many events is served with half of its row."""
_WITHOUT_ROW = 10
"""One item in so many."""
_MOST_COMPILED_NUMBERS, _SAMPLED_ITEMS = 1 << 24, 2000


def row_shares(counts: np.ndarray) -> np.ndarray:
    """How much of each trained row is served. The row of a rare item has mostly learned its few
    events by heart, so such an item is moved towards the vector of its attributes."""
    events = counts.clip(min=1)
    return (events / (events + HALF_COUNT)).astype(np.float32)


def rows_alone(feature: str) -> tuple[str, str]:
    """The key of a feature's vectors without attributes, among those that a loss is given."""
    return feature, "rows alone"


def check_shares_ids(file: ItemFile, keys: np.ndarray, example_id: str | None) -> None:
    if not (file.index.find(keys) >= 0).any():
        role = file.role
        theirs = "" if example_id is None else f", and the log's like {quote(example_id)}"
        raise RecpodError(
            f"--{role}s has none of the log's {role}s. Its ids are like "
            f"{quote(file.ids[0].as_py())}{theirs}. See {role}s.{role}_col."
        )


def describe_users(file: ItemFile, keys: np.ndarray) -> str:
    lacking = int((file.index.find(keys) < 0).sum())
    note = f"The users' attributes: {_kinds(file)}."
    return f"{note} The user file lacks {lacking:,} of the data's users." if lacking else note


def _kinds(file: ItemFile) -> str:
    return ", ".join(f"{name} ({kind})" for name, kind in list(file.kinds.items())[:20]) or "none"


@dataclass(frozen=True)
class JoinedItems:
    """An item file, matched with the table that holds the items."""

    file: ItemFile
    table: str
    trained_keys: np.ndarray
    added: np.ndarray
    """The file's rows that have attributes and no trained row. They follow the trained ones."""

    @staticmethod
    def of(
        file: ItemFile,
        table: str,
        trained_keys: np.ndarray,
        data_keys: np.ndarray,
        example_id: str | None,
    ) -> "JoinedItems":
        check_shares_ids(file, data_keys, example_id)
        is_described = file.numbers is not None and file.numbers[:-1].any(1)
        is_added = ~np.isin(file.index.keys, trained_keys) & is_described
        return JoinedItems(file, table, trained_keys, np.flatnonzero(is_added))

    @property
    def keys(self) -> np.ndarray:
        return np.append(self.trained_keys, self.file.index.keys[self.added])

    def describe(self) -> str:
        file = self.file
        if file.fingerprint is None:
            return f"Items have their titles from the log's column {file.columns['title']!r}."
        lacking = int((file.index.find(self.trained_keys) < 0).sum())
        text = file.featurizer.text if file.featurizer else None
        without_row = int((~np.isin(file.index.keys, self.trained_keys)).sum())
        unknown = without_row - len(self.added) if file.kinds else 0
        titles = "titles" if file.titles else "no titles"
        note = f"The items' attributes: {_kinds(file)}. They have {titles}."
        if lacking:
            note += f" The item file lacks {lacking:,} of the data's items."
        if len(self.added):
            note += f" New items, which are scored by their attributes alone: {len(self.added):,}."
        if unknown:
            note += f" Nothing is known of {unknown:,} more, which count as unknown ids."
        if text and text.source:
            note += f" Text is read by the sentence model {text.method}."
        elif text:
            note += " Text counts by its words. With recpod[text], a sentence model can read it."
        return note


class AttributeInputs(NamedTuple):
    weights: AnyArray
    plain: Any
    """What the objective without attributes takes."""
    attributes: dict[str, AnyArray]
    """By feature, like the next: each item's numbers, or its row in a file that is mapped whole."""
    has_row: dict[str, AnyArray]


class WithAttributes:
    """Any `Objective`, over such vectors. It is its own `Batches`.

    The plain batches may hold rows past the table's end: those of the items that were added. If
    `rare_items_train`, such an item has the row of unknown ids in place of one of its own. That is
    how the row is trained, and it tells the model that the item is rare.
    """

    def __init__(
        self,
        plain: Objective,
        items: JoinedItems,
        rare_items_train: bool,
        shares: np.ndarray | None,
    ) -> None:
        assert items.file.featurizer and items.file.numbers is not None
        self._featurizer, self._shares = items.file.featurizer, shares
        self._plain, self._attributes = plain, items.file.numbers
        self._file_rows = np.append(np.full(RESERVED_ROWS, -1), items.file.index.find(items.keys))
        self.table, self._rare_items_train = items.table, rare_items_train
        self._shape = next(shape for shape in plain.tables if shape.name == items.table)
        self._columns = {
            feature.name: self._columns_of(feature)
            for feature in plain.features
            if items.table in feature.tables
        }
        self.map_name = MAP_NAMES[items.file.role]
        self.map_shape = self._attributes.shape[1], self._shape.width
        self.tables, self.features = plain.tables, plain.features
        self.targets_per_row, self.logits_per_row = plain.targets_per_row, plain.logits_per_row
        self.create_model: Callable[[nnx.Rngs], Any] = self._create_model
        self.batches: Batches[AttributeInputs] = self
        self.rows, self.steps_per_epoch = plain.batches.rows, plain.batches.steps_per_epoch

    def batch(
        self, step: int, share: range | None = None
    ) -> tuple[dict[str, np.ndarray], AttributeInputs]:
        plain_rows, plain = self._plain.batches.batch(step, share)
        rows, attributes, has_row = dict(plain_rows), {}, {}
        lookups = self.rows * sum(rows[n][:, c].shape[1] for n, c in self._columns.items())
        # Where a batch looks up more items than the file has, it is cheaper to map each item once.
        maps_whole_file = (
            len(self._attributes) < lookups and self._attributes.size <= _MOST_COMPILED_NUMBERS
        )
        for name, columns in self._columns.items():
            items = rows[name][:, columns]
            is_trained = items < self._shape.rows
            if not is_trained.all():
                rows[name] = rows[name].copy()
                rows[name][:, columns] = np.where(is_trained, items, UNKNOWN)
            # A feature that the batch shares is repeated, since inputs are divided by row.
            items = np.broadcast_to(items, (len(plain.weights), items.shape[1]))
            draws = mix(items.ravel() + np.int64(step << 32)).reshape(items.shape)
            has_row[name] = ~is_trained | (draws % _WITHOUT_ROW > 0)
            file_rows = self._file_rows[items].astype(np.int32)
            attributes[name] = file_rows if maps_whole_file else self._attributes[file_rows]
        return rows, AttributeInputs(plain.weights, plain, attributes, has_row)

    def loss(self, model: Any, vectors: dict[Any, jax.Array], inputs: AttributeInputs) -> jax.Array:
        weight = getattr(model, self.map_name)[...]
        summed, whole_file = dict(vectors), None
        if all(attributes.ndim == 2 for attributes in inputs.attributes.values()):
            whole_file = self._attributes.astype(weight.dtype) @ weight
        for name, columns in sorted(self._columns.items()):
            count = len(vectors[name])
            learned = vectors[name][:, columns] * inputs.has_row[name][:count, :, None]
            attributes = inputs.attributes[name][:count]
            if whole_file is None:
                mapped = attributes.astype(weight.dtype) @ weight
            else:
                mapped = whole_file[attributes]
            summed[name] = vectors[name].at[:, columns].set(learned + mapped)
            summed.setdefault(rows_alone(name), vectors[name])
        # Only the outer weights are 0 for the rows that fill up a device's share.
        return self._plain.loss(model, summed, inputs.plain._replace(weights=inputs.weights))

    def weight_of(self, trained: TrainedModel) -> np.ndarray:
        return np.asarray(getattr(trained.model, self.map_name)[...], np.float32)

    def summed(self, trained: TrainedModel) -> TrainedModel:
        """The model with the sums as its item table, the added items' included."""
        weight, size = self.weight_of(trained), self._shape.rows

        def read(wanted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            if self.table not in wanted:
                return trained.read(wanted)
            rows = wanted[self.table]
            vectors = trained.read({**wanted, self.table: np.where(rows < size, rows, UNKNOWN)})
            learned = vectors[self.table] * ((rows < size) | self._rare_items_train)[..., None]
            learned[..., :-1] *= self._shares_of(rows)
            return vectors | {self.table: learned + self._mapped(rows, weight)}

        return trained._replace(read=read)

    def files(self, trained: TrainedModel) -> dict[str, dict[str, np.ndarray]]:
        """What the bundle needs to give a later item the vector that `summed` would."""
        weight = self.weight_of(trained)
        arrays = new_items.to_arrays(self._featurizer, weight, self.table, self._rare_items_train)
        return {new_items.FILE: arrays}

    def unlearned_vectors(self, trained: TrainedModel) -> np.ndarray:
        """Those that a sample of the file's items would have without rows of their own."""
        numbers = self._attributes[:: len(self._attributes) // _SAMPLED_ITEMS + 1]
        return numbers.astype(np.float32) @ self.weight_of(trained)

    def continued(self, initial: InitialWeights, weight: np.ndarray) -> InitialWeights:
        """A warm start's first values. The earlier run's vectors are sums, and must be split."""
        sums = initial.starts[self.table]

        def rows(part: slice) -> np.ndarray:
            learned = sums.vectors(part) - self._mapped(sums.rows[part], weight)
            learned[:, :-1] /= self._shares_of(sums.rows[part])
            return learned

        starts = {**initial.starts, self.table: sums._replace(vectors=rows)}
        dense = {**initial.dense, f"dense-{self.map_name}": weight}
        return replace(initial, starts=starts, dense=dense)

    def _shares_of(self, rows: np.ndarray) -> np.ndarray | float:
        """For all but the last column, which is a bias. An item without attributes keeps all."""
        if self._shares is None:
            return 1.0
        is_described = self._attributes[self._file_rows[rows]].any(-1)
        trained = (rows - RESERVED_ROWS).clip(0, len(self._shares) - 1)
        return np.where(is_described, self._shares[trained], 1)[..., None]

    def _mapped(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return self._attributes[self._file_rows[rows]].astype(np.float32) @ weight

    def _columns_of(self, feature: Feature) -> slice:
        """The part of a feature's second axis that holds items."""
        if len(feature.tables) == 1:
            return slice(None)
        column = feature.tables.index(self.table)
        return slice(column, column + 1)

    def _create_model(self, rngs: nnx.Rngs) -> Any:
        model = self._plain.create_model(rngs)
        weight = nnx.initializers.normal(0.01)(rngs(), self.map_shape)
        setattr(model, self.map_name, nnx.Param(weight))
        return model


def other_attributes(earlier_run: str, role: str, had: bool, has: bool) -> RecpodError:
    """The error of a warm start whose attributes of items or users are not the earlier run's."""
    if not has:
        return RecpodError(
            f"This warm start needs the {role}s' attributes, which {earlier_run} learned from. "
            f"Give the file again with --{role}s."
        )
    if not had:
        return RecpodError(
            f"A warm start cannot add attributes of {role}s, and {earlier_run} has none. Leave "
            f"--{role}s out, or train a new run."
        )
    return RecpodError(
        f"The file of --{role}s has other attributes than {earlier_run} learned from. Give it the "
        "same columns, or train a new run."
    )
