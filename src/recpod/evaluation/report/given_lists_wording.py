"""The result of `evaluate --lists` in words."""

from collections.abc import Mapping
from typing import Any

from recpod.evaluation.lists import GIVEN, HORIZON
from recpod.evaluation.report.list_wording import ListTable, comparison, period, tables

_NAME = "the given lists"
_COUNTS = {
    "users_without_list": "Test users without a list, who score 0",
    "untested_users": "Users who are not among the test cases, and are left out",
    "unknown_users": "Users whom the run does not know, who are left out",
    "unknown_items": "Items that the run does not know, which keep their places and never hit",
    "duplicates": "Repeats of an item within a list, which count once",
    "rows_left_out": "Rows that have no user or no item, or were skipped",
}


def verdict(result: Mapping[str, Any]) -> list[str]:
    """How the model compares, and when that comparison is fair."""
    horizon = result[HORIZON]
    subject = f"For the next {period(horizon['days'])}, the lists of {result['model']}"
    return [
        comparison(subject, _NAME, result["lead"]),
        f"This is fair only if {_NAME} were made at {horizon['from']}, from earlier events alone. "
        "Lists that were made later have seen the answers, and score too high. That includes "
        "those of `recpod recommend` on this run.",
    ]


def table(result: Mapping[str, Any]) -> ListTable:
    """That of the run's horizon, with the given lists above the model."""
    (of_run,) = tables(result)
    (of_given,) = tables({"model": _NAME, HORIZON: result[HORIZON] | {"parts": {}} | result[GIVEN]})
    return of_run._replace(rows=of_given.rows + of_run.rows[1:])


def notes(result: Mapping[str, Any]) -> list[str]:
    """How the lists were read, and what of them could not be scored."""
    given = result[GIVEN]
    column = given["ordered_by"]
    order = f"by the column {column!r}" if column else "as written, for lack of a rank or a score"
    counts = [f"{label}: {given[key]:,}." for key, label in _COUNTS.items() if given[key]]
    return [f"The given lists are ordered {order}.", *counts]
