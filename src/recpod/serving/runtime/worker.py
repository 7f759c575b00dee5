"""The models of one process. The control tells every worker the same things, in the same order."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.refusal import RefusedError
from recpod.io.cells.id_normalization import KeysBySpelling, keys_by_spelling
from recpod.serving import model_config
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime import loading, process_setup
from recpod.serving.runtime.brake import Brake
from recpod.serving.runtime.ensemble import ServedEnsemble
from recpod.serving.runtime.loading import LoadPlan
from recpod.serving.runtime.readers import Readers
from recpod.serving.runtime.served import Served
from recpod.serving.settings import DRAIN_SECONDS, MAX_HELD, Settings
from recpod.serving.telemetry.request_log import RequestLog
from recpod.serving.telemetry.statistics import Snapshot
from recpod.serving.users.service import HistoryService
from recpod.serving.users.store import HistoryStore, Limits, open_database

log = logging.getLogger(__name__)
STARTING = "The models are still loading."
STOPPING = "The server is stopping."


class _Prepared(NamedTuple):
    """A version that is loaded and warm, and the config that it will have once it is committed."""

    served: Served
    config: ModelConfig


class Worker:
    """It lives on one event loop. The control reaches it as `WorkerCalls`, from any process."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.readers = Readers(settings.max_queue)
        self.brake = Brake()
        limits = Limits(settings.history_length, settings.history_age)
        self.histories = HistoryService(HistoryStore(open_database(settings.histories), limits))
        self.log: RequestLog | None = None
        if settings.request_log:
            self.log = RequestLog(settings.request_log, settings.log_share)
        self.unready = STARTING
        """Why the server is not ready, or empty if it is."""
        self._models: dict[str, dict[str, Served]] = {}
        """Each model's versions in rising order, and then the newest again under ""."""
        self._prepared: dict[str, dict[str, _Prepared]] = {}
        self._why_unavailable: dict[str, str] = {}
        self._withdrawn: dict[str, KeysBySpelling] = {}
        self._draining: set[Served] = set()
        self._held_bytes = 0

    def get(self, name: str, version: str) -> Served | None:
        return self._models.get(name, {}).get(version)

    def find(self, name: str, version: str = "") -> Served:
        """That version, or by default the newest. If it is not served, the error says why."""
        versions = self._models.get(name)
        if versions and version in versions:
            return versions[version]
        if self.unready == STARTING:
            raise RefusedError(503, STARTING)
        if versions:
            served = ", ".join(self.versions(name))
            cause = f"has no version {quote(version)} loaded. The loaded versions are: {served}."
        elif name in self._why_unavailable:
            cause = f"has no available versions: {self._why_unavailable[name]}"
        else:
            cause = f"is not found. {suggest(name[:256], self._models) if self._models else ''}"
        raise RefusedError(404, f"Request for unknown model: {quote(name)} {cause}".strip())

    def versions(self, name: str) -> list[str]:
        return [version for version in self._models.get(name, ()) if version]

    def hold(self, size: int) -> None:
        """Count a request's bytes. The caller gives them back with `-size`, even if this raises."""
        self._held_bytes += size
        if size > 0 and self._held_bytes > MAX_HELD:
            raise RefusedError(503, f"{MAX_HELD >> 20} MiB of requests are under way. Try again.")

    async def prepare(self, plan: LoadPlan) -> dict[int, str]:
        """Load, check and warm the versions that are not loaded yet. Returns why any failed."""
        name = plan.name
        config = ModelConfig.FromString(plan.config)
        last_attempt = {key: entry.served for key, entry in self._prepared.get(name, {}).items()}
        maybe_unused = list(last_attempt.values())
        prepared, problems = {}, {}
        for number, version in plan.versions.items():
            key = str(number)
            try:
                served = last_attempt.get(key) or self.get(name, key)
                if served is None or served.identity != loading.identity_of(config, version):
                    loaded = await asyncio.to_thread(
                        loading.load, name, config, version, self.settings
                    )
                    served_class = ServedEnsemble if version.kind == "ensemble" else Served
                    served = served_class(self, name, key, loaded)
                    maybe_unused.append(served)
                    if served.follower:
                        await served.follower.start()
                served.check_members()
                completed = model_config.completed(config, name, version.kind, served.backend)
                prepared[key] = _Prepared(served, completed)
            except (RecpodError, OSError) as error:
                problems[number] = str(error)
            except Exception as error:
                log.exception(f"Version {number} of {name} did not load.")
                problems[number] = f"Internal error: {error!r}"
        self._prepared[name] = prepared
        await self._retire_unused(maybe_unused)
        return problems

    async def commit(self, name: str) -> None:
        """Swap the prepared versions in at once, and wait until the old ones are out of use."""
        old_versions = self._models.get(name, {})
        versions = {}
        for key, (served, config) in self._prepared.pop(name).items():
            served.configure(config)
            served.backend.withdraw(self._withdrawn.get(name) or keys_by_spelling(()))
            versions[key] = served
        self._models[name] = {**versions, "": versions[max(versions, key=int)]}
        self._why_unavailable.pop(name, None)
        await self._retire_unused(old_versions.values())
        asyncio.get_running_loop().call_soon(process_setup.collect)

    async def discard(self, name: str) -> None:
        """Close the prepared versions, and go on serving the old ones."""
        await self._retire_unused(entry.served for entry in self._prepared.pop(name, {}).values())

    async def drop(self, name: str, reason: str | None) -> None:
        """Stop serving a model. Its callers are told the reason, or else that it is not found."""
        self._why_unavailable.pop(name, None)
        self._withdrawn.pop(name, None)
        if reason is not None:
            self._why_unavailable[name] = reason
        await self._retire_unused(self._models.pop(name, {}).values())
        asyncio.get_running_loop().call_soon(process_setup.collect)

    async def withdraw(self, name: str, keys: KeysBySpelling) -> None:
        """Set the withdrawn items. It returns once no running batch could choose one of them."""
        self._withdrawn[name] = keys
        versions = [served for served in self._serving() | self._draining if served.name == name]
        for served in versions:
            served.backend.withdraw(keys)
        await asyncio.gather(*(served.batcher.wait_for_running() for served in versions))

    async def count_unknown(self, name: str, ids: list[str]) -> int:
        """How many of these items no served version of the model knows."""
        backends = [served.backend for served in self._models.get(name, {}).values()]

        def count() -> int:
            distinct = set(ids)
            keys = keys_by_spelling(distinct)
            is_known = np.any([backend.knows(keys) for backend in backends], axis=0)
            return len(distinct) - int(is_known.sum())

        return await asyncio.to_thread(count)

    async def set_unready(self, reason: str) -> None:
        if self.unready != STOPPING:
            self.unready = reason

    async def snapshot(self) -> Snapshot:
        return {(served.name, served.version): served.sums() for served in self._serving()}

    async def close(self) -> None:
        in_use = self._in_use()
        self._models, self._prepared = {}, {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await asyncio.gather(*(served.close(retired=False) for served in in_use))
        self.readers.close()
        await asyncio.to_thread(self.histories.close)
        if self.log:
            await asyncio.to_thread(self.log.close, DRAIN_SECONDS)

    def _serving(self) -> set[Served]:
        return {served for versions in self._models.values() for served in versions.values()}

    def _in_use(self) -> set[Served]:
        prepared = [entry for versions in self._prepared.values() for entry in versions.values()]
        return self._serving() | {entry.served for entry in prepared}

    async def _retire_unused(self, candidates: Iterable[Served]) -> None:
        """Close those that are neither served nor prepared.

        Copies of one bundle share their rows in Redis, so only the last copy deletes them.
        """
        in_use = self._in_use()
        checksums_in_use = {_bundle_checksum(served) for served in in_use}
        unused = set(candidates) - in_use
        self._draining |= unused
        try:
            for served in unused:
                await served.close(retired=_bundle_checksum(served) not in checksums_in_use)
        finally:
            self._draining -= unused


def _bundle_checksum(served: Served) -> str | None:
    return (served.backend.manifest or {}).get("sha256")
