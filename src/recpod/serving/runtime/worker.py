"""The models of one process. The control tells every worker the same things, in the same order."""

import asyncio
import contextlib
import logging
from typing import Any

import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.refusal import RefusedError
from recpod.keys.scheme import key_of
from recpod.serving import model_config
from recpod.serving.backends.ensemble import EnsembleBackend
from recpod.serving.model_config import ModelConfig
from recpod.serving.runtime import loading, tuning
from recpod.serving.runtime.brake import Brake
from recpod.serving.runtime.loading import LoadPlan
from recpod.serving.runtime.readers import Readers
from recpod.serving.runtime.served import Served
from recpod.serving.settings import DRAIN_SECONDS, MAX_HELD, Settings
from recpod.serving.telemetry.request_log import RequestLog
from recpod.serving.telemetry.statistics import Snapshot

log = logging.getLogger(__name__)
STARTING, STOPPING = "The models are still loading.", "The server is stopping."


class Worker:
    """It lives on one event loop. The control calls the coroutines, from any process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.log = settings.request_log and RequestLog(settings.request_log, settings.log_share)
        self.unready = STARTING
        """Why the server is not ready, or empty."""
        self._models: dict[str, dict[str, Served]] = {}
        """Each model's versions in rising order, and then the newest again under ""."""
        self._prepared: dict[str, dict[str, tuple[Served, Any]]] = {}
        self._absent: dict[str, str] = {}
        self._withdrawn: dict[str, np.ndarray] = {}
        self._draining: set[Served] = set()
        self._held, self.readers, self.brake = 0, Readers(settings.max_queue), Brake()

    def find(self, name: str, version: str = "") -> Served:
        versions = self._models.get(name)
        if served := versions and versions.get(version):
            return served
        if self.unready == STARTING:
            raise RefusedError(503, STARTING)
        if versions:
            cause = f"version {quote(version)} is not among {', '.join(self.versions(name))}."
        elif name in self._absent:
            cause = f"has no available versions: {self._absent[name]}"
        else:
            cause = f"is not found. {suggest(name[:256], self._models) if self._models else ''}"
        raise RefusedError(404, f"Request for unknown model: {quote(name)} {cause}".strip())

    def versions(self, name: str) -> list[str]:
        return list(self._models.get(name, ()))[:-1]

    def hold(self, size: int) -> None:
        """Count a request's bytes. Whoever calls it gives them back, even if it raises."""
        self._held += size
        if size > 0 and self._held > MAX_HELD:
            raise RefusedError(503, f"{MAX_HELD >> 20} MiB of requests are under way. Try again.")

    async def prepare(self, plan: LoadPlan) -> dict[int, str]:
        """Load, check and warm what the plan lacks. Returns why any version failed."""
        config, name, problems = ModelConfig.FromString(plan.config), plan.name, {}
        earlier, ready = self._prepared.get(name, {}), {}
        made = [served for served, _ in earlier.values()]
        for number, version in plan.versions.items():
            key = str(number)
            try:
                served = earlier[key][0] if key in earlier else self._models.get(name, {}).get(key)
                if served is None or served.identity != loading.identity_of(config, version):
                    loaded = await asyncio.to_thread(
                        loading.load, name, config, version, self.settings
                    )
                    made.append(served := Served(self, name, key, loaded))
                self._check_steps(served)
                completed = model_config.completed(config, name, version.kind, served.backend)
                ready[key] = served, completed
            except (RecpodError, OSError) as error:
                problems[number] = str(error)
            except Exception as error:
                log.exception(f"Version {number} of {name} did not load.")
                problems[number] = f"Internal error: {error!r}"
        self._prepared[name] = ready
        await self._retire(made)
        return problems

    async def commit(self, name: str) -> None:
        """Swap the prepared versions in at once, and wait until the others are out of use."""
        before, versions = self._models.get(name, {}), {}
        for key, (served, config) in self._prepared.pop(name).items():
            served.configure(config)
            served.backend.withdraw(self._withdrawn.get(name, np.zeros(0, np.int64)))
            versions[key] = served
        self._models[name] = {**versions, "": served}
        self._absent.pop(name, None)
        await self._retire(list(before.values()))
        asyncio.get_running_loop().call_soon(tuning.collect)

    async def discard(self, name: str) -> None:
        await self._retire([served for served, _ in self._prepared.pop(name, {}).values()])

    async def drop(self, name: str, reason: str | None) -> None:
        """Without a reason the model is forgotten."""
        self._absent.pop(name, None)
        self._withdrawn.pop(name, None)
        if reason is not None:
            self._absent[name] = reason
        await self._retire(list(self._models.pop(name, {}).values()))
        asyncio.get_running_loop().call_soon(tuning.collect)

    async def withdraw(self, name: str, keys: np.ndarray) -> None:
        """It returns once no batch that could choose one of them is running."""
        self._withdrawn[name] = keys
        versions = [each for each in self._serving() | self._draining if each.name == name]
        for served in versions:
            served.backend.withdraw(keys)
        await asyncio.gather(*(served.batcher.settled() for served in versions))

    async def count_unknown(self, name: str, ids: list[str]) -> int:
        """How many of these items no served version of the model knows."""
        backends = [served.backend for served in self._models.get(name, {}).values()]

        def count() -> int:
            keys = np.fromiter(map(key_of, set(ids)), np.int64)
            return len(keys) - int(np.any([each.knows(keys) for each in backends], 0).sum())

        return await asyncio.to_thread(count)

    async def set_unready(self, reason: str) -> None:
        self.unready = STOPPING if self.unready == STOPPING else reason

    async def snapshot(self) -> Snapshot:
        return {(each.name, each.version): each.sums() for each in self._serving()}

    async def close(self) -> None:
        everything, self._models, self._prepared = self._in_use(), {}, {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(*(served.close(False) for served in everything))
        self.readers.close()
        if self.log:
            await asyncio.to_thread(self.log.close, DRAIN_SECONDS)

    def _serving(self) -> set[Served]:
        return {served for versions in self._models.values() for served in versions.values()}

    def _in_use(self) -> set[Served]:
        return self._serving() | {
            own[0] for each in self._prepared.values() for own in each.values()
        }

    async def _retire(self, candidates: list[Served]) -> None:
        """Copies of one bundle share their rows in Redis, so only the last one deletes them."""
        in_use = self._in_use()
        seals = {(each.backend.manifest or {}).get("sha256") for each in in_use}
        self._draining |= (retired := set(candidates) - in_use)
        try:
            for served in retired:
                await served.close((served.backend.manifest or {}).get("sha256") not in seals)
        finally:
            self._draining -= retired

    def _check_steps(self, served: Served) -> None:
        for step in served.backend.steps if isinstance(served.backend, EnsembleBackend) else ():
            member = self._models.get(step.model, {}).get(step.version)
            if member is None or isinstance(member.backend, EnsembleBackend):
                state = "is an ensemble too" if member else "is not loaded in that version"
                raise RecpodError(f"The step's model {quote(step.model)} {state}.")
            sides = (step.inputs, member.backend.inputs), (step.outputs, member.backend.outputs)
            for used, specs in sides:
                for name in used.keys() - (known := [spec.name for spec in specs]):
                    raise RecpodError(f"{step.model} has no {quote(name)}. {suggest(name, known)}")
