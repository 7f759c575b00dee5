"""What a plan is for: a model on the user's data, or a preset at its full size with none."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from recpod.config import Sections, gather
from recpod.errors import RecpodError
from recpod.planning.launch import PlanRequest
from recpod.schema import RESERVED_ROWS
from recpod.training.feed import Batches
from recpod.training.settings import TrainConfig
from recpod.training.step import Objective
from recpod.workflows import presets
from recpod.workflows.job import make_job

_LEAST_TARGETS = 512
_BATCHES = 3
"""Of a device, in the made-up data."""


class Workload(NamedTuple):
    model: str
    objective: Objective
    train: TrainConfig
    starts: Any
    sections: Sections


def make_workload(request: PlanRequest) -> Workload:
    preset, model, sections = presets.under_preset(request.preset, request.model, request.sections)
    if preset and preset.made_up and request.data is None:
        return _at_full_size(preset, sections)
    if request.data is None:
        raise RecpodError("This preset is for real data. Give DATA.")
    plan, record = make_job(request.data, model, sections)
    if not plan.objective:
        raise RecpodError(f"{record['model']} only counts, so it has no step to plan.")
    return Workload(record["model"], plan.objective, plan.train, plan.initial.starts, sections)


class _OneShare:
    """A large batch, of which only the first device's share is ever made. See `Batches`."""

    steps_per_epoch = 1000

    def __init__(self, rows: int, of_size: Callable[[int], Batches]) -> None:
        self.rows, self._of_size = rows, functools.lru_cache(1)(of_size)

    def batch(self, step: int, share: range | None = None) -> Any:
        assert share is not None and share.start == 0
        return self._of_size(len(share)).batch(step, share)


def _at_full_size(preset: presets.Preset, sections: Sections) -> Workload:
    """The real job on a little made-up data, with the preset's tables and batch in its place."""
    if sections["train"].get("loss") == "full" or sections["train"].get("pretrained"):
        raise RecpodError("train.loss=full and train.pretrained need DATA to plan with.")

    def plan_for(targets: int) -> Any:
        assert preset.made_up
        data = preset.made_up(_BATCHES * max(targets, _LEAST_TARGETS))
        resized = gather(None, sections, {"train.batch_size": targets})
        return make_job(data, preset.model, resized).plan

    plan, sizes = plan_for(1), preset.tables or {}
    objective, unit = plan.objective, plan.objective.targets_per_row
    rows = max(round(int(sections["train"]["batch_size"]) / unit), 1)
    objective.batches = _OneShare(rows, lambda share: plan_for(share * unit).objective.batches)
    objective.tables = tuple(
        replace(table, rows=max(table.rows, RESERVED_ROWS + sizes.get(table.name, 0)))
        for table in objective.tables
    )
    return Workload(preset.model, objective, plan.train, {}, sections)
