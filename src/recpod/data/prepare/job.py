"""The stages of preparing, its progress, and its folder."""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import pyarrow.parquet
import xxhash

from recpod.data import prepared
from recpod.data.fingerprint import fingerprint
from recpod.data.prepare import reader as reading
from recpod.data.prepare.budget import Budget
from recpod.data.prepare.journal import Journal
from recpod.data.prepare.reader import Converted, Reader
from recpod.errors import RecpodError
from recpod.fs import atomic
from recpod.io import rejects, sources
from recpod.io.column_names import role_of
from recpod.io.filters import Dropped, check_filters
from recpod.io.frame import Frame, Reject
from recpod.io.readers.files import PREPARED, PREPARING, File, stamp
from recpod.io.settings import AFTER_READING, DataConfig
from recpod.keys.scheme import KEY_SCHEME
from recpod.messages import size_text

log = logging.getLogger(__name__)

COMMIT_SECONDS = 5.0
_ESTIMATE_BYTES = 1 << 25
"""Once so much is written, the rest can be told from it."""
_PUBLISHING = "publishing.json"
"""In the working folder: the names of the final files, once they begin to move out of it."""
_WORKING_FILE = re.compile(
    r"(journal|publishing)\.json|result|duckdb|(users|items)(\.ends|\.text)?|times|records|labels"
    r"|bag\d+|ids|rejects|\.\w+\.draft|\.nfs\w+"
)


class Writer(Protocol):
    """What events and labelled rows do differently."""

    growth: float
    """The most disk that it needs, as a multiple of what `append` writes."""

    def convert(self, frame: Frame) -> Any:
        """On any thread. The result has `dropped`."""

    def append(self, piece: Any) -> None:
        """To the journal, in order."""

    def finish(self, folder: Path, dropped: Dropped) -> tuple[Any, dict[str, Any]]:
        """Write the final files. It returns their content, and its summary."""


def prepare(data: Any, out: Path, config: DataConfig, budget: Budget) -> dict[str, Any]:
    for name in AFTER_READING:
        if getattr(config, name) != getattr(DataConfig(), name):
            raise RecpodError(f"data.{name} is chosen when training. Give it to `recpod train`.")
    found = sources.listed(data)
    try:
        identity = _identity(found, config)
        with _claimed(out):
            if (out / PREPARED).exists():
                return _finished(out, identity)
            reader = Reader(found, config)
            _unpublish(out)
            with contextlib.closing(Journal(out / PREPARING, identity)) as journal:
                manifest = _Job(reader, config, journal, budget, found).run()
            return _publish(out, manifest | {"source": identity})
    except OSError as error:
        raise RecpodError(
            f"Cannot prepare {out}: {error.strerror or error}. Mend that and repeat the command: "
            "it goes on from where it was."
        ) from None


