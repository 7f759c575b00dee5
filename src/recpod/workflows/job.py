"""From data and settings to a task, with every setting chosen."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from recpod.bundle.format import Contents
from recpod.bundle.restoring import stored_roles
from recpod.config import Sections, build
from recpod.data.dataset import Dataset, load_dataset
from recpod.data.events.log import EventLog
from recpod.data.items import read_items
from recpod.errors import RecpodError
from recpod.evaluation.findings import Findings
from recpod.io.settings import DataConfig, ItemsConfig
from recpod.models.registry import find_model
from recpod.tasks.actions.plan import ActionTask
from recpod.tasks.defaults import wide_defaults
from recpod.tasks.next_item.plan import EventTask
from recpod.tasks.next_item.recommender import ITEMS
from recpod.tasks.rows.plan import RowTask
from recpod.training.settings import TrainConfig
from recpod.training.step import Objective, Trained
from recpod.training.warm_start.pretrained import InitialWeights, model_width
from recpod.training.warm_start.source import SourceRun


class Task(Protocol):
    """A data set and a model, split and with every setting chosen."""

    data: DataConfig
    model: Any
    train: TrainConfig
    pretrained: InitialWeights
    notes: list[str]
    """What was chosen, for the user."""
    heldout: pa.Table

    @property
    def objective(self) -> Objective | None:
        """None for a model that only counts."""

    def validate(self, trained: Trained) -> dict[str, float]:
        """The metrics that the loop watches."""

    def contents(self, trained: Trained | None) -> Contents:
        """The bundle. A model without an objective has nothing trained."""

    def carried(self, trained: Trained | None) -> dict[str, np.ndarray]:
        """What a warm start needs besides the bundle and the checkpoint."""

    def evaluate(self, model: Any, load: Callable[[], Any]) -> Findings:
        """Validation, test and baselines: from the bundle, as `load` gives it on the first host, or
        by all devices together from what is `Trained`. Only the first host's result is whole."""


class TrainingJob(NamedTuple):
    task: Task
    dataset: Dataset
    record: dict[str, Any]
    """What `run.json` holds."""
    previous: SourceRun | None

    def on_everything(self) -> "TrainingJob":
        """With the same settings, and nothing held out."""
        task, dataset = self.task, replace(self.dataset, config=self.task.data)
        arguments = self.record["model"], task.model, task.train, self.previous, True
        return self._replace(task=_kind_of(dataset)(dataset, *arguments))


def make_task(
    dataset: Dataset, name: str, sections: Sections, previous: SourceRun | None = None
) -> Task:
    config = build(TrainConfig, sections["train"], "train")
    model: Any = build(find_model(name).config, sections["model"], "model")
    if previous:
        settings = {"data": asdict(dataset.config), "model": asdict(model), "train": asdict(config)}
        previous.check(settings, dataset.content.times is not None)
    if width := model_width(config, ITEMS if isinstance(dataset.content, EventLog) else None):
        if not hasattr(model, "width"):
            raise RecpodError(f"{name} has no vectors, so it takes no train.pretrained.")
        model = build(type(model), {"width": width, **sections["model"]}, "model")
    return _kind_of(dataset)(dataset, name, model, config, previous, False)


def prepare(
    data: Any,
    name: str | None,
    sections: Sections,
    earlier: dict[str, Any] | None = None,
    items: Any = None,
) -> TrainingJob:
    """`earlier` is the record of an attempt at this very run."""
    previous, given = None, build(TrainConfig, sections["train"], "train").warm_start
    if given:
        previous = SourceRun(given)
        name, sections = previous.model, previous.under(name, sections)
    dataset = _read(data, items, name, sections, previous)
    name = name or {ActionTask: "hstu-rank", EventTask: "hstu"}.get(_kind_of(dataset), "dlrm")
    asked = {
        section: {n: str(v) for n, v in sections[section].items()} for section in ("model", "train")
    }
    chosen = sections
    if earlier and (earlier["model"], earlier["asked"]) == (name, asked):
        # Defaults may change between releases. A run keeps those that it began with.
        chosen = {
            section: {**earlier["settings"][section], **sections[section]} for section in asked
        }
    elif not previous:
        chosen = sections | {"model": wide_defaults(name, dataset.roles) | sections["model"]}
    task = make_task(dataset, name, chosen, previous)
    settings = {"data": asdict(task.data), "model": asdict(task.model), "train": asdict(task.train)}
    settings["items"] = sections["items"]
    settings["pretrained"] = task.pretrained.checksums
    settings["item_file"] = {"fingerprint": dataset.items and dataset.items.fingerprint()}
    record = {"model": name, "fingerprint": dataset.summary["fingerprint"], "asked": asked}
    dataset = dataset if task.train.refit else replace(dataset, frame=None)
    return TrainingJob(task, dataset, {**record, "settings": settings}, previous)


def _read(
    data: Any, items: Any, name: str | None, sections: Sections, previous: SourceRun | None
) -> Dataset:
    config, reads = build(DataConfig, sections["data"], "data"), name and find_model(name).reads
    if reads and (reads == "actions") != bool(config.actions):
        raise RecpodError(
            "--model hstu-rank goes with --action or data.actions, such as --action 'rating>=4'."
        )
    kind: Any = "events" if reads == "actions" else reads or None
    of_items = build(ItemsConfig, sections["items"], "items")
    if previous and kind == "rows":
        known = stored_roles(previous.bundle), previous.bundle.manifest["spellings"]
        dataset = load_dataset(data, config, kind, *known)
    else:
        dataset = load_dataset(data, config, kind)
    if items is None:
        return dataset
    if not dataset.roles.item:
        raise RecpodError("--items is for event logs. Labelled rows carry their own features.")
    return replace(dataset, items=read_items(items, of_items, dataset.roles.item))


def _kind_of(dataset: Dataset) -> Any:
    if dataset.config.actions:
        return ActionTask
    return EventTask if isinstance(dataset.content, EventLog) else RowTask
