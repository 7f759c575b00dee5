"""Batch output: a model's results for all of a run's users, or for all of a file's rows."""

import functools
import itertools
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from recpod.distributed.cluster import connected, unseen_folder
from recpod.errors import RecpodError
from recpod.fs.folder import Folder, open_folder
from recpod.fs.objects import Url
from recpod.hardware.start_up import start_quickly
from recpod.io.output import check_target, write_rows
from recpod.io.readers.files import File, stamp
from recpod.io.sources import Share, for_other_machines, shared_files, shares_of
from recpod.messages import showing_logs
from recpod.tasks.predictor import BatchRequest
from recpod.workflows.histories import active_users

log = logging.getLogger(__name__)

FINISHED = "_SUCCESS"
_BEGUN = "_started_recpod"
"""Readers of Parquet folders pass over both of these names."""
_PART = re.compile(r"part-\d{5,}-\d{6,}\.parquet|\.\w+\.draft")
_SHARES_PER_NODE = 4


def batch_output(
    results: Iterator[pa.Table],
    columns: Sequence[str],
    out: Path | None,
    keep: bool,
    data: Any = (),
) -> list[pa.Table]:
    """Write the results to `out`, if it is given. With `keep`, they are also returned.

    Otherwise only one part is in memory at a time. A wrong `out` is refused before any work, as is
    one that is part of the `data`.
    """
    if out is None:
        return list(results)
    check_target(out, list(columns), data)
    kept = []

    def parts() -> Iterator[pa.Table]:
        for part in results:
            if keep:
                kept.append(part)
            yield part

    write_rows(out, parts())
    return kept


def note_unknown(ids: int) -> None:
    if ids:
        log.info(f"{ids:,} ids were rare or absent in training, and share a vector.")


def all_lists(lists: Iterator[pa.Table], columns: Sequence[str], out: Path | None) -> Any:
    """The path of the file `out`, or without one a table."""
    parts = batch_output(lists, columns, out, keep=False)
    return out or pa.concat_tables(parts)


class ListSource(NamedTuple):
    """A function that gives a model which recommends, and its arguments."""

    load: Callable[..., Any]
    run: Any
    items: Any
    settings: Any
    histories: str | None


def lists_on_ray(
    address: str, source: ListSource, call: str, request: BatchRequest, out: Any
) -> Path | str:
    """Returns the folder `out`, or on object storage its URL."""
    folder, run, place = _folder_for_ray(out), for_other_machines(source.run), source.histories
    if place and "://" not in place:
        place = str(for_other_machines(place))
    if call == "score_batch":
        request = request._replace(active_users=active_users(Path(run), place))
    items = for_other_machines(source.items)
    load = functools.partial(source.load, run, items, source.settings, place)
    _write_on_ray(address, _SpreadBatch(load, call, request), folder)
    return str(url) if (url := Url.of(folder)) else folder


def predictions_on_ray(
    address: str, load: Callable[[Any], Any], run: Any, request: BatchRequest, out: Any
) -> int:
    """Returns the number of rows."""
    files = [file for file, _ in shared_files(request.data)]
    load_run = functools.partial(load, for_other_machines(run))
    batch = _SpreadBatch(load_run, "score_batch", request, files)
    return _write_on_ray(address, batch, _folder_for_ray(out))


def _folder_for_ray(out: Any) -> Path:
    if out is None:
        raise RecpodError("--ray writes a folder of Parquet files. Name it with --out.")
    if Path(out).suffix.lower() == ".csv":
        raise RecpodError(f"--ray writes a folder of Parquet files, not {out}. Name a folder.")
    return Path(for_other_machines(out))


class _SpreadBatch(NamedTuple):
    """Batch output that any node can make a share of."""

    load: Callable[[], Any]
    """Gives the model."""
    call: str
    """Its method that takes the request."""
    request: BatchRequest
    files: Sequence[File] = ()
    """Those to score, if the request has data."""


def _write_on_ray(address: str, batch: _SpreadBatch, out: Path) -> int:
    """Write a folder of Parquet files, named in the order of the rows. Returns the rows' count."""
    folder = open_folder(out)
    _check_folder(folder)
    with connected(address) as cluster:
        folder.write(_BEGUN, b"")
        folder.remove(filter(_PART.fullmatch, folder.names()))
        if batch.files:
            jobs = shares_of([stamp(file)[0] for file in batch.files], cluster.nodes)
        else:
            count = _SHARES_PER_NODE * cluster.nodes
            jobs = [(0, Share(number, count)) for number in range(count)]
        shared = _Job(batch, out, secrets.token_hex(8))
        results = cluster.map(_write_share, shared, jobs, whole_node=True)
        rows, unknown = map(sum, zip(*results, strict=True))
    note_unknown(unknown)
    if batch.files and not rows:
        raise RecpodError(f"{batch.files[0]} is empty: it has no rows of data.")
    folder.write(FINISHED, json.dumps({"rows": rows}).encode())
    folder.remove([_BEGUN])
    return rows


def _check_folder(folder: Folder) -> None:
    """Only an unfinished attempt is replaced, since no folder can be replaced in one step."""
    names = set(folder.names())
    is_unfinished = _BEGUN in names and all(map(_PART.fullmatch, names - {_BEGUN}))
    if folder.has("") or (names and not is_unfinished):
        raise RecpodError(f"With --ray, --out {folder} must be a new or empty folder.")


class _Job(NamedTuple):
    batch: _SpreadBatch
    out: Path
    token: str


_loaded: dict[str, Any] = {}
"""In a worker: the model of its latest job, by that job's token."""


def _write_share(job: _Job, source_and_share: tuple[int, Share]) -> tuple[int, int]:
    """Returns the number of rows, and that of their unknown ids."""
    (source, share), batch, folder = source_and_share, job.batch, open_folder(job.out)
    if not folder.has(_BEGUN):
        raise unseen_folder(folder)
    request = batch.request._replace(share=share)
    if batch.files:
        request = request._replace(data=batch.files[source])
    rows = 0
    with showing_logs(quiet=True):
        if job.token not in _loaded:
            _loaded.clear()
            start_quickly()
            _loaded[job.token] = batch.load()
        model = _loaded[job.token]
        unknown_before, tables = model.unknown_in_batches, getattr(model, batch.call)(request)
        for number, table in zip(itertools.count(share.number, share.among), tables):
            sink = pa.BufferOutputStream()
            pyarrow.parquet.write_table(table, sink)
            folder.write(f"part-{source:05}-{number:06}.parquet", sink.getvalue().to_pybytes())
            rows += len(table)
    return rows, model.unknown_in_batches - unknown_before
