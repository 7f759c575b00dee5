"""Finding the checkpoints that the hosts have between them, and loading one onto any devices."""

import logging
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from recpod.errors import RecpodError
from recpod.training.checkpoint.parts import DENSE, MANIFEST, Arrays, CheckpointFiles, DamagedError
from recpod.training.checkpoint.saving import steps_in
from recpod.training.dense import named_leaves
from recpod.training.run_folder import RunFolder
from recpod.training.step import Stepper, TrainState

log = logging.getLogger(__name__)
_LISTING, _READING = "listing checkpoints", "reading a checkpoint"
_Manifest = dict[str, Any] | str
"""A checkpoint's manifest, or what is wrong with it."""


class Part(NamedTuple):
    kind: str  # `DENSE`, or the name of a bank of tables
    first_row: int
    file: str


class Checkpoint(NamedTuple):
    step: int
    record: dict[str, Any]
    parts: list[Part]
    keepers: dict[str, list[int]]
    """For each file, the hosts that keep a folder with it."""

    def copies(self) -> int:
        """How many folders have the file that the fewest have."""
        return min(map(len, self.keepers.values()))


def find_checkpoints(run: RunFolder) -> dict[int, Checkpoint]:
    """The whole checkpoints, by step. If there are some and none is whole, that is an error."""
    whole, problems = _gather_checkpoints(run)
    usable = {}
    for step, checkpoint in whole.items():
        best_step = checkpoint.record["best_step"]
        if best_step == 0 or best_step in whole:
            usable[step] = checkpoint
        else:
            problems[step] = f"its best step, {best_step}, is not whole"
    for step in sorted(problems.keys() - usable.keys(), reverse=True):
        if not usable:
            raise _damaged(run, step, problems[step])
        if step > max(usable) and run.hosts.rank == 0:
            log.warning(f"The checkpoint of step {step} is passed over: {problems[step]}")
    return usable


def _gather_checkpoints(run: RunFolder) -> tuple[dict[int, Checkpoint], dict[int, str]]:
    """The checkpoints of which some host has every file, and what is wrong with the others."""
    hosts = run.hosts
    listing = _local_listing(run) if run.keeps else {}
    identities = [
        (step, _identity(manifest)) for step, (manifest, _) in listing.items() if manifest
    ]
    holders = {
        (step, identity): rank
        for rank, host_identities in enumerate(hosts.gather(_LISTING, identities))
        for step, identity in host_identities
    }
    whole, problems = {}, {}
    for (step, _), holder in holders.items():  # manifests can be large, so each is sent once
        local_manifest, files = listing.get(step, (None, set()))
        manifest = hosts.gather(_LISTING, local_manifest if hosts.rank == holder else None)[holder]
        assert manifest
        if isinstance(manifest, str):
            problems[step] = manifest
            continue
        parts = [Part(kind, first_row, file) for kind, first_row, file in manifest["parts"]]
        keepers = _keepers(run, [part.file for part in parts], files)
        lost = [file for file, ranks in keepers.items() if not ranks]
        if lost:
            problems[step] = f"no host has {lost[0]}. Were two hosts lost or left out?"
        else:
            whole[step] = Checkpoint(step, manifest["record"], parts, keepers)
    for step in listing.keys() - {step for step, _ in holders}:
        CheckpointFiles(run.files, step).remove()  # it was never finished
    return whole, problems


