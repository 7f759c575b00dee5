"""Requests and their replies as Parquet files, written off the event loop."""

import logging
import queue
import random
import secrets
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from recpod.errors import RecpodError
from recpod.fs.atomic import publishing
from recpod.inference.tensors import InferRequest, Query, Result
from recpod.serving.backends.base import Backend

log = logging.getLogger(__name__)

FORMAT = {b"recpod_request_log": b"1"}
ID, VERSION, TIME = "recpod_id", "recpod_version", "recpod_time"
_FACTS = (ID, pa.string()), (VERSION, pa.int64()), (TIME, pa.timestamp("us", "UTC"))
SECONDS, _FILE_BYTES = 10.0, 8 << 20
"""A file is written after so long, or sooner after so many bytes of requests."""
MOST_BYTES = 128 << 20
_OVERHEAD = 8192
"""About what Python holds of a request beside its bytes."""


class _Entry(NamedTuple):
    request: InferRequest
    query: Query
    result: Result
    time: float


class RequestLog:
    """Each worker writes files of its own in `folder/MODEL`. Only the event loop calls `add`."""

    def __init__(self, folder: Path, share: float) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RecpodError(f"Cannot write the request log {folder}: {error.strerror}.") from None
        self._folder, self._share = folder, share
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._added = self._written = 0
        self._refused: Counter[tuple[str, str]] = Counter()
        self._lost: Counter[tuple[str, str]] = Counter()
        self._thread = threading.Thread(target=self._write_all, name="recpod log", daemon=True)
        self._thread.start()

    def add(
        self,
        name: str,
        version: str,
        backend: Backend,
        request: InferRequest,
        query: Query,
        result: Result,
    ) -> None:
        if backend.log_schema is None or random.random() >= self._share:
            return
        entry = _Entry(request, query, result, time.time())
        reply = sum(array.nbytes for array in entry.result.outputs.values())
        size = len(entry.request.inputs.data) + reply + _OVERHEAD
        if self._added + size - self._written > MOST_BYTES:
            self._refused[name, version] += 1
        else:
            self._added += size
            self._queue.put(((name, version, backend), entry, size))

    def dropped(self, name: str, version: str) -> int:
        return self._refused[name, version] + self._lost[name, version]

    def close(self, seconds: float) -> None:
        self._queue.put(None)
        self._thread.join(seconds)

    def _write_all(self) -> None:
        is_open = True
        while is_open:
            is_open = self._write_next()

    def _write_next(self) -> bool:
        """Gather and write a file for each model. Returns False once the log is closed."""
        entries = defaultdict(list)
        size, until, is_open = 0, time.monotonic() + SECONDS, True
        while is_open and size < _FILE_BYTES:
            try:
                queued = self._queue.get(timeout=max(until - time.monotonic(), 0))
            except queue.Empty:
                break
            is_open = queued is not None
            if is_open:
                model, entry, entry_size = queued
                entries[model].append(entry)
                size += entry_size
        while entries:
            self._write(*entries.popitem())
        self._written += size
        return is_open

    def _write(self, model: tuple[str, str, Backend], entries: list[_Entry]) -> None:
        name, version, backend = model
        columns = defaultdict[str, list[Any]](list)
        try:
            for request, query, result, moment in entries:
                facts = {ID: request.id or None, VERSION: int(version), TIME: int(moment * 1e6)}
                for column, values in backend.logged(request.inputs, query, result).items():
                    columns[column] += values
                for column, value in facts.items():
                    columns[column] += [value] * query.rows
            table = pa.table(columns, pa.schema([*(backend.log_schema or ()), *_FACTS], FORMAT))
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(entries[0].time))
            unique = f"{entries[0].time % 1:.6f}"[2:] + "-" + secrets.token_hex(4)
            with publishing(self._folder / name / f"{stamp}-{unique}.parquet") as draft:
                pyarrow.parquet.write_table(table, draft, compression="zstd")
        except Exception as error:
            self._lost[name, version] += len(entries)
            log.warning(f"{len(entries):,} requests of {name} were not logged: {error}")
