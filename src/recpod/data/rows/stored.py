"""Labelled rows as the files of a prepared folder. docs/formats.md describes them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recpod.data.rows.labelled import Cells, Features, LabelledRows
from recpod.io.roles import Roles
from recpod.io.spool import open_array
from recpod.keys.mapped import fetch_ahead, release

RECORDS, LABELS, TIMES, ORDER = "records", "labels", "times", "order"
OTHER_LABELS, WEIGHTS = "other_labels", "weights"


def bag_file(index: int) -> str:
    return f"bag{index}"


def record_type(roles: Roles) -> np.dtype:
    """The record of one row. A bag's keys are in its column's file, from its `firsts` on."""
    ids, bags = (len(roles.categorical),), (len(roles.multi_hot),)
    return np.dtype(
        [
            ("keys", "<i8", ids),
            ("firsts", "<i8", bags),
            ("sizes", "<i4", bags),
            ("numbers", "<f4", (len(roles.numeric),)),
            ("present", "u1", ids),
        ]
    )


def as_files(rows: LabelledRows, roles: Roles) -> dict[str, np.ndarray]:
    """The content of each file, for a folder that holds only these rows."""
    features = rows.features.take(np.arange(len(rows.labels)))
    records = np.zeros(len(rows.labels), record_type(roles))
    records["numbers"] = features.numbers
    files = {RECORDS: records, LABELS: rows.labels}
    for index, name in enumerate(roles.categorical):
        cells = features.cells[name]
        records["present"][:, index] = cells.counts
        records["keys"][cells.counts > 0, index] = cells.keys
    for index, name in enumerate(roles.multi_hot):
        cells = features.cells[name]
        records["firsts"][:, index] = cells.firsts
        records["sizes"][:, index] = cells.counts
        files[bag_file(index)] = cells.keys
    optional = {TIMES: rows.times, OTHER_LABELS: rows.other_labels, WEIGHTS: rows.weights}
    return files | {name: array for name, array in optional.items() if array is not None}


def open_rows(folder: Path, roles: Roles, scratch: Path) -> LabelledRows:
    bags = [open_array(folder / bag_file(index), "<i8") for index in range(len(roles.multi_hot))]
    features = StoredFeatures(open_array(folder / RECORDS, record_type(roles)), bags, roles)
    times = open_array(folder / TIMES, "<i8") if roles.time else None
    order = open_array(folder / ORDER, "<i8") if (folder / ORDER).exists() else None
    labels, others = open_array(folder / LABELS, "<f4"), None
    if roles.other_labels:
        others = open_array(folder / OTHER_LABELS, "<f4").reshape(len(labels), -1)
    weights = open_array(folder / WEIGHTS, "<f4") if roles.weight else None
    return LabelledRows(features, labels, times, scratch, order, others, weights)


@dataclass(frozen=True)
class StoredFeatures:
    """A `FeatureSource` over mapped files."""

    records: np.ndarray
    bags: list[np.ndarray]
    roles: Roles

    def take(self, rows: np.ndarray) -> Features:
        """Rows that lie close together leave memory again. Scattered ones are fetched ahead."""
        first = int(rows.min(initial=len(self.records)))
        stop = int(rows.max(initial=-1)) + 1
        is_scattered = stop - first > 2 * len(rows)
        if is_scattered:
            fetch_ahead(self.records, rows)
        records = self.records.take(rows)
        if not is_scattered:
            release(self.records[first:stop])
        cells = {}
        for index, name in enumerate(self.roles.categorical):
            present = records["present"][:, index]
            cells[name] = Cells(records["keys"][:, index][present > 0], present.astype(np.int32))
        for index, (name, keys) in enumerate(zip(self.roles.multi_hot, self.bags, strict=True)):
            firsts, sizes = records["firsts"][:, index], records["sizes"][:, index].copy()
            if is_scattered:
                fetch_ahead(keys, firsts, sizes)
            cells[name] = Cells.gathered(keys, firsts, sizes)
            if not is_scattered:
                release(keys)
        return Features(records["numbers"].copy(), cells)
