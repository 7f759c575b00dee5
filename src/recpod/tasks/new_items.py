"""Vectors for items that a trained model has never seen, from their attributes alone."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import safetensors.numpy

from recpod.bundle.format import Bundle
from recpod.data.attributes.featurizer import Featurizer

FILE = "attributes.safetensors"


def to_arrays(
    featurizer: Featurizer, weight: np.ndarray, table: str, has_unknown_row: bool
) -> dict[str, np.ndarray]:
    """What `FILE` holds. If it `has_unknown_row`, a new item has the table's row of unknown ids."""
    facts = np.frombuffer(json.dumps([table, has_unknown_row]).encode(), np.uint8)
    return featurizer.to_arrays() | {"weight": weight, "table": facts}


@dataclass(frozen=True)
class NewItemEncoder:
    featurizer: Featurizer
    weight: np.ndarray
    """The learned map from an item's numbers to its vector."""
    offset: np.ndarray
    """What stands in for the row that a new item lacks."""

    @staticmethod
    def of_bundle(bundle: Bundle) -> "NewItemEncoder | None":
        """None if the bundle has no attribute map. It loads no sentence model."""
        if FILE not in bundle.manifest["files"]:
            return None
        arrays = safetensors.numpy.load_file(bundle.path / FILE)
        table, has_unknown_row = json.loads(arrays["table"].tobytes())
        entry = next(entry for entry in bundle.manifest["tables"] if entry["name"] == table)
        offset = bundle.reserved(entry)["unknown"] * np.float32(has_unknown_row)
        return NewItemEncoder(Featurizer.from_arrays(arrays), arrays["weight"], offset)

    def warm(self) -> None:
        """Load the sentence model, if there is one. An error says why it cannot be had."""
        if self.featurizer.text:
            self.featurizer.text.encode(pa.array(["warm"], pa.large_string()))

    def vectors(self, cells: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Each item's float32 row of the item table, and whether its attributes say anything.

        The columns are named as in the item file, but for `title`. Their cells are typed, or are
        text with `|` between several values.
        """
        numbers = self.featurizer.rows_of_new_items(cells).astype(np.float32)
        # Unlike BLAS, `einsum` rounds a row alike in any batch.
        vectors = self.offset + np.einsum("ni,ij->nj", numbers, self.weight)
        return vectors, np.count_nonzero(numbers, axis=1) > 0
