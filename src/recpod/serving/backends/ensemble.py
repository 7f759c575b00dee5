"""Triton's ensembles: models of this server in a row, such as `hps` and then a dense network."""

from collections.abc import Sequence
from typing import NamedTuple

from recpod.errors import RecpodError
from recpod.inference.limits import check_rows
from recpod.inference.tensors import (
    Header,
    Preview,
    Query,
    Tensors,
    TensorSpec,
    check_exactly,
)
from recpod.serving.backends.base import Backend


class Step(NamedTuple):
    """Both maps go from the model's names to the ensemble's."""

    model: str
    version: str
    inputs: dict[str, str]
    outputs: dict[str, str]


class EnsembleBackend(Backend):
    """It orders the steps and reads requests. It has no `run`: `ServedEnsemble` runs them."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        max_rows: int,
        steps: Sequence[Step],
    ) -> None:
        self.inputs, self.outputs, self.max_rows = inputs, outputs, max_rows
        self.steps: list[Step] = []
        available = {spec.name for spec in inputs}
        waiting = list(steps)
        while runnable := [step for step in waiting if available >= set(step.inputs.values())]:
            waiting.remove(runnable[0])
            self.steps.append(runnable[0])
            available.update(runnable[0].outputs.values())
        needed = {name for step in waiting for name in step.inputs.values()}
        needed.update(spec.name for spec in outputs)
        if lacking := needed - available:
            raise RecpodError(f"No input or step of the ensemble gives {min(lacking)!r}.")

    def check(self, preview: Preview) -> None:
        check_exactly(preview.layout, self.inputs)
        check_rows(self._rows(preview.layout), self.max_rows or 1)

    def admit(self, tensors: Tensors) -> Query:
        self.check(Preview(tensors.layout))
        rows = self._rows(tensors.layout)
        return Query(rows, rows, tensors.arrays())

    def _rows(self, layout: tuple[Header, ...]) -> int:
        if not (self.max_rows and layout):
            return 1
        _, _, shape = layout[0]
        return shape[0]
