"""The stages of preparing, its progress, and its folder."""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow.parquet
import xxhash

from recpod.data import prepared
from recpod.data.fingerprint import fingerprint
from recpod.data.kinds import Summary, kind_of
from recpod.data.prepare import reader
from recpod.data.prepare.budget import Budget
from recpod.data.prepare.head import read_head
from recpod.data.prepare.journal import Journal, last_state
from recpod.data.prepare.writer import Workspace
from recpod.errors import RecpodError
from recpod.fs import atomic
from recpod.fs.locks import locked_folder
from recpod.io import rejects, sources
from recpod.io.filters import Dropped, check_filters
from recpod.io.frame import Choices, Frame, Reject
from recpod.io.readers.files import PREPARED, PREPARING, File, stamp
from recpod.io.settings import AFTER_READING, DataConfig
from recpod.keys.scheme import KEY_SCHEME
from recpod.messages import size_text

log = logging.getLogger(__name__)

COMMIT_SECONDS = 5.0
_ESTIMATE_BYTES = 1 << 25
"""Once so much is written, the disk that the whole job needs can be estimated."""
_PUBLISHING = "publishing.json"
"""In the working folder: the names of the final files, once they begin to move out of it."""
_WORKING_FILE = re.compile(
    r"(journal|publishing)\.json|result|duckdb|(users|items)(\.ends|\.text)?|times|records|labels"
    r"|\w+\.spill|bag\d+|ids|rejects|\.\w+\.draft|\.nfs\w+"
)


def prepare(data: object, out: Path, config: DataConfig, budget: Budget) -> Summary:
    for name in AFTER_READING:
        if getattr(config, name) != getattr(DataConfig(), name):
            raise RecpodError(f"data.{name} is chosen when training. Give it to `recpod train`.")
    inputs = sources.listed(data)
    try:
        identity = _identity(inputs, config)
        with _claimed(out):
            if (out / PREPARED).exists():
                return _finished(out, identity)
            job = functools.partial(_write, inputs, out, config, budget)
            searched = identity and f"{identity}/searched"
            if last_state(out / PREPARING, searched):
                manifest = job(searched, to_the_end=True)
            else:
                try:
                    manifest = job(identity, to_the_end=False)
                except reader.LateColumnError as error:
                    log.info(f"Column {error.args[0]!r} begins late. Reading again to take it in.")
                    manifest = job(searched, to_the_end=True)
            return _publish(out, manifest | {"source": identity})
    except OSError as error:
        raise RecpodError(
            f"Cannot prepare {out}: {error.strerror or error}. Mend that and repeat the command: "
            "it goes on from where it was."
        ) from None


def _write(
    inputs: Sequence[File | Frame],
    out: Path,
    config: DataConfig,
    budget: Budget,
    identity: str | None,
    to_the_end: bool,
) -> dict[str, Any]:
    """The manifest of the files that it leaves in the working folder."""
    head = read_head(inputs, config, reader.PIECE_BYTES, to_the_end)
    kind_of(head.roles).check_settings(head.roles, config)
    _unpublish(out)
    with contextlib.closing(Journal(out / PREPARING, identity)) as journal:
        return _Job(inputs, Workspace(head, head.config, journal, budget)).run()


@dataclass
class _Progress:
    """What has been read so far. The journal stores it with each commit."""

    next_source: int = 0
    next_piece: int = 0
    passed: int = 0
    """Rows that could be read, and that the filters passed."""
    rejected: int = 0
    last_reject: Sequence[str] = ()
    choices: Choices = field(default_factory=dict)
    filtered: Dropped = field(default_factory=dict)
    dropped: Dropped = field(default_factory=dict)


