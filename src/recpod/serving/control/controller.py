"""The admin calls, which change or report on the whole server and not on one worker."""

import asyncio
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recpod.bundle import repository
from recpod.errors import RecpodError, quote
from recpod.inference.refusal import RefusedError
from recpod.serving import model_config
from recpod.serving.control.deployment import Deployment
from recpod.serving.control.record import ModelRecord
from recpod.serving.control.source import write_upload
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime.loading import LoadPlan
from recpod.serving.telemetry import metrics, statistics
from recpod.serving.telemetry.statistics import Snapshot

_SNAPSHOT_SECONDS = 10


class Control:
    """It is in the first process. Every worker's routes reach it as `ControlCalls`."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._models = deployment.models
        self._decisions = deployment.decisions

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        """Load a model, or load it again. The parameters may hold its config and its files."""
        self._check_explicit_mode()
        repository.check_name(name)
        config, files = _read_load_parameters(parameters)
        async with self._deployment.exclusive():
            uploaded = None
            if files:
                uploaded = await asyncio.to_thread(write_upload, files)
            else:
                await self._deployment.check_in_repository(name)
            try:
                await self._deployment.load(name, config, uploaded)
            finally:
                if uploaded and uploaded != self._models[name].uploaded:
                    shutil.rmtree(uploaded, ignore_errors=True)
            self._models[name].loaded_for_ensemble = False

    async def unload(self, name: str, parameters: Mapping[str, object]) -> None:
        """With `unload_dependents`, the models that were loaded only for this ensemble go too."""
        self._check_explicit_mode()
        repository.check_name(name)
        async with self._deployment.exclusive():
            members = self._record(name).members
            await self._deployment.unload(name)
            if parameters.get("unload_dependents") is not True:
                return
            needed = {member for model in self._models.values() for member in model.members}
            for member in members - needed:
                if self._record(member).loaded_for_ensemble:
                    await self._deployment.unload(member)

    async def rollback(self, name: str, version: int | None) -> dict[str, Any]:
        """Serve no version above this one until another is exported.

        By default it is the newest good version before the one that is served.
        """
        deployment = self._deployment
        async with deployment.exclusive():
            model, plan = self._served(name)
            folders = await asyncio.to_thread(deployment.folders, name, model.uploaded)
            state = await self._decisions.read(name)
            newest = max(plan.versions)
            earlier = [n for n in state.usable(folders) if n < newest and not model.has_failed(n)]
            if version is None and not earlier:
                raise RecpodError(f"{name} has no good version before {newest}.")
            if version is not None and version not in folders:
                raise RecpodError(f"{name} has no version {version}. It has {list(folders)}.")
            await self._decisions.check_writable(name)
            config = ModelConfig.FromString(plan.config)
            targets = [version] if version else earlier
            while True:  # a version that was never served may turn out to be bad
                excluded = await asyncio.to_thread(state.rolled_back_to, targets.pop(), folders)
                new_state = replace(state, rolled_back=excluded)
                usable = await asyncio.to_thread(new_state.usable, folders)
                try:
                    await deployment.swap(name, config, usable, folders, strict=True)
                    break
                except RecpodError:
                    if not targets:
                        raise
            try:
                await self._decisions.change(
                    name, model, lambda saved: replace(saved, rolled_back=excluded)
                )
            except RecpodError:  # what cannot be saved is undone
                await deployment.swap(name, config, list(plan.versions), folders, strict=True)
                raise
            return {"name": name, "versions": list(map(str, model.versions)), "saved": True}

    async def withdraw(self, name: str, items: list[str], restore: bool) -> dict[str, Any]:
        """Recommend none of these items from now on, or with `restore` allow them again."""
        model, _ = self._served(name)
        await self._decisions.withdraw(name, model, items, restore)
        return {"name": name, "withdrawn": len(model.withdrawn), "saved": True}

    async def withdrawn(self, name: str) -> list[str]:
        model, _ = self._served(name)
        return sorted(model.withdrawn)

    async def index(self, ready_only: bool) -> list[dict[str, str]]:
        """Triton's repository index: the state of each version, or just a model's name."""
        entries = []
        in_repository = await asyncio.to_thread(self._deployment.source.names)
        for name in sorted({*in_repository, *self._models}):
            model = self._record(name)
            states = {
                version: {"state": "UNAVAILABLE", "reason": reason}
                for version, reason in model.unavailable.items()
            }
            states |= {str(number): {"state": "LOADING"} for number in model.loading}
            states |= {str(number): {"state": "READY"} for number in model.versions}
            for version in sorted(states, key=lambda text: int(text or 0)) or [""]:
                entry = {"name": name, "version": version} if version else {"name": name}
                entries.append(entry | states.get(version, {}))
        return [entry for entry in entries if not ready_only or entry.get("state") == "READY"]

    async def statistics(self, name: str, version: str) -> dict[str, Any]:
        """Triton's statistics, summed over the workers. An empty name or version means all."""
        matching = {
            (model, number): sums
            for (model, number), sums in (await self._snapshot()).items()
            if name in ("", model) and version in ("", number)
        }
        if name and not matching:
            which = f" version {quote(version)}" if version else ""
            raise RecpodError(f"The requested model {quote(name)}{which} is not available.")
        return statistics.as_triton(matching)

    async def metrics(self) -> str:
        return metrics.exposition(await self._snapshot(), self._deployment.load_failures)

    async def _snapshot(self) -> Snapshot:
        workers = self._deployment.workers
        try:
            async with asyncio.timeout(_SNAPSHOT_SECONDS):
                return statistics.merge(await workers.broadcast(lambda worker: worker.snapshot()))
        except TimeoutError:
            raise RefusedError(503, f"A worker gave no figures in {_SNAPSHOT_SECONDS} s.") from None

    def _record(self, name: str) -> ModelRecord:
        """An empty one if the model was never loaded."""
        return self._models.get(name) or ModelRecord()

    def _served(self, name: str) -> tuple[ModelRecord, LoadPlan]:
        model = self._record(name)
        if model.plan is None:
            raise RefusedError(404, f"Request for unknown model: {quote(name)} is not served.")
        return model, model.plan

    def _check_explicit_mode(self) -> None:
        if (mode := self._deployment.settings.model_control_mode) != "explicit":
            raise RecpodError(
                f"Loading and unloading need --model-control-mode explicit, not {mode}."
            )


def _read_load_parameters(
    parameters: Mapping[str, object],
) -> tuple[ModelConfig | None, dict[str, bytes]]:
    """A load call's config, if it has one, and its files by name."""
    config, files = None, {}
    for key, value in parameters.items():
        if key == "config" and isinstance(value, str):
            config = model_config.parse_json(value)
        elif key.startswith("file:") and isinstance(value, bytes):
            files[key.removeprefix("file:")] = value
        else:
            raise RecpodError(
                f"A load takes 'config' as text and 'file:' ones, not this {quote(key)}."
            )
    if files and config is None:
        raise RecpodError("A load with files needs the parameter 'config' too.")
    return config, files
