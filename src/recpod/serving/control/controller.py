"""What is served: it reads the repository, decides, and has every worker do the same."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from recpod.bundle import repository
from recpod.errors import RecpodError, WriteError, quote, suggest
from recpod.inference.refusal import RefusedError
from recpod.serving import model_config
from recpod.serving.control.decisions import Decisions, keys_of
from recpod.serving.control.pins import Pins, check_swap
from recpod.serving.control.record import RETIRED, ModelRecord
from recpod.serving.control.source import ModelSource, write_upload
from recpod.serving.model_config import ModelConfig
from recpod.serving.runtime.loading import LoadPlan, Version, steps_of
from recpod.serving.runtime.worker import STARTING
from recpod.serving.settings import LOAD_SECONDS, Settings
from recpod.serving.telemetry import metrics, statistics
from recpod.serving.telemetry.statistics import Snapshot

log = logging.getLogger(__name__)
_SNAPSHOT_SECONDS = 10
RETRY_SECONDS = 30


class Control:
    """One load runs at a time, which bounds the memory of a swap. Workers call the coroutines."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.workers: list[Any] = []
        self._models: dict[str, ModelRecord] = {}
        self._loading, self._decisions = asyncio.Lock(), Decisions(source, self._all)
        self._pins = Pins()
        self._failures: Counter[str] = Counter()
        self._needed: set[str] = set()
        """Models that failed at the start. The server is not ready until they serve or go."""
        self.started = False

    @property
    def serving(self) -> dict[str, list[int]]:
        return {name: list(own.plan.versions) for name, own in self._models.items() if own.plan}

    async def start(self) -> None:
        settings, names = self._settings, await asyncio.to_thread(self._source.names)
        if settings.model_control_mode == "explicit" and "*" not in settings.load_models:
            for name in settings.load_models:
                self._check_known(name, names)
            names = list(settings.load_models)
        problems = []
        async with self._turn():
            for name in names:
                try:
                    await self._load(name)
                except RecpodError as error:
                    problems.append(str(error))
        self._needed = set(names) - self.serving.keys()
        if not self.serving and (problems or settings.model_control_mode == "none"):
            raise RecpodError(
                " ".join(problems)
                or f"{self._source.path} is not a run, a bundle or a repository. Give the folder "
                "of `train --out` or `export --to`."
            )
        for problem in problems:
            log.warning(problem)

    async def announce(self) -> None:
        self.started = True
        await self._tell_readiness()

    async def admit(self, worker: Any) -> None:
        """Bring a new worker to where the others are."""
        async with self._turn(), self._decisions.lock:
            for name, model in sorted(self._models.items(), key=lambda item: bool(item[1].members)):
                if model.plan is None or model.members - self.serving.keys():
                    await worker.drop(name, model.reason or "a step's model is not loaded.")
                    continue
                for problem in (await worker.prepare(model.plan)).values():
                    raise RecpodError(problem)
                await worker.withdraw(name, keys_of(model.withdrawn))
                await worker.commit(name)
            self.workers.append(worker)
            await self._tell_readiness()

    async def poll(self) -> None:
        """Load what changed on the disk, and unload what left it."""
        async with self._turn():
            names = await asyncio.to_thread(self._source.names)
            for name in self._models.keys() - names:
                await self._unload(name, forget=True)
            before = self.serving
            for name in names:
                model = self._models.get(name) or ModelRecord()
                changed = model.stamp != await asyncio.to_thread(self._source.stamp, name)
                lacked_a_step = model.plan is None and self.serving != before
                if changed or lacked_a_step or model.retry_at <= time.monotonic():
                    try:
                        await self._load(name)
                    except RecpodError as error:
                        log.warning(error)

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        self._check_explicit()
        repository.check_name(name)
        files = {key[5:]: value for key, value in parameters.items() if key.startswith("file:")}
        for key, value in parameters.items():
            if not isinstance(
                value, str if key == "config" else bytes if key[:5] == "file:" else ()
            ):
                raise RecpodError(
                    f"A load takes 'config' as text and 'file:' ones, not this {quote(key)}."
                )
        given = model_config.parse_json(parameters["config"]) if "config" in parameters else None
        if files and given is None:
            raise RecpodError("A load with files needs the parameter 'config' too.")
        async with self._turn():
            if not files:
                self._check_known(name, await asyncio.to_thread(self._source.names))
            uploaded = await asyncio.to_thread(write_upload, files) if files else None
            try:
                await self._load(name, given, uploaded)
            finally:
                if uploaded and uploaded != self._models[name].uploaded:
                    shutil.rmtree(uploaded, ignore_errors=True)
            self._models[name].pulled_in = False

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        self._check_explicit()
        repository.check_name(name)
        dependents = parameters.get("unload_dependents") is True
        async with self._turn():
            members = self._models.get(name, ModelRecord()).members if dependents else set()
            await self._unload(name)
            for member in members.difference(*(own.members for own in self._models.values())):
                if self._models.get(member, ModelRecord()).pulled_in:
                    await self._unload(member)

    async def rollback(self, name: str, version: int | None) -> dict[str, Any]:
        """Serve no version above this one, or the one before the newest, until another comes."""
        async with self._turn():
            model, plan = self._served(name)
            folders = await asyncio.to_thread(self._folders, name, model.uploaded)
            state = await self._decisions.read(name)
            usable = [n for n in state.usable(folders) if model.unavailable.get(str(n)) in RETIRED]
            earlier = [n for n in usable if n < max(plan.versions)]
            if version is None and not earlier:
                raise RecpodError(f"{name} has no good version before {max(plan.versions)}.")
            if version is not None and version not in folders:
                raise RecpodError(f"{name} has no version {version}. It has {list(folders)}.")
            await self._decisions.check_writable(name)
            config, wanted = ModelConfig.FromString(plan.config), [version] if version else earlier
            while True:  # a version that was never served may turn out to be bad
                seals = await asyncio.to_thread(state.rolled_back_to, wanted.pop(), folders)
                left = await asyncio.to_thread(replace(state, rolled_back=seals).usable, folders)
                try:
                    await self._bring(name, config, left, folders, strict=True)
                    break
                except RecpodError:
                    if not wanted:
                        raise
            try:
                await self._decisions.change(
                    name, model, lambda now: replace(now, rolled_back=seals)
                )
            except RecpodError:
                await self._bring(name, config, list(plan.versions), folders, strict=True)
                raise
            return {"name": name, "versions": list(map(str, self.serving[name])), "saved": True}

    async def withdraw(self, name: str, items: list[str], restore: bool) -> dict[str, Any]:
        model, _ = self._served(name)
        await self._decisions.withdraw(name, model, items, restore)
        return {"name": name, "withdrawn": len(model.withdrawn), "saved": True}

    async def withdrawn(self, name: str) -> list[str]:
        return sorted(self._served(name)[0].withdrawn)

    async def index(self, ready_only: bool) -> list[dict[str, str]]:
        entries = []
        for name in sorted({*await asyncio.to_thread(self._source.names), *self._models}):
            model = self._models.get(name) or ModelRecord()
            states = {
                v: {"state": "UNAVAILABLE", "reason": r} for v, r in model.unavailable.items()
            }
            states |= {str(version): {"state": "LOADING"} for version in model.loading}
            states |= {str(version): {"state": "READY"} for version in self.serving.get(name, ())}
            for version in sorted(states, key=lambda text: int(text or 0)) or [""]:
                own = {"version": version} if version else {}
                entries.append({"name": name, **own, **states.get(version, {})})
        return [entry for entry in entries if not ready_only or entry.get("state") == "READY"]

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        snapshot = await self._snapshot()
        own = {
            k: sums for k, sums in snapshot.items() if name in ("", k[0]) and version in ("", k[1])
        }
        if name and not own:
            which = f" version {quote(version)}" if version else ""
            raise RecpodError(f"The requested model {quote(name)}{which} is not available.")
        return statistics.as_triton(own)

    async def metrics(self) -> str:
        return metrics.exposition(await self._snapshot(), self._failures)

    def close(self) -> None:
        self._pins.release()
        for model in self._models.values():
            model.remove_upload()

    async def _load(self, name: str, config: Any = None, uploaded: Path | None = None) -> None:
        model = self._models.setdefault(name, ModelRecord())
        model.retry_at = math.inf
        try:
            model.stamp = "" if uploaded else await asyncio.to_thread(self._source.stamp, name)
            config = (
                await asyncio.to_thread(self._source.config, name) if config is None else config
            )
            model_config.check(config, name)
            await self._load_members(config)
            folders = await asyncio.to_thread(self._folders, name, uploaded)
            state = await self._decisions.share(name, model)
        except (RecpodError, OSError) as error:
            raise await self._failed(name, {"": str(error)}) from None
        before = model.plan
        try:
            usable = await asyncio.to_thread(state.usable, folders)
            await self._bring(name, config, usable, folders, strict=False, rolled=state.rolled_back)
        finally:
            if model.plan is not before:
                model.remove_upload()
                model.uploaded = uploaded

    async def _load_members(self, config: Any) -> None:
        for member in {step.model for step in steps_of(config)} - self.serving.keys():
            self._check_known(member, await asyncio.to_thread(self._source.names))
            if steps_of(await asyncio.to_thread(self._source.config, member)):
                raise RecpodError(f"The step's model {member} is an ensemble too.")
            try:
                await self._load(member)
            except RecpodError:
                if member not in self.serving:  # or an older version stands in
                    raise
            self._models[member].pulled_in = True

    async def _bring(
        self,
        name: str,
        config: Any,
        usable: list[int],
        folders: Mapping[int, Path | None],
        *,
        strict: bool,
        rolled: Any = True,
    ) -> None:
        """Serve the versions that the policy picks, or raise.

        If one fails, others stand in only where the model would otherwise have none, or where the
        newest is good. With `strict`, none do. After a rollback, a policy that picks no version
        gives way to the newest left. A served version whose files have gone bad stays as it is.
        """
        model, problems, plan = self._models[name], dict[int, str](), None
        serving, kept = model.plan.versions if model.plan else {}, dict[int, Version]()
        replaced = {} if strict else serving  # a rollback is the operator's word

        def pick() -> list[int]:
            good = [number for number in usable if number not in problems or number in kept]
            return model_config.chosen_versions(config, good) or (good[-1:] if rolled else [])

        wanted = pick()
        try:
            while numbers := pick():
                if problems and (strict or (model.plan and wanted[-1] in problems)):
                    break
                model.loading = numbers
                chosen = {number: kept.get(number, folders[number]) for number in numbers}
                trial, failed = await self._prepare(name, config, chosen, replaced)
                if not failed:
                    plan = trial
                    break
                problems |= failed
                for number in failed.keys() & serving.keys():
                    if kept.pop(number, None) is None:
                        kept[number] = serving[number]
            await self._all("discard" if plan is None else "commit", name)
        finally:
            model.loading = []
        if plan is not None:
            retired = self.serving.get(name, [])
            model.plan, model.unavailable = plan, dict.fromkeys(map(str, retired), "unloaded")
            if self.started and retired != numbers:
                log.info(f"Serving version {', '.join(map(str, numbers))} of {name}.")
            await self._tell_readiness(name)
        if problems or plan is None:
            none = {"": "It has no version that its version_policy allows."}
            raise await self._failed(name, {str(n): p for n, p in problems.items()} or none)

    async def _prepare(
        self,
        name: str,
        config: Any,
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
                if replaced and number == max(chosen) >= max(replaced):
                    await asyncio.to_thread(check_swap, replaced[max(replaced)], version)
                versions[number] = version
            except (RecpodError, OSError) as error:
                problems[number] = str(error)
                if isinstance(error, WriteError):
                    self._models[name].retry_at = time.monotonic() + RETRY_SECONDS
        plan = LoadPlan(name, config.SerializeToString(), versions)
        for failed in () if problems else await self._all("prepare", plan):
            problems |= failed
        return plan, problems

    async def _failed(self, name: str, problems: dict[str, str]) -> RecpodError:
        model = self._models[name]
        self._failures[name] += 1
        retired = {v: reason for v, reason in model.unavailable.items() if reason in RETIRED}
        model.unavailable = retired | problems
        if model.plan is None:
            await self._all("drop", name, model.reason)
        causes = " ".join(f"Version {v}: {p}" if v else p for v, p in problems.items())
        serving = ", ".join(map(str, self.serving.get(name, ())))
        return RecpodError(
            f"Cannot load {name}. {causes}" + (serving and f" Serving version {serving}.")
        )

    async def _unload(self, name: str, forget: bool = False) -> None:
        if (model := self._models.get(name)) is None:
            return
        retired = dict.fromkeys(map(str, self.serving.get(name, ())), "unloaded")
        model.plan, model.unavailable = None, retired or model.unavailable
        if forget or model.uploaded:
            del self._models[name]
            self._failures.pop(name, None)
        await self._all("drop", name, "unloaded." if name in self._models else None)
        model.remove_upload()
        log.info(f"Unloaded {name}.")
        await self._tell_readiness(name)

    def _folders(self, name: str, uploaded: Path | None) -> Mapping[int, Path | None]:
        if uploaded is None:
            return self._source.folders(name)
        return {number: uploaded / str(number) for number in repository.versions(uploaded)}

    async def _all(self, method: str, *arguments: Any) -> list[Any]:
        """A worker that has died is left out. Its successor starts from the plans."""
        calls = (getattr(worker, method)(*arguments) for worker in self.workers)
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ConnectionError):
                raise result
        return [result for result in results if not isinstance(result, BaseException)]

    async def _snapshot(self) -> Snapshot:
        try:
            async with asyncio.timeout(_SNAPSHOT_SECONDS):
                return statistics.added(await self._all("snapshot"))
        except TimeoutError:
            raise RefusedError(503, f"A worker gave no figures in {_SNAPSHOT_SECONDS} s.") from None

    async def _tell_readiness(self, settled: str = "") -> None:
        self._needed.discard(settled)
        failed = self._needed and f"These models did not load: {', '.join(sorted(self._needed))}."
        await self._all("set_unready", (failed or "") if self.started else STARTING)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self._loading.acquire(), LOAD_SECONDS)
        except TimeoutError:
            raise RefusedError(503, f"Another load has taken {LOAD_SECONDS} s.") from None
        try:
            yield
        finally:
            plans = [model.plan for model in self._models.values() if model.plan]
            served = [version for plan in plans for version in plan.versions.values()]
            try:
                await asyncio.to_thread(self._pins.release, served)
            finally:
                self._loading.release()

    def _served(self, name: str) -> tuple[ModelRecord, LoadPlan]:
        if (model := self._models.get(name)) is None or model.plan is None:
            raise RefusedError(404, f"Request for unknown model: {quote(name)} is not served.")
        return model, model.plan

    def _check_known(self, name: str, names: list[str]) -> None:
        if name not in names:
            hint = suggest(name, names) if names else "It is empty."
            raise RecpodError(f"The repository has no model {quote(name)}. {hint}")

    def _check_explicit(self) -> None:
        if (mode := self._settings.model_control_mode) != "explicit":
            raise RecpodError(
                f"Loading and unloading need --model-control-mode explicit, not {mode}."
            )
