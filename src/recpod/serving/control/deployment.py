"""Which versions are served: choosing them from the repository, and swapping them in.

A swap has two steps. Every worker first prepares the new versions. Only if all succeed do they
commit, so no worker serves a version that another could not load.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from recpod.bundle import repository
from recpod.errors import RecpodError, WriteError, quote, suggest
from recpod.inference.refusal import RefusedError
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.serving import model_config
from recpod.serving.control.calls import WorkerCalls, WorkerGroup
from recpod.serving.control.decisions import Decisions
from recpod.serving.control.pins import Pins, check_swap
from recpod.serving.control.record import UNLOADED, ModelRecord
from recpod.serving.control.source import ModelSource
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime.loading import LoadPlan, Version, steps_of
from recpod.serving.runtime.worker import STARTING
from recpod.serving.settings import LOAD_SECONDS, Settings

log = logging.getLogger(__name__)
RETRY_SECONDS = 30


class Deployment:
    """The models of all the workers. Call `load`, `swap` and `unload` inside `exclusive`."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self.source = source
        self.settings = settings
        self.workers = WorkerGroup()
        self.decisions = Decisions(source, self.workers)
        self.models: dict[str, ModelRecord] = {}
        self.load_failures: Counter[str] = Counter()
        self._lock = asyncio.Lock()
        self._pins = Pins()
        self._started = False
        self._failed_at_start: set[str] = set()
        """The server is not ready until each of these models is served or unloaded."""

    @property
    def serving(self) -> dict[str, list[int]]:
        """The versions of each model that has any."""
        return {name: model.versions for name, model in self.models.items() if model.plan}

    async def start(self) -> None:
        """Load the first models. It raises only if none of them can be served."""
        settings = self.settings
        names = await asyncio.to_thread(self.source.names)
        if settings.model_control_mode == "explicit" and "*" not in settings.load_models:
            for name in settings.load_models:
                _check_known(name, names)
            names = list(settings.load_models)
        problems = []
        async with self.exclusive():
            for name in names:
                try:
                    await self.load(name)
                except RecpodError as error:
                    problems.append(str(error))
        self._failed_at_start = set(names) - self.serving.keys()
        if not self.serving and (problems or settings.model_control_mode == "none"):
            raise RecpodError(
                " ".join(problems)
                or f"{self.source.path} is not a run, a bundle or a repository. Give the folder "
                "of `train --out` or `export --to`."
            )
        for problem in problems:
            log.warning(problem)
        self._started = True
        await self._share_readiness()

    async def add_worker(self, worker: WorkerCalls) -> None:
        """Have a new worker load what the others serve."""
        async with self.exclusive(), self.decisions.lock:
            ensembles_last = sorted(self.models.items(), key=lambda item: bool(item[1].members))
            for name, model in ensembles_last:
                if model.plan is None or model.members - self.serving.keys():
                    await worker.drop(name, model.reason or "a step's model is not loaded.")
                    continue
                problems = await worker.prepare(model.plan)
                if problems:
                    raise RecpodError(problems[min(problems)])
                keys = await asyncio.to_thread(keys_by_spelling, model.withdrawn)
                await worker.withdraw(name, keys)
                await worker.commit(name)
            self.workers.members.append(worker)
            await self._share_readiness()

    async def poll(self) -> None:
        """Load what changed in the repository, and unload what left it."""
        async with self.exclusive():
            names = await asyncio.to_thread(self.source.names)
            for name in self.models.keys() - names:
                await self.unload(name, forget=True)
            served_before = self.serving
            for name in names:
                model = self.models.get(name) or ModelRecord()
                changed = model.stamp != await asyncio.to_thread(self.source.stamp, name)
                may_have_its_steps = model.plan is None and self.serving != served_before
                if changed or may_have_its_steps or model.retry_at <= time.monotonic():
                    try:
                        await self.load(name)
                    except RecpodError as error:
                        log.warning(error)

    def close(self) -> None:
        self._pins.release()
        for model in self.models.values():
            model.remove_upload()

    @contextlib.asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """One load runs at a time, which bounds the memory of a swap.

        At the end, the files of the versions that are no longer served are let go.
        """
        try:
            await asyncio.wait_for(self._lock.acquire(), LOAD_SECONDS)
        except TimeoutError:
            raise RefusedError(503, f"Another load has taken {LOAD_SECONDS} s.") from None
        try:
            yield
        finally:
            plans = [model.plan for model in self.models.values() if model.plan]
            served = [version for plan in plans for version in plan.versions.values()]
            try:
                await asyncio.to_thread(self._pins.release, served)
            finally:
                self._lock.release()

    async def check_in_repository(self, name: str) -> None:
        _check_known(name, await asyncio.to_thread(self.source.names))

    def folders(self, name: str, uploaded: Path | None) -> Mapping[int, Path | None]:
        """Each version's folder: in the repository, or among the files of a load call."""
        if uploaded is None:
            return self.source.folders(name)
        return {number: uploaded / str(number) for number in repository.versions(uploaded)}

    async def load(
        self, name: str, config: ModelConfig | None = None, uploaded: Path | None = None
    ) -> None:
        """Serve a model as the repository has it now, unless a load call sent a config or files."""
        model = self.models.setdefault(name, ModelRecord())
        model.retry_at = math.inf
        try:
            model.stamp = "" if uploaded else await asyncio.to_thread(self.source.stamp, name)
            if config is None:
                config = await asyncio.to_thread(self.source.config, name)
            model_config.check(config, name)
            await self._load_members(config)
            folders = await asyncio.to_thread(self.folders, name, uploaded)
            state = await self.decisions.refresh(name, model)
        except (RecpodError, OSError) as error:
            raise await self._record_failure(name, {"": str(error)}) from None
        old_plan = model.plan
        try:
            usable = await asyncio.to_thread(state.usable, folders)
            rolled_back = bool(state.rolled_back)
            await self.swap(name, config, usable, folders, strict=False, rolled_back=rolled_back)
        finally:
            if model.plan is not old_plan:
                model.remove_upload()
                model.uploaded = uploaded

    async def swap(
        self,
        name: str,
        config: ModelConfig,
        usable: list[int],
        folders: Mapping[int, Path | None],
        *,
        strict: bool,
        rolled_back: bool = True,
    ) -> None:
        """Serve those of the `usable` versions that the config's policy picks. Raise if any fails.

        Earlier versions stand in for one that fails, but only if the model would otherwise have
        none, or if the newest is good. A served version whose files have gone bad goes on being
        served from its copy. If the model is `rolled_back` and the policy picks nothing, the newest
        usable version is served.

        `strict` is for an operator's rollback. No version stands in, and the new version need not
        suit the callers of the old one.
        """
        model = self.models[name]
        served = model.plan.versions if model.plan else {}
        replaced = {} if strict else served
        problems: dict[int, str] = {}
        from_old_copy: dict[int, Version] = {}
        new_plan = None

        def pick() -> list[int]:
            good = [n for n in usable if n not in problems or n in from_old_copy]
            fallback = good[-1:] if rolled_back else []
            return model_config.chosen_versions(config, good) or fallback

        first_choice = pick()
        try:
            while numbers := pick():
                if problems and (strict or (model.plan and first_choice[-1] in problems)):
                    break
                model.loading = numbers
                chosen = {number: from_old_copy.get(number, folders[number]) for number in numbers}
                plan, failures = await self._prepare(name, config, chosen, replaced)
                if not failures:
                    new_plan = plan
                    break
                problems |= failures
                for number in failures.keys() & served.keys():
                    if number in from_old_copy:  # the copy has failed too
                        del from_old_copy[number]
                    else:
                        from_old_copy[number] = served[number]
            if new_plan is None:
                await self.workers.broadcast(lambda worker: worker.discard(name))
            else:
                await self.workers.broadcast(lambda worker: worker.commit(name))
        finally:
            model.loading = []
        if new_plan is not None:
            await self._record_swap(name, new_plan)
        if problems:
            raise await self._record_failure(name, {str(n): text for n, text in problems.items()})
        if new_plan is None:
            problem = "It has no version that its version_policy allows."
            raise await self._record_failure(name, {"": problem})

    async def unload(self, name: str, forget: bool = False) -> None:
        """With `forget`, the repository index no longer lists the model."""
        if (model := self.models.get(name)) is None:
            return
        if model.plan:
            model.replace_plan(None)
        if forget or model.uploaded:
            del self.models[name]
            self.load_failures.pop(name, None)
        reason = f"{UNLOADED}." if name in self.models else None
        await self.workers.broadcast(lambda worker: worker.drop(name, reason))
        model.remove_upload()
        log.info(f"Unloaded {name}.")
        self._failed_at_start.discard(name)
        await self._share_readiness()

    async def _load_members(self, config: ModelConfig) -> None:
        """Load the models of an ensemble's steps that are not served yet."""
        for member in {step.model for step in steps_of(config)} - self.serving.keys():
            await self.check_in_repository(member)
            if steps_of(await asyncio.to_thread(self.source.config, member)):
                raise RecpodError(f"The step's model {member} is an ensemble too.")
            try:
                await self.load(member)
            except RecpodError:
                if member not in self.serving:  # otherwise an older version stands in
                    raise
            self.models[member].loaded_for_ensemble = True

    async def _prepare(
        self,
        name: str,
        config: ModelConfig,
        chosen: Mapping[int, Version | Path | None],
        replaced: Mapping[int, Version],
    ) -> tuple[LoadPlan, dict[int, str]]:
        """Pin each folder, and have every worker load it. Also returns why any version failed.

        The newest must suit the callers of the newest of `replaced`, unless it is an earlier one.
        """
        versions, problems = {}, {}
        for number, version in chosen.items():
            try:
                if not isinstance(version, Version):
                    version = await asyncio.to_thread(self._pins.pin, config, version)
                if replaced and number == max(chosen) and number >= max(replaced):
                    await asyncio.to_thread(check_swap, replaced[max(replaced)], version)
                versions[number] = version
            except (RecpodError, OSError) as error:
                problems[number] = str(error)
                if isinstance(error, WriteError):
                    self.models[name].retry_at = time.monotonic() + RETRY_SECONDS
        plan = LoadPlan(name, config.SerializeToString(), versions)
        if not problems:
            for failures in await self.workers.broadcast(lambda worker: worker.prepare(plan)):
                problems |= failures
        return plan, problems

    async def _record_swap(self, name: str, plan: LoadPlan) -> None:
        model = self.models[name]
        if self._started and model.versions != list(plan.versions):
            log.info(f"Serving version {', '.join(map(str, plan.versions))} of {name}.")
        model.replace_plan(plan)
        self._failed_at_start.discard(name)
        await self._share_readiness()

    async def _record_failure(self, name: str, problems: dict[str, str]) -> RecpodError:
        """`problems` is by version, where "" is the whole model. Returns the error to raise."""
        model = self.models[name]
        self.load_failures[name] += 1
        retired = {v: reason for v, reason in model.unavailable.items() if reason == UNLOADED}
        model.unavailable = retired | problems
        if model.plan is None:
            await self.workers.broadcast(lambda worker: worker.drop(name, model.reason))
        sentences = [f"Cannot load {name}."]
        for version, problem in problems.items():
            sentences.append(f"Version {version}: {problem}" if version else problem)
        if model.versions:
            sentences.append(f"Serving version {', '.join(map(str, model.versions))}.")
        return RecpodError(" ".join(sentences))

    async def _share_readiness(self) -> None:
        if not self._started:
            reason = STARTING
        elif self._failed_at_start:
            reason = f"These models did not load: {', '.join(sorted(self._failed_at_start))}."
        else:
            reason = ""
        await self.workers.broadcast(lambda worker: worker.set_unready(reason))


def _check_known(name: str, names: list[str]) -> None:
    if name not in names:
        hint = suggest(name, names) if names else "It is empty."
        raise RecpodError(f"The repository has no model {quote(name)}. {hint}")