def restore(
    run: RunFolder, stepper: Stepper, checkpoint: Checkpoint, into: TrainState | None = None
) -> TrainState:
    """Each part is read once, by a host that has it. If it is damaged there, its copy is tried.

    It consumes `into`, and uses its tables again, since they may not fit twice.
    """
    hosts, shapes = run.hosts, stepper.layout.shapes
    dense = {name: np.zeros(like.shape, like.dtype) for name, like in named_leaves(shapes).items()}
    tables = into["tables"] if into else stepper.backend.init(stepper.seed, starts=False)
    unread, attempt = checkpoint.parts, 0
    while unread:
        readers = _readers(run, checkpoint, unread, attempt)
        failures: dict[str, str] = {}
        for kind in dict.fromkeys(part.kind for part in unread):
            parts = [part for part in unread if part.kind == kind]
            ranks = [readers[part.file] for part in parts]
            local_parts = [part for part in parts if readers[part.file] == hosts.rank]
            # Every host must take as many turns as the busiest one does.
            for turn in range(max(Counter(ranks).values())):
                first_row, arrays = 0, None
                if turn < len(local_parts):
                    first_row = local_parts[turn].first_row
                    arrays = _read(run, checkpoint, local_parts[turn], attempt, failures)
                hosts.gather(_READING)
                if kind == DENSE:
                    dense = stepper.devices.broadcast({**dense, **(arrays or {})}, ranks[0])
                else:
                    tables = stepper.backend.restore(tables, kind, first_row, arrays)
        for host_failures in hosts.gather(_READING, dict(failures)):
            failures |= host_failures
        unread = [part for part in unread if part.file in failures]
        attempt += 1
        for part in unread:
            if attempt >= len(checkpoint.keepers[part.file]):
                raise _damaged(run, checkpoint.step, failures[part.file])
    leaves = [dense[name] for name in named_leaves(shapes)]
    placed = stepper.layout.place(jax.tree.unflatten(jax.tree.structure(shapes), leaves))
    return {**placed, "tables": tables}


def _read(
    run: RunFolder, checkpoint: Checkpoint, part: Part, attempt: int, failures: dict[str, str]
) -> Arrays | None:
    """A part's arrays. If it is damaged, or a copy is left to try, the cause goes in `failures`."""
    try:
        return CheckpointFiles(run.files, checkpoint.step).read(part.file)
    except RecpodError as error:
        has_another_copy = attempt + 1 < len(checkpoint.keepers[part.file])
        if not has_another_copy and not isinstance(error, DamagedError):
            raise
        where = f", on {run.hosts.name(run.hosts.rank)}" if run.hosts.count > 1 else ""
        failures[part.file] = f"{error}{where}"
        return None


def _readers(
    run: RunFolder, checkpoint: Checkpoint, parts: list[Part], attempt: int
) -> dict[str, int]:
    """The host that reads each file. Reading is spread over the copies and their hosts."""
    readers = {}
    load: Counter[int] = Counter()
    for part in parts:
        keepers = checkpoint.keepers[part.file]
        checksum_end = int(part.file.removesuffix(".safetensors")[-4:], 16)
        keeper = keepers[(checksum_end + attempt) % len(keepers)]
        sharing = [rank for rank, its_keeper in enumerate(run.keepers) if its_keeper == keeper]
        readers[part.file] = min(sharing, key=lambda rank: load[rank])
        load[readers[part.file]] += 1
    return readers


def _local_listing(run: RunFolder) -> dict[int, tuple[_Manifest | None, set[str]]]:
    """For each step in this host's folder, its manifest if it has one, and its files."""
    listing = {}
    for step in steps_in(run):
        parts = CheckpointFiles(run.files, step)
        names = set(run.files.names(parts.folder))
        manifest: _Manifest | None
        try:
            manifest = parts.read_manifest() if MANIFEST in names else None
        except DamagedError as error:
            manifest = str(error)
        listing[step] = manifest, names
    return listing


def _identity(manifest: _Manifest) -> str:
    return manifest if isinstance(manifest, str) else str(manifest["checksum"])


def _keepers(run: RunFolder, names: list[str], files: set[str]) -> dict[str, list[int]]:
    keepers: dict[str, list[int]] = {name: [] for name in names}
    present = [index for index, name in enumerate(names) if name in files]
    for rank, indices in enumerate(run.hosts.gather(_LISTING, present)):
        for index in indices:
            keepers[names[index]].append(rank)
    return keepers


def _damaged(run: RunFolder, step: int, cause: str) -> RecpodError:
    return RecpodError(
        f"The checkpoint {run.files}/checkpoints/{step} is damaged: {cause.rstrip('.')}. Restore "
        f"it, or delete {run.files}/checkpoints to train this run again from its start."
    )
