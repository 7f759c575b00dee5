"""One loaded version of a model, and a request's way through it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from recpod.errors import RecpodError, TrainingDivergedError, quote, suggest
from recpod.inference.limits import check_rows
from recpod.inference.refusal import RefusedError
from recpod.inference.tensors import InferRequest, Preview, Query, Result
from recpod.serving import model_config
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime.batching import Batcher, TimedResult, waited_too_long
from recpod.serving.runtime.brake import Brake
from recpod.serving.runtime.intake import OVERLOADED, Intake
from recpod.serving.runtime.loading import Loaded
from recpod.serving.runtime.readers import Readers
from recpod.serving.settings import LARGE_BODY, Settings
from recpod.serving.telemetry.request_log import RequestLog
from recpod.serving.telemetry.statistics import Statistics, Sums
from recpod.serving.users.follower import Follower
from recpod.serving.users.service import HistoryService

T = TypeVar("T")
ByUser = Callable[[], Awaitable[InferRequest]]
"""A request that names a user. Calling it fetches the history."""


class Host(Protocol):
    """What a version uses of the worker that serves it."""

    settings: Settings
    readers: Readers
    brake: Brake
    histories: HistoryService
    log: RequestLog | None

    def get(self, name: str, version: str) -> "Served | None": ...
    def find(self, name: str, version: str) -> "Served": ...


class Served:
    """A request that has reached this version is answered by it, even if another is swapped in."""

    def __init__(self, host: Host, name: str, version: str, loaded: Loaded) -> None:
        self.name, self.version = name, version
        self.backend = loaded.backend
        self.identity = loaded.identity
        self.config = ModelConfig()
        self.in_flight = 0
        """The requests that are using it."""
        self.statistics = Statistics()
        self.batcher = Batcher(self.backend, loaded.pace, self.statistics, host.settings.max_queue)
        self.intake = Intake(self.batcher, self.statistics, host.brake, host.settings.deadline)
        self.follower: Follower | None = None
        if self.backend.live:
            self.follower = Follower(self.backend.live, host.histories, host.settings.run)
        self._host = host
        self._submit: Callable[[Query, float, float], Awaitable[TimedResult]] = self.batcher.submit
        self._loaded_at = time.time()
        self._counts_of_warm_up = self.backend.counters()
        self._output_names = [spec.name for spec in self.backend.outputs]

    def check_members(self) -> None:
        """Raise if it is an ensemble, and the models that are served do not fit its steps."""

    def configure(self, config: ModelConfig) -> None:
        self.config = config
        self.batcher.policy = model_config.policy(config)
        self.intake.timeout = self.batcher.policy.deadline or self._host.settings.deadline

    async def answer(
        self,
        decode: Callable[[], InferRequest | ByUser],
        encode: Callable[[InferRequest, Result], T],
        size: int,
        deadline: float | None = None,
        arrived: float | None = None,
    ) -> T:
        """Decode a request of `size` bytes, run it, and encode the reply.

        `deadline` is the protocol's, if it has one. The request's time counts from when it
        `arrived`, if the protocol knows that. Both are by `time.monotonic`.
        """
        now = time.monotonic()
        began = arrived or now
        backend, host = self.backend, self._host
        self.in_flight += 1
        try:
            timeout = self.intake.timeout
            if size > LARGE_BODY:
                request = await host.readers.read(deadline or began + timeout, decode)
            else:
                request = decode()
            if self.follower:
                await self.follower.before_request(by_user=callable(request))
            if not isinstance(request, InferRequest):
                request = await request()
            timeout = request.timeout or timeout
            if deadline is None or (request.timeout and began + timeout < deadline):
                deadline = began + timeout
            if waited_too_long(began, now, deadline):
                raise RefusedError(503, OVERLOADED)
            self.batcher.check_room(1, now, deadline)  # so that overload costs no reading
            query = backend.admit_quickly(request.inputs) if size <= LARGE_BODY else None
            if query is None:
                query = await host.readers.read(deadline, backend.admit, request.inputs)
            self._check_request(request, query)
            queued = time.monotonic()
            result, started, ran = await self._submit(query, queued, deadline)
            if sum(array.nbytes for array in result.outputs.values()) > LARGE_BODY:
                reply = await asyncio.to_thread(encode, request, result)
            else:
                reply = encode(request, result)
        except BaseException as error:
            self.statistics.failed(_failure_reason(error), began)
            raise
        finally:
            self.in_flight -= 1
        self.statistics.succeeded(query.rows, began, queued, started, ran, time.monotonic())
        if host.log:
            host.log.add(self.name, self.version, backend, request, query, result)
        return reply

    def check(self, preview: Preview) -> None:
        """Refuse a request that is past a limit of the model or of its config."""
        self.backend.check(preview)
        if self.backend.max_rows:
            shapes = {name: shape for name, _, shape in preview.layout}
            if shape := shapes.get(self.backend.inputs[0].name):
                check_rows(shape[0], self.most_rows)

    @property
    def most_rows(self) -> int:
        return min(self.batcher.policy.max_rows or self.backend.max_rows, self.backend.max_rows)

    def sums(self) -> Sums:
        sums = self.statistics.sums()
        sums["latest", "loaded"] = self._loaded_at
        for key, count in self.backend.counters().items():
            sums[key] = count - self._counts_of_warm_up.get(key, 0)
        if manifest := self.backend.manifest:
            sums["latest", "created"] = manifest["created"]
            if log := self._host.log:
                sums["log_dropped",] = log.dropped(self.name, self.version)
        return sums

    async def close(self, retired: bool) -> None:
        """Wait until its last request has been answered, and close the back end."""
        while self.in_flight:
            await asyncio.sleep(0.005)
        await self.batcher.wait_for_running()
        self.batcher.close()
        if self.follower:
            self.follower.stop()
        await asyncio.to_thread(self.backend.close, retired)

    def _check_request(self, request: InferRequest, query: Query) -> None:
        for name in request.outputs:
            if name not in self._output_names:
                hint = suggest(name[:256], self._output_names)
                raise RecpodError(f"The model has no output {quote(name)}. {hint}")
        if 0 < self.batcher.policy.max_rows < query.rows:
            check_rows(query.rows, self.batcher.policy.max_rows)


def _failure_reason(error: BaseException) -> str:
    """The reason under which Triton would count this failure."""
    if isinstance(error, asyncio.CancelledError):
        return "CANCELED"
    if isinstance(error, RefusedError) and error.status == 503:
        return "REJECTED"
    if isinstance(error, RecpodError) and not isinstance(error, TrainingDivergedError):
        return "OTHER"
    return "BACKEND"
