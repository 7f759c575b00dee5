"""Operators' rollbacks and withdrawals: kept in the repository, and told to every worker."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from recpod.bundle.repository import RepositoryState
from recpod.errors import RecpodError
from recpod.fs.atomic import draft_in
from recpod.fs.folder import open_folder
from recpod.inference.refusal import RefusedError
from recpod.io.cells.id_normalization import keys_by_spelling
from recpod.serving.control.calls import WorkerGroup
from recpod.serving.control.record import ModelRecord
from recpod.serving.control.source import ModelSource

MOST_WITHDRAWN = 1 << 20
Change = Callable[[RepositoryState], RepositoryState]


class Decisions:
    def __init__(self, source: ModelSource, workers: WorkerGroup) -> None:
        self._source = source
        self._workers = workers
        self.lock = asyncio.Lock()
        """Held while the workers hear of a decision, so that a new worker cannot miss one."""

    async def read(self, name: str) -> RepositoryState:
        return await asyncio.to_thread(self._source.state, name)

    async def check_writable(self, name: str) -> None:
        """Call it before a decision that takes effect first and is saved afterwards."""
        if file := self._source.state_file(name):
            await asyncio.to_thread(_try_writing, file)

    async def change(self, name: str, model: ModelRecord, change: Change) -> None:
        """Save a change, and then tell the workers. If it cannot be saved, none hears of it."""
        async with self.lock:
            state = await self.read(name)
            if change(state) != state:
                state = await asyncio.to_thread(_save, self._source.state_file(name), change)
            await self._tell_workers(name, model, state)

    async def withdraw(
        self, name: str, model: ModelRecord, items: list[str], restore: bool
    ) -> None:
        def change(state: RepositoryState) -> RepositoryState:
            ids = state.withdrawn.difference(items) if restore else state.withdrawn.union(items)
            if len(ids) > MOST_WITHDRAWN:
                raise RecpodError(f"At most {MOST_WITHDRAWN:,} items can be withdrawn.")
            return replace(state, withdrawn=ids)

        await self.change(name, model, change)

    async def refresh(self, name: str, model: ModelRecord) -> RepositoryState:
        """Read the saved decisions again, and tell the workers."""
        async with self.lock:
            state = await self.read(name)
            await self._tell_workers(name, model, state)
        return state

    async def _tell_workers(self, name: str, model: ModelRecord, state: RepositoryState) -> None:
        keys = await asyncio.to_thread(keys_by_spelling, state.withdrawn)
        await self._workers.broadcast(lambda worker: worker.withdraw(name, keys))
        model.withdrawn = state.withdrawn


def _save(file: Path | None, change: Change) -> RepositoryState:
    """The file is read again under a lock, so that what other servers have saved stays."""
    if file is None:
        raise RecpodError("This model has no folder to save that in. Export it to a repository.")
    folder = open_folder(file.parent)
    with _saving(), folder.locked():
        state = change(RepositoryState.read(file.parent, file.name))
        folder.rewrite(file.name, state.to_bytes())
    return state


def _try_writing(file: Path) -> None:
    folder = open_folder(file.parent)
    probe = draft_in(file.parent).name
    with _saving():
        folder.write(probe, b"")
        folder.remove([probe])


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except (RecpodError, OSError) as error:
        raise RefusedError(
            503,
            "Nothing was changed, because the decision could not be saved. "
            f"{str(error).rstrip('.')}. The server must be able to write there.",
        ) from None
