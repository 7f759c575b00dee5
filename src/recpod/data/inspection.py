"""What `recpod inspect` says of the files about a data set's items and users."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from recpod.data.attributes.text import NO_TEXT, WORDS
from recpod.data.dataset import Dataset
from recpod.data.items import read_items
from recpod.data.kinds import kind_of
from recpod.errors import RecpodError, quote
from recpod.io import column_names
from recpod.io.frame import Frame
from recpod.io.roles import find_column
from recpod.io.settings import ItemsConfig


def inspect_side_file(dataset: Dataset, data: Any, config: ItemsConfig) -> dict[str, Any]:
    """Its `rows`, `columns`, `attributes` and `preview`, and how well it matches the data's ids."""
    role = config.role
    column = _column_of(dataset, role)
    if config.text != NO_TEXT:  # a look at the columns needs no sentence model
        config = replace(config, text=WORDS)
    file = read_items(data, config, column, dataset.spellings.get(column))
    keys = kind_of(dataset.roles).keys_of_column(dataset.content, dataset.roles, column)
    matched = int((file.index.find(keys) >= 0).sum())
    if not matched:
        raise RecpodError(
            f"--{role}s has none of the ids in column {column!r}. Its ids are like "
            f"{quote(file.ids[0].as_py())}. See {role}s.{role}_col."
        )
    return {
        "rows": len(file.ids),
        "columns": file.columns,
        "attributes": file.kinds,
        "matched": matched,
        "lacking": len(keys) - matched,
        "preview": file.preview,
    }


def _column_of(dataset: Dataset, role: str) -> str:
    roles, flagged = dataset.roles, getattr(dataset.config, f"{role}_col")
    if column := getattr(roles, role):
        return str(column)
    candidates = column_names.candidates(role, list(roles.categorical))
    if flagged is not None:
        no_rows = pa.table({column["name"]: [] for column in dataset.columns})
        candidates = [find_column(Frame(no_rows, "the data", str), flagged, f"--{role}-col")]
    if len(candidates) != 1 or candidates[0] not in roles.categorical:
        raise RecpodError(
            f"--{role}s needs to know which column of the rows is the {role}'s id. Name it with "
            f"--{role}-col."
        )
    return candidates[0]
