"""What users are told when something goes wrong."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class RecpodError(Exception):
    """A mistake that you can put right. The message names the cause and the remedy."""

    with_flags: str | None = None
    """The message for the command line, once a Python call has put its arguments in the other."""


class TrainingDivergedError(RecpodError):
    """A `RecpodError` that says that a loss, a weight or a score was not finite."""


class TrainingStoppedError(RecpodError):
    """A `RecpodError` that says that SIGTERM stopped a run. Repeat the call to resume the run."""


class WriteError(RecpodError):
    """A folder is read-only or full. The data that was being read is not at fault."""


class TooLargeError(RecpodError):
    """Training does not fit a device. `needed` is the bytes that it needs there, if known."""

    def __init__(self, message: str, needed: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed


def nearest(number: float, choices: Iterable[int]) -> list[int]:
    """The closest choice below `number` and the closest above it, where they exist."""
    ordered = sorted(choices)
    below = [choice for choice in ordered if choice <= number]
    above = [choice for choice in ordered if choice > number]
    return below[-1:] + above[:1]


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else the list."""
    known = list(choices)
    by_lower = {choice.lower(): choice for choice in known}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    more = f" and {len(known) - 40} more" if len(known) > 40 else ""
    return f"Choose from: {', '.join(known[:40])}{more}."


def quote(value: object, most: int = 80) -> str:
    """A user's value as it appears in a message: escaped, and short."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def import_extra(module: str, extra: str) -> Any:
    """Import a module of an optional extra. If it is missing, the error says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise RecpodError(f"This needs {module}: pip install 'recpod[{extra}]'") from None
