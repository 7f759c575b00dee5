"""One loaded version of a model, and a request's way through it."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from recpod.errors import RecpodError, TrainingDivergedError, quote, suggest
from recpod.inference.limits import check_rows
from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import InferRequest, Preview, Query, Result
from recpod.serving import model_config
from recpod.serving.backends.ensemble import EnsembleBackend
from recpod.serving.runtime.batching import Batcher, waited_too_long
from recpod.serving.runtime.intake import OVERLOADED, Intake
from recpod.serving.runtime.loading import Loaded
from recpod.serving.settings import LARGE_BODY
from recpod.serving.telemetry.statistics import Statistics, Sums

if TYPE_CHECKING:
    from recpod.serving.runtime.worker import Worker

T = TypeVar("T")


class Served:
    """A request that has found it is answered by it, whatever is swapped in meanwhile."""

    def __init__(self, worker: "Worker", name: str, version: str, loaded: Loaded) -> None:
        self._worker, self.name, self.version = worker, name, version
        self.backend, self.identity = loaded.backend, loaded.identity
        self.head = {"model_name": name, "model_version": version}
        self.statistics, self.users, self._loaded = Statistics(), 0, time.time()
        self.batcher = Batcher(
            self.backend, loaded.pace, self.statistics, worker.settings.max_queue
        )
        self.intake = Intake(self.batcher, self.statistics, worker.brake, worker.settings.deadline)
        self._warm_up = self.backend.counters()
        self._outputs = [spec.name for spec in self.backend.outputs]
        self.config: Any = None

    def configure(self, config: Any) -> None:
        self.config, self.batcher.policy = config, model_config.policy(config)
        self.intake.deadline = self.batcher.policy.deadline or self._worker.settings.deadline

    async def answer(
        self,
        decode: Callable[[], InferRequest],
        encode: Callable[[InferRequest, Result], T],
        size: int,
        deadline: float | None = None,
        arrived: float | None = None,
    ) -> T:
        """`size` is the request's bytes. `deadline` is the protocol's own, if it has one.

        Its time counts from when it `arrived`, where the protocol knows that.
        """
        now, backend, worker = time.monotonic(), self.backend, self._worker
        began = arrived or now
        self.users += 1
        try:
            allowed = self.intake.deadline
            if size > LARGE_BODY:
                request = await worker.readers.read(deadline or began + allowed, decode)
            else:
                request = decode()
            allowed = request.timeout or allowed
            if deadline is None or (request.timeout and began + allowed < deadline):
                deadline = began + allowed
            if waited_too_long(began, now, deadline):
                raise RefusedError(503, OVERLOADED)
            self.batcher.check_room(1, now, deadline)  # so that overload costs no reading
            work = backend.admit_quickly(request.inputs) if size <= LARGE_BODY else None
            work = work or await worker.readers.read(deadline, backend.admit, request.inputs)
            self._check(request, work)
            read = time.monotonic()
            if isinstance(backend, EnsembleBackend):
                result = await backend.chain(work, worker.find, deadline)
                started, ran = read, time.monotonic()
                self.statistics.executed(work.rows, ran - started)
            else:
                result, started, ran = await self.batcher.submit(work, read, deadline)
            if sum(array.nbytes for array in result.outputs.values()) > LARGE_BODY:
                reply = await asyncio.to_thread(encode, request, result)
            else:
                reply = encode(request, result)
        except BaseException as error:
            self.statistics.failed(_reason(error), began)
            raise
        finally:
            self.users -= 1
        self.statistics.succeeded(work.rows, began, read, started, ran, time.monotonic())
        if worker.log:
            worker.log.add(self.name, self.version, backend, request, work, result)
        return reply

    def check(self, preview: Preview) -> None:
        """Refuse a request that is past a limit of the model or of its config."""
        self.backend.check(preview)
        shapes = {name: shape for name, _, shape in preview.layout}
        if self.backend.max_rows and (shape := shapes.get(self.backend.inputs[0].name)):
            check_rows(shape[0], self.most_rows)

    @property
    def most_rows(self) -> int:
        return min(self.batcher.policy.max_rows or self.backend.max_rows, self.backend.max_rows)

    def sums(self) -> Sums:
        sums = self.statistics.sums() | {("latest", "loaded"): self._loaded}
        for key, count in self.backend.counters().items():
            sums[key] = count - self._warm_up.get(key, 0)
        if manifest := self.backend.manifest:
            sums["latest", "created"] = manifest["created"]
            if log := self._worker.log:
                sums["log_dropped",] = log.dropped(self.name, self.version)
        return sums

    async def close(self, retired: bool) -> None:
        """Once its last request has been answered."""
        while self.users:
            await asyncio.sleep(0.005)
        await self.batcher.settled()
        self.batcher.close()
        await asyncio.to_thread(self.backend.close, retired)

    def _check(self, request: InferRequest, work: Query) -> None:
        for name in request.outputs:
            if name not in self._outputs:
                hint = suggest(name[:256], self._outputs)
                raise RecpodError(f"The model has no output {quote(name)}. {hint}")
        if 0 < self.batcher.policy.max_rows < work.rows:
            check_rows(work.rows, self.batcher.policy.max_rows)


def _reason(error: BaseException) -> str:
    """One of Triton's."""
    if isinstance(error, asyncio.CancelledError):
        return "CANCELED"
    if isinstance(error, RefusedError) and error.status == 503:
        return "REJECTED"
    own = isinstance(error, RecpodError) and not isinstance(error, TrainingDivergedError)
    return "OTHER" if own else "BACKEND"
