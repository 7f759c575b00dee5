"""Every task by name, and the task of a bundle or of a data set. It loads without JAX."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recpod.bundle.format import Bundle, find_bundle
from recpod.errors import RecpodError, quote
from recpod.store.settings import Tiers
from recpod.tasks.actions.task import ActionTask
from recpod.tasks.base import Task
from recpod.tasks.next_item.task import NextItemTask
from recpod.tasks.rows.task import RowTask

if TYPE_CHECKING:
    from recpod.data.dataset import Dataset
    from recpod.tasks.predictor import Predictor

TASKS: dict[str, Task] = {task.name: task for task in (NextItemTask(), ActionTask(), RowTask())}


def task_of(manifest: Mapping[str, Any]) -> Task:
    """A bundle's task. One that release 0.1.0 wrote names none, but its other keys show it."""
    if "task" in manifest:
        name = manifest["task"]
    elif "transforms" in manifest:
        name = RowTask.name
    elif manifest["data"].get("actions"):
        name = ActionTask.name
    else:
        name = NextItemTask.name
    if name not in TASKS:
        raise RecpodError(f"This recpod does not know the task {quote(name)}. Upgrade recpod.")
    return TASKS[name]


def task_for_data(dataset: Dataset) -> Task:
    return next(task for task in TASKS.values() if task.suits(dataset))


def load(path: Path, tiers: Tiers | None = None) -> Predictor:
    """The model of a finished run or of a bundle."""
    bundle = Bundle(find_bundle(path))
    return predictor_of(bundle, tiers, run=None if bundle.source == path else path)


def predictor_of(bundle: Bundle, tiers: Tiers | None = None, run: Path | None = None) -> Predictor:
    return task_of(bundle.manifest).predictor(bundle, tiers or Tiers(), run)
