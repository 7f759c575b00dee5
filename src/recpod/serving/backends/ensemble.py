"""Triton's ensembles: models of this server in a row, such as `hps` and then a dense network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from recpod.errors import RecpodError
from recpod.inference.limits import check_rows
from recpod.inference.tensors import (
    Header,
    InferRequest,
    Preview,
    Query,
    Result,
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
    """It has no queue and no `run`: each step waits in its own model's."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        max_rows: int,
        steps: Sequence[Step],
    ) -> None:
        self.inputs, self.outputs, self.max_rows = inputs, outputs, max_rows
        self.steps: list[Step] = []
        made, left = {spec.name for spec in inputs}, list(steps)
        while step := next((each for each in left if made >= set(each.inputs.values())), None):
            self.steps.append(left.pop(left.index(step)))
            made.update(step.outputs.values())
        needed = {name for step in left for name in step.inputs.values()}
        if lacking := needed.union(spec.name for spec in outputs) - made:
            raise RecpodError(f"No input or step of the ensemble gives {min(lacking)!r}.")

    def check(self, preview: Preview) -> None:
        check_exactly(preview.layout, self.inputs)
        check_rows(self._rows(preview.layout), self.max_rows or 1)

    def admit(self, tensors: Tensors) -> Query:
        self.check(Preview(tensors.layout))
        rows = self._rows(tensors.layout)
        return Query(rows, rows, tensors.arrays())

    def _rows(self, layout: tuple[Header, ...]) -> int:
        return layout[0][2][0] if self.max_rows and layout else 1

    async def chain(self, work: Query, find: Callable[[str, str], Any], deadline: float) -> Result:
        """It takes each model's version at the start, and keeps that through any swap."""
        models, arrays = [find(step.model, step.version) for step in self.steps], dict(work.content)
        facts: dict[str, int | str] = {}
        for model in models:
            model.users += 1
        try:
            for step, model in zip(self.steps, models, strict=True):
                own = {
                    name: arrays[outer] for name, outer in step.inputs.items() if outer in arrays
                }
                request = InferRequest(Tensors.of(own), outputs=dict.fromkeys(step.outputs, True))
                result = await model.answer(lambda r=request: r, lambda _, r: r, 0, deadline)
                arrays |= {outer: result.outputs[name] for name, outer in step.outputs.items()}
                facts |= result.parameters
        finally:
            for model in models:
                model.users -= 1
        return Result({spec.name: arrays[spec.name] for spec in self.outputs}, facts)
