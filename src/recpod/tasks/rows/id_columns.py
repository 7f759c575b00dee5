"""Which columns of labelled rows are the item and the user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from recpod.bundle.format import Bundle
from recpod.data.dataset import Dataset
from recpod.io import column_names
from recpod.io.roles import Roles
from recpod.io.settings import DataConfig


def find_item_column(
    roles: Roles, config: DataConfig, columns: Sequence[Mapping[str, Any]]
) -> str | None:
    """That of an item file, and of withdrawals."""
    return _find("item", config.item_col, roles, columns)


def find_user_column(
    roles: Roles, config: DataConfig, columns: Sequence[Mapping[str, Any]]
) -> str | None:
    return _find("user", config.user_col, roles, columns)


def _find(
    role: str, named: str | None, roles: Roles, columns: Sequence[Mapping[str, Any]]
) -> str | None:
    """The column of ids that a setting names, or else the only one whose name suggests the role."""
    names = [column["name"] for column in columns]
    if named is None:
        suggested = column_names.candidates(role, list(roles.categorical))
        return suggested[0] if len(suggested) == 1 else None
    if named not in names and named.isdecimal() and int(named) < len(names):
        named = names[int(named)]
    return named if named in roles.categorical else None


def with_earlier_item_column(dataset: Dataset, earlier: Bundle) -> Dataset:
    """A position that a warm start inherits means the column that it meant in the earlier data."""
    config, roles = dataset.config, dataset.roles
    if config.item_col != earlier.manifest["data"]["item_col"]:
        return dataset
    meant = find_item_column(roles, config, earlier.manifest["source_columns"])
    if meant == find_item_column(roles, config, dataset.columns):
        return dataset
    return replace(dataset, config=replace(config, item_col=meant))
