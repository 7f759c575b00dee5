"""Labelled rows as the files of a prepared folder."""

from dataclasses import dataclass

import numpy as np

from recpod.data.rows.labelled import Cells, Features
from recpod.io.roles import Roles
from recpod.keys.mapped import fetch_ahead, release


def record_type(roles: Roles) -> np.dtype:
    """Of a labelled row. A bag's keys are in a file of their column, from its `firsts` on."""
    ids, bags = (len(roles.categorical),), (len(roles.multi_hot),)
    fields = [("keys", "<i8", ids), ("firsts", "<i8", bags), ("sizes", "<i4", bags)]
    return np.dtype([*fields, ("numbers", "<f4", (len(roles.numeric),)), ("present", "u1", ids)])


@dataclass(frozen=True)
class StoredFeatures:
    """See `FeatureSource`."""

    records: np.ndarray
    bags: list[np.ndarray]
    roles: Roles

    def take(self, rows: np.ndarray) -> Features:
        first, stop = int(rows.min(initial=len(self.records))), int(rows.max(initial=-1)) + 1
        together = stop - first <= 2 * len(rows)
        if not together:
            fetch_ahead(self.records, rows)
        own, cells = self.records.take(rows), {}
        release(self.records[first:stop] if together else None)
        for at, name in enumerate(self.roles.categorical):
            present = own["present"][:, at]
            cells[name] = Cells(own["keys"][:, at][present > 0], present.astype(np.int32))
        for at, (name, keys) in enumerate(zip(self.roles.multi_hot, self.bags, strict=True)):
            firsts, sizes = own["firsts"][:, at], own["sizes"][:, at].copy()
            if not together:
                fetch_ahead(keys, firsts, sizes)
            cells[name] = Cells.gathered(keys, firsts, sizes)
            release(keys if together else None)
        return Features(own["numbers"].copy(), cells)
