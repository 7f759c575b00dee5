"""Settings: TOML files and dotted overrides, checked against frozen dataclasses."""

import contextlib
import dataclasses
import math
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from recpod.errors import RecpodError, quote, suggest

SECTIONS = ("data", "items", "users", "model", "train", "hardware")

Sections = dict[str, dict[str, Any]]
T = TypeVar("T")

_TYPES_IN_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def bounded(
    default: Any, low: float | None = None, *, above: float | None = None, below: float = math.inf
) -> Any:
    """A numeric field that `build` holds to `low <= value`, `above < value` and `value < below`."""
    return dataclasses.field(default=default, metadata={"bounds": (low, above, below)})


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, str]:
    """Split each `a.b=value`. Values stay text until the field's type is known."""
    parsed = {}
    for assignment in assignments or ():
        path, equals, value = assignment.partition("=")
        if not equals:
            raise RecpodError(f"--set {quote(assignment)} needs a value, as in train.epochs=5.")
        parsed[path.strip()] = value
    return parsed


def gather(file: str | os.PathLike[str] | None, *overrides: Mapping[str, Any]) -> Sections:
    """Settings by section. Each layer, dotted or nested, wins over the ones before it."""
    sections: Sections = {name: {} for name in SECTIONS}
    from_file = {} if file is None else _read_toml(Path(file))
    for layer in (from_file, *overrides):
        if not isinstance(layer, Mapping):
            raise RecpodError(
                f'settings must be a dict, as in {{"train.epochs": 5}}, not {quote(layer)}.'
            )
        for path, value in _flatten(layer):
            section, _, name = path.partition(".")
            if section not in sections or not name:
                raise RecpodError(
                    f"Unknown setting {quote(path)}: a setting is a section, a dot and a name, "
                    f"as in train.epochs. {suggest(section, SECTIONS)}"
                )
            sections[section][name] = value
    return sections


def build(cls: type[T], values: Mapping[str, Any], section: str) -> T:
    """An instance of the dataclass `cls`. An unknown key, or a value out of range, is an error."""
    hints = typing.get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    checked = {}
    for name, value in values.items():
        path = f"{section}.{name}"
        if name not in fields:
            hint = suggest(name, fields) if fields else "This model has no settings."
            raise RecpodError(f"Unknown setting {quote(path)}. {hint}")
        try:
            checked[name] = _convert(value, hints[name])
            if "bounds" in fields[name].metadata:
                _check_bounds(checked[name], *fields[name].metadata["bounds"])
        except ValueError as wanted:
            raise RecpodError(f"{path} must be {wanted}, not {quote(value)}.") from None
    return cls(**checked)


def with_defaults(config: T, **defaults: Any) -> T:
    """`config` with each of these fields filled in where the user left it unset."""
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **unset)  # type: ignore[type-var]


def seconds_of(text: str, setting: str) -> int:
    """A duration such as `30m`, in seconds. `setting` names it in the error."""
    units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?) ?([a-z]+)", text.strip())
    if not (match and match[2] in units):
        raise RecpodError(
            f"{setting} must be a time such as 90s, 30m, 12h or 7d, not {quote(text)}."
        )
    return round(float(match[1]) * units[match[2]])


def decode_text_file(raw: bytes, errors: str = "strict") -> str:
    """A small file as editors save it: UTF-8, or UTF-16 with a byte order mark."""
    is_utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
    return raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def parse_scalar(text: str) -> bool | int | float | str:
    """The number or truth value that `text` spells, or else `text` itself."""
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            number = kind(text)
            if math.isfinite(number):
                return number
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text_file(path.read_bytes()))
    except OSError as error:
        raise RecpodError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RecpodError(f"{path} is not valid TOML: {error}.") from None


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _convert(value: object, hint: Any) -> Any:
    """`value` as the type `hint`. The ValueError says what the setting takes."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return None if value is None else _convert(value, typing.get_args(hint)[0])
    item_type = hint
    if typing.get_origin(hint) in (tuple, list):
        item_type = typing.get_args(hint)[0]
        value = [_parse(item, item_type) for item in _items(value)]
    else:
        value = _parse(value, hint)
    try:
        return msgspec.convert(value, hint)
    except (msgspec.ValidationError, UnicodeError) as error:
        if typing.get_origin(item_type) is Literal:
            raise ValueError("one of " + ", ".join(map(str, typing.get_args(item_type)))) from None
        wanted = _TYPES_IN_WORDS.get(item_type, f"of the type {hint} ({error})")
        raise ValueError(wanted) from None


def _items(value: object) -> Iterable[object]:
    """A list may also be given as one item, or as text such as `8,4` or `[8, 4]`."""
    if isinstance(value, str):
        words = value.strip().removeprefix("[").removesuffix("]").split(",")
        return [word.strip().strip("\"'") for word in words if word.strip()]
    return value if isinstance(value, list | tuple) else [value]


def _parse(value: object, hint: Any) -> object:
    """A scalar is read from its text, so that flags, NumPy's numbers and paths are all alike."""
    if value is None or isinstance(value, list | tuple):
        return value
    if typing.get_origin(hint) is Literal:
        hint = type(typing.get_args(hint)[0])
    if hint in (bool, int, float):
        return parse_scalar(str(value))
    return str(value) if hint is str else value


def _check_bounds(value: Any, low: float | None, above: float | None, below: float) -> None:
    if value is None:
        return
    for number in value if isinstance(value, tuple) else [value]:
        if low is not None and number < low:
            raise ValueError(f"at least {low}")
        if above is not None and number <= above:
            raise ValueError(f"above {above}")
        if number >= below:
            raise ValueError(f"below {below}")
