"""Raw files that the hosts of a job parse once between them, through the run's folder."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from recpod.data import prepared
from recpod.data.dataset import PreparedOnDemand
from recpod.data.expected import Expected
from recpod.data.prepare.spread.exchange import Exchange
from recpod.data.prepare.spread.job import Reading, write_files
from recpod.distributed.hosts import Hosts
from recpod.errors import RecpodError
from recpod.fs import atomic
from recpod.fs.objects import Url
from recpod.hardware.cores import usable_cores
from recpod.io import sources, synthetic
from recpod.io.readers.files import PREPARED, File, stamp
from recpod.io.settings import DataConfig
from recpod.training.run_folder import RunFolder

log = logging.getLogger(__name__)

LEAST_BYTES = 1 << 26
"""Each host reads less than this sooner than they could share it."""
_TASK_BYTES = 1 << 30
_MOST_THREADS = 8
_SUFFIX = "-parsing.draft"

Shared = TypeVar("Shared")
Job = TypeVar("Job")
T = TypeVar("T")


class HostWorkers:
    """`Workers` for a job that every host runs in full. Each does its share of the tasks."""

    def __init__(self, hosts: Hosts, exchange: Exchange) -> None:
        self._hosts, self._exchange, self._stages = hosts, exchange, count()
        self._threads = min(_MOST_THREADS, *hosts.gather("counting cores", usable_cores()))
        self.cores = hosts.count * self._threads

    def map(
        self, function: Callable[[Shared, Job], T], shared: Shared, jobs: Iterable[Job]
    ) -> Iterator[T]:
        hosts, stage, all_jobs = self._hosts, next(self._stages), list(jobs)
        with ThreadPoolExecutor(self._threads, "recpod-parse") as pool:
            share = all_jobs[hosts.rank :: hosts.count]
            results = pickle.dumps(list(pool.map(functools.partial(function, shared), share)))
        with self._exchange.create(f"results-{stage}-{hosts.rank}") as file:
            file.write(results)
        digests = hosts.gather("parsing the files", hashlib.sha256(results).hexdigest())
        by_host = [self._read(f"results-{stage}-{n}", digest) for n, digest in enumerate(digests)]
        return (by_host[n % hosts.count][n // hosts.count] for n in range(len(all_jobs)))

    def _read(self, name: str, digest: str) -> Any:
        """The digest came from the host itself, so writing to the folder cannot run code here."""
        content = (self._exchange.folder / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise RecpodError(f"{self._exchange.folder / name} is not what its host wrote.")
        return pickle.loads(content)


def shared_out(data: Any, run: RunFolder) -> Any:
    """DATA, in a form that the hosts parse between them if they can. Every host must call it."""
    hosts = run.hosts
    if hosts.count == 1:
        return data
    files = _raw_files(data)
    stamps = [(str(file), *stamp(file)) for file, _ in files]
    digests = hosts.gather("listing the files", hashlib.sha256(repr(stamps).encode()).hexdigest())
    if not all(hosts.gather("sizing the files", sum(size for _, size, _ in stamps) >= LEAST_BYTES)):
        return data
    if len(set(digests)) > 1 or not run.is_shared():
        log.info(
            "Each host parses all of DATA. They would share that work if DATA and --out were on "
            "storage that all of them see."
        )
        return data
    return PreparedOnDemand(functools.partial(_prepared_together, files, run))


def _raw_files(data: Any) -> list[tuple[File, str]]:
    """None of them, if any part of DATA is something else."""
    names = data if isinstance(data, list | tuple) else [data]
    are_paths = all(
        isinstance(name, str | os.PathLike) and not str(name).startswith(synthetic.PREFIX)
        for name in names
    )
    if not are_paths or prepared.folders_in(data):
        return []
    listed: Sequence[Any] = sources.listed(data)
    return sources.by_shared_names(listed) if all(file.is_file() for file in listed) else []


@contextlib.contextmanager
def _prepared_together(
    files: list[tuple[File, str]], run: RunFolder, config: DataConfig, expected: Expected
) -> Iterator[prepared.Prepared]:
    """Each host ends with a copy of its own, whose files lose their names once they are open."""
    hosts, root = run.hosts, Url.of(str(run.files)) or run.files.local.absolute()
    facts = {f"data.{name}": value for name, value in asdict(config).items()}
    facts["a model that reads"] = expected.kind
    hosts.agree("reading the data", facts, "Give every host the same command and data.")
    working = root / f".{hosts.gather('naming the draft', secrets.token_hex(6))[0]}{_SUFFIX}"
    result = working / "result"
    lock = run.locked() if hosts.rank == 0 else contextlib.nullcontext()
    with lock, tempfile.TemporaryDirectory() as local:
        if hosts.rank == 0:
            _remove_drafts(run)
        hosts.gather("clearing the drafts")
        if isinstance(result, Path):
            result.mkdir(parents=True, exist_ok=True)
        log.info(f"The {hosts.count} hosts parse DATA between them.")
        reading = Reading(files, config, _TASK_BYTES, expected)
        manifest = write_files(reading, HostWorkers(hosts, Exchange(working)), working, result)
        for name in manifest["files"]:
            _copy(result / name, Path(local, name))
        hosts.gather("copying the parsed data")
        if hosts.rank == 0:
            _remove_drafts(run)
        hosts.gather("clearing the drafts")
        atomic.write_json(Path(local, PREPARED), manifest)
        yield prepared.Prepared(Path(local), is_temporary=True)


def _copy(file: File, target: Path) -> None:
    if isinstance(file, Url):
        file.download(target)
    else:
        shutil.copyfile(file, target)


def _remove_drafts(run: RunFolder) -> None:
    """A job that fails leaves its draft to the next, since other hosts may still be using it."""
    for name in run.files.names():
        if name.endswith(_SUFFIX) and fnmatch(name, atomic.DRAFTS):
            if url := Url.of(str(run.files)):
                (url / name).remove_files((url / name).files())
                (url / name).remove_if_empty()
            else:
                shutil.rmtree(run.files.local / name, ignore_errors=True)
