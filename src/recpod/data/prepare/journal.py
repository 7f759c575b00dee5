"""Files that only grow, and a record of how far they are whole, so that a kill loses little."""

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


class Journal:
    """`state` is what the last `commit` was given. What was appended after that is cut off."""

    def __init__(self, folder: Path, identity: Any) -> None:
        """Work on another `identity`, or on None, is thrown away."""
        self.folder, self._identity = folder, identity
        try:
            found = json.loads((folder / _RECORD).read_bytes())
            sizes = found["sizes"] if identity and found["identity"] == identity else None
            whole = sizes and all((folder / n).stat().st_size >= size for n, size in sizes.items())
        except (OSError, ValueError, KeyError):
            whole = False
        self.state: dict[str, Any] = found["state"] if whole else {}
        self.sizes: dict[str, int] = found["sizes"] if whole else {}
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if path.name in self.sizes:
                os.truncate(path, self.sizes[path.name])
            elif not (whole and path.name == _RECORD):
                atomic.remove(path)
        self._files: dict[str, IO[bytes]] = {}
        self._syncer, self._synced = ThreadPoolExecutor(1, "recpod-sync"), Future[None]()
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
        paths = list(map(self.flushed, self._files))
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
