"""The job on many machines, whose folder is on a shared disk or on object storage.

The module that is named after a kind of data has its stages: `convert`, `make_store` and `finish`.
"""

import functools
import importlib
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from recpod.data.expected import NOTHING_EXPECTED, Expected
from recpod.data.kinds import Summary, kind_of
from recpod.data.prepare import folder, reader
from recpod.data.prepare.budget import Budget
from recpod.data.prepare.head import read_head
from recpod.data.prepare.job import check_settings
from recpod.data.prepare.spread import assembly, segments
from recpod.data.prepare.spread.exchange import Exchange, Workers
from recpod.data.prepare.tally import Tally
from recpod.errors import RecpodError
from recpod.fs import atomic
from recpod.fs.objects import Url
from recpod.io import sources
from recpod.io.readers.files import PREPARED, PREPARING, File, stamp
from recpod.io.settings import DataConfig
from recpod.messages import size_text

log = logging.getLogger(__name__)

Connect = Callable[[], AbstractContextManager[Workers]]
_Write = Callable[[File, File], dict[str, Any]]
"""Given a working folder and one for the final files, it returns the manifest."""


class Reading(NamedTuple):
    """The files, and how to read them."""

    files: Sequence[tuple[File, str]]
    """Each by a name that holds on every machine, and as the user named it."""
    config: DataConfig
    task_bytes: int
    expected: Expected = NOTHING_EXPECTED


def prepare_on(
    connect: Connect, data: object, out: File, config: DataConfig, budget: Budget
) -> Summary:
    """`budget` is that of one task."""
    check_settings(config)
    reading = Reading(sources.shared_files(data), config, budget.free)
    identity = folder.identity_of([file for file, _ in reading.files], config)
    assert identity

    def write(working: File, target: File) -> dict[str, Any]:
        with connect() as workers:
            return write_files(reading, workers, working, target) | {"source": identity}

    if isinstance(out, Url):
        return _in_objects(out, identity, write)
    try:
        return _on_disk(out, identity, write)
    except OSError as error:
        raise folder.failure(out, error) from None


def _on_disk(out: Path, identity: str, write: _Write) -> Summary:
    with folder.claimed(out):
        if (out / PREPARED).exists():
            return folder.finished(out, identity)
        folder.unpublish(out)
        working, result = out / PREPARING / f"pieces-{identity}", out / PREPARING / folder.RESULT
        working.mkdir(parents=True, exist_ok=True)
        for path in working.parent.iterdir():
            if path != working:
                atomic.remove(path)
        result.mkdir()
        return folder.publish(out, write(working, result))


def _in_objects(out: Url, identity: str, write: _Write) -> Summary:
    """The final files are written in their places, and the manifest last."""
    names, working = out.files(), f"{PREPARING}/pieces-{identity}"
    if PREPARED in names:
        manifest = json.loads((out / PREPARED).read_bytes())
        summary = folder.summary_if_same(out, manifest, identity)
    elif names and not any(name.startswith(working) for name in names):
        raise RecpodError(f"--out {out} holds other files. Choose a new or empty folder.")
    else:
        manifest = write(out / working, out)
        (out / PREPARED).write_bytes(atomic.json_bytes(manifest))
        log.info(f"Wrote {size_text(sum(manifest['files'].values()))} to {out}.")
        summary = dict(manifest["summary"])
    (out / working).remove_files((out / working).files())
    (out / PREPARING).remove_if_empty()
    return summary


def write_files(reading: Reading, workers: Workers, working: File, target: File) -> dict[str, Any]:
    """Write the final files into `target`, and return their manifest."""
    attempt = functools.partial(_attempt, reading, workers, Exchange(target))
    try:
        return attempt(working / "first", to_the_end=False)
    except reader.LateColumnError as error:
        log.info(f"Column {error.args[0]!r} begins late. Reading again to take it in.")
        return attempt(working / "searched", to_the_end=True)


def _attempt(
    reading: Reading, workers: Workers, target: Exchange, working: File, to_the_end: bool
) -> dict[str, Any]:
    inputs, config = [file for file, _ in reading.files], reading.config
    head = read_head(inputs, config, reader.PIECE_BYTES, to_the_end, reading.expected)
    kind = kind_of(head.roles)
    kind.check_settings(head.roles, config)
    if isinstance(working, Path):
        working.mkdir(exist_ok=True)
    stages = importlib.import_module(f"{__package__}.{kind.name}")
    sizes = [stamp(file)[0] for file in inputs]
    plan = segments.Plan(
        inputs, head, Exchange(working), reader.PIECE_BYTES, stages.convert, stages.make_store, {}
    )
    plan = segments.sized(plan, sizes, workers.cores, reading.task_bytes)
    parsed, tally = segments.parse(plan, sizes, workers), Tally()
    for segment in parsed:
        tally.add(segment.tally)
    others: dict[str, assembly.Assembler] = {}
    if rejected := [f"{segment.name}.rejects" for segment in parsed if segment.tally.rejected]:
        as_given = {str(file): name for file, name in reading.files}
        others["rejects"] = functools.partial(assembly.write_rejects, rejected, as_given)
    result = stages.finish(
        plan, parsed, assembly.Finish(workers, target, tally.checked(head)), others
    )
    return folder.manifest_of(head, *result)