class _Job:
    def __init__(
        self, reader: Reader, config: DataConfig, journal: Journal, budget: Budget, found: list[Any]
    ) -> None:
        self._reader, self._config, self._journal, self._budget = reader, config, journal, budget
        self._sizes = [s.table.nbytes if isinstance(s, Frame) else stamp(s)[0] for s in found]
        self._state: dict[str, Any] = journal.state or {
            **{"next": [0, 0], "left": 0, "rejected": 0, "last": None, "unread": []},
            **{"choices": {}, "filtered": {}, "dropped": {}},
        }
        self._writer: Writer
        if reader.roles.label:
            from recpod.data.prepare.rows import RowWriter

            self._writer = RowWriter(reader, config, journal, budget)
        else:
            from recpod.data.prepare.events import EventWriter

            self._writer = EventWriter(reader, config, journal, budget)

    def run(self) -> dict[str, Any]:
        """The manifest of the files that it leaves in the journal's `result`."""
        reader, journal, state = self._reader, self._journal, self._state
        self._read()
        self._check_rejects()
        check_filters(state["filtered"], state["left"], reader.source, self._config)
        log.info(f"Read {state['left']:,} rows. Sorting and checking them.")
        (folder := journal.folder / "result").mkdir()
        dropped = {rejects.REASON: state["rejected"]} | state["filtered"] | state["dropped"]
        content, summary = self._writer.finish(folder, dropped)
        if "rejects" in journal.sizes:
            batches = journal.batches("rejects")
            with pyarrow.parquet.ParquetWriter(folder / prepared.REJECTS, batches.schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        summary["ignored"] += [name for name in state["unread"] if name not in summary["ignored"]]
        return {
            "format": prepared.FORMAT,
            "key_scheme": KEY_SCHEME,
            "summary": summary | {"fingerprint": content.fingerprint()},
            "columns": reader.columns,
            "spellings": reader.spellings,
            "data": asdict(self._config),
            "order": fingerprint(getattr(content, "order", None)),
            "files": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
        }

    def _read(self) -> None:
        state, journal, total = self._state, self._journal, max(sum(self._sizes), 1)
        if journal.state:
            log.info(f"Going on after the {state['left']:,} rows that were read before.")
        before, estimated = [0, *accumulate(self._sizes)], False
        began = committed = told = time.monotonic()
        arguments = self._writer.convert, state["choices"], self._budget.workers
        with contextlib.closing(self._reader.converted(tuple(state["next"]), *arguments)) as pieces:
            for piece in pieces:
                self._add(piece)
                share = (before[piece.place[0]] + piece.share * self._sizes[piece.place[0]]) / total
                if not estimated and share and sum(journal.sizes.values()) > _ESTIMATE_BYTES:
                    estimated = True
                    self._check_rejects()
                    self._estimate(share)
                if (now := time.monotonic()) >= committed + COMMIT_SECONDS:
                    journal.commit(state)
                    committed = now
                if now >= told + min(max((now - began) / 10, 5), 60):
                    log.info(f"Read {share:.0%}: {state['left']:,} rows in {now - began:,.0f} s.")
                    told = now
        state["next"] = [len(self._sizes), 0]
        journal.commit(state)

    def _add(self, piece: Converted) -> None:
        state, roles = self._state, self._reader.roles
        self._writer.append(piece.content)
        for name, counts in (("filtered", piece.filtered), ("dropped", piece.content.dropped)):
            state[name] = {why: state[name].get(why, 0) + count for why, count in counts.items()}
        state["next"] = [piece.place[0], piece.place[1] + 1]
        state["left"] += piece.left
        state["rejected"] += len(piece.rejects)
        if piece.rejects:
            self._journal.append_table("rejects", rejects.as_table(piece.rejects))
            state["last"] = piece.rejects[-1]
        for name in piece.passed_over:
            if name not in state["unread"]:
                state["unread"].append(name)
                if roles.label or (not roles.time and role_of(name) == "time"):
                    log.warning(
                        f"Column {name!r} has no value in the first rows, and is left out. To use "
                        "it, name a file that has some first."
                    )

    def _check_rejects(self) -> None:
        state = self._state
        if state["last"]:
            total = state["left"] + state["rejected"] + sum(state["filtered"].values())
            rejects.check_few(state["rejected"], total, Reject(*state["last"]))

    def _estimate(self, share: float) -> None:
        written, folder = sum(self._journal.sizes.values()), self._journal.folder
        needed = self._writer.growth * written / share
        free = shutil.disk_usage(folder).free + written
        log.info(f"This needs up to about {size_text(needed)} of disk, of {size_text(free)} free.")
        if written / share > free:  # the estimate is high: ids are new most often at the start
            self._journal.commit(self._state)
            raise RecpodError(
                f"{folder.parent} has room for {size_text(free)}, and this needs about "
                f"{size_text(needed)}. Make room and repeat the command, or choose another --out."
            )


def _identity(found: list[File | Frame], config: DataConfig) -> str | None:
    """None for a table in memory or a pipe, which may be anything the next time."""
    files = [own for own in found if not isinstance(own, Frame) and own.is_file()]
    if len(files) < len(found):
        return None
    stamps = [(str(f.resolve() if isinstance(f, Path) else f), *stamp(f)) for f in files]
    facts = prepared.FORMAT, reading.PIECE_BYTES, stamps, asdict(config)
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


@contextlib.contextmanager
def _claimed(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RecpodError(f"Another process is preparing {out}. Wait for it.") from None
        names = {path.name for path in out.iterdir()}
        if names and names.isdisjoint({PREPARED, PREPARING}):
            raise RecpodError(f"--out {out} holds other files. Choose a new or empty folder.")
        if PREPARING in names:
            for path in (out / PREPARING).iterdir():
                if not _WORKING_FILE.fullmatch(path.name):
                    raise _in_the_way(path)
        yield
    finally:
        os.close(descriptor)


def _finished(out: Path, identity: str | None) -> dict[str, Any]:
    done = prepared.Prepared(out)
    if identity is None or done.manifest["source"] != identity:
        raise RecpodError(
            f"{out} was prepared from other files or settings. Choose another --out, or delete it."
        )
    atomic.remove(out / PREPARING)
    log.info(f"{out} is already prepared.")
    return dict(done.summary)


def _publish(out: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    for name in {*manifest["files"], "order"}:  # a reader would take any "order" as part of it
        if os.path.lexists(out / name):
            raise _in_the_way(out / name)
    atomic.write_json(out / PREPARING / _PUBLISHING, list(manifest["files"]))
    for name in manifest["files"]:
        atomic.sync(file := out / PREPARING / "result" / name)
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