class _Job:
    def __init__(self, inputs: Sequence[File | Frame], workspace: Workspace) -> None:
        self._head, self._config, self._journal, self._budget = workspace
        self._sizes = [
            source.table.nbytes if isinstance(source, Frame) else stamp(source)[0]
            for source in inputs
        ]
        self._progress = _Progress(**self._journal.state)
        self._kind = kind_of(self._head.roles)
        self._writer = self._kind.writer(workspace)
        self._reader = reader.Reader(inputs, self._head, self._config, self._writer.convert)

    def run(self) -> dict[str, Any]:
        """The manifest of the files that it leaves in the journal's `result`."""
        head, journal, progress = self._head, self._journal, self._progress
        self._read()
        self._check_rejects()
        check_filters(progress.filtered, progress.passed, head.source, self._config)
        log.info(f"Read {progress.passed:,} rows. Sorting and checking them.")
        folder = journal.folder / "result"
        folder.mkdir()
        dropped = {rejects.REASON: progress.rejected} | progress.filtered | progress.dropped
        content, summary = self._writer.finish(folder, dropped)
        if "rejects" in journal.sizes:
            batches = journal.batches("rejects")
            with pyarrow.parquet.ParquetWriter(folder / prepared.REJECTS, batches.schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        return {
            "format": prepared.FORMAT,
            "key_scheme": KEY_SCHEME,
            "summary": summary | {"fingerprint": content.fingerprint()},
            "columns": head.header.describe_columns(),
            "spellings": head.spellings,
            "respelled": head.respelled,
            "data": asdict(self._config),
            "order": fingerprint(content.order),
            "files": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
        }

    def _read(self) -> None:
        progress, journal = self._progress, self._journal
        if journal.state:
            log.info(f"Going on after the {progress.passed:,} rows that were read before.")
        offsets = [0, *accumulate(self._sizes)]
        has_estimate = False
        began = last_commit = last_message = time.monotonic()
        first = (progress.next_source, progress.next_piece)
        pieces = self._reader.converted(first, progress.choices, self._budget.workers)
        with contextlib.closing(pieces):
            for piece in pieces:
                self._add(piece)
                source, _ = piece.place
                share = (offsets[source] + piece.share * self._sizes[source]) / max(offsets[-1], 1)
                if not has_estimate and share and sum(journal.sizes.values()) > _ESTIMATE_BYTES:
                    has_estimate = True
                    self._check_rejects()
                    self._check_disk(share)
                now = time.monotonic()
                if now >= last_commit + COMMIT_SECONDS:
                    journal.commit(asdict(progress))
                    last_commit = now
                elapsed = now - began
                if now >= last_message + min(max(elapsed / 10, 5), 60):
                    log.info(f"Read {share:.0%}: {progress.passed:,} rows in {elapsed:,.0f} s.")
                    last_message = now
        progress.next_source, progress.next_piece = len(self._sizes), 0
        journal.commit(asdict(progress))

    def _add(self, piece: reader.Converted[Any]) -> None:
        progress = self._progress
        self._writer.append(piece.content)
        source, number = piece.place
        progress.next_source, progress.next_piece = source, number + 1
        progress.filtered = _added(progress.filtered, piece.filtered)
        progress.dropped = _added(progress.dropped, piece.dropped)
        progress.passed += piece.passed
        progress.rejected += len(piece.rejects)
        if piece.rejects:
            self._journal.append_table("rejects", rejects.as_table(piece.rejects))
            progress.last_reject = piece.rejects[-1]

    def _check_rejects(self) -> None:
        progress = self._progress
        if progress.last_reject:
            total = progress.passed + progress.rejected + sum(progress.filtered.values())
            rejects.check_few(progress.rejected, total, Reject._make(progress.last_reject))

    def _check_disk(self, share: float) -> None:
        """`share` is how much of the input has been read."""
        folder = self._journal.folder
        written = sum(self._journal.sizes.values())
        needed = self._writer.growth * written / share
        free = shutil.disk_usage(folder).free + written
        log.info(f"This needs up to about {size_text(needed)} of disk, of {size_text(free)} free.")
        if written / share > free:  # the estimate is high: ids are new most often at the start
            self._journal.commit(asdict(self._progress))
            raise RecpodError(
                f"{folder.parent} has room for {size_text(free)}, and this needs about "
                f"{size_text(needed)}. Make room and repeat the command, or choose another --out."
            )


def _added(totals: Dropped, counts: Dropped) -> Dropped:
    return {reason: totals.get(reason, 0) + count for reason, count in counts.items()}


def _identity(inputs: Sequence[File | Frame], config: DataConfig) -> str | None:
    """A digest of the job. A table in memory or a pipe has none: it may differ the next time."""
    stamps = []
    for source in inputs:
        if isinstance(source, Frame) or not source.is_file():
            return None
        name = source.resolve() if isinstance(source, Path) else source
        stamps.append((str(name), *stamp(source)))
    facts = prepared.FORMAT, reader.PIECE_BYTES, stamps, asdict(config)
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


@contextlib.contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Hold the folder alone, and refuse one with files that `prepare` did not write."""
    out.mkdir(parents=True, exist_ok=True)
    with locked_folder(out, busy=f"Another process is preparing {out}. Wait for it."):
        names = {path.name for path in out.iterdir()}
        if names and names.isdisjoint({PREPARED, PREPARING}):
            raise RecpodError(f"--out {out} holds other files. Choose a new or empty folder.")
        if PREPARING in names:
            for path in (out / PREPARING).iterdir():
                if not _WORKING_FILE.fullmatch(path.name):
                    raise _in_the_way(path)
        yield


def _finished(out: Path, identity: str | None) -> Summary:
    stored = prepared.Prepared(out)
    if identity is None or stored.manifest["source"] != identity:
        raise RecpodError(
            f"{out} was prepared from other files or settings. Choose another --out, or delete it."
        )
    atomic.remove(out / PREPARING)
    log.info(f"{out} is already prepared.")
    return dict(stored.summary)


def _publish(out: Path, manifest: dict[str, Any]) -> Summary:
    for name in {*manifest["files"], "order"}:  # a reader would take any "order" as part of it
        if os.path.lexists(out / name):
            raise _in_the_way(out / name)
    atomic.write_json(out / PREPARING / _PUBLISHING, list(manifest["files"]))
    for name in manifest["files"]:
        file = out / PREPARING / "result" / name
        atomic.sync(file)
        file.replace(out / name)
    atomic.write_json(out / PREPARED, manifest)
    atomic.remove(out / PREPARING)
    log.info(f"Wrote {size_text(sum(manifest['files'].values()))} to {out}.")
    return dict(manifest["summary"])


def _unpublish(out: Path) -> None:
    """Remove the files that a killed `_publish` had already moved."""
    with contextlib.suppress(FileNotFoundError):
        for name in json.loads((out / PREPARING / _PUBLISHING).read_bytes()):
            if not (out / PREPARING / "result" / name).exists():
                (out / name).unlink(missing_ok=True)


def _in_the_way(path: Path) -> RecpodError:
    return RecpodError(
        f"{path} is in the way, and `prepare` has no record of writing it. Move it and repeat the "
        "command, or choose another --out."
    )
