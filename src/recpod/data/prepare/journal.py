"""Files that only grow, and a record of how far they are whole, so that a kill loses little."""

import contextlib
import json
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from recpod.fs import atomic

_RECORD = "journal.json"
_LAYOUT = 4
"""Raise this when the working files or the state change, so that older work is thrown away."""


def last_state(folder: Path, identity: str | None) -> dict[str, Any]:
    """The `state` that a journal of this job would go on from."""
    return dict(_resumable_record(folder, identity).get("state", {}))


def _resumable_record(folder: Path, identity: str | None) -> dict[str, Any]:
    """The last commit, if it is of this job and its files are whole. Otherwise it is empty."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
        sizes = record["sizes"]
        is_whole = all((folder / name).stat().st_size >= sizes[name] for name in sizes)
        if identity and record["identity"] == f"{identity}/{_LAYOUT}" and sizes and is_whole:
            return record
    return {}


class Journal:
    """`state` is what the last `commit` was given. What was appended after that is cut off."""

    def __init__(self, folder: Path, identity: str | None) -> None:
        """The work in the folder is thrown away if it has another `identity`, or that is None."""
        self.folder = folder
        self._identity = identity and f"{identity}/{_LAYOUT}"
        record = _resumable_record(folder, identity)
        self.state: dict[str, Any] = record.get("state", {})
        self.sizes: dict[str, int] = record.get("sizes", {})
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if path.name in self.sizes:
                os.truncate(path, self.sizes[path.name])
            elif not (record and path.name == _RECORD):
                atomic.remove(path)
        self._files: dict[str, IO[bytes]] = {}
        self._syncer = ThreadPoolExecutor(1, "recpod-sync")
        self._synced = Future[None]()
        self._synced.set_result(None)

    def append(self, name: str, data: np.ndarray | pa.Buffer) -> None:
        if name not in self._files:
            self._files[name] = (self.folder / name).open("ab")
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        self.sizes[name] = self.sizes.get(name, 0) + self._files[name].write(raw.data)

    def append_table(self, name: str, table: pa.Table) -> None:
        """The file is an Arrow stream, with no mark of its end."""
        if name not in self.sizes:
            self.append(name, table.schema.serialize())
        for batch in table.to_batches():
            self.append(name, batch.serialize())

    def batches(self, name: str) -> pa.RecordBatchReader:
        return pa.ipc.open_stream(pa.OSFile(str(self.flushed(name))))

    def flushed(self, name: str) -> Path:
        if name in self._files:
            self._files[name].flush()
        return self.folder / name

    def keep(self, name: str, folder: Path) -> None:
        """Put a file in `folder`. It stays here too, for a resume."""
        try:
            os.link(self.flushed(name), folder / name)
        except OSError:  # not every file system has links
            shutil.copyfile(self.folder / name, folder / name)

    def commit(self, state: dict[str, Any]) -> None:
        """It takes effect a moment later, once the disk has the files."""
        self._synced.result()
        paths = [self.flushed(name) for name in self._files]
        record = atomic.json_bytes(
            {"identity": self._identity, "sizes": self.sizes, "state": state}
        )

        def write() -> None:
            for path in paths:
                atomic.sync(path)
            atomic.write_json(self.folder / _RECORD, json.loads(record))

        self._synced = self._syncer.submit(write)

    def close(self) -> None:
        self._syncer.shutdown()
        for file in self._files.values():
            file.close()
        self._synced.result()
