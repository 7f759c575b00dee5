"""A model and its catalogue at one moment. A change makes a new state, so nothing needs a lock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from recpod.data.events.histories import Catalogue
from recpod.keys.ids import keys_of
from recpod.keys.index import KeyIndex
from recpod.tasks.next_item.live.attributes import Attributes
from recpod.tasks.next_item.scoring.fitted import FittedScorer
from recpod.tasks.next_item.scoring.scorer import SequenceScorer

ItemChange = tuple[pa.Array, pa.Table]
"""Distinct ids, and a row of text for each."""
Encode = Callable[[pa.Table], tuple[np.ndarray, np.ndarray]]
"""As `NewItemEncoder.vectors`."""


@dataclass(frozen=True, eq=False)
class ModelState:
    """Items that were added after training follow the bundle's, and keep their positions."""

    catalogue: Catalogue
    attributes: Attributes
    scorer: SequenceScorer | FittedScorer
    trained_items: int

    def readable(self, positions: np.ndarray) -> np.ndarray:
        """With -1 for each added item that has no vector, which a history must do without."""
        is_described = self.scorer.is_described
        if is_described.all():
            return positions
        is_added = positions >= self.trained_items
        is_blank = is_added & ~is_described[(positions - self.trained_items).clip(min=0)]
        return np.where(is_blank, -1, positions)

    def ids_at(self, positions: np.ndarray) -> pa.Array:
        """Null for -1."""
        return self.catalogue.ids.take(pa.array(positions, mask=positions < 0))

    def titles_at(self, positions: np.ndarray) -> pa.Array | None:
        titles = self.attributes.titles
        return None if titles is None else titles.take(pa.array(positions, mask=positions < 0))

    def with_items(self, changes: Sequence[ItemChange], encode: Encode | None) -> "ModelState":
        """An added item gets its vector from all that is known of it by now."""
        catalogue = _extended(self.catalogue, pa.concat_arrays([ids for ids, _ in changes]))
        size, scorer = len(catalogue.ids), self.scorer
        if size > len(self.catalogue.ids):
            scorer = scorer.with_more_items(size - len(self.catalogue.ids))
        placed = [(catalogue.find(ids), cells) for ids, cells in changes]
        attributes = self.attributes.changed(size, placed)
        changed = np.unique(np.concatenate([positions for positions, _ in placed]))
        added = changed[changed >= self.trained_items]
        if encode and len(cells := attributes.cells_at(added)):
            assert isinstance(scorer, SequenceScorer)
            scorer = scorer.with_vectors(added, *encode(cells))
        return ModelState(catalogue, attributes, scorer, self.trained_items)

    def after_visits(self, ids: pa.Array) -> "ModelState":
        """An item that the catalogue lacks is passed over, since anyone may name one."""
        positions = self.catalogue.find(ids)
        known = positions[positions >= 0]
        return replace(self, scorer=self.scorer.after_visits(known)) if len(known) else self


def _extended(catalogue: Catalogue, ids: pa.Array) -> Catalogue:
    keys = keys_of(ids)
    _, firsts = np.unique(keys, return_index=True)
    new = np.sort(firsts[catalogue.index.find(keys[firsts]) < 0])
    if not len(new):
        return catalogue
    return Catalogue(
        pa.concat_arrays([catalogue.ids, ids.take(new).cast(catalogue.ids.type)]),
        KeyIndex(np.append(catalogue.index.keys, keys[new])),
        np.pad(catalogue.counts, (0, len(new))),
    )
