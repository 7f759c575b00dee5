"""docs/reference/settings.md, from the dataclasses of settings and their fields' docstrings."""

import ast
import dataclasses
import math
import types
import typing
from collections import defaultdict
from typing import Any, Literal

from recpod.hardware.settings import HardwareConfig
from recpod.io.settings import _FOR_ITEM_FILES, DataConfig, ItemsConfig, UsersConfig
from recpod.models.registry import MODELS
from recpod.training.settings import TrainConfig
from reference_pages import source
from reference_pages.page import Page, in_words, names_in_words

_INTRODUCTION = """
Give a setting as `--set train.epochs=5`, in a TOML file with `--config`, or in Python as
`settings={"train.epochs": 5}`. A flag overrides `--set`, which overrides the file, which overrides
a preset. An unknown name or a value out of range is an error. On the command line, separate the
values of a list with commas, as in `--set model.top=256,64`.

```toml
[model]
width = 128

[train]
negatives = 512
```
"""
_MODELS_INTRODUCTION = """
The `model.` settings depend on the model. [Models](../models.md) explains what each part does.

Several defaults depend on whether the log is *sparse*, which means that it has fewer than 50
training targets per item. A default that is *tuned* is chosen on the validation data: one setting
at a time moves along a short list of values for as long as the score rises.
"""
_TYPES = {bool: "true or false", int: "integer", float: "number", str: "text"}
_LISTS = {int: "integers", float: "numbers", str: "strings"}


def build() -> Page:
    page = Page("Settings", _INTRODUCTION)
    _add_section(page, "data", DataConfig)
    _add_side_file(page, ItemsConfig)
    _add_side_file(page, UsersConfig)
    _add_models(page)
    _add_section(page, "train", TrainConfig)
    _add_section(page, "hardware", HardwareConfig)
    return page


def _add_section(page: Page, section: str, config: type) -> None:
    page.add(f"## {section}", page.describe(section, _docstring(config)))
    page.add_list(_entries(page, section, config).values())


def _add_side_file(page: Page, config: type[ItemsConfig]) -> None:
    """A file of items or of users takes only some of the settings that its class inherits."""
    section = f"{config.role}s"
    page.add(f"## {section}", page.describe(section, _docstring(config)))
    entries = _entries(page, section, config)
    inherited = DataConfig.__dataclass_fields__
    id_column = f"**`{section}.{config.role}_col`** (text). The column of {config.role} ids."
    page.add_list(
        [f"{id_column} Default: detected."]
        + [entry for name, entry in entries.items() if name not in inherited]
    )
    shared = names_in_words(f"{section}.{name}" for name in _FOR_ITEM_FILES)
    page.add(f"These settings work like the `data.` settings of the same names: {shared}.")


def _add_models(page: Page) -> None:
    page.add("## model", _MODELS_INTRODUCTION.strip())
    rows = []
    models_by_entry: dict[str, list[str]] = defaultdict(list)
    for model, spec in MODELS.items():
        entries = _entries(page, "model", spec.config)
        rows.append([f"`{model}`", ", ".join(f"`{name}`" for name in entries) or "none"])
        for entry in entries.values():
            models_by_entry[entry].append(model)
    page.add_table(["model", "settings"], rows)
    page.add_list(
        f"{entry} Used by {names_in_words(models)}."
        for entry, models in sorted(models_by_entry.items())
    )


def _definition(config: type) -> source.Definition:
    definition = source.find(config.__module__, config.__name__)
    assert definition
    return definition


def _docstring(config: type) -> str | None:
    return ast.get_docstring(_definition(config).node)


def _entries(page: Page, section: str, config: type) -> dict[str, str]:
    """A docstring gives its own `Default:` if the default depends on the data or the hardware."""
    hints, written = typing.get_type_hints(config), source.fields(_definition(config))
    entries = {}
    for field in dataclasses.fields(config):
        name = f"{section}.{field.name}"
        meaning = page.describe_inline(name, written[field.name].docstring)
        if "Default:" not in meaning:
            meaning += f" Default: {_default(field.default)}."
        kind = _type(hints[field.name])
        if "bounds" in field.metadata:
            kind += f", {_bounds(*field.metadata['bounds'])}"
        entries[field.name] = f"**`{name}`** ({kind}). {meaning}"
    return entries


def _type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _type(arguments[0])
    if origin is Literal:  # typing's cache can reorder the choices, so they are sorted
        return names_in_words(sorted(arguments), "or")
    return f"list of {_LISTS[arguments[0]]}" if origin is tuple else _TYPES[hint]


def _bounds(low: float | None, above: float | None, below: float) -> str:
    bounds = {"at least": low, "above": above, "below": None if below == math.inf else below}
    return in_words(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)


def _default(value: object) -> str:
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple):
        return f"`{','.join(map(str, value))}`"
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"
