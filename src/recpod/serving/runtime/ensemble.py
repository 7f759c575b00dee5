"""A request's way through an ensemble."""

import time
from collections.abc import Awaitable

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.tensors import InferRequest, Query, Result, Tensors
from recpod.serving.backends.ensemble import EnsembleBackend
from recpod.serving.runtime.loading import Loaded
from recpod.serving.runtime.served import Host, Served


class ServedEnsemble(Served):
    """Its own queue stays empty, because each step waits in the queue of that step's model."""

    backend: EnsembleBackend

    def __init__(self, host: Host, name: str, version: str, loaded: Loaded) -> None:
        super().__init__(host, name, version, loaded)
        self._submit = self._run_steps

    def check_members(self) -> None:
        for step in self.backend.steps:
            member = self._host.get(step.model, step.version)
            if member is None or isinstance(member, ServedEnsemble):
                state = "is an ensemble too" if member else "is not loaded in that version"
                raise RecpodError(f"The step's model {quote(step.model)} {state}.")
            sides = (step.inputs, member.backend.inputs), (step.outputs, member.backend.outputs)
            for used, specs in sides:
                known = [spec.name for spec in specs]
                for name in used:
                    if name not in known:
                        hint = suggest(name, known)
                        raise RecpodError(f"{step.model} has no {quote(name)}. {hint}")

    async def _run_steps(
        self, query: Query, started: float, deadline: float
    ) -> tuple[Result, float, float]:
        """It takes each model's version at the start, and keeps that through any swap."""
        steps = self.backend.steps
        members = [self._host.find(step.model, step.version) for step in steps]
        arrays = dict(query.content)
        parameters: dict[str, int | str] = {}
        for member in members:
            member.in_flight += 1
        try:
            for step, member in zip(steps, members, strict=True):
                inputs = {
                    name: arrays[outer] for name, outer in step.inputs.items() if outer in arrays
                }
                wanted = dict.fromkeys(step.outputs, True)
                request = InferRequest(Tensors.of(inputs), outputs=wanted)
                result = await _ask(member, request, deadline)
                arrays |= {outer: result.outputs[name] for name, outer in step.outputs.items()}
                parameters |= result.parameters
        finally:
            for member in members:
                member.in_flight -= 1
        outputs = {spec.name: arrays[spec.name] for spec in self.backend.outputs}
        ended = time.monotonic()
        self.statistics.executed(query.rows, ended - started)
        return Result(outputs, parameters), started, ended


def _ask(member: Served, request: InferRequest, deadline: float) -> Awaitable[Result]:
    """A step's request and result are never on the wire, so nothing is decoded or encoded."""
    return member.answer(lambda: request, lambda _, result: result, size=0, deadline=deadline)
