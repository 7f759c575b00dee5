"""Items' attributes in training. An item's vector is its row plus a linear map of its attributes.

The sum is what is exported, so neither a model nor the server knows of attributes. In each step
some items go without their rows, which teaches the map to stand alone for an item that has none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from recpod.data.items import ItemFile
from recpod.keys.ids import mix
from recpod.schema import RESERVED_ROWS, AnyArray
from recpod.tasks.next_item.objective import NextItem
from recpod.tasks.next_item.recommender import ITEMS
from recpod.training.feed import Rows
from recpod.training.step import Trained

WEIGHT = "attributes"
"""The map's name among the dense weights."""
_WITHOUT_ROW = 10
"""One item in so many."""


class Inputs(NamedTuple):
    weights: AnyArray
    rest: Any
    attributes: dict[str, AnyArray]  # by feature, like the next
    has_row: dict[str, AnyArray]


class WithAttributes:
    """`NextItem` over such vectors. See `Objective`. It is its own `Batches`.

    `keys` are the catalogue's, of which only the first have rows.
    """

    def __init__(self, plain: NextItem, items: ItemFile, keys: np.ndarray) -> None:
        assert items.numbers is not None
        self._plain, self._numbers = plain, items.numbers
        self._places = np.append(np.full(RESERVED_ROWS, -1), items.index.find(keys))
        self.tables, self.features, self.batches = plain.tables, plain.features, self
        self.targets_per_row, self.logits_per_row = plain.targets_per_row, plain.logits_per_row
        self.rows, self.steps_per_epoch = plain.batches.rows, plain.batches.steps_per_epoch
        self.create_model: Callable[[nnx.Rngs], Any] = self._create
        self.shape = self._numbers.shape[1], self.tables[0].width

    def batch(self, step: int, share: range | None = None) -> tuple[Rows, Inputs]:
        rows, rest = self._plain.batches.batch(step, share)
        each = {n: np.broadcast_to(r, (len(rest.weights), r.shape[1])) for n, r in rows.items()}
        has_row = {
            name: mix(own.ravel() + np.int64(step << 32)).reshape(own.shape) % _WITHOUT_ROW > 0
            for name, own in each.items()
        }
        attributes = {name: self._numbers[self._places[own]] for name, own in each.items()}
        return rows, Inputs(rest.weights, rest, attributes, has_row)

    def loss(self, model: Any, vectors: dict[str, jax.Array], inputs: Inputs) -> jax.Array:
        weight = getattr(model, WEIGHT)[...]
        summed = {
            name: own * inputs.has_row[name][: len(own), :, None]
            + inputs.attributes[name][: len(own)].astype(weight.dtype) @ weight
            for name, own in vectors.items()
        }
        return self._plain.loss(model, summed, inputs.rest)

    def mapped(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The attributes' part of these rows' vectors."""
        return self._numbers[self._places[rows]].astype(np.float32) @ weight

    def summed(self, trained: Trained) -> Trained:
        weight, size = np.asarray(getattr(trained.model, WEIGHT)[...]), self.tables[0].rows

        def read(wanted: Any) -> dict[str, np.ndarray]:
            found = trained.read({name: np.minimum(own, size - 1) for name, own in wanted.items()})
            if ITEMS in wanted:
                rows = wanted[ITEMS]
                found[ITEMS] = found[ITEMS] * (rows < size)[..., None] + self.mapped(rows, weight)
            return found

        return trained._replace(read=read)

    def _create(self, rngs: nnx.Rngs) -> Any:
        model = self._plain.create_model(rngs)
        setattr(model, WEIGHT, nnx.Param(nnx.initializers.normal(0.01)(rngs(), self.shape)))
        return model
