"""Operators' rollbacks and withdrawals: kept in the repository, and told to every worker."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recpod.bundle.repository import RepositoryState
from recpod.errors import RecpodError
from recpod.fs.atomic import draft_in
from recpod.fs.folder import open_folder
from recpod.inference.refusal import RefusedError
from recpod.keys.scheme import key_of
from recpod.serving.control.record import ModelRecord
from recpod.serving.control.source import ModelSource

MOST_WITHDRAWN = 1 << 20
Change = Callable[[RepositoryState], RepositoryState]


class Decisions:
    """`tell(method, *arguments)` calls a method of every worker."""

    def __init__(self, source: ModelSource, tell: Callable[..., Awaitable[Any]]) -> None:
        self._source, self._tell, self.lock = source, tell, asyncio.Lock()

    async def read(self, name: str) -> RepositoryState:
        return await asyncio.to_thread(self._source.state, name)

    async def check_writable(self, name: str) -> None:
        """For a decision that takes effect before it is saved."""
        if file := self._source.state_file(name):
            await asyncio.to_thread(_try_writing, file)

    async def change(self, name: str, model: ModelRecord, change: Change) -> None:
        """It is saved first. If it cannot be, that is an error, and no worker hears of it."""
        async with self.lock:
            state = await self.read(name)
            if change(state) != state:
                state = await asyncio.to_thread(_save, self._source.state_file(name), change)
            await self._share(name, model, state)

    async def withdraw(
        self, name: str, model: ModelRecord, items: list[str], restore: bool
    ) -> None:
        def change(state: RepositoryState) -> RepositoryState:
            ids = state.withdrawn.difference(items) if restore else state.withdrawn.union(items)
            if len(ids) > MOST_WITHDRAWN:
                raise RecpodError(f"At most {MOST_WITHDRAWN:,} items can be withdrawn.")
            return replace(state, withdrawn=ids)

        await self.change(name, model, change)

    async def share(self, name: str, model: ModelRecord) -> RepositoryState:
        async with self.lock:
            await self._share(name, model, state := await self.read(name))
        return state

    async def _share(self, name: str, model: ModelRecord, state: RepositoryState) -> None:
        await self._tell("withdraw", name, await asyncio.to_thread(keys_of, state.withdrawn))
        model.withdrawn = state.withdrawn


def _save(file: Path | None, change: Change) -> RepositoryState:
    """It is read again under a lock, so that what other servers have saved stays."""
    if file is None:
        raise RecpodError("This model has no folder to save that in. Export it to a repository.")
    folder = open_folder(file.parent)
    with _saving(), folder.locked():
        state = change(RepositoryState.read(file.parent, file.name))
        folder.rewrite(file.name, state.to_bytes())
    return state


def _try_writing(file: Path) -> None:
    folder, probe = open_folder(file.parent), draft_in(file.parent).name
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
            f"Nothing was changed, because the decision could not be saved. "
            f"{str(error).rstrip('.')}. The server must be able to write there.",
        ) from None


def keys_of(ids: frozenset[str]) -> np.ndarray:
    return np.fromiter(map(key_of, ids), np.int64, len(ids))
